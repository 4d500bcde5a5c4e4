"""Keeps Python's logs off the terminal, in commands whose own output is all that the user should see.

Temporal's SDK logs each retried activity with a traceback, and the user already sees what matters of that as progress.
So logs are dropped, except for warnings that Dawam is waiting out an outage, and those of `worker_log`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from temporalio.runtime import Runtime, TelemetryConfig

from dawam.client.connection import Connection, connect
from dawam.config import Config
from dawam.session.text import one_line
from dawam.store.blobs.room import outages

from .text import note


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


_OUTAGE_NOTES = _Notes()


def silence_logs() -> None:
    logging.getLogger().addHandler(logging.NullHandler())
    outages.addHandler(_OUTAGE_NOTES)
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)), error_if_already_set=False)


async def connect_quietly(config: Config | None = None) -> Connection:
    silence_logs()
    return await connect(config or Config.load())


@contextmanager
def warnings_shown() -> Iterator[None]:
    """For a command that calls the application's code: show what Dawam logs of it, such as a hook's traceback."""
    logger = logging.getLogger("dawam")
    outages.removeHandler(_OUTAGE_NOTES)
    logger.addHandler(_OUTAGE_NOTES)
    try:
        yield
    finally:
        logger.removeHandler(_OUTAGE_NOTES)
        outages.addHandler(_OUTAGE_NOTES)


class _WorkerLog(logging.FileHandler):
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self.setLevel(logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The disk may be full, and the user sees the message in any case.
            super().emit(record)
        first, _, rest = record.getMessage().partition("\n")
        self._say(f"! {one_line(first, 400)}" + (f" (more in {self.baseFilename})" if rest else ""))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. The text stays in the file's buffer, and is written with the next record."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def worker_log(path: Path, say: Callable[[str], None]) -> Iterator[None]:
    """For the worker inside `dawam run`: write Dawam's warnings to a file, and show the first line of each."""
    logger = logging.getLogger("dawam")
    with closing(_WorkerLog(path, say)) as handler:
        logger.addHandler(handler)
        outages.removeHandler(_OUTAGE_NOTES)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            outages.addHandler(_OUTAGE_NOTES)
