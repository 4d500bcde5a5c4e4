"""The live channel of one machine: a file for each key, in a folder of the home.

Nothing is synced, so an exchange touches only the page cache, and is quicker than a handover to a thread would be. A
file's modification time says when it expires. Any process that uses the channel deletes the files that have expired.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .channel import SHORTEST_LIFE, ChannelError, Read, Results, Write

_SWEEP_SECONDS = 5
_MANY_READS = 8


class FolderBackend:
    is_local = True

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder
        self._sweep_at = 0.0

    def exchange(self, writes: Sequence[Write], reads: Sequence[Read]) -> Results:
        try:
            if time.monotonic() > self._sweep_at:
                self._sweep()
            sizes, failure = [], None
            for write in writes:
                try:
                    sizes.append(self._write(write))
                except OSError as error:  # On a full disk, the deletions among the other writes must still be made.
                    failure = error
            if failure:
                raise failure
            # Most reads are of marks that are absent, and one listing is cheaper than trying each.
            present = set(self._names()) if len(reads) > _MANY_READS else None
            return sizes, [self._read(read) if present is None or read.key in present else b"" for read in reads]
        except OSError as error:
            raise ChannelError(f"the live channel in {self.name} cannot be used: {error.strerror}") from None

    def _write(self, write: Write) -> int:
        # These calls are made many times a second, and pathlib would double their cost.
        path = f"{self.name}/{write.key}"
        if not write.life:
            Path(path).unlink(missing_ok=True)
            return 0
        try:
            file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        except FileNotFoundError:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            size = os.lseek(file, 0, os.SEEK_END)
            if size >= write.offset:
                size = max(size, write.offset + os.pwrite(file, write.data, write.offset))
            # A write sets the time to now, which must not count as expired. So a file expires a little after its time.
            stamp = time.time() + write.life - SHORTEST_LIFE
            os.utime(file, (stamp, stamp))
            return size
        finally:
            os.close(file)

    def _read(self, read: Read) -> bytes:
        path = f"{self.name}/{read.key}"
        try:
            found = os.stat(path)  # noqa: PTH116
            if found.st_size <= read.offset or _has_expired(found):
                return b""
            file = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            return os.pread(file, found.st_size - read.offset, read.offset)
        finally:
            os.close(file)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.name)  # noqa: PTH208
        except FileNotFoundError:
            return []

    def _sweep(self) -> None:
        self._sweep_at = time.monotonic() + _SWEEP_SECONDS
        for name in self._names():
            with suppress(OSError):  # Another process may have been quicker.
                if _has_expired((path := self._folder / name).stat()):
                    path.unlink()


def _has_expired(file: os.stat_result) -> bool:
    return file.st_mtime + SHORTEST_LIFE < time.time()
