"""Replacing a file that a model names: whole or not at all, and only within the session's bounds."""

import os
import secrets
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import Bounds, UnusableFileError, locate, whole_text

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
_one_at_a_time = threading.Lock()
"""A session's own edits come in order, but its subagents may edit the same file."""


def rewrite(
    path: Path, workspace: Path, bounds: Bounds, change: Callable[[bytes | None], bytes], *, create: bool
) -> tuple[bytes | None, bytes]:
    """Give `change` the content, or None for a new file, and write what it returns. Returns both."""
    real_path = locate(path, workspace, bounds, to_write=True)
    if bounds.sandbox and real_path.is_relative_to(bounds.sandbox.folder):
        bounds.sandbox.note_use()
    try:
        with _one_at_a_time, _folder_of(real_path, create=create) as folder:
            before, old = _read(folder, real_path.name or ".", may_be_missing=create)
            after = change(before)
            _replace(folder, real_path.name, after, old)
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    return before, after


@contextmanager
def _folder_of(real_path: Path, *, create: bool) -> Iterator[int]:
    """No link is followed, since a running command may have swapped a folder for one after the path was checked."""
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


def _read(folder: int, name: str, *, may_be_missing: bool) -> tuple[bytes | None, os.stat_result | None]:
    try:
        old = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        if may_be_missing:
            return None, None
        raise
    if not stat.S_ISREG(old.st_mode):
        raise UnusableFileError("it is not a regular file")
    # Opened for writing too, since a rename alone would replace a file that is read-only.
    with os.fdopen(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        return whole_text(file), old


def _replace(folder: int, name: str, data: bytes, old: os.stat_result | None) -> None:
    staged = f".dawam-{secrets.token_hex(8)}"
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old:
                with suppress(PermissionError):  # Only root can give a file away.
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        os.replace(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staged, dir_fd=folder)
