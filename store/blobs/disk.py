"""Writing files in a way that survives a power cut."""

import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_STAGED_PREFIX = ".dawam-staged-"
_STAGED_EARLIER = re.compile(r"(heads|blobs|[a-z]+/[0-9a-f]{32})/\.[a-z0-9_]{8}")
"""Earlier releases used names that a user's file could have, so only their place in the store shows what they are."""


def sync(*paths: Path) -> None:
    """Return once these files and folders are on the disk itself."""
    for path in paths:
        with _opened(path) as descriptor:
            # On macOS, fsync stops at the drive's cache. Some file systems there offer nothing better.
            if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
                with suppress(OSError):
                    fcntl.fcntl(descriptor, full_sync)
                    continue
            os.fsync(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file in one step. Only its owner can read the new file."""
    with _staged(path, data) as staged:
        staged.replace(path)
    _sync_folder_of(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Like `write_atomically`, for content that is written bit by bit. If the block raises, the path is unchanged."""
    with _staged(path, b"") as staged:
        with staged.open("wb") as file:
            yield file
        sync(staged)
        staged.replace(path)
    _sync_folder_of(path)


def write_if_unchanged(path: Path, data: bytes, expected: bytes | None) -> bool:
    """Like `write_atomically`, but only if the file still holds `expected`. None means that it must not exist."""
    with _staged(path, data) as staged, _opened(path.parent) as folder:
        with suppress(OSError):  # NFS cannot lock a folder, which leaves only the comparison.
            fcntl.flock(folder, fcntl.LOCK_EX)
        if read_if_present(path) != expected:
            return False
        staged.replace(path)
    _sync_folder_of(path)
    return True


def write_if_absent(path: Path, data: bytes) -> bool:
    """Create a file in one step, unless it exists. Making a link is exclusive on NFS too."""
    with _staged(path, data) as staged:
        try:
            path.hardlink_to(staged)
        except FileExistsError:
            return False
    _sync_folder_of(path)
    return True


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def files_under(folder: Path) -> list[Path]:
    """The files in and below a folder. Unlike `rglob`, this goes on if another process deletes a folder meanwhile."""

    def fail_unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    return [Path(parent, name) for parent, _, names in os.walk(folder, onerror=fail_unless_gone) for name in names]


def delete_staged(store: Path) -> None:
    """Delete the files in a store that have not got their names yet. A write that is under way fails with ENOENT."""
    # Unlike `files_under`, this passes over a folder that it cannot read, such as `lost+found`.
    for parent, _, names in os.walk(store):
        for path in (Path(parent, name) for name in names if name.startswith(".")):
            if path.name.startswith(_STAGED_PREFIX) or _STAGED_EARLIER.fullmatch(path.relative_to(store).as_posix()):
                path.unlink(missing_ok=True)


def _sync_folder_of(path: Path) -> None:
    with suppress(FileNotFoundError):  # Another process may have deleted the file and its folder already.
        sync(path.parent)


@contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    """Write and sync the data in a hidden file beside the path. The file is deleted unless the block renames it."""
    descriptor, name = _hidden_file(path.parent)
    staged = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        sync(staged)
        yield staged
    except OSError as error:
        error.filename = error.filename or str(path)  # The error of a failed write has no file name.
        raise
    finally:
        staged.unlink(missing_ok=True)


def _hidden_file(folder: Path, attempts: int = 5) -> tuple[int, str]:
    try:
        return tempfile.mkstemp(dir=folder, prefix=_STAGED_PREFIX)
    except FileNotFoundError:
        # Creating the folder once is not enough: another process may delete it while it is empty.
        if not attempts:
            raise
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    sync(folder.parent)
    return _hidden_file(folder, attempts - 1)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
