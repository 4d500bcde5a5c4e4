"""Turns SIGTERM into a request to stop, so that workers can finish their work first.

A process has one handler for a signal, but may have several workers, in any threads. So they all wait on one list, and
the first signal tells every one. It also puts back the default action, so that a second signal kills the process.

Only the main thread can set a handler. And an application that has set its own has its own way to stop, which cancels
its workers or leaves their blocks. In both cases we set none.
"""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_waiters: list[Callable[[], object]] = []
_replaced: dict[int, Any] = {}
"""The handlers that ours has replaced, by signal."""
_received: list[int] = []
_must_exit = False

# A child that a tool forks has no workers, and must die of the first signal.
os.register_at_fork(after_in_child=_waiters.clear)


@contextmanager
def stop_request(*, is_command: bool = False, then_exit: bool = False) -> Iterator[asyncio.Event]:
    """Yield an event that SIGTERM sets.

    Args:
        is_command: The process is Dawam's own. Ctrl-C then sets the event too, and any other handler is replaced.
        then_exit: The caller cannot make its program end. So the signal is only put off, until every block has ended.
    """
    global _must_exit
    requested = asyncio.Event()
    waiter = partial(asyncio.get_running_loop().call_soon_threadsafe, requested.set)
    is_main = threading.current_thread() is threading.main_thread()
    _waiters.append(waiter)
    if _received:
        requested.set()
    elif is_main:
        for number in (signal.SIGTERM, signal.SIGINT) if is_command else (signal.SIGTERM,):
            if is_command or signal.getsignal(number) == signal.SIG_DFL:
                _replaced.setdefault(number, signal.signal(number, _handle))
    try:
        yield requested
    finally:
        _waiters.remove(waiter)
        _must_exit = _must_exit or (then_exit and bool(_received))
        if not _waiters:
            if _must_exit:
                _exit(_received[0])
            if is_main:
                _put_back(_replaced)
                _replaced.clear()
            _received.clear()


def _handle(number: int, _frame: object) -> None:
    _put_back(dict.fromkeys((number, *_replaced), signal.SIG_DFL))
    if not _waiters:
        # The handler has outlived its workers, since the last was in another thread or someone saved and restored it.
        _exit(number)
    _received.append(number)
    for waiter in list(_waiters):
        waiter()


def _put_back(handlers: dict[int, Any]) -> None:
    """Replace our handler, but none that the application has set since."""
    for number, handler in handlers.items():
        if signal.getsignal(number) is _handle:
            signal.signal(number, handler)


def _exit(number: int) -> None:
    signal.raise_signal(number)
    # The first process of a container does not die of a signal.
    raise SystemExit(128 + number)
