"""What a test of the whole product needs: a home, a workspace, a scripted provider, and ways to run Dawam."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager, suppress

import psutil
from temporalio.service import RPCError

from dawam import Client, Worker
from dawam.embedded import server

from .sandbox import HAS_SANDBOX

_USERS_OWN = ("DAWAM_", "TEMPORAL_", "OTEL_", "AWS_", "OPENAI_", "ANTHROPIC_", "NO_COLOR", "FORCE_COLOR")


async def until(condition, seconds=30):
    """Wait for a function, plain or async, to give something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"not within {seconds} s: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.02)


class Process:
    """A command in a process group of its own. Its output goes to files, so it can be read at any time."""

    def __init__(self, command, folder, *, cwd, env=None, stdin=b""):
        files = [folder / f"{uuid.uuid4().hex[:8]}.{name}" for name in ("in", "out", "err")]
        files[0].write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        self._out, self._err = files[1:]
        # A variable given as None is unset.
        environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
        with files[0].open("rb") as source, self._out.open("wb") as out, self._err.open("wb") as err:
            self._process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdin=source, stdout=out, stderr=err, start_new_session=True
            )
        self.pid = self._process.pid

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    @property
    def code(self):
        return self._process.poll()

    async def ended(self, seconds=60):
        deadline = time.monotonic() + seconds
        while self.code is None:
            assert time.monotonic() < deadline, f"still running: {self._process.args}\n{self.err}"
            await asyncio.sleep(0.02)
        return self

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        if self.code is None:
            self.signal(signal.SIGKILL)
        self._process.wait()


class Rig:
    """It sets this process's environment, so workers in the test and commands that it spawns see the same."""

    def __init__(self, address, provider, folder, monkeypatch):
        self.provider = provider
        self.folder = folder.resolve()
        self.home, self.workspace = self.folder / "dawam-home", self.folder / "workspace"
        self.session = f"s-{uuid.uuid4().hex[:8]}"
        """Unique on the shared server. A test's other ids start with it."""
        self.queue = f"q-{self.session}"
        self.refusals_expected = False
        self._monkeypatch = monkeypatch
        self._processes = []
        self._address = address
        self.workspace.mkdir()
        (user := self.folder / "user").mkdir()
        for name in [name for name in os.environ if name.startswith(_USERS_OWN)]:
            monkeypatch.delenv(name)
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.setenv(HOME=user, XDG_CONFIG_HOME=user, XDG_CACHE_HOME=cache, RIG=self.queue, **provider.env)
        self.setenv(DAWAM_HOME=self.home, DAWAM_MODEL="chat:scripted", TEMPORAL_ADDRESS=address)
        self.setenv(DAWAM_SANDBOX=None if HAS_SANDBOX else 0)

    async def __aenter__(self):
        self.client = await self.connect()
        self.temporal = self.client._connection.temporal
        return self

    async def __aexit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("RIG") == self.queue:
                    process.kill()
        async for run in self.temporal.list_workflows("ExecutionStatus = 'Running'"):
            with suppress(RPCError):
                await self.temporal.get_workflow_handle(run.id).terminate()

    def setenv(self, **variables):
        """Clients and workers made after this see it. None unsets."""
        for name, value in variables.items():
            if value is None:
                self._monkeypatch.delenv(name, raising=False)
            else:
                self._monkeypatch.setenv(name, str(value))

    async def connect(self, **options):
        return await Client.connect(task_queue=self.queue, **options)

    @asynccontextmanager
    async def own_server(self):
        """Move `client` and later workers to a new, empty server, and give its folder."""
        folder = self.folder / "server"
        try:
            self.setenv(TEMPORAL_ADDRESS=(await asyncio.to_thread(server.start, folder, ports=None)).address)
            self.client = await self.connect()
            yield folder
        finally:
            server.stop(folder)

    async def worker(self, **options):
        """A worker in this process: `async with await rig.worker():`."""
        return Worker(await self.connect(), **{"workspace": self.workspace, **options})

    def start(self, *command, cwd=None, **options):
        process = Process([str(word) for word in command], self.folder, cwd=cwd or self.workspace, **options)
        self._processes.append(process)
        return process

    def spawn(self, *arguments, **options):
        """Start `dawam ARGUMENTS` in the workspace."""
        return self.start(sys.executable, "-P", "-m", "dawam", *arguments, **options)

    async def dawam(self, *arguments, **options):
        """Run `dawam ARGUMENTS` to its end."""
        process = await self.spawn(*arguments, **options).ended()
        assert "Traceback" not in process.err, process.err
        return process

    def shell(self):
        """The process of the one command that runs. The number that it knows itself by in the sandbox is another."""
        everyone = psutil.process_iter(["name", "cwd", "environ"])
        found = [one for one in everyone if one.info["name"] == "bash" and one.info["cwd"] == str(self.workspace)]
        return next(one for one in found if "DAWAM_MODEL_COMMAND" in (one.info["environ"] or {}))

    async def items(self, kind=None, session=None):
        """The log with abandoned branches, or its items of one kind."""
        items = await self.client.log(session or self.session, abandoned=True)
        return [item for item in items if kind in (None, item.kind)]
