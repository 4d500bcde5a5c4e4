"""What a supervisor does to its own process so that its command inherits it: a mark, and the session's network.

The mark lets Dawam's own command line tell that a model started it, even if the process has changed its environment or
its parent. Linux has a limit on file locks that it no longer enforces. Children inherit the limit and cannot raise it
again, so its hard value serves as the mark: 1 for a model's command, and 0 for one in a sandbox. Other systems have
only an environment variable.

A session's commands share a loopback by sharing a network namespace. Only the supervisors inside that namespace keep it
alive, so it outlives a worker, and costs nothing once the last command has ended. An ordinary user can make a network
namespace only inside a user namespace, so there is one of those too, which maps the user to itself. Bubblewrap makes a
further user namespace inside it, from which a command cannot configure the network.
"""

import fcntl
import os
import resource
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

with suppress(ImportError):  # Some builds of Python lack ctypes. Each command then gets a loopback of its own.
    import ctypes

    _libc = ctypes.CDLL(None, use_errno=True)

_RLIMIT_LOCKS = 10
_MARK_VARIABLE = "DAWAM_MODEL_COMMAND"
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def mark_as_model_command(*, sandboxed: bool) -> dict[str, str]:
    """Mark this process and its children. Returns the environment variable that the children must also be given."""
    if sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] != 0:
        limit = 0 if sandboxed else 1
        resource.setrlimit(_RLIMIT_LOCKS, (limit, limit))
    return {_MARK_VARIABLE: "1"}


def is_model_command() -> bool:
    """Whether this process descends from a command that a model ran."""
    if _MARK_VARIABLE in os.environ:
        return True
    return sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] in (0, 1)


def enter_session_network(supervisors: Iterable[Path]) -> int:
    """Join the network namespace of one of the session's supervisors, or else make a new one. Returns its inode.

    Each supervisor is given as its file, which is named PID.NAMESPACE.
    """
    if not any(_join_network_of(supervisor) for supervisor in supervisors):
        _make_network()
    return Path("/proc/self/ns/net").stat().st_ino


def _join_network_of(supervisor: Path) -> bool:
    namespaces = Path(f"/proc/{supervisor.stem}/ns")
    with ExitStack() as stack:
        try:
            user = stack.enter_context((namespaces / "user").open())
            net = stack.enter_context((namespaces / "net").open())
        except OSError:  # The supervisor has just ended.
            return False
        # The PID may belong to another process by now, or may have been recorded in another container.
        if f".{os.fstat(net.fileno()).st_ino}" != supervisor.suffix:
            return False
        _raise_if_failed(_libc.setns(user.fileno(), _CLONE_NEWUSER))
        _raise_if_failed(_libc.setns(net.fileno(), _CLONE_NEWNET))
    return True


def _make_network() -> None:
    user, group = os.geteuid(), os.getegid()
    _raise_if_failed(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    # The loopback of a new namespace is down.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _raise_if_failed(result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot enter a network namespace: {os.strerror(number)}")
