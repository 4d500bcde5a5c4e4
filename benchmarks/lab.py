"""What a measurement runs in: a scratch folder, a tuned Temporal server of its own, and the processes it starts."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from urllib.request import urlopen

from temporalio.service import RPCError

import dawam
from dawam.embedded import server
from dawam.store.log.outages import OUTAGE

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))


class Lab(ExitStack):
    """Entering a lab sets this process's environment, so that the user's own settings and state play no part."""

    def __init__(self, home_disk=None, *, default_server=False):
        """`home_disk` mounts a disk on a folder. The home is then on that, with a server that Dawam looks after.

        With `default_server`, the server is not tuned, and has the limits that a production server has by default.
        """
        super().__init__()
        self.home_disk, self.disk, self.default_server = home_disk, None, default_server
        self.model_flags = []

    def __enter__(self):
        super().__enter__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="dawam-lab-"))).resolve()
        self.home, self.workspace, self.log = self.folder / "home", self.folder / "workspace", self.folder / "log"
        self.workspace.mkdir()
        self.server_folder = self.folder / "server"
        if self.home_disk and (disk := self.enter_context(self.home_disk(self.folder / "disk"))):
            self.disk, self.home = disk, disk.folder / "home"
            self.server_folder = self.home / "server"
        self.home.mkdir(mode=0o700)
        self.callback(server.stop, self.server_folder)
        for name in [name for name in os.environ if name.startswith(("DAWAM_", "TEMPORAL_", "OTEL_"))]:
            del os.environ[name]
        os.environ.update(DAWAM_HOME=str(self.home), DAWAM_MODEL="chat:scripted", no_proxy="127.0.0.1")
        if self.default_server:
            from support.default_server import use_default_limits

            use_default_limits(self.server_folder)
        self.start_server()
        return self

    def start_server(self):
        self.server = server.start(self.server_folder, ports=None)
        if os.environ.setdefault("TEMPORAL_ADDRESS", self.server.address) != self.server.address:
            sys.exit("The server's port was taken while it was down, so its workers cannot reach it")

    def spawn(self, *command, **options):
        with self.log.open("ab") as log:
            options = {"cwd": self.workspace, "stdout": log, "stderr": log, "stdin": subprocess.DEVNULL} | options
            process = subprocess.Popen([str(word) for word in command], start_new_session=True, **options)
        self.callback(kill, process)
        return process

    def dawam(self, *arguments, **options):
        return self.spawn(sys.executable, "-P", "-m", "dawam", *arguments, **options)

    @cached_property
    def valkey_url(self):
        """Starts Valkey, which keeps nothing on disk."""
        port = free_port()
        command = program("valkey-server", "redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""
        self.valkey = self.spawn(*command, cwd=self.folder)
        while True:
            assert self.valkey.poll() is None, self.log.read_text()[-3000:]
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                return f"redis://127.0.0.1:{port}"
            time.sleep(0.02)

    @cached_property
    def model_url(self):
        """Starts the scripted model."""
        self.model = self.spawn(sys.executable, HERE / "model_server.py", *self.model_flags, stdout=subprocess.PIPE)
        port = int(self.model.stdout.readline())
        os.environ["DAWAM_CHAT_BASE_URL"] = url = f"http://127.0.0.1:{port}/v1"
        return url

    def arrivals(self, session):
        return self._ask_model(f"arrivals/{session}")

    def requests(self, session):
        return self._ask_model(f"requests/{session}")

    def words(self, session):
        return self._ask_model(f"words/{session}")

    def _ask_model(self, path):
        with urlopen(f"{self.model_url}/{path}") as response:
            return json.load(response)


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or sys.exit(f"Put {' or '.join(names)} on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


def kill(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


async def wait_for(condition, seconds):
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return met


async def poll(condition, seconds):
    """As `wait_for`, for a condition that must ask the server."""
    deadline = time.monotonic() + seconds
    while not (met := await patiently(condition)) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return met


async def patiently(function, *arguments, **options):
    """Call the function, and retry it for as long as the server is down, as a sender would."""
    while True:
        try:
            return await function(*arguments, **options)
        except dawam.ServerError:
            await asyncio.sleep(0.2)
        except RPCError as error:
            if error.status not in OUTAGE:
                raise
            await asyncio.sleep(0.2)


def table(*rows):
    print("\n| " + " | ".join(rows[0]) + " |\n|" + " --- |" * len(rows[0]))
    print("".join("| " + " | ".join(map(str, row)) + " |\n" for row in rows[1:]), flush=True)


def verdict(measure, value, limit, *, at_least=False):
    met, bound = (value >= limit, "at least") if at_least else (value <= limit, "at most")
    shown = value if isinstance(value, int) else f"{value:.2f}"
    print(f"{'met   ' if met else 'MISSED'} {measure}: {shown} (target: {bound} {limit:g})", flush=True)
