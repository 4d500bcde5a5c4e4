"""Tells whether an activity was already waiting when this worker started."""

import time
from datetime import UTC, datetime, timedelta


class StartTime:
    """When this worker started, by the server's clock.

    Our own clock gives the first estimate. The two clocks may differ, so each activity narrows it: the worker started
    no later than the server gave it that activity, and no more than the worker's present age before that. The lower
    limit alone would not do, since it is too early by however long a busy worker took to begin the activity.
    """

    def __init__(self) -> None:
        self._estimate = datetime.now(UTC)
        self._monotonic = time.monotonic()

    def found_waiting(self, scheduled: datetime, started: datetime) -> bool:
        """Whether the activity with these two times of the server's was scheduled before this worker started."""
        age = timedelta(seconds=time.monotonic() - self._monotonic)
        self._estimate = min(max(self._estimate, started - age), started)
        return scheduled < self._estimate
