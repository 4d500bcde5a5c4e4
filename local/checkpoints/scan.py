"""Reading a workspace into a snapshot."""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from . import heads
from .files import Snapshot, folder_of, folders_above, new_entry
from .git import Git, UnfitError
from .ignoring import Ignoring

MAX_FILES = 100_000
MAX_BYTES = 500 * 10**6
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
_SECOND = 10**9

_Status = tuple[int, int, int, os.stat_result]
"""A path's mode, the time of its last change of any kind, its mark and all the rest. A mark outlasts a rename."""


@dataclass(frozen=True)
class Scope:
    """What a snapshot covers. Besides what is named here, it leaves out each `.git` and whatever is ignored."""

    workspace: Path
    guarded: Collection[str] = ()
    """Dawam's own files, and what the sandbox does not let a command write."""
    earlier: Snapshot = field(default_factory=Snapshot)
    """What this snapshot holds is not ignored, and what it left out is, whatever `.gitignore` has come to say."""
    until: float | None = None
    """Whatever has changed since this time is taken to be as in `earlier`."""


def scan(git: Git, scope: Scope, known: Snapshot, store: Callable[[bytes], str]) -> Snapshot:
    """Only files that have changed since `known` are read. Nothing is, if the workspace is too large."""
    began, until = time.time_ns(), int(scope.until * _SECOND) if scope.until else sys.maxsize
    found, left = _walk(git, scope)
    snapshot = Snapshot(left=left, heads=heads.read(scope.workspace, left))
    for path, (mode, changed, mark, status) in found.items():
        entry = known.entries.get(path)
        if changed > until:
            if not (entry := scope.earlier.entries.get(path)):
                continue
        elif stat.S_ISDIR(mode):
            entry = new_entry(mode, "", _stamp(status))
        elif not (entry and entry.endswith(f"@{changed}:{mark}")):
            if (data := _read(scope.workspace, path, mode)) is None:
                left[path] = mark
                continue
            # Within one tick of the file system's clock, a second write would leave the times as they are.
            tick = _SECOND // 20 if changed % _SECOND else 2 * _SECOND
            entry = new_entry(mode, store(data), _stamp(status, f"{changed}:{mark}" if changed < began - tick else ""))
        snapshot.entries[path] = entry
    return snapshot


def look(scope: Scope, paths: Collection[str], store: Callable[[bytes], str], most_bytes: int = MAX_BYTES) -> Snapshot:
    """A snapshot of only these paths and the folders above them, whether or not they are ignored."""
    entries, seen = {}, set()
    for path in {*paths, *(folder for one in paths for folder in folders_above(one))}:
        if ".git" in path.split("/") or any(one in scope.guarded for one in (path, *folders_above(path))):
            continue
        try:
            with folder_of(scope.workspace, path) as (folder, name):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                seen.add(path)
            continue
        mode = status.st_mode
        can_be_saved = stat.S_IFMT(mode) in _KINDS and status.st_size <= most_bytes
        if stat.S_ISDIR(mode):
            entries[path] = new_entry(mode, "", _stamp(status))
        elif can_be_saved and (data := _read(scope.workspace, path, mode)) is not None:
            entries[path] = new_entry(mode, store(data), _stamp(status))
    return Snapshot(entries, only=frozenset(seen | entries.keys()))


def _stamp(status: os.stat_result, version: str = "") -> str:
    return f"{status.st_uid}:{status.st_gid}:{status.st_ino}@{version}"


def _walk(git: Git, scope: Scope) -> tuple[dict[str, _Status], dict[str, int]]:
    """One depth at a time, so that git is asked once for each, and no ignored folder is entered."""
    workspace, earlier = scope.workspace, scope.earlier
    if Path.home().resolve().is_relative_to(workspace):
        raise UnfitError(f"the workspace {workspace} holds your whole home. Work in a project's folder")
    ignoring, moved = Ignoring(git, workspace), set(earlier.left.values())
    found: dict[str, _Status] = {}
    left: dict[str, int] = {}
    folders, size = [""], 0
    while folders:
        level: dict[str, _Status] = {}
        for folder in folders:
            try:
                level |= _listing(workspace, folder)
            except OSError:
                if not folder:
                    raise
                left[folder] = found.pop(folder)[2]
            # A listing that was cut short must not pass for a whole one.
            _check_size(workspace, len(found) + len(level), size)
            if repository := level.pop(path := f"{folder}/.git".lstrip("/"), None):
                left[path] = repository[2]
                ignoring.add_repository(workspace / folder)
        unknown = level.keys() - earlier.entries.keys()
        out = unknown & earlier.left.keys()
        if moved:
            # An ignored file that was renamed is still the only copy of it.
            out |= {path for path in unknown if level[path][2] in moved}
        out |= {*scope.guarded, *ignoring.among(unknown - out)}
        folders = []
        for path, status in level.items():
            kind = stat.S_IFMT(status[0])
            if path in out or kind not in _KINDS:
                left[path] = status[2]
                continue
            found[path] = status
            if kind == stat.S_IFDIR:
                folders.append(path)
            else:
                size += status[3].st_size
        _check_size(workspace, len(found), size)
    return found, left


def _listing(workspace: Path, folder: str) -> dict[str, _Status]:
    prefix, listing = folder and f"{folder}/", {}
    with folder_of(workspace, prefix) as (descriptor, _), os.scandir(descriptor) as entries:
        for entry in islice(entries, MAX_FILES + 1):
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            mark = hash((status.st_ino, status.st_size, status.st_mtime_ns))
            listing[prefix + entry.name] = status.st_mode, status.st_ctime_ns, mark, status
    return listing


def _read(workspace: Path, path: str, mode: int) -> bytes | None:
    """None if it cannot be read, or is no longer what was listed."""
    try:
        with folder_of(workspace, path) as (folder, name):
            if stat.S_ISLNK(mode):
                return os.fsencode(os.readlink(name, dir_fd=folder))
            with os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                status = os.fstat(file.fileno())
                return file.read() if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES else None
    except OSError:
        return None


def _check_size(workspace: Path, files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        limit = f"{MAX_FILES:,} files" if files > MAX_FILES else f"{MAX_BYTES // 10**6} MB"
        raise UnfitError(f"the workspace {workspace} is too large, with over {limit}. Name more of it in .gitignore")
