"""Keeps a worker to one family: a session and its descendants. Whatever else its queue holds is handed back.

A local worker has one person's keys, tools and policy, and may poll a queue that holds other people's sessions. An id
cannot tell the two kinds apart: anyone may name a session `a/b`, and a long id of a real child is shortened with a
hash. So the test is the parent that Temporal records for a child workflow. No sender can set it, and a rollover keeps
it. A subagent that a signal has resumed has none, but its log names the parent that Temporal gave its first run.

A workflow task tells its parent and its root, which nearly always settles the matter. An activity tells only its
workflow, so the server is asked, unless this worker has admitted that run already.

A schedule's relay and a `Deliver` belong to no family. They are admitted by the session that they send to.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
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
from dawam.store.log.descendants import parent_of
from dawam.workflows.payloads import RELAY, Activity, Firing, OperationRequest, ScheduledInput

_SENDING = (Activity.DELIVER, Activity.FIRE)
_BLOCKING_SECONDS = 1
"""Temporal takes two seconds for a deadlock."""
_SUBAGENT_ID = re.compile(r"/call\d+$")
"""This proves nothing. It only saves reading the logs of all the other sessions on a queue."""


async def parents(connection: Connection, session: str) -> AsyncIterator[str]:
    """The workflow that started this session as a child, then the one that started that, and so on."""
    seen = {session}
    while True:
        with connection.explaining():
            latest = await connection.logs.history.describe(session)
            parent = latest.parent_id if latest else None
            if parent is None and _SUBAGENT_ID.search(session):
                parent = await parent_of(connection.logs, session)
        # Ids can be used again, so the chain could lead in a circle.
        if parent is None or parent in seen:
            return
        seen.add(session := parent)
        yield session


class SessionTreeFilter(Interceptor):
    def __init__(self, connection: Connection, session: str, *, control_only: bool) -> None:
        """While `paused`, the family's own requests and operations are not started either."""
        self._connection = connection
        self._session = session
        self._control_only = control_only
        self._loop = asyncio.get_running_loop()
        self._admitted_runs: set[str | None] = set()

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        admits, session = self._admits_workflow, self._session

        class Workflows(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                is_addressed = workflow.info().workflow_type == RELAY and _addressee(input.args) == session
                if not (is_addressed or admits(workflow.info())):
                    raise RuntimeError("this worker serves only another session")
                return await super().execute_workflow(input)

        return Workflows

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        admits, session, control_only = self._admits, self._session, self._control_only

        class Activities(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                info = activity.info()
                is_addressed = info.activity_type in _SENDING and _addressee(input.args) == session
                if not (is_addressed or (info.workflow_id and await admits(info.workflow_id, info.workflow_run_id))):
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
        elif (info.parent or _SUBAGENT_ID.search(info.workflow_id)) and info.run_id not in self._admitted_runs:
            # The session may stand in the middle of this run's ancestry, and only the server can say so. Workflow code
            # has a thread of its own, which may block for a moment. If the answer takes longer, this task fails, and
            # the answer is there when Temporal retries it.
            asking = asyncio.run_coroutine_threadsafe(self._admits(info.workflow_id, info.run_id), self._loop)
            futures.wait([asking], _BLOCKING_SECONDS)
        return info.run_id in self._admitted_runs

    async def _admits(self, workflow_id: str, run_id: str | None) -> bool:
        if workflow_id == self._session or run_id in self._admitted_runs:
            return True
        with suppress(DawamError):
            if self._session in [parent async for parent in parents(self._connection, workflow_id)]:
                self._admitted_runs.add(run_id)
        return run_id in self._admitted_runs


def _addressee(arguments: Sequence[Any]) -> object:
    match arguments:
        case [
            ScheduledInput(session=session) | Firing(scheduled=ScheduledInput(session=session)) | {"session": session}
        ]:
            return session
    return None


def _starts_work(input: ExecuteActivityInput) -> bool:
    if isinstance(order := input.args[0], OperationRequest):
        return not order.cancel
    return activity.info().activity_type in (Activity.ASK, Activity.CONFIGURE, Activity.INSPECT, Activity.FIRE)
