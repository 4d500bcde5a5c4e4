"""Claim cleanup, which keeps a host's disk from filling up.

Each worker with a workspace does three things in the background:

1. It sweeps a busy session: it deletes the claims and stored outcomes of the operations that have ended in the log.
2. It clears a removed session, when the store has a deletion request for this host: its claims, outputs, uploads,
   checkpoints and own folder.
3. It deletes the sandbox folders that have not been used for a long time.

Two orderings make this safe. Claims are listed before the log is read: an operation is recorded before it is claimed,
so one that is listed and is not open in the log has ended. And a tombstone is written before a claim is deleted, so
that a late request cannot start the operation again.
"""

import asyncio
import logging
import math
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from dawam.activities.background import in_background
from dawam.activities.orphans.records import RUNNING, forget_session
from dawam.activities.sandbox import session_folder
from dawam.activities.workspace.own_folders import delete_own_folder
from dawam.activities.workspace.uploads import remove_uploads
from dawam.session.settings.fields import OWN_FOLDERS
from dawam.store.blobs.base import outcome_folder, session_key
from dawam.store.locks import locked
from dawam.store.log import deletion_requests, own_folders
from dawam.store.log.reader import Logs

from . import tombstones
from .claim import COMMAND_FILES, Claim, output_folder
from .store_claims import outcome_key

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
"""An output up to this size was shown whole, so the model was never told of its file."""
_CANCEL_SECONDS = 5
_POLL_SECONDS = 0.05


logger = logging.getLogger(__name__)


