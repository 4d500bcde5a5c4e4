"""The log of the worker that runs inside `dawam run`, and so shares the user's terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from dawam.frontends.cli.connecting import OUTAGE_NOTES
from dawam.local.hosting import local_file
from dawam.local.target import Target
from dawam.session.text import one_line
from dawam.store.blobs.room import outages


class _Handler(logging.FileHandler):
    def __init__(self, target: Target, say: Callable[[str], None]) -> None:
        path = local_file(target.connection.config, target.session, "log")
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
def worker_log(target: Target, say: Callable[[str], None]) -> Iterator[None]:
    """Write Dawam's warnings to the file that a background worker would use, and show the first line of each."""
    logger = logging.getLogger("dawam")
    with closing(_Handler(target, say)) as handler:
        logger.addHandler(handler)
        outages.removeHandler(OUTAGE_NOTES)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            outages.addHandler(OUTAGE_NOTES)
