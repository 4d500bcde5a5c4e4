"""An attempt's side of the live channel: it sends its text and its error, and hears of watchers and of a cancel.

A cancel on the channel is only a hint. It comes from the Record activity, whose workflow task may yet fail, so the log
may still want the reply. The request therefore goes on, and asks Temporal by heartbeats, which come quickly at first
and then more slowly. If Temporal has cancelled the activity, the SDK cancels its task, which closes the connection.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from temporalio import activity

from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.store.live import keys
from dawam.store.live.channel import REFRESH_SECONDS, SHORTEST_LIFE, Channel, Reader, Write, Writer, until_multiple
from dawam.store.live.keys import Frame

from .attempt import Attempt

_JOIN_SECONDS = 0.03
"""A request that ends sooner never touches the channel."""
_LAST_READ_SECONDS = 0.03
_SHORTEST_HEARTBEAT = 0.05
_STOPPING_HEARTBEAT = 2
"""A stopping worker waits for its requests, so it must soon learn of any that was cancelled without a hint."""


class LiveRequest:
    def __init__(self, channel: Channel, attempt: Attempt) -> None:
        self.attempt = attempt
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._run = activity.info().workflow_run_id or ""
        self._beat: Callable[[], None] = lambda: None
        self._doubted_at: float | None = None
        self._joining: asyncio.TimerHandle | None = None
        self._entries: list[Reader | Writer] = []
        self._frames: Writer | None = None
        self._pieces_sent = self._length = 0
        self._last_frame_at = 0.0
        self._saw_cancel = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Heartbeat during the block. Afterwards only the error of an attempt that will be retried stays."""
        with heartbeating(self._heartbeat_interval, self.attempt.counts) as self._beat:
            if self.attempt.count > 1:
                self._beat()  # Save the count now. Otherwise this attempt would go uncounted if it were lost too.
            stopping = asyncio.create_task(self._ask_when_stopping())
            try:
                yield
            finally:
                stopping.cancel()
                self._leave()

    def begin(self, turn: int) -> None:
        self.attempt.turn = turn
        self._joining = self._loop.call_later(_JOIN_SECONDS, self._join)

    def needs_each_word(self) -> bool:
        """Whether the provider's stream should be read without pauses."""
        return self._frames is not None and self._frames.period is None and not self._channel.is_crowded

    def doubt(self) -> None:
        """Begin to ask Temporal whether the request is still wanted."""
        if self._doubted_at is None:
            self._doubted_at = time.monotonic()
            self._loop.call_later(_SHORTEST_HEARTBEAT, self._beat)

    def _heartbeat_interval(self) -> float:
        interval = slow_interval()
        if activity.is_worker_shutdown():
            interval = min(interval, _STOPPING_HEARTBEAT)
        if self._doubted_at is not None:
            interval = min(interval, max((time.monotonic() - self._doubted_at) / 2, _SHORTEST_HEARTBEAT))
        return interval

    async def _ask_when_stopping(self) -> None:
        await activity.wait_for_worker_shutdown()
        self._beat()

    def _join(self) -> None:
        run, turn, number = self._run, self.attempt.turn, self.attempt.number
        due = self._loop.time() + until_multiple(REFRESH_SECONDS, time.time())
        self._frames = Writer(keys.text(run, turn, number), keys.FRAME_LIFE, fill=self._add_frame, due=due)
        self._entries = [
            self._frames,
            Reader(keys.watched(run), self._on_watched, keys.MARK_SECONDS),
            Reader(keys.cancel(run, turn), self._on_cancel, keys.MARK_SECONDS),
        ]
        if number > 1:
            self._entries.append(Writer(keys.attempts(run, turn), keys.FRAME_LIFE, bytearray(keys.MARK * number)))
        for entry in self._entries:
            self._channel.add(entry)

    def _leave(self) -> None:
        if self._joining:
            self._joining.cancel()
        for entry in self._entries:
            self._channel.remove(entry)
        run, turn, number = self._run, self.attempt.turn, self.attempt.number
        if self._frames and self._frames.period is None:
            self._add_frame()
        frames, self._frames, self._entries = self._frames, None, []
        if retry_at := self.attempt.retry_at:
            frames = frames or Writer(keys.text(run, turn, number), keys.FRAME_LIFE)
            frames.life = retry_at - time.time() + SHORTEST_LIFE
            error = Frame(offset=self._length, error=self.attempt.error, retry_at=retry_at)
            frames.data += error.to_line(self._channel.keyring)
            self._channel.write_once(frames.next_write())
            # The mark must outlast the frames of an earlier attempt that died, or a watcher would take them as current.
            life = frames.life + keys.FRAME_LIFE
            self._channel.write_once(Write(keys.attempts(run, turn), 0, keys.MARK * number, life))
        elif frames and frames.period is None:
            # Watchers get the last words sooner from here than from the item, which takes a workflow task to record.
            frames.life = SHORTEST_LIFE
            self._channel.write_once(frames.next_write())
            self._loop.call_later(self._channel.interval + _LAST_READ_SECONDS, self._channel.delete, frames)
        elif frames:
            self._channel.delete(frames)

    def _add_frame(self) -> None:
        assert self._frames
        text, now = "".join(self.attempt.pieces[self._pieces_sent :]), time.monotonic()
        # A frame with no text tells watchers that the request is alive, so that they need not ask Temporal.
        if text or now - self._last_frame_at > REFRESH_SECONDS * 0.9:
            frame = Frame(offset=self._length, text=text or None, saw_cancel=self._saw_cancel or None)
            self._frames.data += frame.to_line(self._channel.keyring)
            self._pieces_sent, self._last_frame_at = len(self.attempt.pieces), now
            self._length += len(text)

    def _on_watched(self, mark: bytes) -> None:
        assert self._frames
        if mark and self._frames.period:
            self._channel.hurry(self._frames)
        self._frames.period = None if mark else REFRESH_SECONDS

    def _on_cancel(self, mark: bytes) -> None:
        assert self._frames
        if mark and not self._saw_cancel:
            # Record waits for this frame, to keep the text in the log.
            self._saw_cancel, self._last_frame_at = True, 0
            self._channel.hurry(self._frames)
            self.doubt()
