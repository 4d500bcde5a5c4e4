"""Keeps a host's disk from filling: deletes the claims that a log no longer needs, and those of removed sessions.
It also deletes the sandboxes' folders that have long been unused.

Claims are always listed before the log is read. An operation is recorded before it is claimed, so one that is listed
and not open in the log is over.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path

from dawam.activities.background import in_background
from dawam.activities.orphans import RUNNING, forget_operations
from dawam.activities.sandbox import folders
from dawam.store.blobs.base import session_key
from dawam.store.log import deletion_requests
from dawam.store.log.reader import Logs

from .claims import Claims

SWEEP_AT = 100
"""How many of a session's operations may have ended before their claims are deleted."""
_ROUND_SECONDS = 1
_RECORDING_SECONDS = 5
"""About how long an outcome may take to reach the log."""
_RECHECK_SECONDS = 60
_EXPIRY_SECONDS = 3600

logger = logging.getLogger(__name__)


class ClaimCleanup:
    def __init__(self, logs: Logs, host: str, folder: Path) -> None:
        self._logs = logs
        self._store = logs.segments.store
        self._host = host
        self._folder = folder
        self._active: dict[str, float] = {}
        self._room: dict[str, int] = {}
        """How many more of an active session's operations can end before its folder is worth listing again."""
        self._heard: bytes | None = None
        self._recheck_at = self._quiet_until = self._expire_at = 0.0

    def note_activity(self, session: str) -> None:
        self._active[session] = time.monotonic()
        self._room[session] = self._room.get(session, 0) - 1

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        async def make_rounds() -> None:
            while True:
                await self._try(self._read_notices())
                for session in list(self._active):
                    await self._try(self._sweep(session))
                if time.monotonic() >= self._expire_at:
                    self._expire_at = time.monotonic() + _EXPIRY_SECONDS
                    await self._try(asyncio.to_thread(folders.delete_unused, self._folder))
                await asyncio.sleep(_ROUND_SECONDS)

        async with in_background(make_rounds()):
            yield

    async def clear(self, session: str) -> None:
        """Delete what this disk holds of a removed session. The notice stays if some of it cannot go yet."""
        claims = await self._claims(session)
        view = await self._logs.view(session)
        if not view.exists:
            forget_operations(self._folder.parent / RUNNING, session)
        if await asyncio.to_thread(claims.clear, view.state.calls.operation_ids if view.exists else None):
            await deletion_requests.take_down(self._store, self._host, session)

    async def _try(self, chore: Awaitable[object]) -> None:
        """A chore that fails is left for a later round, and keeps neither the others nor the worker from going on."""
        try:
            await chore
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                logger.warning("cannot tidy %s for now: %s", self._folder, error)
                self._quiet_until = time.monotonic() + _RECHECK_SECONDS

    async def _read_notices(self) -> None:
        stamp = await deletion_requests.stamp(self._store, self._host)
        if stamp != self._heard or time.monotonic() >= self._recheck_at:
            sessions = await deletion_requests.sessions_for(self._store, self._host)
            self._heard, self._recheck_at = stamp, time.monotonic() + _RECHECK_SECONDS
            for session in sessions:
                await self._try(self.clear(session))

    async def _sweep(self, session: str) -> None:
        if time.monotonic() - self._active[session] > _RECORDING_SECONDS:
            # The last look is never skipped, since other processes may have ended operations too.
            del self._active[session], self._room[session]
        elif self._room[session] > 0:
            return
        claims = await self._claims(session)
        if session in self._room:
            self._room[session] = SWEEP_AT - claims.ended
        if claims.ended >= SWEEP_AT:
            view = await self._logs.view(session)
            if view.exists and not view.gap:
                await asyncio.to_thread(claims.sweep, view.state.calls.operation_ids)

    async def _claims(self, session: str) -> Claims:
        return await asyncio.to_thread(Claims, self._folder / session_key(session))
