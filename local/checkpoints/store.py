"""`SnapshotStore`, which keeps one session's snapshots and timeline in `DAWAM_HOME`, locks them and trims them."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from pydantic import ValidationError

from dawam.config import Config
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import read_if_present, write_atomically
from dawam.store.locks import locked_if_free

from .git import Git, SnapshotError
from .scan import MAX_BYTES, Scope, scan, scan_paths
from .snapshot import Snapshot, references_in
from .timeline import Checkpoint, Event, Timeline

KEPT_CHECKPOINTS = 50
"""A session that reaches twice this many checkpoints keeps only this many, the newest."""
SESSION_BYTES = 10**9
TOTAL_BYTES = 5 * 10**9
KEPT_DAYS = 30
_MAX_PACKS = 500
_LOCK_POLL_SECONDS = 0.02

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class SnapshotStore:
    """One session's snapshots. Hold `locked` for anything but reading `timeline`. Sync methods block on I/O."""

    def __init__(self, config: Config, session: str) -> None:
        self._folder = config.folder() / "snapshots" / session_key(session)
        self._config = config
        self._loaded: dict[str, Snapshot] = {}
        self._parsed = b"{}", Timeline()

    @property
    def timeline(self) -> Timeline:
        data = read_if_present(self._folder / "timeline.json") or b"{}"
        parsed_data, timeline = self._parsed
        try:
            if data != parsed_data:
                timeline = Timeline.model_validate_json(data)
                self._parsed = data, timeline
            return timeline
        except ValidationError:
            raise SnapshotError(f"the checkpoints in {self._folder} are damaged. Delete that folder") from None

    def update(self, **changes: object) -> None:
        data = self.timeline.model_copy(update=changes).to_json()
        try:
            write_atomically(self._folder / "timeline.json", data)
        except OSError as error:
            raise SnapshotError(f"could not write in {self._folder}: {error.strerror}") from None

    def update_last(self, *events: Event, **changes: object) -> None:
        """Add events to the last checkpoint, and change its other fields."""
        *earlier, last = self.timeline.checkpoints
        self.update(checkpoints=(*earlier, last.model_copy(update={"events": (*last.all_events, *events), **changes})))

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the session's lock on its snapshots. The kernel frees it when its holder dies, so it is never stale."""
        while True:
            with locked_if_free(self._config.folder("snapshots", self._folder.name) / "lock") as held:
                if held:
                    try:
                        yield
                    finally:
                        self._loaded.clear()
                    return
            await asyncio.sleep(_LOCK_POLL_SECONDS)

    def git(self, workspace: Path) -> Git:
        return Git(self._folder, workspace)

    def take(self, git: Git, scope: Scope) -> str:
        """Take a snapshot of the whole workspace, and return its id. If nothing has changed, no new one is stored."""
        latest = self.timeline.latest
        known = self.load(git, latest) if latest else Snapshot()
        with git.all_or_nothing():
            with git.writing() as write:
                snapshot = scan(git, scope, known, write)
                snapshot.base = known.base or latest
                if latest and snapshot == known:
                    return latest
                blob = write(snapshot.to_json(partial(self.load, git)))
            self.update(latest=blob)
        self._loaded[blob] = snapshot
        return blob

    def take_partial(self, git: Git, scope: Scope, paths: Collection[str], max_bytes: int = MAX_BYTES) -> str:
        """Take a snapshot of only these paths, and return its id."""
        with git.writing() as write:
            snapshot = scan_paths(scope, paths, write, max_bytes)
            blob = write(snapshot.to_json(partial(self.load, git)))
        self._loaded[blob] = snapshot
        return blob

    def save(self, git: Git, *snapshots: Snapshot) -> list[str]:
        with git.writing() as write:
            return [write(snapshot.to_json(partial(self.load, git))) for snapshot in snapshots]

    def load(self, git: Git, blob: str) -> Snapshot:
        if blob not in self._loaded:
            self._loaded[blob] = self._read(git, blob)
        return self._loaded[blob]

    def trim(self, git: Git) -> None:
        """Delete the oldest checkpoints, and content that only they need, until the session is within its limits."""
        checkpoints = self.timeline.checkpoints
        if len(checkpoints) >= 2 * KEPT_CHECKPOINTS:
            checkpoints = checkpoints[-KEPT_CHECKPOINTS:]
            self._keep(git, checkpoints)
        elif git.pack_count() > _MAX_PACKS:
            self._keep(git, checkpoints)
        while len(checkpoints) > 1 and _size(self._folder) > SESSION_BYTES:
            checkpoints = checkpoints[len(checkpoints) // 2 :]
            self._keep(git, checkpoints)

    def trim_others(self) -> None:
        """Delete the snapshots of long-unused sessions, and of the least recently used if the total is too large."""
        used = {}
        for folder in self._folder.parent.iterdir():
            with suppress(OSError):
                used[folder] = folder.stat().st_mtime
        total = 0
        for folder in sorted(used, key=used.__getitem__, reverse=True):
            total += _size(folder)
            is_old = time.time() - used[folder] > KEPT_DAYS * 86400
            if is_old or total > TOTAL_BYTES:
                with suppress(OSError), locked_if_free(folder / "lock") as is_unused:
                    if is_unused:
                        _delete(folder)

    def _keep(self, git: Git, checkpoints: tuple[Checkpoint, ...]) -> None:
        """Keep only these checkpoints and the undos since the first of them, and delete all other content."""
        undos = tuple(one for one in self.timeline.undos if one.seq >= checkpoints[0].seq)
        self.update(checkpoints=checkpoints, undos=undos)
        unread = {self.timeline.latest, *(blob for one in checkpoints for blob in (one.before, one.after))}
        unread |= {event.snapshot for one in checkpoints for event in one.all_events}
        unread |= {blob for one in undos for pair in one.changes for blob in pair}
        snapshots, contents = set(), set()
        with git.reading() as read:
            while unread:
                if (blob := unread.pop()) and blob not in snapshots:
                    snapshots.add(blob)
                    base, needed = references_in(read(blob))
                    unread.add(base)
                    contents |= needed
        git.keep_only(snapshots | contents)

    def _read(self, git: Git, blob: str) -> Snapshot:
        with git.reading() as read:
            return Snapshot.from_json(read(blob), partial(self.load, git))


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller still waits for the work, and so keeps its lock until then."""
    task = asyncio.create_task(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def _delete(folder: Path) -> None:
    # Delete the timeline first, so that an interrupted deletion leaves no timeline that refers to lost content.
    for name in ("timeline.json", "HEAD"):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _size(folder: Path) -> int:
    with suppress(OSError), os.scandir(folder / "objects" / "pack") as packs:
        return sum(pack.stat().st_size for pack in packs)
    return 0
