"""Telling a host to delete what it keeps of a removed session.

A notice waits in the store, so it reaches whichever worker next runs on that disk, on any queue. A listing is too dear
to repeat every second, so workers read only the host's stamp, which changes when there is a notice.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from dawam.store.blobs.base import BlobStore, session_key

_PATIENCE = 3
_POLL_SECONDS = 0.1


async def leave(store: BlobStore, host: str, session: str) -> None:
    await store.put(_key(host, session), session.encode())


async def take_down(store: BlobStore, host: str, session: str) -> None:
    await store.delete(_key(host, session))


async def sessions_for(store: BlobStore, host: str) -> list[str]:
    notices = [await store.get(key) for key in await store.keys(f"notices/{_name(host)}")]
    return [notice.decode() for notice in notices if notice]


async def stamp(store: BlobStore, host: str) -> bytes | None:
    return await store.get(f"stamps/{_name(host)}")


async def ring(store: BlobStore, hosts: Sequence[str], session: str) -> list[str]:
    """Give the hosts a moment to act on their notices, and return those that have not."""

    async def behind(hosts: Sequence[str]) -> list[str]:
        return [host for host in hosts if await store.get(_key(host, session))]

    for host in (left := await behind(hosts)):
        await store.put(f"stamps/{_name(host)}", uuid.uuid4().hex.encode())
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            while left:
                await asyncio.sleep(_POLL_SECONDS)
                left = await behind(left)
    return left


def _key(host: str, session: str) -> str:
    return f"notices/{_name(host)}/{session_key(session)}"


def _name(host: str) -> str:
    """A host's id may come from an imported log, and so be any text."""
    return session_key(host)
