"""Starts and stops the embedded server: Temporal's development server, shared by all commands that use one folder.

No process supervises the server, so its state is kept in that folder:

    alive.lock      The server inherits this lock and holds it until it dies. So the kernel knows whether the server is
                    alive, and nothing that a kill, a reboot or a reused pid leaves behind can mislead us.
    private.lock    Held in the same way if the server runs behind a gate, which admits only its owner (gate/).
    open.lock       Held instead if the system allows no gate, and says why. A live server that holds neither of the
                    two was started by an earlier release.
    change.lock     Held by a process while it starts or stops the server.
    wanted          Exists from a start until a stop, and so distinguishes a dead server from a stopped one.
    ports, pid      The ports for gRPC and the UI, and the server's process.
    ready.json      A `Server`, written once the server is ready.
    dynamic-config  If someone has made it, its lines of KEY=VALUE take the place of Dawam's own dynamic settings.
    unused          Marks a database that has never been used, which a failed start may therefore delete.
"""

import errno
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dawam.session.errors import DawamError
from dawam.store.blobs.disk import write_atomically
from dawam.store.blobs.room import is_full, outages
from dawam.store.locks import is_locked, locked

from .temporal_cli import temporal_binary

_HOST = "127.0.0.1"
_HOST_NAMES = (_HOST, "localhost", "0.0.0.0")
_RETENTION = "876000h"
_FLAGS = (
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=fullfsync=ON",  # On macOS, a plain fsync stops at the drive's cache.
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
)
_DYNAMIC_CONFIG = (
    "history.transferProcessorMaxPollRPS=1000",
    "system.enableActivityEagerExecution=true",
    # Without these two, signals that overlap stall a session. docs/deployment.md says why.
    "history.maximumBufferedEventsBatch=10000",
    'history.cacheNonUserContextLockTimeout="20s"',
    'history.workflowIdReuseMinimalInterval="0s"',
    "matching.enableFairness=true",
    # Fairness holds only within a partition. All four are still read, since an older database may have tasks in them.
    "matching.numTaskqueueWritePartitions=1",
)
_NO_USER_SETTINGS = ("--env-file", os.devnull)
"""Two arguments, since `temporal` ignores this flag when it is written with `=`."""
_WANTED = "wanted"
_PRIVATE = "private.lock"
_OPEN = "open.lock"
_TCP_LISTEN = "0A"
_SPARE_PORTS = range(20_000, 32_768)
"""Below the ports that a system hands out by itself, one of which any program might get while the server restarts."""
_ATTEMPTS = 3
_START_SECONDS = 60
_STOP_SECONDS = 10
_PORT_SECONDS = 2
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Server:
    address: str
    """As in 127.0.0.1:7233."""
    ui: str
    """As in http://127.0.0.1:8233."""
    pid: int
    """The pid of `temporal` itself, and not of its gate. The gate ends when the server does."""


def running(folder: Path) -> Server | None:
    """The folder's server, if it is up and ready."""
    with suppress(FileNotFoundError, ValueError):
        if _is_alive(folder):
            return Server(**json.loads((folder / "ready.json").read_text()))
    return None


def address(folder: Path) -> str | None:
    """The address on which the folder's server listens, or last listened."""
    ports = _read_numbers(folder / "ports")
    return f"{_HOST}:{ports[0]}" if ports else None


def is_wanted(folder: Path) -> bool:
    """Whether the server has been started and not stopped since. It may have died."""
    return (folder / _WANTED).exists()


def is_at(folder: Path, address: str) -> bool:
    """Whether this address belongs to the folder's server, which may be running, restarting or dead."""
    names = [f"{host}:{port}" for port in _read_numbers(folder / "ports")[:1] for host in _HOST_NAMES]
    return address.lower() in names and (
        _is_alive(folder) or is_locked(folder / "change.lock", exclusively=True) or _has_died(folder)
    )


def is_private(folder: Path) -> bool:
    """Whether the folder's server runs, and refuses other users and sandboxed commands."""
    return is_locked(folder / _PRIVATE, exclusively=True)


def warning(folder: Path) -> str | None:
    """The warning for the owner, if the folder's server runs without a gate because the system allows none."""
    if not is_locked(folder / _OPEN, exclusively=True):
        return None
    advice = "Set TEMPORAL_ADDRESS to a server that authenticates"
    if sys.platform == "linux":
        advice += ", or allow unprivileged user namespaces and then run: dawam down"
    return (
        "Every user and program on this machine can reach the embedded Temporal server, and so read your sessions and "
        f"run commands as you.\nIt cannot be kept private: {(folder / _OPEN).read_text()}.\n{advice}"
    )


