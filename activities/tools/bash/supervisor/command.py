"""A running command, as its supervisor sees it."""

import os
import select
import signal
import sys
import termios
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from .output import Output

TERMINAL_SIZE = 40, 120
KILL_AFTER_SECONDS = 2.0
LINGER_SECONDS = 0.2
CHUNK_BYTES = 1 << 16
PR_SET_CHILD_SUBREAPER = 36
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


class Command:
    """A process group, and the pipe or terminal that it writes to."""

    def __init__(self, output: Output, keys: Path | None) -> None:
        """This opens its files at once, since `select` cannot take the high numbers that come after a sandbox's."""
        self.exit_code: int | None = None
        self.writing = True
        self._output = output
        self._alarm, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(alarm)
        self._typed = b""
        # Opened for writing too, so that it does not read as ended between writers.
        self._keys = [os.open(keys, os.O_RDWR)] if keys else []
        self._pipe, self._far_end = open_terminal() if keys else os.pipe()

    def start(self, program: list[str], environment: dict[str, str], ignored: Collection[int] = ()) -> None:
        """The program goes on ignoring the signals in `ignored`, as this process does."""
        stdout: tuple[Any, ...] = (os.POSIX_SPAWN_DUP2, self._far_end, 1)
        group: dict[str, Any] = {"setpgroup": 0}
        if self._keys:
            # A session's leader takes the first terminal that it opens for its own, which is what makes Ctrl-C work.
            stdout, group = (os.POSIX_SPAWN_OPEN, 1, os.ttyname(self._far_end), os.O_RDWR, 0), {"setsid": True}
        self._pid = os.posix_spawn(
            program[0],
            program,
            environment,
            file_actions=[stdout, (os.POSIX_SPAWN_DUP2, 1, 2)],
            setsigmask=(),
            setsigdef={*ENDING_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ} - set(ignored),
            **group,
        )
        os.close(self._far_end)

    def wait(self, seconds: float) -> None:
        """Take in the next output or the shell's exit, if either comes in time, and pass on what was typed."""
        sources = [self._alarm, self._pipe, *self._keys] if self.writing else [self._alarm]
        sinks = [self._pipe] if self.writing and self._typed else []
        ready, has_room, _ = select.select(sources, sinks, [], max(0, seconds))
        if self._keys and self._keys[0] in ready:
            self._typed += os.read(self._keys[0], CHUNK_BYTES)
        try:
            if self._pipe in ready:
                data = os.read(self._pipe, CHUNK_BYTES)
                self._output.add(data)
                self.writing = bool(data)
            if has_room:
                self._typed = self._typed[os.write(self._pipe, self._typed) :]
        except BlockingIOError:
            pass
        except OSError:  # This is how a terminal says that nothing has it open any more.
            self.writing = False
        self._output.publish()
        if self._alarm in ready:
            os.read(self._alarm, CHUNK_BYTES)
            self._reap()

    def stop(self) -> None:
        if sys.platform == "linux":
            adopt_orphans()
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + KILL_AFTER_SECONDS
        while self._signal(0) and time.monotonic() < deadline:
            self.wait(0.02)
        self.kill()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def linger(self) -> None:
        """Take in what is still on its way, as through `tee`, without waiting for children that stay."""
        deadline = time.monotonic() + LINGER_SECONDS
        while self.writing and (left := deadline - time.monotonic()) > 0:
            self.wait(left)

    def drain(self, seconds: float) -> bool:
        """Discard output for a while, and say whether children that stay may write more.

        They would die of SIGPIPE if nobody read. A terminal is closed, as a window is.
        """
        if self._keys and self.writing:
            os.close(self._pipe)
            self.writing = False
        if self.writing and select.select([self._pipe], [], [], seconds)[0]:
            self.writing = bool(os.read(self._pipe, CHUNK_BYTES))
        return self.writing

    def _reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._pid:
                    code = os.waitstatus_to_exitcode(child[1])
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            pass

    def _signal(self, number: int) -> bool:
        is_left = False
        for group in {self._pid} | groups_in(self._pid if self._keys else os.getpid()):
            try:
                os.killpg(group, number)
            except (ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
                continue
            is_left = True
        return is_left


def groups_in(session: int) -> set[int]:
    """The other process groups of a session. `timeout` makes one, and so does a shell for each of its jobs."""
    groups = set()
    for name in os.listdir("/proc") if sys.platform == "linux" else ():  # noqa: PTH208
        try:
            if name.isdecimal() and os.getsid(int(name)) == session:
                groups.add(os.getpgid(int(name)))
        except OSError:
            continue
    return groups - {os.getpgrp()}


def open_terminal() -> tuple[int, int]:
    near_end, far_end = os.openpty()
    modes = termios.tcgetattr(far_end)
    modes[1] &= ~termios.ONLCR  # The model is to read lines that end as they do in any other output.
    termios.tcsetattr(far_end, termios.TCSANOW, modes)
    termios.tcsetwinsize(far_end, TERMINAL_SIZE)
    os.set_blocking(near_end, False)
    return near_end, far_end


def adopt_orphans() -> None:
    """A dead orphan stays in its group until it is reaped, and a container's init may be slow to do that."""
    with suppress(ImportError):  # Some builds of Python lack it. Stopping then takes its full time.
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
