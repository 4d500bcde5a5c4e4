"""Noticing that an operator has reset the workflow.

A reset makes a new run with a copy of an old run's history up to some workflow task. That run would go on from there
as if nothing had happened since, though the log, the workspace and the children have all moved on. So it does nothing
but continue as new with no checkpoint. The next run opens the session as it really stands, and records the reset as a
fork: see `Journal.open`.

Workflow code learns of a reset by its random seed, which Temporal changes at that very task. Activities that were
pending there are handed out again at once, so each bears the id of the run that scheduled it, and no other runs it.
"""

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from .payloads import WORKFLOW

_HEADER = "run"


def was_reset() -> bool:
    """Each seed is asked about once, at the first task that has it, and a patch marker records a yes.

    So the answer is no while the copied tasks are replayed, and yes at the first live task of a copy.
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
    """Call this before starting anything. Cancelling tasks would not do, since one whose result has come runs on."""
    if was_reset():
        await workflow.wait_condition(lambda: False)


def run_header(run: str) -> dict[str, Payload]:
    """History holds it for every activity, so it has only the random end of the id."""
    return {_HEADER: Payload(data=run[-8:].encode())}


class OwnRunOnly(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> object:
        info, given = activity.info(), input.headers.get(_HEADER)
        if info.workflow_type == WORKFLOW and given and given != run_header(info.workflow_run_id or "")[_HEADER]:
            raise ApplicationError("not run again after a reset", non_retryable=True)
        return await super().execute_activity(input)
