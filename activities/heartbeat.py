"""Activity heartbeats, which let Temporal notice a dead worker and let an activity learn that it was cancelled."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from dawam.workflows.payloads import HANDOVER

_SLACK = 9
"""How many seconds a worker can stall, at any moment, without its activities timing out."""


def handover() -> ApplicationError:
    """The error that an activity raises so that Temporal gives it to another worker."""
    return ApplicationError("left to another worker", type=HANDOVER, category=ApplicationErrorCategory.BENIGN)


def slow_interval() -> float:
    """The longest safe time between this activity's heartbeats.

    It depends on the activity's own timeout, which is only 4 s if the first release scheduled the activity.
    """
    timeout = activity.info().heartbeat_timeout
    assert timeout
    return max(timeout.total_seconds() / 4, timeout.total_seconds() - _SLACK)


@contextmanager
def heartbeating(
    interval: Callable[[], float] = lambda: 1, details: Callable[[], object] | None = None
) -> Iterator[Callable[[], None]]:
    """Heartbeat in the background, and yield a function that sends a heartbeat at once.

    An activity that ends within the first interval sends no heartbeat.
    """
    loop, context = asyncio.get_running_loop(), copy_context()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        if timer.cancelled():
            return
        timer.cancel()
        activity.heartbeat(*([details()] if details else []))
        timer = loop.call_later(interval(), beat)

    timer = loop.call_later(interval(), beat)
    try:
        yield lambda: context.copy().run(beat)
    finally:
        timer.cancel()
