"""Following a session's log as it grows. `follow` ends when the session closes, and `watch` goes on for ever.

An open session is followed by long polls. Temporal has none for a workflow that is yet to start, so a session that is
closed or absent is looked at less and less often. An input that this connection delivers ends that wait at once.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from dawam.client.connection import Connection
from dawam.session.errors import DawamError
from dawam.session.log.items import Item
from dawam.store.live import HALTED as HALTED
from dawam.store.live import Live, with_live
from dawam.store.log.follower import Follower, HaltedError
from dawam.store.log.outages import PAUSE, suppress_outage

LONGEST_PAUSE = 10.0


async def follow(connection: Connection, session: str, after: int, *, live: bool) -> AsyncGenerator[Item | Live, None]:
    logs, view = connection.logs, await connection.existing_view(session)
    follower = Follower(logs, session, view)
    for item in await logs.read(view, after):
        yield item
    updates = with_live(follower, logs.history, connection.config.stream_interval) if live else follower.batches()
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
        # Taken before the log is read, so that whatever begins after that read differs from it.
        mark = await _mark(connection, session)
        view = await logs.view(session)
        items = await logs.read(view, last.seq - 1 if last else after)
        if last and (not items or items.pop(0) != last):
            raise DawamError(f"the session {session!r} was removed, or its log was rewritten")
        last = items[-1] if items else last
        if items or is_first:
            yield items
        is_first, items = False, []
        meanwhile = Live()
        if view.exists:
            follower, interval = Follower(logs, session, view), connection.config.stream_interval
            try:
                async with aclosing(with_live(follower, logs.history, interval, rests=True)) as updates:
                    async for update in updates:
                        if isinstance(update, Live):
                            yield update
                        elif update[-1].seq > after:
                            last = update[-1]
                            yield [item for item in update if item.seq > after]
            except HaltedError:
                meanwhile = Live() if follower.state.idle else HALTED
            yield meanwhile
        await _changed(connection, session, mark, delivered)
        if meanwhile == HALTED:
            yield Live()


async def _mark(connection: Connection, session: str) -> str | bool:
    """The latest run, or else whether there is a log without one, as a fork or an import has."""
    if latest := await connection.logs.history.describe(session):
        return latest.run_id
    head = await connection.logs.segments.head(session)
    return bool(head and not head.is_empty)


async def _changed(connection: Connection, session: str, mark: str | bool, delivered: asyncio.Event) -> None:
    began = time.monotonic()
    while True:
        delivered.clear()
        with suppress_outage():
            if await _mark(connection, session) != mark:
                return
        with suppress(TimeoutError):
            async with asyncio.timeout(min(PAUSE + (time.monotonic() - began) / 4, LONGEST_PAUSE)):
                await delivered.wait()
