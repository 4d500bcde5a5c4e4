"""Removing a session with its descendants. `remove`, an erasure and an expiry differ only in how they come to that.

`store/log/removal.py` has the steps, and says why they are safe against crashes and against inputs that come meanwhile.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.service import RPCError

from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.activities.operations.last_seen import LastSeen
from dawam.session.errors import BlobError, StoreUnavailableError, UnknownSessionError, UsageError
from dawam.store.blobs.base import backtest_folder
from dawam.store.blobs.codec import payload_folder
from dawam.store.log import deletion_requests, removal, workflow_runs
from dawam.store.log.descendants import descendants, parent_of
from dawam.store.log.removal import Plan, is_half_removed

from . import schedules, sending
from .connection import Connection, home_of
from .presence import describe_queue, host_id

_POLLS = 100
_POLL_SECONDS = 0.05
_STOP_SECONDS = 10
_ATTEMPTS = 5


async def remove(connection: Connection, session: str, *, force: bool = False) -> list[str]:
    """Delete a session and its descendants, and return the hosts that have not deleted their part yet.

    They must all be closed, unless `force` is given.
    """
    with connection.explaining():
        if not await _exists(connection, session):
            raise UnknownSessionError(session)
        _, hosts = await remove_tree(connection, session, force=force)
        await tidy(connection)
    return sorted(hosts)


async def remove_tree(
    connection: Connection, session: str, labels: Mapping[str, str] = {}, *, force: bool
) -> tuple[list[str], set[str]]:
    """Returns the sessions that were removed, and the hosts that have not deleted their part yet."""
    logs = connection.logs
    # An earlier removal may have been cut off. A new session may have taken the id since, and then goes too.
    earlier = await removal.unfinished(logs, session)
    hosts = await finish(connection, earlier)
    if earlier and not await _exists(connection, session):
        return [one.session for one in earlier], hosts
    for _ in range(_ATTEMPTS):
        await require_closed_parent(connection, session)
        tree = await (_stop_tree if force else _require_closed)(connection, session)
        if plans := await removal.hide(logs, [await removal.plan(logs, member, labels) for member in tree]):
            return tree, hosts | await finish(connection, plans)
    raise UsageError(f"inputs keep resuming the session {session!r}. Stop whatever sends them first")


async def finish(connection: Connection, plans: Sequence[Plan]) -> set[str]:
    """Delete what these plans name, and return the hosts that have not deleted their part yet."""
    # Hosts go first, since work that they have not cancelled yet could still write to the store.
    for one in reversed(plans):
        await schedules.discard(connection, one.session, made_before=one.at)
        await removal.ask_hosts(connection.logs, one)
    own_host, awaited = _own_host(connection), {}
    for one in reversed(plans):
        is_clear = await _clear_this_machine(connection, own_host, one.session)
        awaited[one.session] = one.hosts - {own_host} if is_clear else one.hosts
        _delete_live_text(connection, one)
    last_seen = LastSeen(connection.store, own_host)
    away = [host for host in set[str]().union(*awaited.values()) if (await last_seen.status(host)).is_away]
    waits = [deletion_requests.notify_and_wait(connection.store, hosts, one, away) for one, hosts in awaited.items()]
    pending = set[str]().union(*await asyncio.gather(*waits))
    for host in pending:
        await last_seen.status(host, was_missed=True)  # So that the next removal does not wait for it.
    for one in reversed(plans):
        await removal.finish(connection.logs, one)
    return pending


async def hosts_with(connection: Connection, labels: Mapping[str, str]) -> set[str]:
    """The hosts that have yet to delete their part of a session that had these labels. This machine does so now."""
    own_host, hosts = _own_host(connection), set()
    for host, session in await deletion_requests.with_labels(connection.store, labels):
        if host != own_host or not await _clear_this_machine(connection, host, session):
            hosts.add(host)
    return hosts


async def tidy(connection: Connection) -> None:
    """Delete some of what earlier removals had to leave."""
    await removal.drop_empty_heads(connection.logs)
    await LastSeen(connection.store, _own_host(connection)).forget_gone_hosts()


async def members(connection: Connection, session: str) -> list[str]:
    """List the session and its descendants, each after its parent. Half-removed descendants are included."""
    with connection.explaining():
        if not await _exists(connection, session):
            raise UnknownSessionError(session)
        return await _tree(connection, session)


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


async def _tree(connection: Connection, session: str) -> list[str]:
    logs = connection.logs
    found = await descendants(logs, session)
    return [session, *found.sessions, *[child for child in found.absent if await is_half_removed(logs, child)]]


async def _require_closed(connection: Connection, session: str) -> list[str]:
    """Return the tree, or raise if any of it is open. Its schedules go, since they would start it again."""
    tree = await _tree(connection, session)
    if not (still_open := await first_open(connection, tree)):
        for member in tree:
            await schedules.discard_if_closed(connection, member)
        # A schedule may have fired and resumed a session in the meantime.
        still_open = await first_open(connection, tree)
    if still_open:
        raise UsageError(f"{still_open} is open. Stop it first")
    return tree


async def _stop_tree(connection: Connection, session: str) -> list[str]:
    """Stop the session and its descendants, delete their schedules, and return the tree."""
    stopped: set[str] = set()
    # A session may start more children until it has stopped, so the tree is read again.
    while not stopped.issuperset(tree := await _tree(connection, session)):
        for member in [one for one in tree if one not in stopped]:
            await schedules.discard(connection, member)
            await _stop(connection, member)
            stopped.add(member)
    return tree


async def _stop(connection: Connection, session: str) -> None:
    """Let a worker stop the session, so that it cancels its work and answers whoever waits. Failing that, terminate."""
    latest = await sending.latest_run(connection, session)
    if latest is None or latest.close_time:
        return
    if (await describe_queue(connection, latest.task_queue, TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW)).workers:
        run = connection.temporal.get_workflow_handle(session, run_id=latest.run_id)
        with suppress(RPCError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await run.cancel()
                while not (await run.describe()).close_time:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
    await workflow_runs.terminate(connection.logs.history, session, "the session is being removed")


def _own_host(connection: Connection) -> str:
    """The id of this machine as a host, or nothing if no worker has ever run here."""
    return host_id(connection.config) if (home_of(connection.config) / "operations").exists() else ""


async def _clear_this_machine(connection: Connection, host: str, session: str) -> bool:
    """This machine may have no worker to act on a request. Returns False if something cannot be deleted yet.

    Only this result tells whether the machine is clear. A request in the store may be that of another removal of the
    same session, which is about to act on it.
    """
    with suppress(OSError):
        return await ClaimCleanup(connection.logs, host, home_of(connection.config) / "operations").clear(session)
    return False


def _delete_live_text(connection: Connection, one: Plan) -> None:
    """A worker that was killed leaves live text behind, until some process next uses the channel."""
    with suppress(OSError):
        for path in (home_of(connection.config) / "live").glob(f"{one.run}.*"):
            path.unlink(missing_ok=True)


async def _exists(connection: Connection, session: str) -> bool:
    """Whether there is anything to remove. A session that is not here may have uploads, or a backtest's replies."""
    logs = connection.logs
    try:
        if (await sending.locate(connection, session)).exists or await is_half_removed(logs, session):
            return True
        has_blobs = [await connection.store.keys(folder(session)) for folder in (payload_folder, backtest_folder)]
        return bool(any(has_blobs) or await removal.unfinished(logs, session))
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
