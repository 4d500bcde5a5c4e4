"""A session's snapshots in `DAWAM_HOME`: which work each belongs to, who may use them, and how many are kept."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar, TypeVarTuple

from pydantic import ValidationError

from dawam.config import Config
from dawam.session.record import Record, Versioned
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import read_if_present, write_atomically
from dawam.store.locks import locked_if_free

from .files import Snapshot, named_in
from .git import Git, SnapshotError
from .scan import MAX_BYTES, Scope, look, scan

KEPT = 50
"""At twice as many stretches, the oldest go."""
SESSION_BYTES = 10**9
TOTAL_BYTES = 5 * 10**9
KEPT_DAYS = 30
_MOST_PACKS = 500
_LOCK_POLL_SECONDS = 0.02

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Mark(Record):
    """A snapshot, and what happened at that moment."""

    snapshot: str
    is_partial: Literal[True] | None = None
    """It has only the file of an `Edit` or `Write`."""
    started: str | None = None
    """An operation, of the session or of the subagent in `session`."""
    session: str | None = None
    ended: str | None = None
    answered: Literal[True] | None = None


class Stretch(Record):
    """The time from one input, or one `continue`, to the next. Snapshots are named by their blobs."""

    input_id: str
    seq: int
    """The end of the log as the input was sent."""
    workspace: str
    before: str
    after: str | None = None
    """The last whole snapshot when the work was done. Until then the stretch is open."""
    marks: tuple[Mark, ...] | None = None
    """Releases through c5df38a made none."""

    @property
    def all_marks(self) -> tuple[Mark, ...]:
        if self.marks is None and self.after:
            return (Mark(snapshot=self.after, answered=True),)
        return self.marks or ()

    @property
    def last_whole(self) -> str:
        return next((mark.snapshot for mark in reversed(self.all_marks) if not mark.is_partial), self.before)


class Undone(Record):
    """What `redo` needs to take an undo back."""

    seq: int
    """The end of the branch that was left."""
    workspace: str
    changes: tuple[tuple[str, str], ...]
    """Snapshots of only the paths that were written. An undo that was cut off and run again has several pairs."""


class Timeline(Versioned):
    stretches: tuple[Stretch, ...] = ()
    undone: tuple[Undone, ...] = ()
    latest: str | None = None
    """The last whole snapshot, which spares the next one the files that have not changed."""

    @property
    def open(self) -> Stretch | None:
        return self.stretches[-1] if self.stretches and not self.stretches[-1].after else None

    @property
    def started(self) -> set[str]:
        """The operations that had a snapshot before they started."""
        return {mark.started for one in self.stretches for mark in one.all_marks if mark.started}

    @property
    def running(self) -> dict[str, Mark]:
        """Those that have had none after their end, each with the mark of its start."""
        marks = [mark for one in self.stretches for mark in one.all_marks]
        ended = {mark.ended for mark in marks}
        return {mark.started: mark for mark in marks if mark.started and mark.started not in ended}


class SnapshotStore:
    """One session's snapshots. Only `timeline` may be read without the lock, and the other methods block."""

    def __init__(self, config: Config, session: str) -> None:
        self._folder = config.folder() / "snapshots" / session_key(session)
        self._config = config
        self._loaded: dict[str, Snapshot] = {}
        self._parsed = b"{}", Timeline()

    @property
    def timeline(self) -> Timeline:
        data, parsed = read_if_present(self._folder / "timeline.json") or b"{}", self._parsed
        try:
            if data != parsed[0]:
                self._parsed = parsed = data, Timeline.model_validate_json(data)
            return parsed[1]
        except ValidationError:
            raise SnapshotError(f"the checkpoints in {self._folder} are damaged. Delete that folder") from None

    def update(self, **changes: object) -> None:
        data = self.timeline.model_copy(update=changes).to_json()
        try:
            write_atomically(self._folder / "timeline.json", data)
        except OSError as error:
            raise SnapshotError(f"could not write in {self._folder}: {error.strerror}") from None

    def update_last(self, *marks: Mark, **changes: object) -> None:
        """Add to the last stretch."""
        *earlier, last = self.timeline.stretches
        self.update(stretches=(*earlier, last.model_copy(update={"marks": (*last.all_marks, *marks), **changes})))

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """The kernel frees this lock when its holder dies, so it is never stale."""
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
        latest = self.timeline.latest
        known = self.load(git, latest) if latest else Snapshot()
        with git.whole_or_not_at_all():
            with git.writing() as write:
                snapshot = scan(git, scope, known, write)
                snapshot.base = known.base or latest
                if latest and snapshot == known:
                    return latest
                blob = write(snapshot.to_json(partial(self.load, git)))
            self.update(latest=blob)
        self._loaded[blob] = snapshot
        return blob

    def take_only(self, git: Git, scope: Scope, paths: Collection[str], most_bytes: int = MAX_BYTES) -> str:
        with git.writing() as write:
            snapshot = look(scope, paths, write, most_bytes)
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
        """Drop the oldest stretches, and the content that only they had, until the session is within its bounds."""
        stretches = self.timeline.stretches
        if len(stretches) >= 2 * KEPT:
            self._keep(git, stretches := stretches[-KEPT:])
        elif git.pack_count() > _MOST_PACKS:
            self._keep(git, stretches)
        while len(stretches) > 1 and _size(self._folder) > SESSION_BYTES:
            self._keep(git, stretches := stretches[len(stretches) // 2 :])

    def trim_others(self) -> None:
        """Delete the snapshots of sessions that were not used for long, and more if all together are too large."""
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

    async def remove(self) -> None:
        if self._folder.exists():
            async with self.locked():
                await in_thread(_delete, self._folder)

    def _keep(self, git: Git, stretches: tuple[Stretch, ...]) -> None:
        undone = tuple(one for one in self.timeline.undone if one.seq >= stretches[0].seq)
        self.update(stretches=stretches, undone=undone)
        unread = {self.timeline.latest, *(blob for one in stretches for blob in (one.before, one.after))}
        unread |= {mark.snapshot for one in stretches for mark in one.all_marks}
        unread |= {blob for one in undone for pair in one.changes for blob in pair}
        snapshots, contents = set(), set()
        with git.reading() as read:
            while unread:
                if (blob := unread.pop()) and blob not in snapshots:
                    snapshots.add(blob)
                    base, needed = named_in(read(blob))
                    unread.add(base)
                    contents |= needed
        git.keep_only(snapshots | contents)

    def _read(self, git: Git, blob: str) -> Snapshot:
        with git.reading() as read:
            return Snapshot.from_json(read(blob), partial(self.load, git))


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A caller that is cancelled waits for the work all the same, so that its lock is held until then."""
    task = asyncio.create_task(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def _delete(folder: Path) -> None:
    # The timeline goes first, so that a deletion that is cut off leaves none that names lost content.
    for name in ("timeline.json", "HEAD"):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _size(folder: Path) -> int:
    with suppress(OSError), os.scandir(folder / "objects" / "pack") as packs:
        return sum(pack.stat().st_size for pack in packs)
    return 0
