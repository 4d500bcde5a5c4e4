"""Working out whether an activity was already waiting when this worker started."""

import time
from datetime import UTC, datetime, timedelta


class StartTime:
    """When this worker started, by the server's clock.

    The worker's clock gives the first estimate, but the two clocks may differ. Each activity gives two bounds that
    correct it. The worker started no later than the activity did, and no earlier than that time minus the worker's
    present age. The lower bound alone is not enough: it is too early by however long a busy worker took to begin the
    activity.
    """

    def __init__(self) -> None:
        self._estimate = datetime.now(UTC)
        self._monotonic = time.monotonic()

    def found_waiting(self, scheduled: datetime, started: datetime) -> bool:
        """Whether an activity was scheduled before this worker started. Both times are by the server's clock."""
        age = timedelta(seconds=time.monotonic() - self._monotonic)
        self._estimate = min(max(self._estimate, started - age), started)
        return scheduled < self._estimate
