"""One attempt at a request to the model, and the decision to retry it.

Each attempt is one execution of the Ask activity, so Temporal does the waiting between attempts, and any worker can
make the next one. An attempt learns of the earlier ones only from the last heartbeat's details, which are `Counts`.

An attempt that brings no reply ends in one of three ways:

- It fails: the provider gives a transient error. It is retried with backoff until the session's `retry_for` is used up.
  A failure is also "broken" if the response had begun.
- It is lost: its worker dies or stalls. Nothing reports that, so lost attempts are those that were sent and did not
  fail. The turn is given up after `MOST_LOST` of them.
- It is not sent, because Temporal or the store is unavailable, or because a worker of an earlier release cannot read
  the activity. That is retried without limit, and is not counted.

Lost and broken attempts are together called "cut off". The provider may bill them, so budgets count them.
"""

import logging
import random
import time
from contextlib import suppress
from datetime import timedelta

from pydantic import ConfigDict
from temporalio import activity
from temporalio.api.failure.v1 import Failure
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from dawam.session.record import Record
from dawam.session.text import clean, one_line

MOST_LOST = 5
"""How many attempts at one turn may be lost with their worker."""
PROVIDER_ERROR = "ProviderError"
"""The type of the error that asks Temporal to retry a failed attempt."""
_DESCRIBE_TIMEOUT = timedelta(seconds=3)


class Counts(Record):
    """The heartbeat details of a request. Workers of release c5df38a read them too, and reject any new field."""

    # That release also wrote the reply's text here.
    model_config = ConfigDict(extra="ignore")

    turn: int = 0
    attempt: int = 0
    """Temporal's number. Nothing here reads it, but that release requires it."""
    error: str | None = None
    """Why the attempt failed, if another will follow."""
    sent: int = 1
    """How many attempts may have reached the provider."""
    failures: int = 0
    failing_since: float | None = None
    broken: int | None = None
    """How many of the failures came after the response had begun."""


async def earlier_counts() -> Counts:
    """What is known of the attempts before the current activity's."""
    info = activity.info()
    if info.heartbeat_details:
        return Counts.model_validate(info.heartbeat_details[0])
    if info.attempt == 1:
        return Counts(sent=0)
    # A first attempt that is lost has seldom sent a heartbeat, so a retry with no details counts one attempt, unless
    # Temporal shows that the last one never began.
    with suppress(RPCError):
        workflow = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        for pending in (await workflow.describe(rpc_timeout=_DESCRIBE_TIMEOUT)).raw_description.pending_activities:
            if pending.activity_id == info.activity_id and _never_began(pending.last_failure):
                return Counts(sent=0)
    return Counts(sent=1)


def _never_began(failure: Failure) -> bool:
    """Whether the SDK failed an attempt because its worker lacks the activity, or could not decode the argument.

    For the second it raises an error of no type, from the decoder's. Ask itself raises no such error.
    """
    if not failure.HasField("application_failure_info"):
        return False
    kind = failure.application_failure_info.type
    return kind == "NotFoundError" or (not kind and failure.HasField("cause"))


class Attempt:
    def __init__(self, earlier: Counts, *, skip_retries: bool) -> None:
        self.skip_retries = skip_retries
        self.turn = earlier.turn
        self.number = activity.info().attempt
        self.count = earlier.sent + 1
        """How many attempts were sent, including this one. Temporal's number also counts handovers between workers."""
        self.error = earlier.error
        """Why the latest attempt that has ended failed."""
        self.retry_at: float | None = None
        """When the next attempt is due, once this one has failed."""
        self.pieces: list[str] = []
        self.discarded = 0
        """How many whole replies the hook `around_request` got in this attempt, and did not return."""
        self._failures = earlier.failures
        # The time that this attempt waited for a worker, as under `max_requests`, does not use up `retry_for`.
        info = activity.info()
        queued = max((info.started_time - info.current_attempt_scheduled_time).total_seconds(), 0)
        self._failing_since = earlier.failing_since and earlier.failing_since + queued
        self._broken = earlier.broken or 0

    @property
    def lost(self) -> int:
        return self.count - 1 - self._failures

    @property
    def cut_off(self) -> int:
        """How many attempts brought no reply, but may have been billed."""
        return self.lost + self._broken + self.discarded

    @property
    def text(self) -> str:
        """All that the model has written in this attempt."""
        return "".join(self.pieces)

    def mark_broken(self) -> None:
        self._broken += 1

    def mark_not_sent(self) -> None:
        self.count -= 1
        activity.heartbeat(self.counts())

    def add_text(self, piece: str) -> None:
        self.pieces.append(clean(piece))

    def counts(self) -> Counts:
        return Counts(
            turn=self.turn,
            attempt=self.number,
            error=self.error if self.retry_at else None,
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
        delay = max(backoff(self._failures, elapsed) if retry_after is None else retry_after, 0.1)
        if elapsed + delay > retry_for:
            return
        self._failures += 1
        self.error, self.retry_at = message, now + delay
        activity.heartbeat(self.counts())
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


def backoff(failures: int, elapsed: float) -> float:
    """Seconds to wait, with jitter. The wait doubles up to a tenth of the outage so far, between 8 s and 60 s."""
    ceiling = max(8, min(elapsed / 10, 60))
    return min(0.5 * 2.0 ** min(failures, 10), ceiling) * random.uniform(0.75, 1)
