"""Serving a session from this process whenever nothing else does. The package's docstring says who comes first.

A process serves the session while it holds the session's lock file. The kernel frees a lock when its holder dies, so a
process that stands by takes over within one `POLL_SECONDS`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from dawam.client import sending
from dawam.client.connection import Connection, ServerError, home_of
from dawam.client.presence import is_polled
from dawam.store.blobs.room import with_room
from dawam.store.locks import is_locked, locked_if_free
from dawam.worker import Worker
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

from .hosting import local_file
from .workers import ControlOnlyWorker

POLL_SECONDS = 0.5


def is_own_queue(session: str, queue: str) -> bool:
    """Whether this is the queue that a command made for the session, on which no `dawam worker` is expected."""
    return queue == sending.own_queue(session)


async def is_served(connection: Connection, session: str, queue: str) -> bool:
    return _is_locked(connection, session) or await _is_served_by_queue_or_ancestor(connection, session, queue)


@asynccontextmanager
async def serving_locally(
    connection: Connection, session: str, queue: str, make_worker: Callable[[], Worker]
) -> AsyncIterator[asyncio.Event]:
    """Serve the session from the moment that nothing else does. The event is set once this process serves it."""
    serving, tried = asyncio.Event(), asyncio.Event()

    async def serve_if_free() -> None:
        if await _is_served_by_queue_or_ancestor(connection, session, queue):
            return
        with locked_if_free(local_file(connection.config, session, "lock")) as held:
            if held:
                async with make_worker():
                    serving.set()
                    tried.set()
                    await asyncio.Event().wait()

    async def stand_by() -> None:
        while True:
            with suppress(ServerError):
                await with_room(home_of(connection.config), serve_if_free)
            tried.set()
            await asyncio.sleep(POLL_SECONDS)

    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(stand_by())
            await tried.wait()
            yield serving
            task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


@asynccontextmanager
async def serving_controls(connection: Connection, session: str) -> AsyncIterator[asyncio.Event]:
    """Run a control-only worker if the session has no other, so that a control takes effect."""
    queue = (await sending.locate(connection, session)).queue or DEFAULT_TASK_QUEUE
    async with serving_locally(
        connection, session, queue, partial(ControlOnlyWorker, connection, session, queue)
    ) as serving:
        yield serving


def _is_locked(connection: Connection, session: str) -> bool:
    return is_locked(local_file(connection.config, session, "lock"))


async def _is_served_by_queue_or_ancestor(connection: Connection, session: str, queue: str) -> bool:
    """Whether the session is served by its queue's workers, or by the local worker of an ancestor."""
    if await is_polled(connection, queue):
        return True
    return any(_is_locked(connection, ancestor) for ancestor in await connection.ancestors(session))
