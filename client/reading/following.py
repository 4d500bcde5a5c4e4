"""Following a session's log as it grows. `follow` ends when the session closes, and `watch` never ends.

An open session is followed by long polls. Temporal has no long poll for a workflow that has not started, so a closed or
absent session is polled at growing intervals. An input that this connection delivers ends that wait at once.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from dawam.client.connection import Connection
from dawam.session.errors import DawamError
from dawam.session.log.items import Item
from dawam.store.live import HALTED as HALTED
from dawam.store.live import Live
from dawam.store.log.follower import Follower, HaltedError
from dawam.store.log.outages import PAUSE, suppress_outage

from .live import with_live

LONGEST_PAUSE = 10.0


async def follow(connection: Connection, session: str, after: int, *, live: bool) -> AsyncGenerator[Item | Live, None]:
    logs, view = connection.logs, await connection.existing_view(session)
    follower = Follower(logs, session, view)
    for item in await logs.read(view, after):
        yield item
    updates = with_live(connection, follower) if live else follower.batches()
    async with aclosing(updates):
        async for update in updates:
            if isinstance(update, Live):
                yield update
                continue
            for item in update:
                if item.seq > after:
                    yield item


async def watch(connection: Connection, session: str, after: int) -> AsyncGenerator[list[Item] | Live, None]:
    logs, delivered = connection.logs, connection.deliveries(session)
    last: Item | None = None
    is_first = True
    while True:
        # Read this before the log, so that any run which begins after the log was read is noticed as a change.
        start = await _latest_start(connection, session)
        view = await logs.view(session)
        # The last item that was yielded is read again, to check that this is still the same log.
        items = await logs.read(view, last.seq - 1 if last else after)
        if last and (not items or items.pop(0) != last):
            raise DawamError(f"the session {session!r} was removed, or its log was rewritten")
        if items:
            last = items[-1]
        if items or is_first:
            yield items
        is_first, items = False, []
        while_closed = Live()
        if view.exists:
            follower = Follower(logs, session, view)
            try:
                async with aclosing(with_live(connection, follower, rests=True)) as updates:
                    async for update in updates:
                        if isinstance(update, Live):
                            yield update
                        elif update[-1].seq > after:
                            last = update[-1]
                            yield [item for item in update if item.seq > after]
            except HaltedError:
                while_closed = Live() if follower.state.idle else HALTED
            yield while_closed
        await _wait_for_new_start(connection, session, start, delivered)
        if while_closed == HALTED:
            yield Live()


async def _latest_start(connection: Connection, session: str) -> str | bool:
    """A value that changes when the session starts or resumes.

    It is the latest run's id. With no run, it is whether the session has a log, as a new fork or import does.
    """
    if latest := await connection.logs.history.describe(session):
        return latest.run_id
    head = await connection.logs.segments.head(session)
    return bool(head and not head.is_empty)


async def _wait_for_new_start(
    connection: Connection, session: str, start: str | bool, delivered: asyncio.Event
) -> None:
    began = time.monotonic()
    while True:
        delivered.clear()
        with suppress_outage():
            if await _latest_start(connection, session) != start:
                return
        with suppress(TimeoutError):
            async with asyncio.timeout(min(PAUSE + (time.monotonic() - began) / 4, LONGEST_PAUSE)):
                await delivered.wait()
