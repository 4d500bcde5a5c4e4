"""Reading the text of a turn from the live channel, always that of its latest attempt."""

import math
import time
from collections.abc import Callable

from . import Live, keys
from .channel import Channel, Reader


class TurnText:
    """Follows one turn until it is closed, and calls `on_frames` whenever frames have arrived."""

    def __init__(self, channel: Channel, run: str, turn: int, on_frames: Callable[[], None]) -> None:
        self.run, self.turn = run, turn
        self.live = Live()
        """The fields that are about the turn."""
        self.heard_at = -math.inf
        """When a frame last arrived, by the monotonic clock. An attempt that is alive sends one every second."""
        self.saw_cancel = False
        self._channel = channel
        self._on_frames = on_frames
        self._attempt = 0
        self._frames: Reader | None = None
        self._attempts = channel.add(Reader(keys.attempts(run, turn), self._count_attempts, keys.MARK_SECONDS))

    def close(self) -> None:
        self._channel.remove(self._attempts)
        self._channel.remove(self._frames)

    def _count_attempts(self, marks: bytes) -> None:
        # The first attempt writes no mark, since most turns have only that one.
        if (latest := max(len(marks), 1)) > self._attempt:
            self._attempt = latest
            self._channel.remove(self._frames)
            self._frames = self._channel.add(Reader(keys.text(self.run, self.turn, latest), self._read, None))

    def _read(self, data: bytes) -> None:
        if not data:
            return
        assert self._frames
        *lines, unfinished = data.split(b"\n")
        self._frames.offset += len(data) - len(unfinished)
        known = self.live if self.live.attempt == self._attempt else Live()
        pieces, length, has_gap, last = [known.text], len(known.text), known.has_gap, None
        for line in lines:
            frame = keys.read_frame(line, self._channel.keyring)
            # No text has more characters than its frames have bytes.
            if frame is None or frame.offset is None or not length <= frame.offset <= self._frames.offset:
                continue
            if frame.offset > length:
                pieces.append("·" * (frame.offset - length))
                has_gap = True
            pieces.append(frame.text or "")
            length, last = frame.offset + len(pieces[-1]), frame
            self.saw_cancel |= bool(frame.saw_cancel)
        if last is None:
            return
        if last.error:
            self.live = Live(turn=self.turn, attempt=self._attempt, error=last.error, retry_at=last.retry_at)
        else:
            self.live = Live(turn=self.turn, attempt=self._attempt, text="".join(pieces), has_gap=has_gap)
        self.heard_at = time.monotonic()
        self._on_frames()
