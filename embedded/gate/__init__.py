"""The gate, which lets only its owner reach the embedded server. It needs Linux.

`temporal` cannot authenticate clients, and its internal services listen on ports of their own, so a proxy in front of
it would protect nothing. Instead the server runs in a network namespace of its own, which has one way in:

    gate        listens on the machine's loopback, and admits only the owner's connections (peers.py)
    └ relay     runs in the namespace. The gate passes it each admitted socket, and it copies the bytes (relay.py)
      └ server

A socket stays in the namespace where it was made, whichever process holds it. So the relay can hold a client's socket
from outside and a connection to the server from inside, and join the two.

The gate and the relay cannot be one process. Without root, a network namespace comes only with a user namespace, and
from there the owner's other processes cannot be inspected. The split also keeps a slow check from delaying traffic
that has been admitted.

If any of the three processes is killed, all of them end. The gate and the relay each exit when the channel between them
closes, the relay exits when the server does, and the kernel kills the server when the relay dies.

This folder runs under `python -I -S` as a top-level package, so that the processes start fast and stay small. Its files
may import only the standard library and each other.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from .peers import Peers
from .relay import Relay, hand_over

_HOST = "127.0.0.1"
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_PR_SET_PDEATHSIG = 1
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def find_obstacle(needed: Sequence[Path]) -> str | None:
    """Why this system cannot have a gate, or None if it can. The server must be able to reach `needed`."""
    if sys.platform != "linux":
        return "this system has no network namespaces"
    probe = subprocess.run(
        _python_command("_probe", list(map(str, needed))), stdin=subprocess.DEVNULL, capture_output=True
    )
    if probe.returncode == 0:
        return None
    lines = probe.stderr.decode(errors="replace").splitlines()
    return lines[-1] if lines else f"the test of a network namespace ended with status {probe.returncode}"


def behind_gate(command: list[str], port: int, ui_port: int, locks: Sequence[int]) -> list[str]:
    """Wrap the server's command in a gate. `locks` are inherited descriptors that only the server is to keep open."""
    return _python_command("_run", port, ui_port, list(locks)) + command


def _python_command(function: str, *arguments: object) -> list[str]:
    """A command that calls a function of this module in a new interpreter."""
    # Import by path, since `dawam` may be importable only through variables that the server does not get.
    root = str(Path(__file__).parents[1])
    code = f"import sys; sys.path.append({root!a}); import gate; gate.{function}(*{arguments!a})"
    return [sys.executable, "-I", "-S", "-c", code]


def _probe(needed: list[str]) -> None:
    """Try all that a gate needs, and exit with the reason if something fails."""
    try:
        with socket.create_server((_HOST, 0)) as listener, socket.create_connection(listener.getsockname()):
            if Peers().refusal(listener.accept()[0]):
                sys.exit("this system does not tell which process holds a socket")
        _enter_namespace()
        for path in needed:
            Path(path).stat()  # In a user namespace, root loses its right to enter other users' folders.
    except OSError as error:
        sys.exit(f"a network namespace cannot be used here ({error})")


def _run(port: int, ui_port: int, locks: list[int]) -> None:
    """Fork. The parent is the gate, and the child is the relay, which starts the server."""
    listeners = [socket.create_server((_HOST, each), backlog=socket.SOMAXCONN) for each in (port, ui_port)]
    gate_end, relay_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        relay_end.close()
        _close(locks)
        _admit(listeners, gate_end)
    else:
        for each in (gate_end, *listeners):
            each.close()
        _enter_namespace()
        _start_server(sys.argv[1:], locks)
        _close(locks)
        Relay(relay_end, ui_port).run()


def _admit(listeners: list[socket.socket], channel: socket.socket) -> None:
    """Check each new connection and pass it to the relay, until the relay is gone."""
    peers = Peers()
    while True:
        ready, _, _ = select.select([channel, *listeners], [], [])
        if channel in ready:
            return
        for listener in ready:
            with suppress(OSError), listener.accept()[0] as client:
                if reason := peers.refusal(client):
                    _log_once(reason)
                else:
                    hand_over(channel, client)


@cache
def _log_once(reason: str) -> None:
    """Each reason is logged only once, so that a refused client cannot fill the owner's disk."""
    print(f"Refused a connection: {reason}", flush=True)


def _enter_namespace() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    # Only root can do without a user namespace. No ids are mapped in it, which leaves the user's file rights unchanged.
    if libc.unshare(_CLONE_NEWNET) and libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(f"unshare: {os.strerror(ctypes.get_errno())}")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _start_server(command: list[str], locks: list[int]) -> None:
    server = subprocess.Popen(command, pass_fds=locks, preexec_fn=partial(_die_with, os.getpid()))
    threading.Thread(target=lambda: os._exit(server.wait()), daemon=True).start()


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:  # The parent died before the call above.
        os._exit(1)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
