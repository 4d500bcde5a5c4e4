"""Reads that `Client` does not offer: all sessions even if some are damaged, and the logs of a session tree."""

import asyncio

from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.client.reading.finding import MAX_PAGE
from dawam.client.reading.finding import MAX_SORTED as MAX_SORTED
from dawam.client.reading.finding import Order as Order
from dawam.session.errors import DawamError
from dawam.session.log.items import Item
from dawam.session.status import Status
from dawam.store.blobs.base import get_blob
from dawam.store.log.descendants import descendants


async def sessions_with_parents(
    connection: Connection, labels: dict[str, str]
) -> tuple[dict[str, str | None], list[DawamError]]:
    """The sessions with these labels, newest first, and an error for each session that could not be read.

    Each session maps to its parent, or to None if the parent is not in the list.
    """
    with connection.explaining():
        if not labels:
            return await connection.logs.sessions()
        parents = {one.session: one.parent async for one in Client(connection).find(labels=labels, descendants=True)}
    return _within(parents), []


async def first_matches(
    connection: Connection, labels: dict[str, str], order: Order, limit: int, *, failed: bool, descendants: bool
) -> tuple[dict[str, str | None], bool]:
    """The first sessions that match, each with its parent as above, and whether there were too many to sort.

    It stops reading once it has more than `limit`.
    """
    parents: dict[str, str | None] = {}
    token = None
    while True:
        page = await Client(connection).find_page(
            labels=labels, failed=failed or None, descendants=descendants, order=order, size=MAX_PAGE, page=token
        )
        parents |= {one.session: one.parent for one in page.summaries}
        if not (token := page.next) or sum(parent not in parents for parent in parents.values()) > limit:
            return _within(parents), page.is_partial


def _within(parents: dict[str, str | None]) -> dict[str, str | None]:
    return {session: parent if parent in parents else None for session, parent in parents.items()}


async def status_and_time(connection: Connection, session: str) -> tuple[Status, float]:
    """The time is that of the session's latest item, or 0 if it has none."""
    status, view = await asyncio.gather(Client(connection).status(session), connection.view(session))
    return status, view.state.at


async def logs_of_tree(connection: Connection, session: str) -> dict[str, list[Item]]:
    """Every item of the session and of each descendant, including the items of abandoned branches."""
    client = Client(connection)
    logs = {session: await client.log(session, abandoned=True)}
    with connection.explaining():
        for child in (await descendants(connection.logs, session)).sessions:
            logs[child] = await client.log(child, abandoned=True)
    return logs


async def read_blob(connection: Connection, key: str) -> bytes:
    return await get_blob(connection.store, key)
