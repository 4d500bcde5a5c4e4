"""Heartbeats: by them Temporal notices a dead worker, and a worker hears of a cancellation."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..workflows.payloads import HANDOVER


def handover() -> ApplicationError:
    """The error with which this worker leaves an activity to the next."""
    return ApplicationError("left to another worker", type=HANDOVER, category=ApplicationErrorCategory.BENIGN)


@contextmanager
def heartbeating(
    interval: Callable[[], float] = lambda: 1, details: Callable[[], object] | None = None
) -> Iterator[None]:
    """Heartbeat in the background. An activity that ends within the first interval sends none."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat(*([details()] if details else []))
        timer = loop.call_later(interval(), beat)

    timer = loop.call_later(interval(), beat)
    try:
        yield
    finally:
        timer.cancel()
