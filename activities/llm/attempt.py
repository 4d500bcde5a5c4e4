"""One try at a turn. Its heartbeats carry the text so far to followers, and the tries so far to the next one."""

import random
import time
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from dawam.session.text import clean
from dawam.workflows.payloads import Progress

MOST_LOST = 5
"""Attempts at one turn that may die or stall with their worker. Each may have been paid for."""
_LIVE_TEXT = 12_000


class Attempt:
    def __init__(self, *, is_hasty: bool) -> None:
        self.is_hasty = is_hasty
        info = activity.info()
        earlier = Progress.model_validate(info.heartbeat_details[0]) if info.heartbeat_details else None
        self.turn = earlier.turn if earlier else 0
        self._number = info.attempt
        self._failures = earlier.failures if earlier else 0
        # A first attempt that was lost has seldom sent a heartbeat.
        self.count = 1 + (earlier.sent if earlier else info.attempt > 1)
        """Of this attempt and those before it. Temporal's own number also counts handovers."""
        self._failing_since = earlier.failing_since if earlier else None
        self.error = earlier.error if earlier else None
        """Why the last one failed."""
        self._broken = (earlier and earlier.broken) or 0
        self._pieces: list[str] = []
        self._text, self._offset = "", 0

    @property
    def lost(self) -> int:
        return self.count - 1 - self._failures

    @property
    def cut_off(self) -> int:
        """How many attempts have ended after they may have begun to cost money."""
        return self.lost + self._broken

    @property
    def text(self) -> str:
        """All that the model has written in this attempt."""
        return clean("".join(self._pieces))

    def broke_off(self) -> None:
        self._broken += 1

    def was_not_sent(self) -> None:
        """The server or the store is away, which is waited out however long it takes."""
        self.count -= 1
        activity.heartbeat(self.progress())

    def add_text(self, piece: str) -> None:
        self._pieces.append(piece)
        self._text += piece
        if len(self._text) > _LIVE_TEXT:
            self._offset += len(self._text) - _LIVE_TEXT // 2
            self._text = self._text[-_LIVE_TEXT // 2 :]

    def progress(self) -> Progress:
        return Progress(
            turn=self.turn,
            attempt=self._number,
            text=clean(self._text),
            offset=self._offset,
            sent=self.count,
            failures=self._failures,
            failing_since=self._failing_since,
            broken=self._broken or None,
        )

    def retry(self, message: str, retry_after: float | None, retry_for: float) -> None:
        """Have Temporal try again, unless that would pass the budget.

        The budget is kept here and not as a timeout, which would also count long replies and time with no worker.
        """
        now = time.time()
        self._failing_since = self._failing_since or now
        elapsed = now - self._failing_since
        backoff = min(0.5 * 2 ** min(self._failures, 10), max(8, min(elapsed / 10, 60))) * random.uniform(0.75, 1)
        delay = max(backoff if retry_after is None else retry_after, 0.1)
        if elapsed + delay <= retry_for:
            self._failures, self._text, self._offset = self._failures + 1, "", 0
            self._pieces.clear()
            activity.heartbeat(self.progress().model_copy(update={"error": message, "retry_at": now + delay}))
            raise ApplicationError(message, type="ProviderError", next_retry_delay=timedelta(seconds=delay)) from None
