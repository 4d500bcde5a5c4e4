"""Keeps a command's output on disk, within a limit."""

import os
import time
from pathlib import Path

HEAD_BYTES = 9_000_000
TAIL_BYTES = 1_000_000
LATEST_BYTES = 1 << 16
PUBLISH_SECONDS = 0.1


class Output:
    """A file that gets the head as it comes and the tail at the end."""

    def __init__(self, path: Path, latest_path: Path) -> None:
        self.total = self._published = 0
        self._published_at = 0.0
        self._latest_path = latest_path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        room = max(0, HEAD_BYTES - self.total)
        self.total += len(data)
        self._write(data[:room])
        self._tail += data[room:]
        del self._tail[:-TAIL_BYTES]

    def publish(self, *, at_once: bool = False) -> None:
        """Keep the latest output readable while the file gets none of it."""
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
            self._write(b"\n[%d bytes omitted]\n" % omitted)
        self._write(bytes(self._tail))
        os.close(self._file)

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError:
            pass  # A full disk must not end the command.
