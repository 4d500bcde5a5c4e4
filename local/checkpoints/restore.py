"""Working out which paths to put back, and writing them. No other path is ever touched."""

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

from .files import Entry, Snapshot, blob_of, folder_of, folders_above, identity_of, is_folder, mode_of, new_entry, same
from .git import blob_id
from .scan import Scope, look

_PLAIN_FOLDER = new_entry(stat.S_IFDIR | 0o755)


class Step(NamedTuple):
    """One change to a path. None stands for no file."""

    old: Entry | None
    new: Entry | None
    is_certain: bool = True
    """Otherwise it is known only to have happened while a command ran."""
    is_mixed: bool = False
    """A part of it is certain, and a part is not."""


Steps = Mapping[str, Sequence[Step]]
"""The changes to reverse, for each path and with the oldest first."""


@dataclass
class Plan:
    present: dict[str, Entry]
    wanted: dict[str, Entry | None] = field(default_factory=dict)
    """What each path is to become. None deletes it."""
    conflicts: list[str] = field(default_factory=list)
    """Those of the wanted paths that something else has changed between their steps, or since."""
    kept: list[str] = field(default_factory=list)
    """Paths that cannot be put back, since they are now left out."""
    overtaken: set[str] = field(default_factory=set)
    """Those of the wanted paths that `restore` did not touch, since they had changed after this plan was made."""


class _ChangedError(OSError):
    """A path is no longer as the plan saw it."""


def steps_of(pairs: Sequence[tuple[Snapshot, Snapshot]]) -> Steps:
    """All that differs within each pair of snapshots."""
    steps: dict[str, list[Step]] = {}
    for before, after in pairs:
        for path in before.differing(after):
            if not (before.leaves_out(path) or after.leaves_out(path)):
                steps.setdefault(path, []).append(Step(before.entries.get(path), after.entries.get(path)))
    return steps


def plan(steps: Steps, now: Snapshot, first: Snapshot, ignored: Snapshot | None = None) -> Plan:
    """`ignored` has some of the paths that `now` leaves out. `first` has the folders that may have to be made again."""
    made = Plan(now.entries | ignored.entries if ignored else now.entries)
    for path, history in sorted(steps.items()):
        present, original = made.present.get(path), history[0].old
        next_seen = [*(step.old for step in history[1:]), present]
        is_unbroken = all(same(step.new, seen) for step, seen in zip(history, next_seen, strict=True))
        # Nobody can tell who else has changed an ignored file, so that is no reason to refuse the whole undo.
        if now.leaves_out(path) and not (ignored and not ignored.leaves_out(path) and is_unbroken):
            made.kept.append(path)
        elif not same(present, original):
            made.wanted[path] = original
            if not is_unbroken:
                made.conflicts.append(path)
    # Someone may have deleted the folder round a file that is to come back.
    for path in [path for path, entry in made.wanted.items() if entry]:
        for folder in folders_above(path):
            if folder not in made.present and folder not in made.wanted:
                entry = first.entries.get(folder)
                made.wanted[folder] = entry if is_folder(entry) else _PLAIN_FOLDER
    return made


def restore(workspace: Path, made: Plan, read: Callable[[str], bytes]) -> dict[str, str]:
    """Returns why each path that could not be put back was not."""
    wanted = made.wanted
    failures: dict[str, str] = {}
    removed: set[str] = set()

    def check(path: str) -> None:
        """A path may be as it is wanted already, since writing a file writes its other hard links too."""
        now = look(Scope(workspace), [path], blob_id)
        expected = [made.present.get(path), wanted[path], *([None] if path in removed else [])]
        if now.leaves_out(path) or not any(same(now.entries.get(path), one) for one in expected):
            made.overtaken |= {path} - removed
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
        if present := made.present.get(path):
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
        (os.rmdir if is_folder(present) else os.unlink)(name, dir_fd=folder)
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
    _give_back(folder, name, entry)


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
    """The name may have become a hard link to some other file, even outside the workspace. That must not be written."""
    with suppress(FileNotFoundError):
        status, saved = os.stat(name, dir_fd=folder, follow_symlinks=False), identity_of(entry)
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and not (saved and saved.inode == status.st_ino)
    return False


def _give_back(folder: int, name: str, entry: Entry) -> None:
    """What we have made anew, now or in a command, belongs to us. It gets its owner back, as far as we may do that."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    # Where the snapshot names no owner, that of the folder is the best guess.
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
