"""The bell, which makes a session's request and commands heartbeat fast for a while.

Heartbeats bring a request its cancellation, and take its text and a command's latest lines to watchers. Each is a call
to the server, and nearly all would be for nothing. So they come only as often as the timeout demands, until the
session's bell rings.

The worker that runs the session's workflow rings it: when it records an interrupt, and when a watcher sends the `watch`
query. The request is most often in that same process. If it is not, the ring is left in the blob store as an empty key,
which every worker with a request in flight looks for. A ring that is lost only delays things until the next heartbeat.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dawam.store.blobs.base import BlobStore, session_key

CANCEL_SECONDS = 3
"""Long enough for the workflow task that cancels the request to reach the server."""

_FOLDER = "bells"
_LISTEN_INTERVAL = 0.4


class Bell:
    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._ends: dict[str, float] = {}
        self._listeners: dict[Callable[[], None], str] = {}
        self._listening: asyncio.Task[None] | None = None
        self._ringing: set[asyncio.Task[None]] = set()

    def ring(self, session: str, seconds: float) -> None:
        """Any thread may call this."""
        self._loop.call_soon_threadsafe(self._ring, session_key(session), math.ceil(time.time() + seconds))

    def ring_all(self, seconds: float) -> None:
        """For a worker that is stopping: it answers no more queries, and must not wait for a request that is over."""
        for key in set(self._listeners.values()):
            self._hear(key, math.ceil(time.time() + seconds))

    def is_ringing(self, session: str) -> bool:
        return self._ends.get(session_key(session), 0) > time.time()

    @contextmanager
    def heard_by(self, session: str, listener: Callable[[], None]) -> Iterator[None]:
        """The listener is called whenever the session's bell begins to ring."""
        self._listeners[listener] = session_key(session)
        if self._listening is None or self._listening.done():
            self._listening = asyncio.create_task(self._listen())
        try:
            yield
        finally:
            del self._listeners[listener]

    async def rings(self, session: str) -> None:
        """Wait until the session's bell is ringing."""
        heard = asyncio.Event()
        with self.heard_by(session, heard.set):
            if not self.is_ringing(session):
                await heard.wait()

    async def aclose(self) -> None:
        tasks = [*self._ringing, *([self._listening] if self._listening else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ring(self, key: str, end: int) -> None:
        self._hear(key, end)
        if key not in self._listeners.values():
            task = asyncio.create_task(self._ring_elsewhere(f"{_FOLDER}/{key}z{end}", end))
            self._ringing.add(task)
            task.add_done_callback(self._ringing.discard)

    def _hear(self, key: str, end: int) -> None:
        now = time.time()
        if self._ends.get(key, 0) <= now:
            self._ends = {other: until for other, until in self._ends.items() if until > now}
            for listener in [one for one, heard in self._listeners.items() if heard == key]:
                self._loop.call_soon(listener)
        self._ends[key] = max(end, self._ends.get(key, 0))

    async def _ring_elsewhere(self, name: str, end: int) -> None:
        with suppress(Exception):
            try:
                await self._store.put(name, b"")
                await asyncio.sleep(end - time.time())
            finally:
                await self._store.delete(name)

    async def _listen(self) -> None:
        while self._listeners:
            await asyncio.sleep(_LISTEN_INTERVAL)
            with suppress(Exception):  # An application's own store may raise anything.
                for name in await self._store.keys(_FOLDER) if self._listeners else ():
                    key, _, end = name.removeprefix(f"{_FOLDER}/").partition("z")
                    if int(end) > time.time():
                        self._hear(key, int(end))
                    else:  # Its ringer may have died.
                        await self._store.delete(name)
