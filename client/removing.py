"""Removing a session with its descendants, once all of them are closed. `store/log/removal.py` deletes each one."""

import asyncio
from collections.abc import Sequence

from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.session.errors import BlobError, StoreUnavailableError, UnknownSessionError, UsageError
from dawam.store.log import deletion_requests, removal
from dawam.store.log.descendants import descendants, parent_of
from dawam.store.log.removal import was_cut_off

from . import schedules, sending
from .connection import Connection
from .presence import host_id

_POLLS = 100
_POLL_SECONDS = 0.05


async def remove(connection: Connection, session: str) -> list[str]:
    """Delete a closed session and its descendants, and return the hosts that have not deleted their part yet."""
    tree = await members(connection, session)
    await _prepare(connection, tree)
    config, hosts = connection.config, {}
    # Children go before their parent, whose log lets a removal that was cut off find the rest.
    for member in reversed(tree):
        hosts[member] = await removal.remove(connection.logs, member)
        if (claims := config.folder() / "operations").exists():
            await ClaimCleanup(connection.logs, host_id(config), claims).clear(member)
    behind = await asyncio.gather(*(deletion_requests.ring(connection.store, hosts[one], one) for one in tree))
    return sorted(set[str]().union(*behind))


async def members(connection: Connection, session: str) -> list[str]:
    """The session and its descendants, each after its parent. Those that an earlier removal left half done count."""
    logs = connection.logs
    with connection.explaining():
        if not await _is_there(connection, session):
            raise UnknownSessionError(session)
        found = await descendants(logs, session)
        return [session, *found.sessions, *[child for child in found.absent if await was_cut_off(logs, child)]]


async def is_open(connection: Connection, session: str) -> bool:
    latest = await sending.latest_run(connection, session)
    return bool(latest and not latest.close_time)


async def require_closed_parent(connection: Connection, session: str) -> None:
    """An open parent's history may refer to payloads in its child's folder, and could not be replayed without them."""
    with connection.explaining():
        parent = await parent_of(connection.logs, session)
        # A user's own workflow may start a session as its child, and is no parent in this sense.
        is_session = parent and await connection.logs.segments.head(parent)
    if parent and is_session and await is_open(connection, parent):
        raise UsageError(
            f"{session!r} is a child of the open session {parent!r}, which may still need it. Stop that session first, "
            "or remove it with all its descendants"
        )


async def first_open(connection: Connection, members: Sequence[str]) -> str | None:
    """Name the first member that is open, for an error."""
    session, *below = members
    if await is_open(connection, session):
        return f"the session {session!r}"
    for member in below:
        if await is_open(connection, member) and not await _closes_by_itself(connection, member):
            return f"the descendant {member!r} of {session!r}"
    return None


async def _prepare(connection: Connection, members: Sequence[str]) -> None:
    """Refuse unless all can be removed. Then delete their schedules, since a firing would start a session again."""
    await require_closed_parent(connection, members[0])
    if not (still_open := await first_open(connection, members)):
        for member in members:
            await schedules.discard_if_closed(connection, member)
        # A firing may have come in between.
        still_open = await first_open(connection, members)
    if still_open:
        raise UsageError(f"{still_open} is open. Stop it first")


async def _is_there(connection: Connection, session: str) -> bool:
    try:
        return (await sending.locate(connection, session)).exists or await was_cut_off(connection.logs, session)
    except StoreUnavailableError:
        raise
    except BlobError:
        return True  # It is damaged, and can be removed all the same.


async def _closes_by_itself(connection: Connection, child: str) -> bool:
    """A child tells its parent that it has closed, and only then seals its log. So its parent's run may end first."""
    with connection.explaining():
        has_closed = (await connection.logs.view(child)).state.closed
    for _ in range(_POLLS if has_closed else 0):
        await asyncio.sleep(_POLL_SECONDS)
        if not await is_open(connection, child):
            return True
    return False
