"""Keeps the embedded server to its owner, on Linux.

`temporal` cannot authenticate, and its inner services listen on ports of their own, so a proxy in front would close
nothing. Instead it runs in a network namespace that nothing else is in, with one way in:

    gate        listens on the host's loopback, and admits only the owner's connections (peers.py)
    └ relay     is in the namespace. It is handed each admitted socket, and copies its bytes (relay.py)
      └ server

A socket stays in the namespace where it was made, whichever process holds it, so the relay can join the two. The gate
and the relay cannot be one process: without root, a network namespace comes only with a user namespace, from which
the owner's other processes cannot be inspected. It also means that a slow check never delays admitted traffic.

The three end together, whichever is killed. The gate and the relay each exit when the channel between them closes,
the relay exits when the server does, and the kernel kills the server when the relay dies.

These files import only the standard library, so that they start fast and stay small.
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
    """Why this system cannot have a gate, or None if it can. `needed` are files that the server must reach."""
    if sys.platform != "linux":
        return "this system has no network namespaces"
    trial = subprocess.run(_calling("_try_out", list(map(str, needed))), stdin=subprocess.DEVNULL, capture_output=True)
    if trial.returncode == 0:
        return None
    lines = trial.stderr.decode(errors="replace").splitlines()
    return lines[-1] if lines else f"the trial of a network namespace ended with status {trial.returncode}"


def behind_gate(command: list[str], port: int, ui_port: int, locks: Sequence[int]) -> list[str]:
    """A command that runs the server's `command` behind a gate. `locks` are inherited files for it alone to hold."""
    return _calling("_run", port, ui_port, list(locks)) + command


def _calling(function: str, *arguments: object) -> list[str]:
    # By path, since `dawam` may be importable only through variables that the server does not get.
    root = str(Path(__file__).parents[1])
    code = f"import sys; sys.path.append({root!a}); from embedded import gate; gate.{function}(*{arguments!a})"
    return [sys.executable, "-I", "-S", "-c", code]


def _try_out(needed: list[str]) -> None:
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
    """Returns when the relay is gone."""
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
    """Once, so that whoever is refused cannot fill the owner's disk."""
    print(f"Refused a connection: {reason}", flush=True)


def _enter_namespace() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    # Root needs no user namespace. Others' ids stay unmapped in theirs, which changes none of their rights to files.
    if libc.unshare(_CLONE_NEWNET) and libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(f"unshare: {os.strerror(ctypes.get_errno())}")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _start_server(command: list[str], locks: list[int]) -> None:
    server = subprocess.Popen(command, pass_fds=locks, preexec_fn=partial(_die_with, os.getpid()))
    threading.Thread(target=lambda: os._exit(server.wait()), daemon=True).start()


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:  # It died before the kernel was asked.
        os._exit(1)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