def start(folder: Path, *, ports: tuple[int, int] | None = (7233, 8233)) -> Server:
    """Return the folder's server, and start it first if need be. `ports` are the preferred ones for gRPC and the UI.

    The OSError of a full disk is raised unchanged, so that the caller can wait for room.
    """
    try:
        if is_wanted(folder) and (server := running(folder)) and not _is_outdated(folder):
            return server
        binary = temporal_binary()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with locked(folder / "change.lock"):
            if _is_outdated(folder):
                _print_note(
                    "Restarting the embedded Temporal server, which an earlier release left open to other users..."
                )
                _terminate(folder)
            server = running(folder) or _start(binary, folder.absolute(), ports or ())
            (folder / _WANTED).touch(0o600)
            return server
    except OSError as error:
        if is_full(error):
            raise
        raise DawamError(f"cannot start the embedded Temporal server in {folder}: {error}") from None


def restart(folder: Path, *, stuck: Server | None) -> None:
    """Restart a server that has died or is `stuck`, unless another process has already restarted or stopped it.

    The server keeps its ports, since the clients that are waiting for it know no others.
    """
    with locked(folder / "change.lock"):
        if not is_wanted(folder) or running(folder) not in (None, stuck):
            return
        if stuck and _is_alive(folder):
            (folder / "ready.json").unlink(missing_ok=True)
            with suppress(ProcessLookupError):  # Kill its gate too, which may be the part that is stuck.
                os.killpg(os.getpgid(stuck.pid), signal.SIGKILL)
            _terminate(folder)
        if not (_is_alive(folder) or _wait_until_free(_read_numbers(folder / "ports"))):
            raise DawamError(f"another program holds its ports, which are listed in {folder / 'ports'}")
        _start(temporal_binary(), folder.absolute(), ())
    outages.warning("Restarted the embedded Temporal server in %s, which had %s.", folder, "hung" if stuck else "ended")


def stop(folder: Path) -> bool:
    """Stop the folder's server, and return whether it was running. Its database is kept."""
    if not folder.is_dir():
        return False
    with locked(folder / "change.lock"):
        was_alive = _is_alive(folder)
        (folder / _WANTED).unlink(missing_ok=True)
        _terminate(folder)
    return was_alive


def _has_died(folder: Path) -> bool:
    """Whether the server is wanted and its ports are free. If they are taken, another server may have its address."""
    ports = _read_numbers(folder / "ports")
    return is_wanted(folder) and tuple(_free_ports(ports)) == ports


def _is_outdated(folder: Path) -> bool:
    """Whether the running server was started by an earlier release, which had no gate."""
    return not (is_private(folder) or is_locked(folder / _OPEN, exclusively=True)) and _is_alive(folder)


def _print_note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _start(binary: Path, folder: Path, preferred: tuple[int, ...]) -> Server:
    earlier = _read_numbers(folder / "ports")
    if not (folder / "temporal.db").exists():
        (folder / "unused").touch(0o600)
    # A port that was free may be taken before the server binds it, so a server that exits gets another try.
    for _ in range(_ATTEMPTS):
        if not _is_alive(folder):  # If it is alive, the process that started it was killed, so finish its job.
            _wait_until_free(earlier)
            _spawn(binary, folder, *_free_ports(earlier, preferred))
        if server := _wait_until_ready(binary, folder):
            (folder / "unused").unlink(missing_ok=True)
            _write(folder / "ready.json", json.dumps(asdict(server)))
            if text := warning(folder):
                _print_note(f"Warning: {text}")
            return server
        if (folder / "unused").exists():  # Temporal cannot repair a schema that it was killed while creating.
            for file in folder.glob("temporal.db*"):
                file.unlink()
    raise _failure(folder, "exited as it started")


def _spawn(binary: Path, folder: Path, port: int, ui_port: int) -> None:
    from dawam.workflows.visibility import TYPES

    from . import gate

    (folder / "ready.json").unlink(missing_ok=True)
    (folder / "pid").unlink(missing_ok=True)
    _write(folder / "ports", f"{port} {ui_port}")
    # The database's name is relative because SQLite reads it as a URI, which a folder's `?` or `#` would cut short.
    command = [str(binary), "server", "start-dev", *_NO_USER_SETTINGS, "--db-filename=temporal.db"]
    command += [f"--ip={_HOST}", f"--port={port}", f"--ui-port={ui_port}", *_FLAGS]
    command += [f"--dynamic-config-value={setting}" for setting in _dynamic_config(folder)]
    # A worker would register them too, but a client may look for sessions before any worker has run.
    command += [f"--search-attribute={name}={kind}" for name, kind in TYPES.items()]
    # One shell records the server's pid even if this process is killed meanwhile, and another orphans it.
    command = ["/bin/sh", "-c", 'echo $$ >pid && exec "$@"', "sh", *command]
    obstacle = gate.find_obstacle([binary, folder / "ports"])
    if obstacle:
        _write(folder / _OPEN, obstacle)
    with locked(folder / (_OPEN if obstacle else _PRIVATE)) as access, locked(folder / "alive.lock") as alive:
        if not obstacle:
            command = gate.behind_gate(command, port, ui_port, [access, alive])
        subprocess.run(
            ["/bin/sh", "-c", 'exec >server.log 2>&1; "$@" &', "sh", *command],
            cwd=folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            pass_fds=[access, alive],
            start_new_session=True,
            umask=0o077,
        )


