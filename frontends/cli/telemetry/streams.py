"""Lets stdout and stderr survive a full disk. If they go to a file, what does not fit is kept and written later."""

import asyncio
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dawam.store.blobs.room import is_full, with_room


class _RetryingFile(io.FileIO):
    """Keeps what a full disk refuses, and tries it again before the next write."""

    unwritten = b""

    def write(self, data: Any, /) -> int:
        self.unwritten += bytes(data)
        try:
            self.catch_up()
        except OSError as error:
            if not is_full(error):
                self.unwritten = b""
                raise
        return len(data)

    def catch_up(self) -> None:
        while self.unwritten:
            self.unwritten = self.unwritten[super().write(self.unwritten) :]


@contextmanager
def retrying_streams() -> Iterator[None]:
    """Replace both streams. At the end, wait until all of stdout is written, since it may hold the answer."""
    stdout, stderr = _replace_stream("stdout"), _replace_stream("stderr")
    try:
        yield
    finally:
        if stdout:
            sys.stdout.flush()
        if stdout and stdout.unwritten:
            path = Path(os.path.realpath("/dev/stdout"))
            asyncio.run(with_room(path, lambda: asyncio.to_thread(stdout.catch_up)))
        if stderr:
            stderr.write(b"")


def _replace_stream(name: str) -> _RetryingFile | None:
    """Replace `sys.stdout` or `sys.stderr`, if it is still the original stream and goes to a regular file."""
    stream = getattr(sys, name)
    is_original = stream is not None and stream is getattr(sys, f"__{name}__")
    if not (is_original and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)):
        return None
    file = _RetryingFile(stream.fileno(), "w", closefd=False)
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(file), stream.encoding, stream.errors, line_buffering=True))
    return file
