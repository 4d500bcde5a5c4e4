"""When each host was last seen, so that the wait for an absent host is counted once and not afresh by every session.

A worker writes the time to the store every few seconds, and marks its host as away when it begins to stop. The record
only shortens waits. A host that answers is used whatever its record says, and no operation starts twice if it is wrong.

Hosts come and go, as pods do. So one that has been away for `GONE_DAYS` is forgotten, though not the deletion
requests that wait for it. Each worker that starts looks at a few hosts, and so does each removal.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from dawam.activities.background import in_background
from dawam.session.commands import HostStatus
from dawam.session.errors import BlobError
from dawam.session.record import Versioned
from dawam.store.blobs.base import BlobStore, session_key
from dawam.store.log import deletion_requests

_INTERVAL_SECONDS = 3
_SILENT_SECONDS = 10
"""A host that has written nothing for this long is away."""
_LEAVING_SECONDS = 2
GONE_DAYS = 90
_HOSTS_LOOKED_AT = 10


class _Seen(Versioned):
    at: float
    has_left: bool


class LastSeen:
    def __init__(self, store: BlobStore, own_host: str) -> None:
        self._store = store
        self._own_host = own_host

    @asynccontextmanager
    async def present(self) -> AsyncIterator[None]:
        """Keep this host's record fresh during the block, and mark it as away at the end."""

        async def keep_writing() -> None:
            while True:
                await self._write(self._own_host, has_left=False)
                await asyncio.sleep(_INTERVAL_SECONDS)

        try:
            async with in_background(keep_writing()), in_background(self.forget_gone_hosts()):
                yield
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._write(self._own_host, has_left=True), _LEAVING_SECONDS)

    async def forget_own_host(self) -> None:
        """For a worker that keeps no record, as on a laptop. An old record would say that its host is away."""
        with suppress(BlobError, OSError):
            await self._store.delete(_key(self._own_host))

    async def forget_gone_hosts(self) -> None:
        with suppress(Exception):  # This only tidies, and an application's own store may raise anything.
            keys = [key for key in await self._store.keys("seen") if key != _key(self._own_host)]
            for key in random.sample(keys, min(len(keys), _HOSTS_LOOKED_AT)):
                data = await self._store.get(key)
                if data and time.time() - _Seen.model_validate_json(data).at > GONE_DAYS * 86400:
                    await deletion_requests.give_up_on(self._store, key.removeprefix("seen/"))
                    for marker in await self._store.keys("hosts"):
                        if _key(marker.removeprefix("hosts/")) == key:
                            await self._store.delete(marker)
                    await self._store.delete(key)

    async def status(self, host: str, *, was_missed: bool = False) -> HostStatus:
        """What is known of a host. One that has no record counts as away from the first time that it `was_missed`."""
        data = None
        with suppress(BlobError, OSError):
            data = await self._store.get(_key(host))
            if data is None and was_missed and host != self._own_host:
                await self._write(host, has_left=True)
                return HostStatus(answered_by=self._own_host, is_away=True)
        if data is None:
            return HostStatus(answered_by=self._own_host)
        seen = _Seen.model_validate_json(data)
        unseen = max(time.time() - seen.at, 0)
        return HostStatus(answered_by=self._own_host, unseen=unseen, is_away=seen.has_left or unseen > _SILENT_SECONDS)

    async def _write(self, host: str, *, has_left: bool) -> None:
        with suppress(Exception):  # An application's own store may raise anything.
            await self._store.put(_key(host), _Seen(at=time.time(), has_left=has_left).to_json())


def _key(host: str) -> str:
    """The id is hashed, since it may come from an imported log, and so be any text."""
    return f"seen/{session_key(host)}"