def _dynamic_config(folder: Path) -> tuple[str, ...]:
    try:
        return tuple((folder / "dynamic-config").read_text().split())
    except FileNotFoundError:
        return _DYNAMIC_CONFIG


def _wait_until_ready(binary: Path, folder: Path) -> Server | None:
    """Return the server once it answers, or None if it exits first."""
    port, ui_port = _read_numbers(folder / "ports")
    address = f"{_HOST}:{port}"
    deadline = time.monotonic() + _START_SECONDS
    while _is_alive(folder):
        for pid in _read_numbers(folder / "pid"):
            # Another user's server could be answering on our port, so first check that our process listens on it.
            # Behind a gate, it is enough to look inside the namespace: the gate bound the outer ports earlier.
            listening = _listening_in_namespace(pid) if is_private(folder) else _listening(pid)
            if {port, ui_port} <= listening and _raise_retention(binary, address):
                return Server(address, f"http://{_HOST}:{ui_port}", pid)
        if time.monotonic() > deadline:
            _terminate(folder)
            raise _failure(folder, f"was not ready within {_START_SECONDS} s")
        time.sleep(_POLL_SECONDS)
    return None


def _raise_retention(binary: Path, address: str) -> bool:
    arguments = ["operator", "namespace", "update", "--namespace=default", f"--retention={_RETENTION}"]
    command = [str(binary), *arguments, f"--address={address}", *_NO_USER_SETTINGS, "--command-timeout=10s"]
    return subprocess.run(command, env=_environment(), stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _terminate(folder: Path) -> None:
    (folder / "ready.json").unlink(missing_ok=True)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in _read_numbers(folder / "pid") if _is_alive(folder) else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline:
            if not _is_alive(folder):
                return
            time.sleep(_POLL_SECONDS)
    raise DawamError(f"the embedded Temporal server did not stop. End the process that holds {folder / 'alive.lock'}")


def _failure(folder: Path, what: str) -> DawamError:
    log = folder / "server.log"
    lines = "\n".join(line[:500] for line in log.read_text(errors="replace").splitlines()[-10:])
    return DawamError(f"the embedded Temporal server {what}. Its log, {log}, ends:\n{lines}")


def _environment() -> dict[str, str]:
    """The variables that a version manager's shim needs, and none of the user's credentials or Temporal settings."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    return {**kept, "TEMPORAL_CONFIG_FILE": os.devnull}


def _wait_until_free(ports: tuple[int, ...]) -> bool:
    """A dying server may free its lock before its ports. Moving to other ports would strand its workers and clients."""
    deadline = time.monotonic() + _PORT_SECONDS
    while len(ports) == 2 and tuple(_free_ports(ports)) != ports:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _free_ports(*preferences: tuple[int, ...]) -> list[int]:
    """A port for gRPC and one for the UI. Each is the first free one of the preferred pairs, or else a spare one."""
    ports = []
    spare = [random.SystemRandom().sample(_SPARE_PORTS, 2) for _ in range(20)]
    with ExitStack() as held:
        for choices in zip(*(pair for pair in preferences if len(pair) == 2), *spare, (0, 0), strict=True):
            for port in choices:
                is_taken = port and _is_taken_on_any_address(port)
                try:
                    bound = held.enter_context(socket.create_server((_HOST, port)))
                except OSError:
                    if port:
                        continue
                    raise
                if not is_taken:
                    ports.append(bound.getsockname()[1])
                    break
    return ports


def _is_taken_on_any_address(port: int) -> bool:
    """macOS lets us bind loopback even if a server listens on all addresses, and we would take its local clients."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Closed connections linger on a free port.
                probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


def _listening(pid: int) -> set[int]:
    import psutil

    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return set()
    return {each.laddr.port for each in sockets if each.laddr and each.status == psutil.CONN_LISTEN}


def _listening_in_namespace(pid: int) -> set[int]:
    """The ports that listen in this process's network namespace. psutil sees only the sockets of our own."""
    try:
        rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    except OSError:
        return set()
    return {int(local.partition(":")[2], 16) for _, local, _, state, *_ in rows if state == _TCP_LISTEN}


def _is_alive(folder: Path) -> bool:
    return is_locked(folder / "alive.lock", exclusively=True)


def _write(path: Path, text: str) -> None:
    write_atomically(path, text.encode())


def _read_numbers(path: Path) -> tuple[int, ...]:
    try:
        return tuple(map(int, path.read_text().split()))
    except (FileNotFoundError, ValueError):
        return ()
