"""File locks, by which processes on one machine take turns and tell whether another is alive.

They are flock(2) locks, so the kernel frees one when its last holder dies. A lock is released by closing its file and
never by unlocking it, so a child process that has inherited the file keeps the lock. Lock libraries unlock, which is
why none is used. This module imports only the standard library, because supervisors use it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file without waiting, and return whether that worked."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[int]:
    """Wait for the lock, and give the file's descriptor. The file is made if it does not exist."""
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield descriptor


@contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Take the lock unless another process has it, and give whether this one now does."""
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        yield try_lock(descriptor)


def is_locked(path: Path, *, exclusively: bool = False) -> bool:
    """Whether anyone holds the lock. With `exclusively`, shared holders do not count, and nor do other such checks."""
    try:
        with _opened(path, os.O_RDONLY if exclusively else os.O_RDWR) as descriptor:
            return not try_lock(descriptor, shared=exclusively)
    except FileNotFoundError:
        return False


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
