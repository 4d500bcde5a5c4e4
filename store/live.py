"""What a session is doing between items: the text that it streams, what its commands print, and what it waits for.

Heartbeats carry this, and describing the workflow reads it, so none of it enters history. A request heartbeats fast
only while it is asked to: see `activities/bell.py`.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Literal

from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.service import RPCError

from dawam.session.inputs.interim import is_at_rest
from dawam.session.log.items import Item
from dawam.session.record import Record
from dawam.session.state import State
from dawam.workflows.payloads import HANDOVER, WATCH_SECONDS, WORKER_DIED, Activity, LatestLines, Progress

from .log.follower import Follower
from .log.history import History
from .log.outages import OUTAGE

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
    has_gap: Literal[True] | None = None
    """Dots stand in the text for a part that this follower missed."""
    error: str | None = None
    """Why the provider failed the last attempt."""
    retry_at: float | None = None
    waiting_for: str | None = None
    """What the session cannot go on without."""
    unserved_queue: str | None = None
    """The session's queue, if what it waits for is any worker on that."""
    output: dict[str, str] | None = None
    """The latest lines of each running command, by its call's id."""


HALTED = Live(waiting_for="a new input, since its workflow failed or was terminated")


class _Watch:
    """Asks for live text: for each attempt, since it may run on another worker, and again before the time is up."""

    def __init__(self, history: History, session: str) -> None:
        self._history = history
        self._session = session
        self._asked: set[tuple[str, int]] = set()
        self._asked_at = 0.0
        self._asking: asyncio.Task[None] | None = None

    def keep_up(self, activities: list[PendingActivityInfo]) -> None:
        started = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        attempts = {(one.activity_id, one.attempt) for one in activities if one.state == started}
        is_due = not attempts <= self._asked or time.monotonic() - self._asked_at > WATCH_SECONDS * 2 / 3
        if is_due and attempts:
            self.end()
            self._asked, self._asked_at = attempts, time.monotonic()
            self._asking = asyncio.create_task(self._history.watch(self._session))

    def end(self) -> None:
        if self._asking:
            self._asking.cancel()


async def with_live(
    follower: Follower, history: History, interval: float, *, forever: bool = False, rests: bool = False
) -> AsyncGenerator[list[Item] | Live, None]:
    """A follower's batches, and between them each change in what is live.

    With `rests`, the server is asked nothing while the session does nothing, so an outage then goes untold.
    """
    live, watch = Live(), _Watch(history, follower.session)
    async with aclosing(follower.batches(forever=forever)) as batches:
        pending = asyncio.ensure_future(anext(batches, None))
        try:
            while True:
                await asyncio.wait([pending], timeout=interval if follower.state.turns.current else _QUIET_INTERVAL)
                if pending.done():
                    if (batch := pending.result()) is None:
                        return
                    yield batch
                    pending = asyncio.ensure_future(anext(batches, None))
                elif rests and live == Live() and _does_nothing(follower):
                    continue
                elif (now := await _look(follower, history, live, watch)) != live and not pending.done():
                    yield (live := now)
        finally:
            watch.end()
            pending.cancel()
            await asyncio.gather(pending, return_exceptions=True)


def _does_nothing(follower: Follower) -> bool:
    state = follower.state
    return (state.idle or is_at_rest(state)) and not (state.calls.running_commands or follower.awaits_worker)


async def _look(follower: Follower, history: History, last: Live, watch: _Watch) -> Live:
    try:
        async with history.looks, asyncio.timeout(_PATIENCE):
            latest = await history.describe(follower.session)
    except (RPCError, TimeoutError) as error:
        if isinstance(error, RPCError) and error.status not in OUTAGE:
            raise
        return Live(waiting_for="the Temporal server, which does not answer")
    if latest is None or latest.close_time:
        return Live()
    described, turn = latest.raw_description, follower.state.turns.current
    live = await _waiting(described, history, follower.trouble)
    requests = _pending(described, Activity.ASK) if turn else []
    watch.keep_up(requests + (_pending(described, Activity.OPERATE) if follower.state.calls.running_commands else []))
    if turn and (progress := await progress_of(described, history, turn.number)):
        live = _extend(last, progress, live)
    return live.model_copy(update={"output": await latest_lines(described, history, follower.state) or None})


