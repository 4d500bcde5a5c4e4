"""Watching what a session does between items: the text that it streams, what its commands print, and what it waits for.

Text and output come from the live channel (store/live/). The log decides what is read there: only the turn in flight
and the running commands, in the run that the follower has reached. So nothing stale can be shown.

What a session waits for is known only to Temporal. A watcher asks only when it has heard nothing for a few seconds,
neither an item nor a frame of the turn in flight, and then less and less often.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.service import RPCError

from dawam.client.connection import Connection
from dawam.session.inputs.interim import is_at_rest
from dawam.session.log.items import Item
from dawam.store.live import Live, keys
from dawam.store.live.channel import Channel, Reader, Writer
from dawam.store.live.text import TurnText
from dawam.store.log.follower import Follower
from dawam.store.log.outages import OUTAGE
from dawam.workflows.payloads import Activity

from .waits import PATIENCE, waiting

_SHORTEST_LOOK_INTERVAL = 2
_LONGEST_LOOK_INTERVAL = 10
_LOOK_SPACING = 0.1
"""The least time between two looks of one connection's watchers."""
_UNHEARD_SECONDS = 2
"""A request that has run this long has sent a frame, unless its worker uses another channel."""
_OUTPUT_WAIT_SECONDS = 2
_NOTHING = Live()


async def with_live(
    connection: Connection, follower: Follower, *, forever: bool = False, rests: bool = False
) -> AsyncGenerator[list[Item] | Live, None]:
    """A follower's batches, and between them each change in what is live.

    With `rests`, the server is asked nothing while the session does nothing, so an outage then goes untold.
    """
    changed, live = asyncio.Event(), _NOTHING
    watcher = _Watcher(connection, follower, changed.set, rests=rests)

    def wake(_: object) -> None:
        changed.set()

    async with aclosing(follower.batches(forever=forever)) as batches:
        looking = asyncio.create_task(watcher.keep_looking())
        looking.add_done_callback(wake)
        pending = asyncio.ensure_future(anext(batches, None))
        pending.add_done_callback(wake)
        try:
            while True:
                changed.clear()
                # The follower's state is ahead of what was yielded only while a batch is ready, so that goes first.
                if pending.done():
                    if (batch := pending.result()) is None:
                        return
                    yield batch
                    pending = asyncio.ensure_future(anext(batches, None))
                    pending.add_done_callback(wake)
                elif looking.done():
                    looking.result()
                elif (now := watcher.current()) != live:
                    yield (live := now)
                else:
                    await changed.wait()
        finally:
            watcher.close()
            looking.cancel()
            pending.cancel()
            await asyncio.gather(looking, pending, return_exceptions=True)


async def latest_lines(channel: Channel, run: str, commands: Mapping[str, str]) -> dict[str, str]:
    """Watch for just long enough to hear each command's latest lines. `commands` has operation ids by call id."""
    has_all = asyncio.Event()

    def check() -> None:
        if len(outputs.lines) == len(commands):
            has_all.set()

    outputs, mark = _Outputs(channel, check), channel.add(keys.watching(run))
    try:
        outputs.follow(run, commands)
        with suppress(TimeoutError):
            await asyncio.wait_for(has_all.wait(), _OUTPUT_WAIT_SECONDS)
        return outputs.printed()
    finally:
        channel.remove(mark)
        outputs.follow(run, {})


class _Outputs:
    """The latest lines of running commands."""

    def __init__(self, channel: Channel, on_change: Callable[[], None]) -> None:
        self.lines: dict[str, str] = {}
        """By call id, for each command that has been heard of."""
        self._channel = channel
        self._on_change = on_change
        self._readers: dict[tuple[str, str], Reader] = {}
        """By call id and key."""

    def follow(self, run: str, commands: Mapping[str, str]) -> None:
        wanted = {(call_id, keys.output(run, operation)) for call_id, operation in commands.items()}
        for ended in self._readers.keys() - wanted:
            self._channel.remove(self._readers.pop(ended))
        for call_id, key in wanted - self._readers.keys():
            reader = Reader(key, partial(self._read, call_id), keys.MARK_SECONDS)
            self._readers[call_id, key] = self._channel.add(reader)
        self.lines = {call_id: self.lines[call_id] for call_id in commands if call_id in self.lines}

    def printed(self) -> dict[str, str]:
        return {call_id: text for call_id, text in self.lines.items() if text}

    def _read(self, call_id: str, data: bytes) -> None:
        frame = keys.read_frame(data.partition(b"\n")[0], self._channel.keyring) if data else None
        if frame and frame.text is not None and frame.text != self.lines.get(call_id):
            self.lines[call_id] = frame.text
            self._on_change()


