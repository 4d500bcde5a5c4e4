"""Saving a file's new content, for Edit, Write and undo.

A reader should see the old content or the new, and the file should keep its owner, mode, hard links and attributes. The
user's editor and the session's own commands may also touch the file at any moment. So paths are opened one folder at a
time without following links, and `rewrite` reads the file again just before it replaces it.
"""

import errno
import os
import secrets
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .access import FileScope, UnusableFileError, locate, whole_text

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
_CANNOT_RENAME_OVER = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBUSY, errno.EROFS)
"""The owner or an attribute cannot be copied, the folder allows no new file, or the file is a mount point."""
_one_at_a_time = threading.Lock()
"""A session's own edits run in order, but its subagents may edit the same file at the same time."""


@dataclass(frozen=True)
class FoundFile:
    """A file as it is before a change. One that does not exist has no data and no status."""

    path: Path
    data: bytes | None = None
    status: os.stat_result | None = None


def find_file(real_path: Path) -> FoundFile:
    """Read a file that is about to be changed. Raises UnusableFileError unless it is writable text, or missing."""
    name = real_path.name or "."
    try:
        with _folder_of(real_path, create=False) as folder:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if not stat.S_ISREG(status.st_mode):
                raise UnusableFileError("it is not a regular file")
            # A rename alone would replace a file that is read-only.
            if not os.access(name, os.W_OK, dir_fd=folder):
                raise UnusableFileError("it is read-only")
            with _opened(folder, name, os.O_RDONLY) as file:
                return FoundFile(real_path, whole_text(file), status)
    except FileNotFoundError:
        return FoundFile(real_path)
    except OSError as error:
        raise UnusableFileError(error.strerror) from None


def rewrite(
    path: Path, workspace: Path, scope: FileScope, change: Callable[[FoundFile], tuple[bytes, int]]
) -> tuple[FoundFile, bytes, int]:
    """Read a file, apply `change` and save the result.

    `change` returns the new content and the number of places that differ. This returns the old file, and those two.
    """
    real_path = locate(path, workspace, scope, to_write=True)
    if scope.sandbox and real_path.is_relative_to(scope.sandbox.folder):
        scope.sandbox.note_use()
    with _one_at_a_time:
        file = find_file(real_path)
        after, places = change(file)

        def refuse_if_saved_meanwhile() -> None:
            if find_file(real_path).data != file.data:
                raise UnusableFileError("something else changed it at the same moment", "Read it again")

        try:
            with _folder_of(real_path, create=file.data is None) as folder:
                replace_file(folder, real_path.name, after, last_check=refuse_if_saved_meanwhile)
        except OSError as error:
            raise UnusableFileError(error.strerror) from None
    return file, after, places


@contextmanager
def _folder_of(real_path: Path, *, create: bool) -> Iterator[int]:
    """Open a file's folder without following links. A command may have swapped a folder for one since the check."""
    folder = os.open("/", _FOLDER)
    try:
        for name in real_path.parent.parts[1:]:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def replace_file(
    folder: int, name: str, data: bytes, *, mode: int | None = None, last_check: Callable[[], None] = lambda: None
) -> None:
    """Give a file new content, and keep its owner, hard links, attributes and, unless one is given, its mode.

    A new file is renamed over the old one, which is atomic. Where that would lose any of those, the old file is
    written in place. A missing file is made, and a symlink is replaced and not followed. `last_check` is called
    just before the file changes, and may raise.
    """
    try:
        old = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        old = None
    if old is None or not stat.S_ISREG(old.st_mode):
        _rename_over(folder, name, data, mode, last_check, like=None)
        return
    mode = stat.S_IMODE(old.st_mode) if mode is None else mode
    # Python can copy extended attributes only on Linux.
    if old.st_nlink == 1 and sys.platform == "linux":
        try:
            with _opened(folder, name, os.O_RDONLY) as file:
                _rename_over(folder, name, data, mode, last_check, like=file.fileno())
                return
        except OSError as error:
            if error.errno not in _CANNOT_RENAME_OVER:
                raise
    with _opened(folder, name, os.O_RDWR) as file:
        last_check()
        _write_in_place(file, data, mode)


def _opened(folder: int, name: str, access: int) -> BinaryIO:
    return os.fdopen(os.open(name, access | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")


def _rename_over(
    folder: int, name: str, data: bytes, mode: int | None, last_check: Callable[[], None], *, like: int | None
) -> None:
    staged = f".dawam-{secrets.token_hex(8)}"
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if like is not None:
                _copy_owner_and_attributes(like, descriptor)
            if mode is not None:  # Last, since a write and a change of owner both clear the setuid bit.
                os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        last_check()
        os.replace(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staged, dir_fd=folder)


def _copy_owner_and_attributes(source: int, target: int) -> None:
    old = os.fstat(source)
    os.fchown(target, old.st_uid, old.st_gid)
    wanted, present = _attributes(source), _attributes(target)
    for name in present.keys() - wanted.keys():  # Such as an ACL that the folder gives to new files.
        os.removexattr(target, name)
    for name, value in wanted.items() - present.items():
        os.setxattr(target, name, value)


def _attributes(descriptor: int) -> dict[str, bytes]:
    """The extended attributes, among which are the ACLs."""
    try:
        return {name: os.getxattr(descriptor, name) for name in os.listxattr(descriptor)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _write_in_place(file: BinaryIO, data: bytes, mode: int) -> None:
    descriptor, before = file.fileno(), file.read()
    try:
        # The file grows first, so that a full disk is met before any old byte is overwritten.
        _write_at(descriptor, data[len(before) :], len(before))
        _write_at(descriptor, data[: len(before)], 0)
    except OSError:
        os.ftruncate(descriptor, len(before))
        _write_at(descriptor, before, 0)
        raise
    os.ftruncate(descriptor, len(data))
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
        with suppress(PermissionError):  # Only the owner may set again a setuid bit that the write cleared.
            os.fchmod(descriptor, mode)
    os.fsync(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
