"""Deletion requests, which ask a host to delete what it holds of a removed session.

A request waits in the store, so it reaches whichever worker next runs on that host, on any queue. Listing the requests
is too expensive to repeat every second. So workers poll one version key for their host, and list its requests when that
changes. `activities/operations/cleanup.py` is the workers' side.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from dawam.store.blobs.base import BlobStore, session_key

_WAIT_SECONDS = 3
_POLL_SECONDS = 0.1


async def add(store: BlobStore, host: str, session: str) -> None:
    await store.put(_request_key(host, session), session.encode())


async def delete(store: BlobStore, host: str, session: str) -> None:
    await store.delete(_request_key(host, session))


async def sessions_for(store: BlobStore, host: str) -> list[str]:
    """The sessions that this host has been asked to delete."""
    requests = [await store.get(key) for key in await store.keys(f"notices/{_host_key(host)}")]
    return [request.decode() for request in requests if request]


async def version(store: BlobStore, host: str) -> bytes | None:
    return await store.get(_version_key(host))


async def notify_and_wait(store: BlobStore, hosts: Sequence[str], session: str) -> list[str]:
    """Change the hosts' version keys, wait briefly, and return the hosts that have not handled their request yet."""

    async def still_pending(hosts: Sequence[str]) -> list[str]:
        return [host for host in hosts if await store.get(_request_key(host, session))]

    pending = await still_pending(hosts)
    for host in pending:
        await store.put(_version_key(host), uuid.uuid4().hex.encode())
    with suppress(TimeoutError):
        async with asyncio.timeout(_WAIT_SECONDS):
            while pending:
                await asyncio.sleep(_POLL_SECONDS)
                pending = await still_pending(pending)
    return pending


def _request_key(host: str, session: str) -> str:
    return f"notices/{_host_key(host)}/{session_key(session)}"


def _version_key(host: str) -> str:
    return f"stamps/{_host_key(host)}"


def _host_key(host: str) -> str:
    """Hash a host's id for use in a key. The id may come from an imported log, so it can be any text."""
    return session_key(host)
