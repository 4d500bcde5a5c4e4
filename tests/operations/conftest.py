import asyncio
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import platformdirs
import psutil
import pytest

from dawam.activities.credentials import Credentials
from dawam.activities.operations.manager import LocalManager
from dawam.activities.operations.store_claims import StoreClaims
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.sandbox.session_folder import living_supervisors
from dawam.activities.tools.builtin import builtin_executors
from dawam.config import Config
from dawam.session.calls.operations import Assignment, Operation
from dawam.store.blobs.base import FolderStore
from dawam.translators.tools.builtin import Toolbox

TRANSLATORS = Toolbox([]).known


class Bench:
    """A home, a workspace and a disk, with as many managers on it as a test wants."""

    def __init__(self, base):
        self.base = base
        self.home = base / "home"
        self.state = base / "state"
        self.workspace = base / "workspace"
        for folder in (self.home, self.state, self.workspace):
            folder.mkdir()
        self.store = FolderStore(self.state / "store")
        self.settings, self.root = {"sandbox": False}, None
        """Those of the next manager, and its worker's workspace if that is not the session's."""
        self._managers = []
        self._hosts = []

    def sandboxes(self):
        return Sandboxes(Config.load(**self.settings), self.root or self.workspace)

    def sandbox(self):
        return self.sandboxes().open(self.workspace, "s")

    def isolate(self, root=None, **settings):
        """From now on, commands and file tools run in the default sandbox."""
        self.settings, self.root = settings, root

    def manager(self, *executors, host=None, lease=30):
        """One of another `host` shares only the store."""
        credentials = Credentials()
        builtin = builtin_executors(self.store, credentials, self.sandboxes())
        folder, claims = self.state / (host or "operations"), StoreClaims(self.store, host or "first", lease)
        self._managers.append(LocalManager(folder, [*builtin, *executors], credentials, store_claims=claims))
        return self._managers[-1]

    def assign(self, type, session="s", **fields):
        operation = Operation(**{"id": uuid.uuid4().hex, "type": type, **fields})
        return Assignment(operation=operation, session=session, workspace=str(self.workspace), call_id="call00001")

    def command(self, command, **arguments):
        return self.assign("bash", input={"command": command, **arguments})

    async def call(self, tool, session="s", confined=None, **arguments):
        """Translate, run and format, as a session does."""
        (work,) = TRANSLATORS[tool].translate(arguments)
        assignment = self.assign(session=session, **work.model_dump())
        outcome = await self.manager().watch(assignment.model_copy(update={"confined": confined}))
        return TRANSLATORS[tool].format([outcome])

    async def bash(self, command, **arguments):
        return await self.call("Bash", command=command, **arguments)

    def host(self, assignment):
        """Await an operation in another process."""
        script = Path(__file__).with_name("host.py")
        command = [sys.executable, script, self.state / "operations", assignment.to_json()]
        environment = os.environ | {"DAWAM_SANDBOX": str(self.settings.get("sandbox", ""))}
        self._hosts.append(subprocess.Popen(command, start_new_session=True, env=environment))
        return self._hosts[-1]

    def kill(self, host):
        os.killpg(host.pid, signal.SIGKILL)
        host.wait()

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def written(self, name):
        """Wait for a whole line in a file of the workspace."""
        path = self.workspace / name
        await self.until(lambda: path.exists() and path.read_text().endswith("\n"))
        return path.read_text()

    def processes(self):
        """The live commands and supervisors that this bench started."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_BENCH") == str(self.base) and process.pid != os.getpid()
        ]

    async def aclose(self):
        for manager in self._managers:
            await manager.aclose()
        for host in self._hosts:
            host.kill()
            host.wait()
        folders = [path.parent for path in self.state.glob("operations/*/sandbox/supervisors")]
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        # A supervisor writes its report after its command has been killed.
        await self.until(lambda: not any(map(living_supervisors, folders)))


@pytest.fixture
def bench_folder(tmp_path):
    return tmp_path


@pytest.fixture
async def bench(bench_folder, monkeypatch):
    bench = Bench(bench_folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(platformdirs.user_cache_path()))  # Where bubblewrap is fetched to.
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "PYENV_ROOT", "RUSTUP_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(bench.home))
    monkeypatch.setenv("DAWAM_HOME", str(bench.state))
    monkeypatch.setenv("TEST_BENCH", str(bench.base))
    yield bench
    await bench.aclose()
