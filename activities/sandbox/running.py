"""A supervisor's part in a session's sandbox, for as long as any process of its command lives.

The session's commands share a loopback by sharing a network namespace. Nothing keeps that namespace but the supervisors
that are in it, so it outlives a worker, and costs nothing once the last command has ended. Each supervisor holds a lock
on a file, `supervisors/PID.NAMESPACE`, by which the next one finds it.

An ordinary user can make a network namespace only inside a user namespace, so there is one of those too. It maps the
user to itself. Bubblewrap makes a further one inside, from which a command has no power over the network.
"""

import fcntl
import math
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dawam.store.locks import is_locked, locked, try_lock

from .bubblewrap import Launch

with suppress(ImportError):  # Some builds of Python lack it. Each command then gets a loopback of its own.
    import ctypes

    _libc = ctypes.CDLL(None, use_errno=True)

SUPERVISORS = "supervisors"
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CHECK_SECONDS = 2.0


class Running:
    def __init__(self, launch: Launch) -> None:
        """This moves the process into the session's network."""
        self._guard = launch.guard
        self._folder, self._notes = launch.folder, launch.folder / "notes"
        self._due = time.monotonic() + _CHECK_SECONDS
        with locked(launch.folder / "lock"):
            others = living_supervisors(launch.folder)
            if launch.network == "session" and not any(_join_network_of(other) for other in others):
                _make_network()
            namespace = Path("/proc/self/ns/net").stat().st_ino if launch.network == "session" else 0
            self._entry = launch.folder / SUPERVISORS / f"{os.getpid()}.{namespace}"
            # The file is new, so its lock is free. It stays open, and so locked, until this process ends.
            try_lock(os.open(self._entry, os.O_WRONLY | os.O_CREAT, 0o600))

    @property
    def is_deleted(self) -> bool:
        return not self._entry.exists()

    def check(self) -> None:
        """Disable whatever the command has left for the user's git to run."""
        started = time.monotonic()
        if self._guard:
            self._guard.made |= (known := made_in(self._folder))
            notes = self._guard.disable_new(_approved_until(self._folder))
            _append(self._notes, "".join(f"\n[{note}]" for note in notes))
            _append(self._folder / "made", "".join(f"{path}\0" for path in self._guard.made - known))
        # A large workspace is checked less often, so that this never takes more than a twentieth of a core.
        self._due = time.monotonic() + max(_CHECK_SECONDS, 20 * (time.monotonic() - started))

    def check_if_due(self) -> None:
        if time.monotonic() > self._due:
            self.check()

    def take_notes(self) -> bytes:
        """What checks have disabled, also after an earlier command of the session had reported."""
        try:
            taken = self._notes.rename(self._notes.with_suffix(f".{os.getpid()}"))
        except OSError:
            return b""
        notes = taken.read_bytes()
        taken.unlink()
        return notes + b"\n"


def made_in(folder: Path) -> set[Path]:
    """The `made` of the session's earlier guards."""
    try:
        return set(map(Path, os.fsdecode((folder / "made").read_bytes()).split("\0")[:-1]))
    except FileNotFoundError:
        return set()


@contextmanager
def approved(folder: Path | None) -> Iterator[None]:
    """Tell the session's other supervisors that a command runs outside the sandbox, and then when it ended."""
    with ExitStack() as stack:
        if folder:
            with suppress(FileNotFoundError):  # No command has run in the sandbox yet.
                descriptor = stack.enter_context(locked(folder / "approved", shared=True))
                stack.callback(os.utime, descriptor)
        yield


def _approved_until(folder: Path) -> float:
    try:
        # Checks take turns, or one could mistake the lock of another check for that of a command.
        with (folder / "approved").open() as file, locked(folder / "lock"):
            return os.fstat(file.fileno()).st_ctime_ns if try_lock(file.fileno()) else math.inf
    except OSError:
        return 0


def _append(path: Path, text: str) -> None:
    if text:
        with suppress(OSError), path.open("ab") as file:
            file.write(os.fsencode(text))


def living_supervisors(folder: Path) -> list[Path]:
    """The caller holds the folder's lock. The files of those that have ended are deleted."""
    living = []
    for entry in (folder / SUPERVISORS).iterdir():
        if is_locked(entry, exclusively=True):
            living.append(entry)
        else:
            entry.unlink()
    return living


def _join_network_of(supervisor: Path) -> bool:
    with ExitStack() as stack:
        try:
            user, net = (stack.enter_context(Path(f"/proc/{supervisor.stem}/ns", k).open()) for k in ("user", "net"))
        except OSError:  # It has just ended.
            return False
        # Its number may be another process's by now, or in another container.
        if f".{os.fstat(net.fileno()).st_ino}" != supervisor.suffix:
            return False
        _check(_libc.setns(user.fileno(), _CLONE_NEWUSER))
        _check(_libc.setns(net.fileno(), _CLONE_NEWNET))
    return True


def _make_network() -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _check(result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot enter a network namespace: {os.strerror(number)}")
