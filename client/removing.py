"""Removing a session with its descendants, once all of them are closed. `store/log/removal.py` deletes each one."""

import asyncio
from collections.abc import Sequence

from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.session.errors import BlobError, StoreUnavailableError, UnknownSessionError, UsageError
from dawam.store.log import deletion_requests, removal
from dawam.store.log.descendants import descendants, parent_of
from dawam.store.log.removal import is_half_removed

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
    # Remove children first. If this is interrupted, a retry needs the parent's log to find the remaining ones.
    for member in reversed(tree):
        hosts[member] = await removal.remove(connection.logs, member)
        if (claims := config.folder() / "operations").exists():
            await ClaimCleanup(connection.logs, host_id(config), claims).clear(member)
    waits = [deletion_requests.notify_and_wait(connection.store, hosts[member], member) for member in tree]
    pending_hosts = await asyncio.gather(*waits)
    return sorted(set[str]().union(*pending_hosts))


async def members(connection: Connection, session: str) -> list[str]:
    """List the session and its descendants, each after its parent. Half-removed descendants are included."""
    logs = connection.logs
    with connection.explaining():
        if not await _exists(connection, session):
            raise UnknownSessionError(session)
        found = await descendants(logs, session)
        return [session, *found.sessions, *[child for child in found.absent if await is_half_removed(logs, child)]]


async def is_open(connection: Connection, session: str) -> bool:
    latest = await sending.latest_run(connection, session)
    return bool(latest and not latest.close_time)


async def require_closed_parent(connection: Connection, session: str) -> None:
    """Raise UsageError if the session's parent is open.

    The parent's history may refer to payloads in the child's folder, and could not be replayed without them.
    """
    with connection.explaining():
        parent = await parent_of(connection.logs, session)
        # An application's workflow may also start a session as its child, but only a parent session matters here.
        is_session = parent and await connection.logs.segments.head(parent)
    if parent and is_session and await is_open(connection, parent):
        raise UsageError(
            f"{session!r} is a child of the open session {parent!r}, which may still need it. Stop that session first, "
            "or remove it with all its descendants"
        )


async def first_open(connection: Connection, members: Sequence[str]) -> str | None:
    """Describe the first member that is open, for an error message. Returns None if all are closed."""
    session, *others = members
    if await is_open(connection, session):
        return f"the session {session!r}"
    for member in others:
        if await is_open(connection, member) and not await _closes_by_itself(connection, member):
            return f"the descendant {member!r} of {session!r}"
    return None


async def _prepare(connection: Connection, members: Sequence[str]) -> None:
    """Raise unless all members can be removed. Then delete their schedules, which would otherwise start them again."""
    await require_closed_parent(connection, members[0])
    if not (still_open := await first_open(connection, members)):
        for member in members:
            await schedules.discard_if_closed(connection, member)
        # A schedule may have fired and resumed a session in the meantime.
        still_open = await first_open(connection, members)
    if still_open:
        raise UsageError(f"{still_open} is open. Stop it first")


async def _exists(connection: Connection, session: str) -> bool:
    try:
        return (await sending.locate(connection, session)).exists or await is_half_removed(connection.logs, session)
    except StoreUnavailableError:
        raise
    except BlobError:
        return True  # A damaged session can still be removed.


async def _closes_by_itself(connection: Connection, child: str) -> bool:
    """If the child's log says that it has closed, wait briefly for its run to end, and return whether it did.

    A child reports to its parent before it seals its log, so the parent's run may end first.
    """
    with connection.explaining():
        has_closed = (await connection.logs.view(child)).state.closed
    if not has_closed:
        return False
    for _ in range(_POLLS):
        await asyncio.sleep(_POLL_SECONDS)
        if not await is_open(connection, child):
            return True
    return False
