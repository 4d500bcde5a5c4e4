"""One attempt at a request to the model, and the decision to retry it.

Each attempt is one execution of the Ask activity, so Temporal does the waiting between attempts, and any worker can
make the next one. An attempt learns of the earlier ones only from the last heartbeat's details, a `Progress`. The same
details carry the reply's latest text to anyone who is watching the session.

An attempt that brings no reply ends in one of three ways:

- It fails: the provider gives a transient error. It is retried with backoff until the session's `retry_for` is used up.
  A failure is also "broken" if the response had begun.
- It is lost: its worker dies or stalls. Nothing reports that, so lost attempts are those that were sent and did not
  fail. The turn is given up after `MOST_LOST` of them.
- It is not sent, because Temporal or the store is unavailable. That is retried without limit, and is not counted.

Lost and broken attempts are together called "cut off". The provider may bill them, so budgets count them.
"""

import logging
import random
import time
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from dawam.session.text import clean, one_line
from dawam.workflows.payloads import Progress

MOST_LOST = 5
"""How many attempts at one turn may be lost with their worker."""
PROVIDER_ERROR = "ProviderError"
"""The type of the error that asks Temporal to retry a failed attempt."""
_LIVE_TEXT = 12_000
"""The most characters of the reply that a heartbeat carries."""


class Attempt:
    def __init__(self, *, skip_retries: bool) -> None:
        self.skip_retries = skip_retries
        info = activity.info()
        if info.heartbeat_details:
            earlier = Progress.model_validate(info.heartbeat_details[0])
        else:
            # A first attempt that is lost has seldom sent a heartbeat, so a retry with no details counts one attempt.
            earlier = Progress(turn=0, attempt=0, sent=1 if info.attempt > 1 else 0)
        self.turn = earlier.turn
        self.count = earlier.sent + 1
        """How many attempts were sent, including this one. Temporal's number also counts handovers between workers."""
        self.error = earlier.error
        """Why the previous attempt failed."""
        self._number = info.attempt
        self._failures = earlier.failures
        self._failing_since = earlier.failing_since
        self._broken = earlier.broken or 0
        self._pieces: list[str] = []
        self._text, self._offset = "", 0

    @property
    def lost(self) -> int:
        return self.count - 1 - self._failures

    @property
    def cut_off(self) -> int:
        """How many attempts brought no reply, but may have been billed."""
        return self.lost + self._broken

    @property
    def text(self) -> str:
        """All that the model has written in this attempt."""
        return clean("".join(self._pieces))

    def mark_broken(self) -> None:
        self._broken += 1

    def mark_not_sent(self) -> None:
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

    def raise_to_retry(self, message: str, retry_after: float | None, retry_for: float) -> None:
        """Raise the error that makes Temporal try again. Return if the wait would go beyond `retry_for` seconds.

        That limit is not an activity timeout, because a timeout would also count long replies and time with no worker.
        """
        now = time.time()
        self._failing_since = self._failing_since or now
        elapsed = now - self._failing_since
        delay = max(_backoff(self._failures, elapsed) if retry_after is None else retry_after, 0.1)
        if elapsed + delay > retry_for:
            return
        self._failures += 1
        self._text, self._offset = "", 0
        self._pieces.clear()
        activity.heartbeat(self.progress().model_copy(update={"error": message, "retry_at": now + delay}))
        raise ApplicationError(message, type=PROVIDER_ERROR, next_retry_delay=timedelta(seconds=delay)) from None


def _shorten_retry(record: logging.LogRecord) -> bool:
    """Temporal logs every failed activity with a traceback, which looks like a crash. A retry needs only one line."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, ApplicationError) and error.type == PROVIDER_ERROR and error.next_retry_delay:
        record.msg = "%s. Retrying in %.1fs"
        record.args = one_line(error.message, 400), error.next_retry_delay.total_seconds()
        record.exc_info, record.error = None, str(error)
    return True


activity.logger.base_logger.addFilter(_shorten_retry)


def _backoff(failures: int, elapsed: float) -> float:
    """Seconds to wait, with jitter. The wait doubles up to a tenth of the outage so far, between 8 s and 60 s."""
    ceiling = max(8, min(elapsed / 10, 60))
    return min(0.5 * 2.0 ** min(failures, 10), ceiling) * random.uniform(0.75, 1)
