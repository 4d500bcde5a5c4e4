"""A supervisor's duties in a session's sandbox, for as long as any process of its command lives.

The supervisor registers in the session's folder, so that later supervisors can join its network, and runs the guard's
checks. Supervisors have no channel to each other. They share only the files that `session_folder.py` lists.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dawam.store.locks import locked, try_lock

from .bubblewrap import Launch
from .process_setup import enter_session_network
from .session_folder import SUPERVISORS, living_supervisors, read_made_by_session

_CHECK_SECONDS = 2.0


class Supervision:
    def __init__(self, launch: Launch) -> None:
        """Register this process as a supervisor of the session, and move it into the session's network, if any."""
        self._guard = launch.guard
        self._folder = launch.folder
        self._notes = launch.folder / "notes"
        self._next_check = time.monotonic() + _CHECK_SECONDS
        with locked(launch.folder / "lock"):
            others = living_supervisors(launch.folder)
            namespace = enter_session_network(others) if launch.network == "session" else 0
            self._own_file = launch.folder / SUPERVISORS / f"{os.getpid()}.{namespace}"
            # The file is new, so its lock is free. It stays open, and so locked, until this process ends.
            try_lock(os.open(self._own_file, os.O_WRONLY | os.O_CREAT, 0o600))

    @property
    def is_deleted(self) -> bool:
        """Whether the session's folder has been deleted."""
        return not self._own_file.exists()

    def check(self) -> None:
        """Disable whatever the command has left for the user's git or Claude Code to run."""
        started = time.monotonic()
        if self._guard:
            known = read_made_by_session(self._folder)
            self._guard.made_by_session |= known
            notes = self._guard.disable_new(_approved_until(self._folder))
            _append(self._notes, "".join(f"\n[{note}]" for note in notes))
            _append(self._folder / "made", "".join(f"{path}\0" for path in self._guard.made_by_session - known))
        # A large workspace is checked less often, so that checks never take more than a twentieth of a core.
        self._next_check = time.monotonic() + max(_CHECK_SECONDS, 20 * (time.monotonic() - started))

    def check_if_due(self) -> None:
        if time.monotonic() > self._next_check:
            self.check()

    def take_notes(self) -> bytes:
        """The session's unreported notes on disabled files. Some may be of an earlier command that left a child."""
        try:
            taken = self._notes.rename(self._notes.with_suffix(f".{os.getpid()}"))
        except OSError:
            return b""
        notes = taken.read_bytes()
        taken.unlink()
        return notes + b"\n"


@contextmanager
def outside_sandbox(folder: Path | None) -> Iterator[None]:
    """Tell the session's other supervisors that a command runs outside the sandbox, and afterwards when it ended.

    Their guards then keep the settings that this command writes. With no folder, this does nothing.
    """
    with ExitStack() as stack:
        if folder:
            with suppress(FileNotFoundError):  # No command has run in the sandbox yet.
                descriptor = stack.enter_context(locked(folder / "approved", shared=True))
                stack.callback(os.utime, descriptor)
        yield


def _approved_until(folder: Path) -> float:
    """The ctime at which the last command outside the sandbox ended: infinity if one still runs, and 0 if none ran."""
    try:
        # Checks take turns, or one check could mistake another's brief lock on the file for that of a command.
        with (folder / "approved").open() as file, locked(folder / "lock"):
            is_running = not try_lock(file.fileno())
            return math.inf if is_running else os.fstat(file.fileno()).st_ctime_ns
    except OSError:
        return 0


def _append(path: Path, text: str) -> None:
    if text:
        with suppress(OSError), path.open("ab") as file:
            file.write(os.fsencode(text))
