"""Expiry: every worker removes the sessions whose `expire_after` has passed. `store/log/expiries.py` finds them.

An input may come at any moment, and must not be lost. A run cannot be closed on the condition that it has no new input,
so an open session is terminated first, which loses nothing, and is then judged again. If an input has just come, the
session is resumed. From there on, `store/log/removal.py` decides the race: an input either calls the removal off, or
starts a new session with the same id.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowHistoryEventFilterType
from temporalio.exceptions import WorkflowAlreadyStartedError

from dawam.activities.background import in_background
from dawam.session.inputs.interim import is_at_rest
from dawam.store.blobs.base import session_key
from dawam.store.log import expiries, removal, workflow_runs
from dawam.store.log.descendants import parent_of
from dawam.store.log.expiries import DAY_SECONDS, Expiry, Reminder
from dawam.store.log.history import memo_after
from dawam.store.log.workflow_runs import EXPIRED
from dawam.workflows.payloads import WORKFLOW
from dawam.workflows.scheduling import task_timeout

from . import removing, schedules
from .connection import Connection

SWEEP_SECONDS = 10.0
LEASE_SECONDS = 60.0
"""A worker has this long for one session. If it fails or dies, any worker tries again after that."""
_WORK_SECONDS = 3600
"""A session that is working on an input is spared, unless it has logged nothing for this long."""

logger = logging.getLogger("dawam")


@asynccontextmanager
async def expiring(connection: Connection) -> AsyncIterator[None]:
    """Remove sessions as they expire, for as long as the block lasts."""

    async def keep_sweeping() -> None:
        while True:
            next_at = time.time() + SWEEP_SECONDS
            try:
                for reminder in await expiries.reminders(connection.store, until=next_at):
                    await asyncio.sleep(reminder.due - time.time())
                    await _act_on(connection, reminder)
            except Exception as error:
                logger.info("cannot look for expired sessions for now: %s", error)
            await asyncio.sleep(next_at - time.time())

    async with in_background(keep_sweeping()):
        yield


async def _act_on(connection: Connection, reminder: Reminder) -> None:
    store, expiry = connection.store, None
    try:
        if not await expiries.take(store, reminder, LEASE_SECONDS):
            return
        expiry = await expiries.read(store, reminder.session_key)
        if expiry and (due := await _expire(connection, expiry.session) or await _expire_unsent(connection, expiry)):
            await expiries.remind(store, Reminder.of(expiry.session, max(due, reminder.due + 1)))
        elif expiry and await expiries.read(store, reminder.session_key) == expiry:
            await expiries.restart(store, expiry.session, 0)
        await store.delete(reminder.key)
    except Exception as error:
        logger.warning("the expiry of session %r failed, and will be tried again: %s", expiry and expiry.session, error)


async def _expire(connection: Connection, session: str) -> float:
    """Remove the session if it has expired. Returns when to look at it again, or 0 if there is no need."""
    logs, tree = connection.logs, [session]
    await removing.finish(connection, await removal.unfinished(logs, session))
    while 0 < (due := await _due(connection, [session])) <= time.time():
        # A subagent inherits the setting, but goes with its parent, which may still need it.
        parent = await parent_of(logs, session)
        if parent and await logs.segments.head(parent) and (await logs.view(parent)).exists:
            return time.time() + DAY_SECONDS
        tree = await removing.members(connection, session)
        if not 0 < (due := await _due(connection, tree)) <= time.time():
            break
        await workflow_runs.terminate(logs.history, session, EXPIRED)
        plans = [await removal.plan(logs, member, is_expiry=True) for member in tree]
        if 0 < await _due(connection, tree) <= time.time() and (plans := await removal.hide(logs, plans)):
            await removing.finish(connection, plans)
            await removing.tidy(connection)
    for member in tree:
        await _resume_if_terminated(connection, member)
    return due


async def _expire_unsent(connection: Connection, expiry: Expiry) -> float:
    """Delete what was stored for a session that has never begun. Returns what `_expire` does."""
    logs, session = connection.logs, expiry.session
    if not expiry.is_unsent or (await logs.view(session)).exists:
        return 0
    if expiry.due > time.time() or await schedules.exists(connection, session):
        return max(expiry.due, time.time() + DAY_SECONDS)
    plan = await removal.plan(logs, session, is_expiry=True)
    if plan.run is None and await expiries.read(connection.store, session_key(session)) == expiry:
        await removing.finish(connection, await removal.hide(logs, [plan]))
    return 0


async def _due(connection: Connection, tree: Sequence[str]) -> float:
    """When the tree's root expires, counting inputs to any member. 0 if it is gone or does not expire.

    The store has the last input that a step took, even if the history is lost. History has those that no step took yet.
    """
    last_input = busy_until = after = 0.0
    for session in reversed(tree):
        expiry = await expiries.read(connection.store, session_key(session))
        view = await connection.logs.view(session, with_pending=True)
        state, setting = view.state, view.state.settings.after_inputs().expire_after
        last_input = max(last_input, view.last_input, expiry.last_input if expiry else 0)
        after = setting.total_seconds() if setting else 0
        if expiry and view.gap and not expiry.is_unsent:
            after = expiry.after
        if not view.exists:
            after = 0
        if state.busy and not is_at_rest(state) and await removing.is_open(connection, session):
            busy_until = max(busy_until, min(state.at + _WORK_SECONDS, time.time() + SWEEP_SECONDS))
    return max(last_input + after, busy_until) if after else 0


async def _resume_if_terminated(connection: Connection, session: str) -> None:
    """Start a new run if an expiry has terminated the last one, and has then found that the session is to stay."""
    latest = await connection.logs.history.describe(session)
    if latest and await _was_terminated_here(connection, latest) and (await connection.logs.view(session)).exists:
        queue = latest.task_queue
        with suppress(WorkflowAlreadyStartedError):
            await connection.temporal.start_workflow(
                WORKFLOW, id=session, task_queue=queue, task_timeout=task_timeout(queue), memo=memo_after(latest)
            )


async def _was_terminated_here(connection: Connection, run: WorkflowExecutionDescription) -> bool:
    if run.status != WorkflowExecutionStatus.TERMINATED:
        return False
    handle = connection.temporal.get_workflow_handle(run.id, run_id=run.run_id)
    history = await handle.fetch_history(event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT)
    return history.events[-1].workflow_execution_terminated_event_attributes.reason == EXPIRED
