"""Warning about an async tool that blocks the worker's event loop, and so every session of that worker."""

import asyncio
import logging
import time
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

_NOTICEABLE_SECONDS = 1.0
_PAUSE_SECONDS = 0.5
"""A tool that has blocked the loop then pauses this long, since a heartbeat needs several iterations of the loop."""

T = TypeVar("T")

logger = logging.getLogger("dawam")


@types.coroutine
def timed(name: str, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await the coroutine, and log a warning whenever it runs for a long time between two awaits."""
    thrown: BaseException | None = None
    while True:
        began = time.monotonic()
        try:
            awaited = coroutine.throw(thrown) if thrown else coroutine.send(None)
        except StopIteration as end:
            value: T = end.value
            return value
        finally:
            if (seconds := time.monotonic() - began) >= _NOTICEABLE_SECONDS:
                logger.warning(
                    "the tool %s blocked this worker for %.1f s, and all its sessions waited. Await what is slow, or "
                    "make the tool a plain `def`, which gets a thread",
                    *(name, seconds),
                )
        try:
            thrown = None
            yield awaited
            if seconds >= _NOTICEABLE_SECONDS:
                yield from asyncio.sleep(_PAUSE_SECONDS).__await__()
        except BaseException as error:
            thrown = error
