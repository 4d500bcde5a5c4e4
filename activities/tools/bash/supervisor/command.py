"""The processes of a running command: starting them, reading their output, typing into them and stopping them."""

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

from .output import OutputWriter

TERMINAL_SIZE = 40, 120
KILL_AFTER_SECONDS = 2.0
LINGER_SECONDS = 0.2
CHUNK_BYTES = 1 << 16
PR_SET_CHILD_SUBREAPER = 36
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


class Command:
    """A process group, and the pipe or terminal that it writes to."""

    def __init__(self, output: OutputWriter, keys: Path | None) -> None:
        """Opens its files before a sandbox opens its many, since `select` cannot take high descriptor numbers."""
        self.exit_code: int | None = None
        self.may_write = True
        self._output = output
        # A byte arrives on this pipe when a child exits, which wakes `select`.
        self._wakeup, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_writer)
        self._typed = b""
        # Open it for writing too, or it would read as end-of-file between two writers.
        self._keys = [os.open(keys, os.O_RDWR)] if keys else []
        self._pipe, self._far_end = open_terminal() if keys else os.pipe()

    def start(self, program: list[str], environment: dict[str, str], ignored: Collection[int] = ()) -> None:
        """The program inherits this process's ignoring of the signals in `ignored`. The others are reset."""
        stdout: tuple[Any, ...] = (os.POSIX_SPAWN_DUP2, self._far_end, 1)
        group: dict[str, Any] = {"setpgroup": 0}
        if self._keys:
            # The first terminal that a session leader opens becomes its controlling terminal, which Ctrl-C needs.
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
        """Wait up to `seconds` for output or for the shell's exit, and pass on any keys that were typed."""
        sources = [self._wakeup, self._pipe, *self._keys] if self.may_write else [self._wakeup]
        sinks = [self._pipe] if self.may_write and self._typed else []
        ready, has_room, _ = select.select(sources, sinks, [], max(0, seconds))
        if self._keys and self._keys[0] in ready:
            self._typed += os.read(self._keys[0], CHUNK_BYTES)
        try:
            if self._pipe in ready:
                data = os.read(self._pipe, CHUNK_BYTES)
                self._output.add(data)
                self.may_write = bool(data)
            if has_room:
                self._typed = self._typed[os.write(self._pipe, self._typed) :]
        except BlockingIOError:
            pass
        except OSError:  # A terminal raises this once no process has it open.
            self.may_write = False
        self._output.publish()
        if self._wakeup in ready:
            os.read(self._wakeup, CHUNK_BYTES)
            self._reap()

    def stop(self) -> None:
        """Send SIGTERM, and after a while SIGKILL."""
        if sys.platform == "linux":
            adopt_orphans()
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + KILL_AFTER_SECONDS
        while self._signal(0) and time.monotonic() < deadline:
            self.wait(0.02)
        self.kill()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def read_remaining(self) -> None:
        """Read output that is still on its way, as through `tee`, without waiting for children that keep running."""
        deadline = time.monotonic() + LINGER_SECONDS
        while self.may_write and (left := deadline - time.monotonic()) > 0:
            self.wait(left)

    def drain(self, seconds: float) -> bool:
        """Discard output for up to `seconds`. Returns whether children that keep running may write more.

        They would die of SIGPIPE if nothing read their pipe. A terminal is closed instead, as its window would be.
        """
        if self._keys and self.may_write:
            os.close(self._pipe)
            self.may_write = False
        if self.may_write and select.select([self._pipe], [], [], seconds)[0]:
            self.may_write = bool(os.read(self._pipe, CHUNK_BYTES))
        return self.may_write

    def _reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._pid:
                    code = os.waitstatus_to_exitcode(child[1])
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            pass

    def _signal(self, number: int) -> bool:
        """Signal all of the command's process groups. Returns whether any still exists."""
        any_alive = False
        for group in {self._pid} | groups_in(self._pid if self._keys else os.getpid()):
            try:
                os.killpg(group, number)
            except (ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
                continue
            any_alive = True
        return any_alive


def groups_in(session: int) -> set[int]:
    """The other process groups of a Unix session. `timeout` makes one, and so does a shell for each of its jobs."""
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
    modes[1] &= ~termios.ONLCR  # Keep LF as it is, so that lines end as they do in any other output.
    termios.tcsetattr(far_end, termios.TCSANOW, modes)
    termios.tcsetwinsize(far_end, TERMINAL_SIZE)
    os.set_blocking(near_end, False)
    return near_end, far_end


def adopt_orphans() -> None:
    """Become the reaper of orphans. A dead one stays in its group until it is reaped, and init may be slow."""
    with suppress(ImportError):  # Some builds of Python lack it. Stopping then takes its full time.
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
