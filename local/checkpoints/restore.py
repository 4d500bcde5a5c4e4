"""Plans which paths to restore, and writes them. No path outside the plan is ever touched."""

import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dawam.activities.tools.files.saving import replace_file

from .git import blob_id
from .scan import Scope, scan_paths
from .snapshot import (
    Entry,
    Snapshot,
    blob_of,
    folder_of,
    folders_above,
    identity_of,
    is_folder,
    mode_of,
    new_entry,
    same,
)

_PLAIN_FOLDER = new_entry(stat.S_IFDIR | 0o755)


class Change(NamedTuple):
    """One change to a path. None stands for no file."""

    old: Entry | None
    new: Entry | None
    is_certain: bool = True
    """If not, all that is known is that the change happened while a command ran."""
    is_mixed: bool = False
    """The change was merged from certain and uncertain ones."""


Histories = Mapping[str, Sequence[Change]]
"""The changes to reverse in each path, oldest first."""


@dataclass
class Plan:
    present: dict[str, Entry]
    """The workspace's entries when the plan was made."""
    wanted: dict[str, Entry | None] = field(default_factory=dict)
    """What each path is to become. None deletes it."""
    conflicts: list[str] = field(default_factory=list)
    """The wanted paths that someone else has changed, between two of the changes to reverse or after the last."""
    kept: list[str] = field(default_factory=list)
    """Paths that cannot be restored, because snapshots now exclude them."""
    skipped: set[str] = field(default_factory=set)
    """The wanted paths that `restore` did not touch, because they changed after this plan was made."""


class _ChangedError(OSError):
    """A path has changed since the plan was made."""


def histories_between(pairs: Sequence[tuple[Snapshot, Snapshot]]) -> Histories:
    """The differences within each pair of snapshots, by path."""
    histories: dict[str, list[Change]] = {}
    for before, after in pairs:
        for path in before.differing(after):
            if not (before.excludes(path) or after.excludes(path)):
                histories.setdefault(path, []).append(Change(before.entries.get(path), after.entries.get(path)))
    return histories


def make_plan(histories: Histories, now: Snapshot, first: Snapshot, ignored: Snapshot | None = None) -> Plan:
    """Plan to reverse these changes in a workspace that looks like `now`.

    `first` gives the entries of folders that must be created again. `ignored` is a partial snapshot of some paths that
    `now` excludes.
    """
    plan = Plan(now.entries | ignored.entries if ignored else now.entries)
    for path, history in sorted(histories.items()):
        present, original = plan.present.get(path), history[0].old
        next_seen = [*(change.old for change in history[1:]), present]
        is_unbroken = all(same(change.new, seen) for change, seen in zip(history, next_seen, strict=True))
        # An ignored file that has changed again is kept, and is no conflict, since nobody can tell who changed it.
        is_intact_ignored_file = ignored is not None and not ignored.excludes(path) and is_unbroken
        if now.excludes(path) and not is_intact_ignored_file:
            plan.kept.append(path)
        elif not same(present, original):
            plan.wanted[path] = original
            if not is_unbroken:
                plan.conflicts.append(path)
    # Someone may have deleted the folder that held a file that is to be restored.
    for path in [path for path, entry in plan.wanted.items() if entry]:
        for folder in folders_above(path):
            if folder not in plan.present and folder not in plan.wanted:
                entry = first.entries.get(folder)
                plan.wanted[folder] = entry if is_folder(entry) else _PLAIN_FOLDER
    return plan


