"""Writing a command's output to disk, within a size limit."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

HEAD_BYTES = 9_000_000
TAIL_BYTES = 1_000_000
LATEST_BYTES = 1 << 16
PUBLISH_SECONDS = 0.1
_ROOM_SECONDS = 0.5

T = TypeVar("T")


def retry_while_disk_is_full(write: Callable[[], T]) -> T:
    while True:
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        time.sleep(_ROOM_SECONDS)


class OutputWriter:
    """Writes the head of the output as it comes, and the tail at the end. On a full disk, output waits in memory."""

    def __init__(self, path: Path, latest_path: Path) -> None:
        self.total = self._published = 0
        self._published_at = 0.0
        self._latest_path = latest_path
        self._file = retry_while_disk_is_full(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        self._unwritten = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        room = max(0, HEAD_BYTES - self.total)
        self.total += len(data)
        self._unwritten += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL_BYTES]

    def publish(self, *, at_once: bool = False) -> None:
        """Write new output. Once the head is full, keep the newest output readable in a second file."""
        with suppress(OSError):  # A full disk must not end the command.
            self._write()
        is_due = at_once or time.monotonic() > self._published_at + PUBLISH_SECONDS
        if self._tail and self.total > self._published and is_due:
            self._published, self._published_at = self.total, time.monotonic()
            try:
                staged = Path(f"{self._latest_path}-next")
                staged.write_bytes(b"%d\n%s" % (self.total, self._tail[-LATEST_BYTES:]))
                staged.replace(self._latest_path)
            except OSError:
                pass  # A full disk must not end the command.

    def close(self) -> None:
        self.publish(at_once=True)
        if (omitted := self.total - HEAD_BYTES - TAIL_BYTES) > 0:
            self._unwritten += b"\n[%d bytes omitted]\n" % omitted
        self._unwritten += self._tail
        with suppress(OSError):
            retry_while_disk_is_full(self._write)
        os.close(self._file)

    def _write(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._file, self._unwritten)]
