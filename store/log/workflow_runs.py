"""Finding and deleting all that Temporal holds of a session: its own runs, and those of the workflows that serve it."""

import asyncio
import re
import time

from temporalio.api.common.v1 import WorkflowExecution as RunId
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.payloads import EVENT, RELAY, event_prefix, schedule_id

from .history import History
from .visibility import listed, listed_runs, plain_part

EXPIRED = "the session has expired"
"""The reason with which an expiry terminates a run. It starts a new one if the session is to stay after all."""
_INDEX_SECONDS = 10
_POLL_SECONDS = 0.2
_SCHEDULED_TIME = r"-\d{4}-\d\d-\d\dT[\d:.]+Z"
"""Temporal adds this to the id of each workflow that a schedule starts."""


async def of_session(history: History, session: str) -> list[WorkflowExecution]:
    """All the runs to delete with a session. Its own come last, and the latest of them last of all.

    The others deliver its events to `on_event`, or have its schedule's prompt: each firing has that, and so has
    Temporal's scheduler, even after the schedule is deleted.
    """
    own = await _own_runs(history, session)
    events = await _matching(history, f"WorkflowType = '{EVENT}'", event_prefix(session), ".*")
    firings = await _matching(history, f"WorkflowType = '{RELAY}'", schedule_id(session), _SCHEDULED_TIME)
    return [*events, *firings, *await _ended_scheduler(history, session), *own]


async def _matching(history: History, among: str, prefix: str, rest: str = "") -> list[WorkflowExecution]:
    runs = listed(history.temporal, f"WorkflowId STARTS_WITH '{plain_part(prefix)}'", among=among)
    return [run async for run in runs if re.fullmatch(re.escape(prefix) + rest, run.id)]


async def _ended_scheduler(history: History, session: str) -> list[WorkflowExecution]:
    """The workflow behind a schedule is Temporal's own, so a server may keep it from us, or have none."""
    scheduler = f"temporal-sys-scheduler:{schedule_id(session)}"
    try:
        latest = await history.describe(scheduler)
        if latest is None or not latest.close_time:
            return []
        runs = await _matching(history, "TemporalNamespaceDivision = 'TemporalScheduler'", scheduler)
    except RPCError as error:
        if error.status not in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED):
            raise
        return []
    return [*(run for run in runs if run.run_id != latest.run_id), latest]


async def _own_runs(history: History, session: str) -> list[WorkflowExecution]:
    """Temporal's index lags. Once it shows that the latest run has closed, it has what happened before that too."""
    latest = await history.describe(session)
    closed = latest.close_time.timestamp() if latest and latest.close_time else 0
    deadline = min(closed, time.time()) + _INDEX_SECONDS
    while True:
        runs = {run.run_id: run for run in await listed_runs(history.temporal, session, "ExecutionStatus != 'Running'")}
        if latest is None or latest.run_id in runs or time.time() > deadline:
            break
        await asyncio.sleep(_POLL_SECONDS)
    if latest:
        runs.pop(latest.run_id, None)
        runs[latest.run_id] = latest
    return list(runs.values())


async def terminate(history: History, session: str, reason: str) -> None:
    """End the session's run, if one is open."""
    try:
        await history.temporal.get_workflow_handle(session).terminate(reason=reason)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def delete(history: History, workflow_id: str, run: str) -> None:
    """Ask Temporal to delete a run, which it does in the background. It first terminates one that is open."""
    temporal = history.temporal
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=RunId(workflow_id=workflow_id, run_id=run)
    )
    try:
        await temporal.workflow_service.delete_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
