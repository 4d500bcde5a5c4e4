"""Catches a translator that attempts I/O. It guards against mistakes, and is no sandbox."""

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
