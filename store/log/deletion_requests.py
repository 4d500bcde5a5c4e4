"""Deletion requests, which ask a host to delete what it holds of a removed session.

A request waits in the store, so it reaches whichever worker next runs on that host, on any queue. Listing the requests
is too expensive to repeat every second. So workers poll one version key for their host, and list its requests when that
changes. `activities/operations/cleanup.py` is the workers' side.
"""

import asyncio
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from dawam.session.record import Versioned
from dawam.session.text import digest
from dawam.store.blobs.base import BlobStore, session_key

_WAIT_SECONDS = 3
_POLL_SECONDS = 0.1


class Details(Versioned):
    """The rest of a request. It has a key of its own, since earlier releases read a request as a bare session id."""

    folders: frozenset[str] = frozenset()
    """The session's own folders."""
    at: float = 0
    """When the session was removed. A new one may have taken its id since."""


class _Awaited(Versioned):
    """Lets an erasure that is run again name the hosts that are still away."""

    host: str
    labels: frozenset[str]
    """Digests of the session's labels."""


async def add(
    store: BlobStore,
    host: str,
    session: str,
    folders: Iterable[str] = (),
    labels: Mapping[str, str] = {},
    at: float = 0,
) -> None:
    # The host may still have a request for an earlier session with the same id.
    old = await details(store, host, session)
    await store.put(_key("requests", host, session), Details(folders=old.folders.union(folders), at=at).to_json())
    if labels:
        earlier = await _awaited(store, key := _key("awaited", host, session))
        digests = _digests(labels).union(earlier.labels if earlier else ())
        await store.put(key, _Awaited(host=host, labels=digests).to_json())
    await store.put(_key("notices", host, session), session.encode())


async def details(store: BlobStore, host: str, session: str) -> Details:
    return Details.model_validate_json(await store.get(_key("requests", host, session)) or "{}")


async def delete(store: BlobStore, host: str, session: str) -> None:
    for folder in ("notices", "awaited", "requests"):
        await store.delete(_key(folder, host, session))


async def with_labels(store: BlobStore, labels: Mapping[str, str]) -> set[tuple[str, str]]:
    """The host and the session of each request that still waits, and whose session had these labels."""
    requests = set()
    for key in await store.keys("awaited"):
        found = await _awaited(store, key)
        if found is None or not _digests(labels) <= found.labels:
            continue
        if session := await store.get(key.replace("awaited", "notices", 1)):
            requests.add((found.host, session.decode()))
    return requests


async def give_up_on(store: BlobStore, host_key: str) -> None:
    """Stop naming the host whose id has this `session_key`. Its requests stay, in case it comes back after all."""
    for key in (*await store.keys(f"awaited/{host_key}"), f"stamps/{host_key}"):
        await store.delete(key)


async def sessions_for(store: BlobStore, host: str) -> list[str]:
    """The sessions that this host has been asked to delete."""
    requests = [await store.get(key) for key in await store.keys(f"notices/{_host_key(host)}")]
    return [request.decode() for request in requests if request]


async def version(store: BlobStore, host: str) -> bytes | None:
    return await store.get(_version_key(host))


async def notify_and_wait(
    store: BlobStore, hosts: Iterable[str], session: str, away: Collection[str] = ()
) -> list[str]:
    """Change the hosts' version keys, wait briefly, and return the hosts that have not handled their request yet.

    The hosts that are known to be `away` are not waited for.
    """

    async def still_pending(hosts: Iterable[str]) -> list[str]:
        return [host for host in hosts if await store.get(_key("notices", host, session))]

    pending = await still_pending(hosts)
    for host in pending:
        await store.put(_version_key(host), uuid.uuid4().hex.encode())
    with suppress(TimeoutError):
        async with asyncio.timeout(_WAIT_SECONDS):
            while any(host not in away for host in pending):
                await asyncio.sleep(_POLL_SECONDS)
                pending = await still_pending(pending)
    return pending


async def _awaited(store: BlobStore, key: str) -> _Awaited | None:
    data = await store.get(key)
    return _Awaited.model_validate_json(data) if data else None


def _digests(labels: Mapping[str, str]) -> frozenset[str]:
    return frozenset(digest(f"{key}\n{value}") for key, value in labels.items())


def _key(folder: str, host: str, session: str) -> str:
    return f"{folder}/{_host_key(host)}/{session_key(session)}"


def _version_key(host: str) -> str:
    return f"stamps/{_host_key(host)}"


def _host_key(host: str) -> str:
    """Hash a host's id for use in a key. The id may come from an imported log, so it can be any text."""
    return session_key(host)
