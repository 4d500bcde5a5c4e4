"""Keeps a local worker to one session tree: a session and its descendants.

A local worker has one person's keys, tools and rules, but may poll a queue that also holds other people's sessions.
Temporal cannot filter what a poller receives. So this interceptor fails each task from outside the tree, and Temporal
then offers that task to another worker.

A workflow's id does not show whether it is in the tree: anyone may name a session `a/b`, and the long id of a real
child is shortened with a hash. So the filter goes by the parent that Temporal records for a child workflow. No sender
can set that, and a rollover keeps it. A subagent that a signal has resumed has no such parent, but its log names the
parent of its first run.

A workflow task names its parent and its root, which nearly always decides the question. An activity task names only its
own workflow, so the filter asks the server, unless it has already admitted that run.

A schedule's relay workflow, and the activities that send an input, may come from outside the tree. They are admitted
if they send to this worker's session.
"""

import asyncio
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

from temporalio import activity, workflow
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from dawam.activities.heartbeat import handover, heartbeating
from dawam.client.connection import Connection
from dawam.session.errors import DawamError
from dawam.store.log.descendants import SUBAGENT_ID
from dawam.workflows.payloads import RELAY, Activity, Firing, OperationRequest, ScheduledInput

_SENDING_ACTIVITIES = (Activity.DELIVER, Activity.FIRE)
_WORK = (
    Activity.ASK, Activity.CONFIGURE, Activity.INSPECT, Activity.FIRE, Activity.PLACE,
    Activity.REVIEW, Activity.REVIEW_RESULT, Activity.INSTRUCTIONS, Activity.NOTIFY,
)  # fmt: skip
_BLOCKING_SECONDS = 1
"""How long workflow code may wait for the server. After two seconds, Temporal would report a deadlock."""


class SessionTreeFilter(Interceptor):
    def __init__(self, connection: Connection, session: str, *, control_only: bool) -> None:
        """With `control_only`, activities of the tree that would start work are held until shutdown, and handed on."""
        self._connection = connection
        self._session = session
        self._control_only = control_only
        self._loop = asyncio.get_running_loop()
        self._admitted_runs: set[str | None] = set()

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        admits, session = self._admits_workflow, self._session

        class Workflows(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                sends_to_session = workflow.info().workflow_type == RELAY and _recipient(input.args) == session
                if not (sends_to_session or admits(workflow.info())):
                    raise RuntimeError("this worker serves only another session")
                return await super().execute_workflow(input)

        return Workflows

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        admits, session, control_only = self._admits, self._session, self._control_only

        class Activities(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                info = activity.info()
                sends_to_session = info.activity_type in _SENDING_ACTIVITIES and _recipient(input.args) == session
                if not sends_to_session:
                    is_in_tree = info.workflow_id and await admits(info.workflow_id, info.workflow_run_id)
                    if not is_in_tree:
                        raise handover()
                if control_only and _starts_work(input):
                    with heartbeating():
                        await activity.wait_for_worker_shutdown()
                    raise handover()
                return await super().execute_activity(input)

        return Activities(next)

    def _admits_workflow(self, info: workflow.Info) -> bool:
        if self._session in [known.workflow_id for known in (info, info.parent, info.root) if known]:
            self._admitted_runs.add(info.run_id)
        elif (info.parent or SUBAGENT_ID.search(info.workflow_id)) and info.run_id not in self._admitted_runs:
            # The session may be between this run's parent and its root, which only the server knows. Workflow code has
            # a thread of its own, which may block for a moment. If the lookup takes longer, this task fails, and the
            # result is ready when Temporal retries the task.
            lookup = asyncio.run_coroutine_threadsafe(self._admits(info.workflow_id, info.run_id), self._loop)
            futures.wait([lookup], _BLOCKING_SECONDS)
        return info.run_id in self._admitted_runs

    async def _admits(self, workflow_id: str, run_id: str | None) -> bool:
        if workflow_id == self._session or run_id in self._admitted_runs:
            return True
        with suppress(DawamError):
            if self._session in await self._connection.ancestors(workflow_id):
                self._admitted_runs.add(run_id)
        return run_id in self._admitted_runs


def _recipient(arguments: Sequence[Any]) -> object:
    """The session to which a relay workflow or a sending activity with these arguments sends its input."""
    match arguments:
        case [
            ScheduledInput(session=session) | Firing(scheduled=ScheduledInput(session=session)) | {"session": session}
        ]:
            return session
    return None


def _starts_work(input: ExecuteActivityInput) -> bool:
    if isinstance(request := input.args[0], OperationRequest):
        return not request.cancel
    return activity.info().activity_type in _WORK
