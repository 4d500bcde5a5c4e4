"""Heartbeats: by them Temporal notices a dead worker, and a worker hears of a cancellation."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from temporalio import activity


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