class ClaimListing:
    """The contents of a session's folder of claims at one moment. Operations that are claimed later are left alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        for path in folder.glob("*"):
            self._files.setdefault(path.stem, []).append(path)
        self._outputs = list(output_folder(folder).glob("*"))
        self._ids = [path.stem for paths in self._files.values() for path in paths if path.suffix == ".claim"]
        self.outcome_count = sum(
            path.suffix in (".outcome", ".saved") for paths in self._files.values() for path in paths
        )

    def sweep(self, open_ids: Collection[str]) -> None:
        """Delete the claims of operations that have ended, and all but the newest of their long outputs."""
        ended_ids = [one for one in self._ids if one not in open_ids]
        tombstones.add_to_session(self._folder, ended_ids)
        still_running = [one for one in ended_ids if not self._delete(one)]
        spared = {*open_ids, *still_running}
        outputs = [(path.stat(), path) for path in self._outputs if path.stem not in spared]
        count = size = 0
        for stat, path in sorted(outputs, key=lambda output: output[0].st_mtime, reverse=True):
            if is_long := stat.st_size > _NEVER_CUT_BYTES:
                count, size = count + 1, size + stat.st_size
            if not is_long or count > KEPT_OUTPUTS or size > KEPT_OUTPUT_BYTES:
                path.unlink(missing_ok=True)

    def clear(self, open_ids: Collection[str] | None) -> bool:
        """Cancel and delete the operations of a removed session. Returns whether all of them are gone.

        `open_ids` is None unless a new session has taken the same id. Then it has the operations to leave alone.
        """
        to_delete = [one for one in self._ids if one not in (open_ids or ())]
        if open_ids is None:
            tombstones.add_to_host(self._folder, to_delete)
        else:
            tombstones.add_to_session(self._folder, to_delete)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while to_delete := [one for one in to_delete if not self._delete(one, cancel=True)]:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        for path in self._outputs:
            if path.stem not in (open_ids or ()):
                path.unlink(missing_ok=True)
        session_folder.delete(session_folder.folder_of(self._folder))
        if open_ids is None:
            for path in (path for paths in self._files.values() for path in paths if path.is_file()):
                path.unlink(missing_ok=True)
            for folder in (output_folder(self._folder), self._folder):
                with suppress(OSError):
                    folder.rmdir()
        return True

    def _delete(self, operation_id: str, *, cancel: bool = False) -> bool:
        """Returns False, and deletes nothing, if the operation is still running."""
        with closing(Claim(self._folder, operation_id)) as claim:
            if not claim.try_lock():
                if cancel:
                    claim.cancel_marker.touch(0o600)
                return False
            if cancel:
                claim.output.unlink(missing_ok=True)
            for kind in (*COMMAND_FILES, "outcome", "saved", "cancel", "claim"):
                claim.path(kind).unlink(missing_ok=True)
        return True


def _delete_files(home: Path, session: str, before: float) -> None:
    """Delete what a home folder has of a session apart from its claims. `local/` keeps the last two kinds.

    What has changed since the time `before` stays, since it belongs to a new session with the same id.
    """
    key = session_key(session)
    remove_uploads(home / "uploads", key, before)
    for path in (home / "sessions").glob(f"{key}.*"):
        if path.stat().st_mtime < before:
            path.unlink(missing_ok=True)
    snapshots = home / "snapshots" / key
    with suppress(FileNotFoundError):
        if snapshots.stat().st_mtime < before:
            with locked(snapshots / "lock"):
                shutil.rmtree(snapshots)


class ClaimCleanup:
    def __init__(self, logs: Logs, host: str, folder: Path, root: Path | None = None) -> None:
        """`root` is the worker's workspace. An operation that moved here has made its session's own folder in that."""
        self._logs = logs
        self._root = root
        self._store = logs.segments.store
        self._host = host
        self._folder = folder
        self._last_ended_at: dict[str, float] = {}
        """For each recently active session, when one of its operations last ended."""
        self._until_sweep: dict[str, int] = {}
        """How many more of a session's operations can end before its folder is worth listing again."""
        self._version_read: bytes | None = None
        self._recheck_at = self._next_warning_at = self._expire_at = 0.0

    def note_activity(self, session: str) -> None:
        """Note that one of the session's operations has ended."""
        self._last_ended_at[session] = time.monotonic()
        self._until_sweep[session] = self._until_sweep.get(session, 0) - 1

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Clean up in the background for as long as the block lasts."""

        async def run_rounds() -> None:
            while True:
                await self._try(self._handle_deletion_requests())
                for session in list(self._last_ended_at):
                    await self._try(self._sweep(session))
                if time.monotonic() >= self._expire_at:
                    self._expire_at = time.monotonic() + _EXPIRY_SECONDS
                    await self._try(asyncio.to_thread(session_folder.delete_unused, self._folder))
                await asyncio.sleep(_ROUND_SECONDS)

        async with in_background(run_rounds()):
            yield

    async def clear(self, session: str) -> bool:
        """Delete what this disk holds of a removed session. Returns False if some must wait. The request then stays."""
        listing = await self._list_claims(session)
        view = await self._logs.view(session)
        if not await asyncio.to_thread(listing.clear, view.state.calls.operation_ids if view.exists else None):
            return False
        if not view.exists:
            await asyncio.to_thread(forget_session, self._folder.parent / RUNNING, session)
        details = await deletion_requests.details(self._store, self._host, session)
        await asyncio.to_thread(_delete_files, self._folder.parent, session, details.at if view.exists else math.inf)
        for folder in details.folders:
            if not await own_folders.has_users(self._store, folder):
                await asyncio.to_thread(delete_own_folder, Path(folder))
                if self._root:
                    await asyncio.to_thread(delete_own_folder, self._root / OWN_FOLDERS / Path(folder).name)
        await deletion_requests.delete(self._store, self._host, session)
        return True

    async def _try(self, step: Awaitable[object]) -> None:
        """A step that fails is left for a later round. It must not stop the other steps or the worker."""
        try:
            await step
        except Exception as error:
            if time.monotonic() >= self._next_warning_at:
                logger.warning("cannot tidy %s for now: %s", self._folder, error)
                self._next_warning_at = time.monotonic() + _RECHECK_SECONDS

    async def _handle_deletion_requests(self) -> None:
        # Listing the requests is expensive, so do it only when the host's version key has changed, or now and then.
        version = await deletion_requests.version(self._store, self._host)
        if version != self._version_read or time.monotonic() >= self._recheck_at:
            sessions = await deletion_requests.sessions_for(self._store, self._host)
            self._version_read, self._recheck_at = version, time.monotonic() + _RECHECK_SECONDS
            for session in sessions:
                await self._try(self.clear(session))

    async def _sweep(self, session: str) -> None:
        if time.monotonic() - self._last_ended_at[session] > _RECORDING_SECONDS:
            # The session has gone quiet. List it one last time, since other processes may have ended operations too.
            del self._last_ended_at[session], self._until_sweep[session]
        elif self._until_sweep[session] > 0:
            return
        listing = await self._list_claims(session)
        if session in self._until_sweep:
            self._until_sweep[session] = SWEEP_AT - listing.outcome_count
        if listing.outcome_count >= SWEEP_AT:
            saved = await self._store.keys(outcome_folder(session))
            view = await self._logs.view(session)
            if view.exists and not view.gap:
                open_ids = view.state.calls.operation_ids
                await asyncio.to_thread(listing.sweep, open_ids)
                for key in set(saved) - {outcome_key(session, one) for one in open_ids}:
                    await self._store.delete(key)

    async def _list_claims(self, session: str) -> ClaimListing:
        return await asyncio.to_thread(ClaimListing, self._folder / session_key(session))
