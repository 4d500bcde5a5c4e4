"""Waiting while a disk is full.

A full disk is treated as an outage. A write that failed would end a session or lose a command's outcome, although
freeing some space is all that is needed. So a write that must succeed goes through `with_room`, which repeats it until
there is room. Work that should not begin on a full disk calls `wait_for_room` first. The user gets one warning for each
disk, however many tasks are waiting for it.
"""

import asyncio
import errno
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

LEAST_BYTES = 2**20
_LEAST_FILES = 16
_POLL_SECONDS = 0.5

T = TypeVar("T")

outages = logging.getLogger("dawam.outages")
"""The logger for warnings that the user must see, even from a command that shows no other log."""

_waiting: Counter[int] = Counter()
"""How many tasks wait, by device."""


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def has_room(path: Path, needed: int = LEAST_BYTES) -> bool:
    """Whether the path's disk has this many bytes free, and can take a few more files. The path need not exist."""
    with suppress(OSError):  # Any other problem with the path is reported when it is used.
        disk = os.statvfs(_existing(path))
        # Root may use the reserved blocks. A file system that does not count blocks or files reports a total of 0.
        blocks, files = (disk.f_bavail, disk.f_favail) if os.geteuid() else (disk.f_bfree, disk.f_ffree)
        lacks_bytes = disk.f_blocks and blocks * disk.f_frsize < needed
        lacks_files = disk.f_files and files < _LEAST_FILES
        is_read_only = bool(disk.f_flag & os.ST_RDONLY)  # Waiting would not help, so let the write fail.
        return is_read_only or not (lacks_bytes or lacks_files)
    return True


def is_waiting() -> bool:
    """Whether any task of this process is waiting for room."""
    return any(_waiting.values())


async def wait_for_room(path: Path, needed: int = LEAST_BYTES) -> None:
    if not has_room(path, needed):
        with _reported_wait(path):
            while not has_room(path, needed):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


async def with_room(path: Path, write: Callable[[], Awaitable[T]]) -> T:
    """Repeat `write` for as long as it finds the path's disk full. It must be safe to repeat after that error."""
    with _suppress_full_disk():
        return await write()
    with _reported_wait(path):
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await wait_for_room(path)
            with _suppress_full_disk():
                return await write()


@contextmanager
def _suppress_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise


@contextmanager
def _reported_wait(path: Path) -> Iterator[None]:
    """Count the current task as waiting, and warn if it is the first to wait for this disk."""
    device = _existing(path).stat().st_dev
    if not _waiting[device]:
        outages.warning("The disk that holds %s is full. Dawam will go on by itself once you have made room.", path)
    _waiting[device] += 1
    try:
        yield
    finally:
        _waiting[device] -= 1


def _existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if one.exists())
