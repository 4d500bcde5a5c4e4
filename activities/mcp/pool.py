"""The open connections of a worker: one for each server and each set of headers.

A server takes a connection to be one caller's, and may keep that caller's state on it. So calls share a connection only
if the hook `mcp_headers` gave them the same headers. A new token thus gets a new connection, and the old one falls
idle. Calls for which the hook gave nothing share the worker's own connection, which stays open.

Users are many, so their connections are limited. One is closed when it has been idle for a while, or when its place is
needed. One that is in use is never closed: if all are, the next user waits.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dawam.session.errors import DawamError

if TYPE_CHECKING:
    from .connection import Connection

IDLE_SECONDS = 600.0

_Key = tuple[str, frozenset[tuple[str, str]]]
"""The server's name, and the user's headers."""


class UnavailableError(DawamError):
    """No connection could be had, so nothing was sent."""


@dataclass(eq=False, repr=False)
class _Entry:
    key: _Key
    connection: "Connection"
    uses: int = 0
    expiry: asyncio.TimerHandle | None = None


class Pool:
    def __init__(self, connect: Callable[[str, Mapping[str, str]], "Connection"], limit: int) -> None:
        self._connect = connect
        self._limit = limit
        self._current: dict[_Key, _Entry] = {}
        self._of_users: dict[_Entry, None] = {}
        """What counts against the limit, least recently used first. A replaced connection stays until its calls end."""
        self._unclosed: set[Connection] = set()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def use(self, server: str, headers: Mapping[str, str], patience: float) -> AsyncIterator["Connection"]:
        """Lend a connection, which may still be opening. Wait up to `patience` seconds for room."""
        key = server, frozenset(headers.items())
        async with self._lend(key, patience) as entry:
            if not await entry.connection.is_broken():
                yield entry.connection
                return
            self._retire(entry)
        async with self._lend(key, patience) as entry:
            yield entry.connection

    async def aclose(self) -> None:
        for connection in self._unclosed:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._unclosed))

    @asynccontextmanager
    async def _lend(self, key: _Key, patience: float) -> AsyncIterator[_Entry]:
        try:
            async with asyncio.timeout(patience):
                while not (entry := self._current.get(key) or self._open(key)):
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            limit = f"all {self._limit} connections for users (the worker's DAWAM_MCP_CONNECTIONS)"
            raise UnavailableError(f"{limit} were busy for {patience:g} s") from None
        entry.uses += 1
        if entry.expiry:
            entry.expiry.cancel()
        try:
            yield entry
        finally:
            entry.uses -= 1
            if not entry.uses:
                self._fall_idle(entry)

    def _open(self, key: _Key) -> _Entry | None:
        """A new connection, or None if there is no room for it."""
        server, headers = key
        if headers and len(self._of_users) >= self._limit:
            idle = next((entry for entry in self._of_users if not entry.uses), None)
            if idle is None:
                return None
            self._retire(idle)
        entry = self._current[key] = _Entry(key, self._connect(server, dict(headers)))
        if headers:
            self._of_users[entry] = None
        self._unclosed.add(entry.connection)

        def forget(_: object) -> None:
            self._unclosed.discard(entry.connection)
            self._retire(entry)

        entry.connection.task.add_done_callback(forget)
        return entry

    def _fall_idle(self, entry: _Entry) -> None:
        if self._current.get(entry.key) is not entry:
            self._retire(entry)
        elif entry in self._of_users:
            self._of_users[entry] = self._of_users.pop(entry)
            entry.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, entry)
            self._freed.set()

    def _retire(self, entry: _Entry) -> None:
        """Lend it no more, and close it unless it is in use. Its last user then closes it."""
        if self._current.get(entry.key) is entry:
            del self._current[entry.key]
        if entry.uses:
            return
        if entry.expiry:
            entry.expiry.cancel()
        entry.connection.close()
        self._of_users.pop(entry, None)
        self._freed.set()
