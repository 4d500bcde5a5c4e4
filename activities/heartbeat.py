"""Heartbeats: by them Temporal notices a dead worker, and a worker hears of a cancellation."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from dawam.workflows.payloads import HANDOVER

_SLACK = 9
"""The seconds for which a worker can be held up, at any moment, without being taken for dead."""


def handover() -> ApplicationError:
    """The error with which this worker leaves an activity to the next."""
    return ApplicationError("left to another worker", type=HANDOVER, category=ApplicationErrorCategory.BENIGN)


def slow_interval() -> float:
    """The longest safe time between this activity's heartbeats. One that the first release scheduled has 4 s."""
    timeout = activity.info().heartbeat_timeout
    assert timeout
    return max(timeout.total_seconds() / 4, timeout.total_seconds() - _SLACK)


@contextmanager
def heartbeating(
    interval: Callable[[], float] = lambda: 1, details: Callable[[], object] | None = None
) -> Iterator[Callable[[], None]]:
    """Heartbeat in the background, and give a function that does so at once.

    An activity that ends within the first interval sends none.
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
