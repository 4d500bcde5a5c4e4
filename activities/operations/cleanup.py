"""Keeps a host's disk from filling: deletes the claims that a log no longer needs, and those of removed sessions.
It also deletes the sandboxes' folders that have long been unused.

Claims are always listed before the log is read. An operation is recorded before it is claimed, so one that is listed
and not open in the log is over.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from dawam.activities.background import in_background
from dawam.activities.orphans import RUNNING, forget_operations
from dawam.activities.sandbox import folders
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import read_if_present, write_if_unchanged
from dawam.store.log import deletion_requests
from dawam.store.log.reader import Logs

from .claim import LEDGER, Claim, ledger_entry

SWEEP_AT = 100
"""How many of a session's operations may have ended before their claims are deleted."""
_ROUND_SECONDS = 1
_RECORDING_SECONDS = 5
"""About how long an outcome may take to reach the log."""
_RECHECK_SECONDS = 60
_EXPIRY_SECONDS = 3600

KEPT_OUTPUTS = 100
KEPT_OUTPUT_BYTES = 100_000_000
_NEVER_CUT_BYTES = 10_000
"""The model was shown all of a command's output of this size, and was not told of its file."""
_HOST_LEDGER_BYTES = 2**15
_COMMAND_FILES = ("report", "latest", "seen", "early", "tty", "keys", "sandboxed")
_CANCEL_SECONDS = 5
_POLL_SECONDS = 0.05


logger = logging.getLogger(__name__)


class ClaimListing:
    """What the folder holds at one moment. Whatever comes later is left alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        for path in folder.glob("*"):
            self._files.setdefault(path.stem, []).append(path)
        self._outputs = list(folder.glob("output/*"))
        self._ids = [path.stem for paths in self._files.values() for path in paths if path.suffix == ".claim"]
        self.ended = sum(path.suffix == ".outcome" for paths in self._files.values() for path in paths)

    def sweep(self, open_ids: Collection[str]) -> None:
        """Delete the claims of operations that are over, and all but the newest of their long outputs."""
        over = [one for one in self._ids if one not in open_ids]
        self._enter(self._folder / LEDGER, over)
        spared = {*open_ids, *(one for one in over if not self._delete(one))}
        outputs = [(path.stat(), path) for path in self._outputs if path.stem not in spared]
        count = size = 0
        for stat, path in sorted(outputs, key=lambda output: output[0].st_mtime, reverse=True):
            if is_long := stat.st_size > _NEVER_CUT_BYTES:
                count, size = count + 1, size + stat.st_size
            if not is_long or count > KEPT_OUTPUTS or size > KEPT_OUTPUT_BYTES:
                path.unlink(missing_ok=True)

    def clear(self, open_ids: Collection[str] | None) -> bool:
        """End and delete the operations of a removed session, and say whether all have gone.

        If a new session has taken its id, `open_ids` are those that the new one still needs.
        """
        over = [one for one in self._ids if one not in (open_ids or ())]
        if open_ids is None:
            self._enter(self._folder.parent / LEDGER, over, _HOST_LEDGER_BYTES)
        else:
            self._enter(self._folder / LEDGER, over)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while over := [one for one in over if not self._delete(one, cancel=True)]:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        for path in self._outputs:
            if path.stem not in (open_ids or ()):
                path.unlink(missing_ok=True)
        folders.delete(folders.folder_of(self._folder))
        if open_ids is None:
            for path in (path for paths in self._files.values() for path in paths if path.is_file()):
                path.unlink(missing_ok=True)
            for folder in (self._folder / "output", self._folder):
                with suppress(OSError):
                    folder.rmdir()
        return True

    def _enter(self, ledger: Path, ids: list[str], limit: int = 0) -> None:
        while True:
            old = read_if_present(ledger)
            new = b"".join(entry for one in ids if (entry := ledger_entry(self._folder, one)) not in (old or b""))
            if not new or write_if_unchanged(ledger, ((old or b"") + new)[-limit:], old):
                return

    def _delete(self, operation_id: str, *, cancel: bool = False) -> bool:
        """False if the operation still runs."""
        with closing(Claim(self._folder, operation_id)) as claim:
            if not claim.try_lock():
                if cancel:
                    claim.cancel_marker.touch(0o600)
                return False
            if cancel:
                claim.output.unlink(missing_ok=True)
            for kind in (*_COMMAND_FILES, "outcome", "cancel", "claim"):
                claim.path(kind).unlink(missing_ok=True)
        return True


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

    async def _claims(self, session: str) -> ClaimListing:
        return await asyncio.to_thread(ClaimListing, self._folder / session_key(session))
