"""Catching a translator that attempts I/O, with an audit hook. It guards against mistakes, and is not a sandbox."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType

_IO = ("open", "os.", "socket.", "subprocess.", "sqlite3.", "shutil.", "time.sleep", "builtins.input", "_thread.start")
_translating = ContextVar("translating", default=False)


class ForbiddenIoError(RuntimeError):
    pass


@contextmanager
def no_io() -> Iterator[None]:
    """Any I/O inside the block raises ForbiddenIoError, except that of an import."""
    _install()
    token = _translating.set(True)
    try:
        yield
    finally:
        _translating.reset(token)


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, _: object) -> None:
    if _translating.get() and event.startswith(_IO) and not _importing(sys._getframe()):
        raise ForbiddenIoError(f"a translator may not do I/O ({event}): move that to its executor")


def _importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