def _pending(described: DescribeWorkflowExecutionResponse, name: str) -> list[PendingActivityInfo]:
    return [one for one in described.pending_activities if one.activity_type.name == name]


async def progress_of(described: DescribeWorkflowExecutionResponse, history: History, turn: int) -> Progress | None:
    """How a turn's request stood at its last heartbeat."""
    for pending in _pending(described, Activity.ASK):
        if pending.heartbeat_details.payloads:
            progress: Progress = await history.decode(pending.heartbeat_details.payloads, Progress)
            if progress.turn == turn:
                return progress
    return None


async def latest_lines(described: DescribeWorkflowExecutionResponse, history: History, state: State) -> dict[str, str]:
    """What each running command had printed last as of its heartbeat, by its call's id."""
    calls, found = {operation: call_id for call_id, operation in state.calls.running_commands.items()}, {}
    for pending in _pending(described, Activity.OPERATE):
        if pending.heartbeat_details.payloads:
            lines: LatestLines = await history.decode(pending.heartbeat_details.payloads, LatestLines)
            if lines.text and lines.operation in calls:
                found[calls[lines.operation]] = lines.text
    return found


async def fresh_lines(history: History, session: str, state: State) -> dict[str, str]:
    """`latest_lines`, once the hosts have had the time to send them."""
    if not state.calls.running_commands:
        return {}
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            await history.watch(session)
    await asyncio.sleep(_QUIET_INTERVAL)
    latest = await history.describe(session)
    return await latest_lines(latest.raw_description, history, state) if latest else {}


def _extend(last: Live, progress: Progress, waiting: Live) -> Live:
    """A heartbeat holds only the end of a long text. A follower that came late has dots for what it missed."""
    known = last.text if (last.turn, last.attempt) == (progress.turn, progress.attempt) else ""
    keeps_gap = bool(known and progress.offset and last.has_gap)
    return Live(
        turn=progress.turn,
        attempt=progress.attempt,
        text=known[: progress.offset].ljust(progress.offset, "·") + progress.text,
        has_gap=keeps_gap or len(known) < progress.offset or None,
        error=progress.error,
        retry_at=progress.retry_at,
        waiting_for=waiting.waiting_for,
        unserved_queue=waiting.unserved_queue,
    )


async def awaited(described: DescribeWorkflowExecutionResponse, history: History, trouble: str | None) -> str | None:
    """What an open workflow has been waiting for, if it is more than its own work."""
    return (await _waiting(described, history, trouble)).waiting_for


async def _waiting(described: DescribeWorkflowExecutionResponse, history: History, trouble: str | None) -> Live:
    queue, task = described.execution_config.task_queue.name, described.pending_workflow_task
    long_ago = time.time() - _PATIENCE
    unserved = Live(waiting_for=f"a worker on the queue {queue}", unserved_queue=queue)
    if task.attempt > 1 and trouble:
        return Live(waiting_for=f"a worker on the queue {queue} that can run it. The last one said: {trouble}")
    if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED and (
        task.scheduled_time.ToSeconds() < long_ago
    ):
        return unserved
    for pending in described.pending_activities:
        name, failure = pending.activity_type.name, pending.last_failure
        if failure.application_failure_info.type not in ("", HANDOVER, WORKER_DIED, "ProviderError"):
            return Live(waiting_for=f"{name} to succeed. It failed with: {await history.message(failure)}")
        due = max(pending.scheduled_time.ToSeconds(), pending.next_attempt_schedule_time.ToSeconds())
        if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED and due < long_ago:
            shared, at, host = (pending.activity_options.task_queue.name or queue).rpartition("@")
            if at and name in (Activity.OPERATE, Activity.INSPECT):
                return Live(waiting_for=f"the worker of the host {host} on the queue {shared}")
            target = shared + at + host
            return unserved if target == queue else Live(waiting_for=f"an operations worker on the queue {target}")
    return Live()
