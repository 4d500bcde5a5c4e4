"""Removing one session from the store and from Temporal. The cost does not grow with the number of other sessions.

The hard part is knowing which blobs may go, since a fork shares blobs with its parent. A session writes blobs only to
its own folder. A fork or an import that needs blobs in another folder registers as a user of that folder, with a key
under `users/`. So only a folder's owner and its users have to be checked. The first release kept all blobs in one
folder and registered no users, so for those blobs every session is checked.

A removal can be interrupted, and Temporal deletes runs in the background. So the head is replaced with an empty one,
which hides the session and its runs, before any segment is deleted. The empty head is deleted last, once the runs are
gone. If they are not gone yet, a key under `heads/removed/` marks the removal as finished, and a later removal deletes
the head. An empty head without that key means that the removal was interrupted, and can be run again.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from dawam.session.errors import BlobError, DawamError, StoreUnavailableError, UnknownSessionError
from dawam.session.log.items import Configured, Forked, Item, OperationChanged, Translated
from dawam.session.state import State
from dawam.store.blobs.base import blob_folder, claim_folder, outcome_folder, owner_of, session_key
from dawam.store.blobs.codec import payload_folder
from dawam.workflows.payloads import RunStart

from . import deletion_requests, settings_and_spend
from .reader import Logs
from .segments import REMOVED_HEADS, Head, child_key, images_of

_EMPTY_HEADS_PER_REMOVAL = 10


async def register_user(logs: Logs, session: str, segment: str | None) -> None:
    """Register the session as a user of the folders that this chain has blobs in, so that removals keep those blobs."""
    for key in _user_keys(session, await logs.segments.blobs(segment)):
        await logs.segments.store.put(key, b"")


async def remove(logs: Logs, session: str) -> list[str]:
    """Delete a session's histories, and each of its blobs that no other session needs.

    Returns the hosts that were given a deletion request.
    """
    store = logs.segments.store
    blobs, hosts = set(await store.keys(blob_folder(session))), set[str]()
    is_undamaged = await _collect_blobs_and_hosts(logs, session, blobs, hosts)
    try:
        spared = await _needed_by_others(logs, session, blobs)
    except StoreUnavailableError:
        raise
    except DawamError as error:
        if is_undamaged:
            raise DawamError(f"nothing was removed, since another session may need its blobs: {error}") from None
        # This session is damaged too, so remove it and keep its blobs. A refusal would leave two damaged sessions
        # blocking each other.
        spared = blobs
    await _drop_empty_heads(logs)
    await store.delete(child_key(session))
    await settings_and_spend.delete(store, session)
    await store.delete(_finished_key(session))  # An earlier session of this id may have left one.
    await logs.segments.write_head(await logs.fresh_head(session, RunStart(state=State())))
    for host in hosts:
        await deletion_requests.add(store, host, session)
    # Check again now that this session is hidden. Otherwise two that are removed at once could each keep a blob for the
    # other.
    with suppress(DawamError):
        spared = await _needed_by_others(logs, session, spared)
    folders = payload_folder(session), outcome_folder(session), claim_folder(session)
    unshared = [key for folder in folders for key in await store.keys(folder)]
    for key in [*(blobs - spared), *unshared, *_user_keys(session, blobs)]:
        await store.delete(key)
    # Temporal deletes in the background. While any run remains, the empty head hides it.
    if await logs.history.delete(session):
        await logs.segments.delete_head(session)
    else:
        await store.put(_finished_key(session), b"")
    return sorted(hosts)


async def is_half_removed(logs: Logs, session: str) -> bool:
    """Whether a removal has hidden the session but has not finished. Calling `remove` again finishes it."""
    head = await logs.segments.head(session)
    if head is None or not head.is_empty:
        return False
    if await logs.segments.store.get(_finished_key(session)) is not None:
        return False
    return not (await logs.view(session)).exists


def _finished_key(session: str) -> str:
    return f"{REMOVED_HEADS}/{session_key(session)}"


async def _collect_blobs_and_hosts(logs: Logs, session: str, blobs: set[str], hosts: set[str]) -> bool:
    """Add the session's blobs and hosts to the two sets. Returns False if damage may have hidden some of them."""
    view = None
    try:
        view = await logs.view(session)
        if not (view.exists or await is_half_removed(logs, session)):
            raise UnknownSessionError(session)
        blobs.update(images_of(view.items))
        async for key, segment, _ in logs.segments.chain(view.segment):
            blobs.update((key, *segment.blobs))
        hosts.update(_hosts_of(await logs.read(view)))
    except StoreUnavailableError:
        raise
    except BlobError:
        if view and view.state.host:
            hosts.add(view.state.host)
        return False
    return True


def _hosts_of(items: Iterable[Item]) -> set[str]:
    """The hosts that may hold claims of this session, leaving out those of a session that it was forked from."""
    hosts, has_operations = set[str](), False
    for item in items:
        match item:
            case Forked(parent=str()):
                hosts, has_operations = set(), False
            case Configured(host=host) | OperationChanged(host=str(host)):
                hosts.add(host)
            case Translated(operations=operations) if operations:
                has_operations = True
    return hosts if has_operations else set()


async def _needed_by_others(logs: Logs, session: str, blobs: set[str]) -> set[str]:
    by_owner: dict[str | None, set[str]] = defaultdict(set)
    for key in blobs:
        by_owner[owner_of(key)].add(key)
    for owner, unneeded in by_owner.items():
        async for other in _possible_users(logs, owner):
            if other != session_key(session) and (head := await logs.segments.head_at(other)):
                unneeded -= await _blobs_of(logs, head)
            if not unneeded:
                break
    return blobs.difference(*by_owner.values())


async def _possible_users(logs: Logs, owner: str | None) -> AsyncIterator[str]:
    """Yield the key of each session that may need blobs in the owner's folder.

    The owner comes first, since it usually needs every blob that its forks do, which ends the search.
    """
    if owner:
        yield owner
    for key in await logs.segments.store.keys(f"users/{owner}" if owner else "heads"):
        yield key.rpartition("/")[2]


async def _blobs_of(logs: Logs, head: Head) -> set[str]:
    if head.sealed:
        return await logs.segments.blobs(head.run_start.segment)
    view = await logs.view(head.session)
    return await logs.segments.blobs(view.segment) | set(images_of(view.items))


def _user_keys(session: str, blobs: Iterable[str]) -> list[str]:
    user = session_key(session)
    return [f"users/{owner}/{user}" for owner in set(map(owner_of, blobs)) - {None, user}]


async def _drop_empty_heads(logs: Logs) -> None:
    """Delete the empty heads of a few earlier removals, if Temporal has deleted their runs by now."""
    for key in (await logs.segments.store.keys(REMOVED_HEADS))[:_EMPTY_HEADS_PER_REMOVAL]:
        with suppress(DawamError):
            head = await logs.segments.head_at(key.rpartition("/")[2])
            if head and head.is_empty:
                if await logs.history.has_runs(head.session):
                    continue
                await logs.segments.delete_head(head.session)
            await logs.segments.store.delete(key)
