"""Reads a workspace into a snapshot.

A path's *fingerprint* is a hash of its inode, size and modification time, so it survives a rename. With the ctime, it
shows that a file need not be read again. Alone, it identifies an ignored file that has been renamed.
"""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from . import git_state
from .git import Git, SnapshotsUnsupportedError
from .gitignore import IgnoreMatcher
from .snapshot import Snapshot, folder_of, folders_above, new_entry

MAX_FILES = 100_000
MAX_BYTES = 500 * 10**6
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
_SECOND = 10**9

_Status = tuple[int, int, int, os.stat_result]
"""A path's mode, its ctime in nanoseconds, its fingerprint, and its whole `stat` result."""


@dataclass(frozen=True)
class Scope:
    """What a snapshot covers. It also always excludes each `.git` and whatever git ignores."""

    workspace: Path
    guarded: Collection[str] = ()
    """Paths to exclude: Dawam's own files, and what the sandbox does not let a command write."""
    earlier: Snapshot = field(default_factory=Snapshot)
    """What this snapshot saved stays included, and what it excluded stays so, even if `.gitignore` changes."""
    until: float | None = None
    """A file that has changed since this time gets its entry from `earlier`."""


def scan(git: Git, scope: Scope, known: Snapshot, store: Callable[[bytes], str]) -> Snapshot:
    """Take a whole snapshot, reading only the files that changed since `known`. Limits are checked before any read."""
    began = time.time_ns()
    until = int(scope.until * _SECOND) if scope.until else sys.maxsize
    found, excluded = _walk(git, scope)
    snapshot = Snapshot(excluded=excluded, git_states=git_state.read(scope.workspace, excluded))
    for path, (mode, changed, fingerprint, status) in found.items():
        entry = known.entries.get(path)
        if changed > until:
            if not (entry := scope.earlier.entries.get(path)):
                continue
        elif stat.S_ISDIR(mode):
            entry = new_entry(mode, "", _metadata(status))
        elif not (entry and entry.endswith(f"@{changed}:{fingerprint}")):
            if (data := _read(scope.workspace, path, mode)) is None:
                excluded[path] = fingerprint
                continue
            # A second write within one tick of the file system's clock would not change the times. So a file that
            # changed so recently gets no version, and is read again next time.
            tick = _SECOND // 20 if changed % _SECOND else 2 * _SECOND
            version = f"{changed}:{fingerprint}" if changed < began - tick else ""
            entry = new_entry(mode, store(data), _metadata(status, version))
        snapshot.entries[path] = entry
    return snapshot


def scan_paths(
    scope: Scope, paths: Collection[str], store: Callable[[bytes], str], max_bytes: int = MAX_BYTES
) -> Snapshot:
    """Take a partial snapshot of these paths and the folders above them, even if they are ignored."""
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
        can_be_saved = stat.S_IFMT(mode) in _KINDS and status.st_size <= max_bytes
        if stat.S_ISDIR(mode):
            entries[path] = new_entry(mode, "", _metadata(status))
        elif can_be_saved and (data := _read(scope.workspace, path, mode)) is not None:
            entries[path] = new_entry(mode, store(data), _metadata(status))
    return Snapshot(entries, only=frozenset(seen | entries.keys()))


def _metadata(status: os.stat_result, version: str = "") -> str:
    return f"{status.st_uid}:{status.st_gid}:{status.st_ino}@{version}"


def _walk(git: Git, scope: Scope) -> tuple[dict[str, _Status], dict[str, int]]:
    """List the paths to save, and the excluded paths with their fingerprints.

    The walk is breadth first, so that git is run once for each depth, and no ignored folder is entered.
    """
    workspace, earlier = scope.workspace, scope.earlier
    if Path.home().resolve().is_relative_to(workspace):
        raise SnapshotsUnsupportedError(f"the workspace {workspace} holds your whole home. Work in a project's folder")
    matcher, moved = IgnoreMatcher(git, workspace), set(earlier.excluded.values())
    found: dict[str, _Status] = {}
    excluded: dict[str, int] = {}
    folders, size = [""], 0
    while folders:
        level: dict[str, _Status] = {}
        for folder in folders:
            try:
                level |= _listing(workspace, folder)
            except OSError:
                if not folder:
                    raise
                excluded[folder] = found.pop(folder)[2]
            # `_listing` stops just past the limit, so check now, before ignored paths are taken out of the count.
            _check_size(workspace, len(found) + len(level), size)
            dot_git = f"{folder}/.git".lstrip("/")
            if repository := level.pop(dot_git, None):
                excluded[dot_git] = repository[2]
                matcher.add_repository(workspace / folder)
        unknown = level.keys() - earlier.entries.keys()
        out = unknown & earlier.excluded.keys()
        if moved:
            # An ignored file that was renamed stays excluded, or an undo would delete its only copy.
            out |= {path for path in unknown if level[path][2] in moved}
        out |= {*scope.guarded, *matcher.among(unknown - out)}
        folders = []
        for path, status in level.items():
            kind = stat.S_IFMT(status[0])
            if path in out or kind not in _KINDS:
                excluded[path] = status[2]
                continue
            found[path] = status
            if kind == stat.S_IFDIR:
                folders.append(path)
            else:
                size += status[3].st_size
        _check_size(workspace, len(found), size)
    return found, excluded


def _listing(workspace: Path, folder: str) -> dict[str, _Status]:
    prefix = f"{folder}/" if folder else ""
    listing = {}
    with folder_of(workspace, prefix) as (descriptor, _), os.scandir(descriptor) as entries:
        for entry in islice(entries, MAX_FILES + 1):
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            fingerprint = hash((status.st_ino, status.st_size, status.st_mtime_ns))
            listing[prefix + entry.name] = status.st_mode, status.st_ctime_ns, fingerprint, status
    return listing


def _read(workspace: Path, path: str, mode: int) -> bytes | None:
    """A file's bytes or a link's target. None if it cannot be read, or is no longer what was listed."""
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
        raise SnapshotsUnsupportedError(
            f"the workspace {workspace} is too large, with over {limit}. Name more of it in .gitignore"
        )
