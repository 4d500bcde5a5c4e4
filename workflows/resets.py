"""Noticing that an operator has reset the workflow.

A reset makes a new run with a copy of an old run's history up to some workflow task. That run would go on from there as
if nothing had happened since. But the log, the workspace and the children have all moved on, so it would repeat
commands and write a second, different log under the same seqs. So a run that finds itself reset starts nothing, and
continues as new with no run start. The next run opens the session as it really stands, and records the reset as a fork.

Temporal does not tell workflow code of a reset, but it does change the run's random seed at that very task. `was_reset`
turns that into an answer that replay can repeat.

Activities that were pending at the reset point are handed out again at once, before any workflow code runs. So each
activity has a header with the id of the run that scheduled it, and `OwnRunOnly` refuses it under any other run.
"""

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from .payloads import WORKFLOW

_HEADER = "run"


def was_reset() -> bool:
    """Whether this run is the copy that a reset made.

    The patch id has the seed in it, and Temporal decides each patch id once: no if it is first met in a replay with no
    marker, and yes if it is first met in a live task. So the answer is no while the copied tasks are replayed under the
    old seed, and yes at the copy's first live task, which has a new one. A marker then records that yes.
    """
    info = workflow.info()
    may_be_copy = info.run_id != info.original_execution_run_id or workflow.unsafe.is_replaying()
    return info.workflow_type == WORKFLOW and may_be_copy and workflow.patched(f"reset {workflow.random_seed()}")


async def until_reset() -> None:
    def has_changed() -> bool:
        return workflow.random_seed() != seed

    while not was_reset():
        seed = workflow.random_seed()
        await workflow.wait_condition(has_changed)


async def halt_if_reset() -> None:
    """Block for ever after a reset. Call this before starting anything.

    Cancelling the run's tasks would not be enough, since a task whose result has already come still runs on.
    """
    if was_reset():
        await workflow.wait_condition(lambda: False)


def run_header(run: str) -> dict[str, Payload]:
    """The header that names a run. History holds it for every activity, so it has only the random end of the id."""
    return {_HEADER: Payload(data=run[-8:].encode())}


class OwnRunOnly(ActivityInboundInterceptor):
    """Refuses a session's activity that another run scheduled."""

    async def execute_activity(self, input: ExecuteActivityInput) -> object:
        info, given = activity.info(), input.headers.get(_HEADER)
        if info.workflow_type == WORKFLOW and given and given != run_header(info.workflow_run_id or "")[_HEADER]:
            raise ApplicationError("not run again after a reset", non_retryable=True)
        return await super().execute_activity(input)
