"""Output and logs that go to a file, whose disk may fill. What cannot be written yet is kept, and written later."""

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


class PatientFile(io.FileIO):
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
def patient_streams() -> Iterator[None]:
    """At the end this waits until all of stdout is written, since it may hold the answer."""
    stdout, stderr = _make_patient("stdout"), _make_patient("stderr")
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


def _make_patient(name: str) -> PatientFile | None:
    stream = getattr(sys, name)
    is_original = stream is not None and stream is getattr(sys, f"__{name}__")
    if not (is_original and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)):
        return None
    file = PatientFile(stream.fileno(), "w", closefd=False)
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(file), stream.encoding, stream.errors, line_buffering=True))
    return file