def restore(workspace: Path, plan: Plan, read: Callable[[str], bytes]) -> dict[str, str]:
    """Carry out a plan, and return the reason for each path that could not be restored."""
    wanted = plan.wanted
    failures: dict[str, str] = {}
    removed: set[str] = set()

    def check(path: str) -> None:
        """Raise if the path has changed since the plan. It may already be as wanted, through another hard link."""
        now = scan_paths(Scope(workspace), [path], blob_id)
        expected = [plan.present.get(path), wanted[path]]
        if path in removed:
            expected.append(None)
        if now.excludes(path) or not any(same(now.entries.get(path), one) for one in expected):
            plan.skipped |= {path} - removed
            raise _ChangedError("something else changed it at the same moment")

    def clear(folder: int, name: str, path: str, present: Entry) -> None:
        entry = wanted[path]
        if entry is None or is_folder(entry) != is_folder(present) or _is_new_hard_link(folder, name, entry):
            if not is_folder(present):
                check(path)
            _remove(folder, name, present)
            removed.add(path)

    def attempt(path: str, action: Callable[..., None], *arguments: object) -> None:
        try:
            with _writable_folder_of(workspace, path) as (folder, name):
                action(folder, name, *arguments)
        except OSError as error:
            failures.setdefault(path, error.strerror or str(error))

    for path in sorted(wanted, reverse=True):
        if present := plan.present.get(path):
            attempt(path, clear, path, present)
    for path in sorted(wanted):
        if (entry := wanted[path]) and path not in failures:
            attempt(path, _make, entry, b"" if is_folder(entry) else read(blob_of(entry)), partial(check, path))
    # A folder gets its mode last, since that may forbid writing in it.
    for path in sorted(wanted, reverse=True):
        if (entry := wanted[path]) and is_folder(entry):
            attempt(f"{path}/.", _set_mode, entry)
    return failures


@contextmanager
def _writable_folder_of(workspace: Path, path: str) -> Iterator[tuple[int, str]]:
    with folder_of(workspace, path) as (folder, name):
        mode = os.fstat(folder).st_mode
        if mode & stat.S_IWUSR or name == ".":
            yield folder, name
            return
        os.fchmod(folder, mode | stat.S_IWUSR)
        try:
            yield folder, name
        finally:
            os.fchmod(folder, mode)


def _remove(folder: int, name: str, present: Entry) -> None:
    try:
        remove = os.rmdir if is_folder(present) else os.unlink
        remove(name, dir_fd=folder)
    except OSError as error:
        # A folder stays for as long as it holds a file that is ignored, or is someone else's.
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise


def _make(folder: int, name: str, entry: Entry, data: bytes, last_check: Callable[[], None]) -> None:
    if is_folder(entry):
        try:
            os.mkdir(name, 0o700, dir_fd=folder)
        except FileExistsError:
            return
    elif stat.S_ISLNK(mode_of(entry)):
        _make_link(folder, name, data, last_check)
    else:
        replace_file(folder, name, data, mode=stat.S_IMODE(mode_of(entry)), last_check=last_check)
    _restore_owner(folder, name, entry)


def _make_link(folder: int, name: str, target: bytes, last_check: Callable[[], None]) -> None:
    staged = f".dawam-{secrets.token_hex(8)}"
    try:
        os.symlink(target, staged, dir_fd=folder)
        last_check()
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staged, dir_fd=folder)


def _is_new_hard_link(folder: int, name: str, entry: Entry) -> bool:
    """Whether the name has become a hard link to another file. That file, maybe outside the workspace, must stay."""
    with suppress(FileNotFoundError):
        status, saved = os.stat(name, dir_fd=folder, follow_symlinks=False), identity_of(entry)
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and not (saved and saved.inode == status.st_ino)
    return False


def _restore_owner(folder: int, name: str, entry: Entry) -> None:
    """Restore the saved owner, if permitted. A file that this restore or a command created belongs to this user."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    # If the snapshot names no owner, the folder's owner is the best guess.
    uid, gid, _ = identity_of(entry) or (os.fstat(folder).st_uid, os.fstat(folder).st_gid, 0)
    if status.st_uid != os.geteuid() or (status.st_uid, status.st_gid) == (uid, gid):
        return
    with suppress(PermissionError):
        os.chown(name, uid, gid, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_ISUID | stat.S_ISGID):
        # A change of owner clears these bits.
        with os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
            _set_mode(file.fileno(), name, entry)


def _set_mode(descriptor: int, _: str, entry: Entry) -> None:
    os.fchmod(descriptor, stat.S_IMODE(mode_of(entry)))
