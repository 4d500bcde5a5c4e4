"""Working through many sessions, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def for_each(things: Iterable[T], act: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Only `at_once` tasks exist, however many things there are. The first error cancels the rest, and is raised."""
    waiting = iter(things)

    async def work() -> None:
        for thing in waiting:
            await act(thing)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(work())
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
