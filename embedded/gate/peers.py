"""Finds the process at the other end of a loopback connection, and decides whether it may reach the embedded server.

TCP carries no credentials, but both ends are in this kernel, whose `sock_diag` interface gives the user and the inode
of the client's socket. The user is not enough: a sandboxed command with network access runs as the owner, on the same
loopback. So the sandbox marks its commands with a hard RLIMIT_LOCKS of 0. The kernel does not enforce that limit,
children inherit it, and none of them can raise it. Being in a user namespace could not serve as the mark, since the
owner's browser may be in one.

The check fails closed. It looks in /proc for an unmarked process that holds the socket, and refuses if it finds none.
So a marked process gains nothing by closing its socket, leaving it in an unread message, or hiding its files in /proc.
"""

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")
"""nlmsghdr: length, type and flags."""
_REQUEST = struct.Struct("=BB2xI4s16s16s4xII")
"""inet_diag_req_v2: family, protocol, states, both ports, both addresses, and the two halves of a cookie."""
_REPLY = struct.Struct("=4x4s56xII")
"""inet_diag_msg: both ports, user and inode."""
_LOCKS_LIMIT = re.compile(rb"^Max file locks +\S+ +(\S+)", re.MULTILINE)
_RECENT_HOLDERS = 32


class Peers:
    def __init__(self) -> None:
        self._recent_holders: list[int] = []
        # A server that was itself started in a sandbox, as by Dawam's own tests, has only marked clients.
        self._ignores_mark = _is_marked(os.getpid())

    def refusal(self, client: socket.socket) -> str | None:
        """Why this accepted connection is refused, or None if it is admitted."""
        found = _far_socket(client)
        if not found:
            return "its socket is closed"
        user, inode = found
        if user != os.geteuid():
            return f"it comes from user {user}"
        for pid in self._candidate_pids():
            if self._is_unmarked_holder(pid, inode):
                self._recent_holders = [pid, *(each for each in self._recent_holders if each != pid)][:_RECENT_HOLDERS]
                return None
        return "it comes from a sandboxed command, or from a process that cannot be inspected in /proc"

    def _candidate_pids(self) -> Iterator[int]:
        """Every process, the likeliest first. A client has usually connected before, or else has just started."""
        yield from self._recent_holders
        yield from sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)  # noqa: PTH208

    def _is_unmarked_holder(self, pid: int, inode: int) -> bool:
        with suppress(OSError), ExitStack() as stack:
            descriptors = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            if name := _find_socket(descriptors, inode):
                # Check the socket again after reading the mark, which could be that of a new process with the same
                # pid. In that case the folder that we hold open is empty.
                return (self._ignores_mark or not _is_marked(pid)) and _is_socket(descriptors, name, inode)
        return False


def _far_socket(client: socket.socket) -> tuple[int, int] | None:
    """The user and the inode of the socket at the client's end."""
    if not (far := _far_address(client)):
        return None
    (far_host, far_port), (host, port) = far, client.getsockname()
    ports = struct.pack("!HH", far_port, port)
    addresses = socket.inet_aton(far_host), socket.inet_aton(host)
    request = _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, _ANY, ports, *addresses, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        reply = kernel.recv(4096)
    # If the connection has been reset meanwhile, the reply may be about a new one with the same ports.
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY or not _far_address(client):
        return None
    found_ports, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # If no connection matches, the kernel answers with any listener on the far port.
    return (user, inode) if found_ports == ports and inode else None


def _far_address(client: socket.socket) -> tuple[str, int] | None:
    """None once the connection has been reset."""
    try:
        host, port = client.getpeername()
    except OSError:
        return None
    return host, port


def _find_socket(descriptors: int, inode: int) -> str | None:
    newest_first = reversed(os.listdir(descriptors))
    return next((name for name in newest_first if _is_socket(descriptors, name, inode)), None)


def _is_socket(descriptors: int, name: str, inode: int) -> bool:
    try:
        return os.readlink(name, dir_fd=descriptors) == f"socket:[{inode}]"
    except FileNotFoundError:
        return False


def _is_marked(pid: int) -> bool:
    hard_limit = _LOCKS_LIMIT.search(Path(f"/proc/{pid}/limits").read_bytes())
    return hard_limit is None or hard_limit[1] == b"0"
