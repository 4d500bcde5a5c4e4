"""What a session is doing between items: the text that it streams, and what it waits for.

Heartbeats carry this, and describing the workflow reads it, so none of it enters history.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.service import RPCError

from ..session.items import Item
from ..session.record import Record
from ..workflows.payloads import HANDOVER, Activity, Progress
from .follower import OUTAGE, Follower
from .history import History

_PATIENCE = 3
"""Seconds that a task may lie in a queue before that is worth telling."""
_QUIET_INTERVAL = 1.0


class Live(Record):
    """Replaces the one before it. An item that ends the turn replaces its text."""

    kind: Literal["live"] = "live"
    turn: int | None = None
    attempt: int | None = None
    text: str = ""
    """All the text of this attempt so far."""
    error: str | None = None
    """Why the provider failed the last attempt."""
    retry_at: float | None = None
    waiting_for: str | None = None
    """What the session cannot go on without."""


async def with_live(
    follower: Follower, history: History, interval: float, *, forever: bool = False
) -> AsyncGenerator[list[Item] | Live, None]:
    """A follower's batches, and between them each change in what is live."""
    live = Live()
    async with aclosing(follower.batches(forever=forever)) as batches:
        pending = asyncio.ensure_future(anext(batches, None))
        try:
            while True:
                await asyncio.wait([pending], timeout=interval if follower.state.turn else _QUIET_INTERVAL)
                if pending.done():
                    if (batch := pending.result()) is None:
                        return
                    yield batch
                    pending = asyncio.ensure_future(anext(batches, None))
                elif (now := await _look(follower, history, live)) != live and not pending.done():
                    yield (live := now)
        finally:
            pending.cancel()
            await asyncio.gather(pending, return_exceptions=True)


async def _look(follower: Follower, history: History, last: Live) -> Live:
    try:
        async with asyncio.timeout(_PATIENCE):
            latest = await history.describe(follower.session)
    except (RPCError, TimeoutError) as error:
        if isinstance(error, RPCError) and error.status not in OUTAGE:
            raise
        return Live(waiting_for="the Temporal server, which does not answer")
    if latest is None or latest.close_time:
        return Live()
    described, turn = latest.raw_description, follower.state.turn
    waiting_for = await awaited(described, history, follower.trouble)
    for pending in described.pending_activities:
        if turn and pending.activity_type.name == Activity.ASK and pending.heartbeat_details.payloads:
            progress: Progress = await history.decode(pending.heartbeat_details.payloads, Progress)
            if progress.turn == turn.number:
                return _extend(last, progress, waiting_for)
    return Live(waiting_for=waiting_for)


def _extend(last: Live, progress: Progress, waiting_for: str | None) -> Live:
    """A heartbeat holds only the end of a long text. A follower that came late has dots for what it missed."""
    known = last.text if (last.turn, last.attempt) == (progress.turn, progress.attempt) else ""
    return Live(
        turn=progress.turn,
        attempt=progress.attempt,
        text=known[: progress.offset].ljust(progress.offset, "·") + progress.text,
        error=progress.error,
        retry_at=progress.retry_at,
        waiting_for=waiting_for,
    )


async def awaited(described: DescribeWorkflowExecutionResponse, history: History, trouble: str | None) -> str | None:
    """What an open workflow has been waiting for, if it is more than its own work."""
    queue, task = described.execution_config.task_queue.name, described.pending_workflow_task
    long_ago = time.time() - _PATIENCE
    if task.attempt > 1 and trouble:
        return f"a worker on the queue {queue} that can run it. The last one said: {trouble}"
    if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED and (
        task.scheduled_time.ToSeconds() < long_ago
    ):
        return f"a worker on the queue {queue}"
    for pending in described.pending_activities:
        name, failure = pending.activity_type.name, pending.last_failure
        if failure.application_failure_info.type not in ("", HANDOVER, "ProviderError"):
            return f"{name} to succeed. It failed with: {await history.message(failure)}"
        due = max(pending.scheduled_time.ToSeconds(), pending.next_attempt_schedule_time.ToSeconds())
        if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED and due < long_ago:
            shared, at, host = (pending.activity_options.task_queue.name or queue).rpartition("@")
            if at and name in (Activity.OPERATE, Activity.SURVEY):
                return f"the worker of the host {host} on the queue {shared}"
            target = shared + at + host
            return f"{'a' if target == queue else 'an operations'} worker on the queue {target}"
    return None