class _Watcher:
    """Keeps the channel's readers in step with a follower, and puts together what they and Temporal say."""

    def __init__(self, connection: Connection, follower: Follower, wake: Callable[[], None], *, rests: bool) -> None:
        self._channel, self._history = connection.live, connection.logs.history
        self._follower = follower
        self._wake = wake
        self._rests = rests
        self._mark: Writer | None = None
        self._text: TurnText | None = None
        self._outputs = _Outputs(self._channel, wake)
        self._waiting = _NOTHING
        self._notice: str | None = None
        self._position: tuple[str | None, int, bool] | None = None
        self._moved_at = self._look_at = time.monotonic()
        follower.on_page = wake
        follower.task_delay = lambda: min(self._channel.interval / 2, 0.2)

    def current(self) -> Live:
        follower = self._follower
        if (position := (follower.run, follower.state.seq, follower.awaits_worker)) != self._position:
            self._moved_at = time.monotonic()
            # A watcher who has just come, or who is told to wait, should soon learn how things stand.
            is_settled = self._position is not None and not self._waiting.waiting_for
            self._look_at = self._moved_at + (PATIENCE if is_settled else 0)
            self._position = position
            self._follow()
        if self._hears_the_turn():
            self._notice = None
            if not follower.awaits_worker:
                self._waiting = _NOTHING
        live = self._text.live if self._text else _NOTHING
        if not (self._waiting.waiting_for or self._outputs.lines or self._notice):
            return live
        return live.model_copy(
            update={
                "waiting_for": self._waiting.waiting_for,
                "unserved_queue": self._waiting.unserved_queue,
                "output": self._outputs.printed() or None,
                "notice": self._notice,
            }
        )

    def close(self) -> None:
        self._follower.on_page = self._follower.task_delay = None
        self._channel.remove(self._mark)
        self._outputs.follow("", {})
        if self._text:
            self._text.close()

    async def keep_looking(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not self._should_look():
                continue
            # Under load many sessions are slow at once, and their watchers must not add to that load.
            turn_at = max(self._history.next_look_at, time.monotonic())
            self._history.next_look_at = turn_at + _LOOK_SPACING
            await asyncio.sleep(turn_at - time.monotonic())
            if not self._should_look():
                continue
            quiet = time.monotonic() - self._moved_at
            self._look_at = time.monotonic() + min(max(quiet / 3, _SHORTEST_LOOK_INTERVAL), _LONGEST_LOOK_INTERVAL)
            self._waiting = await self._look()
            self._wake()

    def _should_look(self) -> bool:
        is_resting = self._rests and self._does_nothing() and not self._waiting.waiting_for
        is_working = self._hears_the_turn() and not self._follower.awaits_worker
        return not (is_resting or is_working) and time.monotonic() >= self._look_at

    def _follow(self) -> None:
        run, state = self._follower.run, self._follower.state
        if run is None:
            return
        if self._mark and (self._does_nothing() or self._mark.key != keys.watched(run)):
            self._channel.remove(self._mark)
            self._mark = None
        if not (self._mark or self._does_nothing()):
            self._mark = self._channel.add(keys.watching(run))
        turn = state.turns.current.number if state.turns.current else None
        if self._text and (self._text.run, self._text.turn) != (run, turn):
            self._text.close()
            self._text = self._notice = None
        if turn is not None and not self._text:
            self._text = TurnText(self._channel, run, turn, self._wake)
        self._outputs.follow(run, state.calls.running_commands)

    def _does_nothing(self) -> bool:
        state = self._follower.state
        return (state.idle or is_at_rest(state)) and not (state.calls.running_commands or self._follower.awaits_worker)

    def _hears_the_turn(self) -> bool:
        return self._text is not None and time.monotonic() - self._text.heard_at < PATIENCE

    async def _look(self) -> Live:
        try:
            async with asyncio.timeout(PATIENCE):
                latest = await self._history.describe(self._follower.session)
        except (RPCError, TimeoutError) as error:
            if isinstance(error, RPCError) and error.status not in OUTAGE:
                raise
            return Live(waiting_for="the Temporal server, which does not answer")
        if latest is None or latest.close_time:
            return _NOTHING
        if self._text and _has_long_request(latest.raw_description):
            self._notice = self._why_unheard(self._text)
        return await waiting(latest.raw_description, self._history, self._follower.trouble)

    def _why_unheard(self, text: TurnText) -> str | None:
        if self._channel.problem:
            return f"There is no live text, since {self._channel.problem}"
        if text.live.turn is not None:
            return None  # The worker was heard before, so it has stalled or died, and Temporal will try again.
        if self._channel.backend.is_local:
            return (
                "No live text comes from this session's worker. If that has another machine or DAWAM_HOME, "
                "set DAWAM_LIVE to the same Valkey or Redis there and here"
            )
        return "No live text comes from this session's worker. Check that it has the same DAWAM_LIVE and keys"


def _has_long_request(described: DescribeWorkflowExecutionResponse) -> bool:
    return any(
        pending.activity_type.name == Activity.ASK
        and pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        and pending.last_started_time.ToMilliseconds() / 1000 < time.time() - _UNHEARD_SECONDS
        for pending in described.pending_activities
    )
