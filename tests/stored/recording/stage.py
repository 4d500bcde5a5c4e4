"""Where a scene is played: a server, a home and a scripted model of its own, under names that fit any machine."""

import asyncio
import importlib
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from support.durable import control, signal
from support.provider import Provider, Say
from support.rig import Rig, until

from .script import obey
from .workspaces import fixed_workspace

# Scenes also run against each release, and the module has had another place in each.
for place in ("dawam.embedded.server", "dawam.server.embedded", "dawam.embedded"):
    with suppress(ImportError):
        embedded = importlib.import_module(place)
        break

NAME = "stored"
"""Stands for the queue, the host and the machine, so that a set says nothing of where it was made."""


class Stage(Rig):
    def __init__(self, address, provider, folder, monkeypatch):
        super().__init__(address, provider, folder, monkeypatch)
        self.queue = NAME
        self.replies = deque()
        """What the model says next. While this is empty, it obeys the input."""
        self.kept = self.folder / "kept"
        """What goes into the scene's archive."""
        provider.script = lambda seen: self.replies.popleft() if self.replies else obey(seen)
        self.cleanup = ExitStack()
        self.setenv(DAWAM_STORE=self.home / "store")
        self.use_host(NAME)

    def use_host(self, name):
        """Later workers run on the disk of this host. All hosts share one blob store."""
        home = self.home if name == NAME else self.folder / name
        (home / "operations").mkdir(parents=True, exist_ok=True)
        (home / "operations" / "host-id").write_text(name)
        self.setenv(DAWAM_HOME=home)

    def use_fixed_workspace(self):
        """For a scene that tests go on with. The folder has the scene's name."""
        self.workspace = self.cleanup.enter_context(fixed_workspace(self.session))

    def spawn(self, *arguments, **options):
        return self.start(sys.executable, "-P", Path(__file__).with_name("command_process.py"), *arguments, **options)

    def worker_process(self):
        """A worker that can be killed."""
        return self.start(sys.executable, "-P", Path(__file__).with_name("worker_process.py"), self.workspace)

    async def ask(self, text, **options):
        return await self.client.ask(self.session, text, **options)

    async def send(self, text, **options):
        return await self.client.send(self.session, text, **options)

    async def signal(self, *inputs, **options):
        """Send each input as a signal of its own. Those sent while no worker runs reach the session in one step."""
        for one in inputs:
            await signal(self, one, **options)

    async def control(self, input_id, action, **fields):
        await self.signal(control(input_id, action, **fields))
        return await self.wait(input_id)

    async def wait(self, input_id):
        return await self.client.wait(self.session, input_id)

    async def stall(self, text, **options):
        """Send an input, and return its id once the model has a request that it will never answer."""
        self.replies.append(Say(stall=True))
        input_id = await self.send(text, **options)
        await until(lambda: not self.replies)
        return input_id

    async def start_command(self, name, **options):
        """Have the model start a command that runs until `end_command`. Return the ids of the input and the call."""
        input_id = await self.send(f"$ {gated(name)}", **options)
        await until((self.folder / "user" / f"{name}.ran").exists)
        return input_id, (await self.items("call"))[-1].call_id

    def end_command(self, name):
        (self.folder / "user" / f"{name}.go").touch()

    async def speak_meanwhile(self, text="Meanwhile"):
        """Send an input while calls run, and wait until the model has replied to it and the session sleeps."""
        input_id = await self.send(text)

        async def asleep():
            items = await self.items()
            is_logged = any(item.kind == "input" and item.id == input_id for item in items)
            return is_logged and items[-1].kind == "response" and not items[-1].calls

        await until(asleep)

    async def call_waiting_for(self, what):
        """Wait until a call of the session's tree waits for this, such as `approval`, and return its id or path."""

        async def found():
            status = await self.client.status(self.session)
            calls = (*status.running_calls, *status.pending_approvals)
            return next((call.call_id for call in calls if call.waits_for == what), None)

        return await until(found)

    async def has_logged(self, kind, count=1):
        """Wait until the log has this many items of a kind, and return the last."""

        async def enough():
            return (await self.items(kind))[count - 1 :]

        return (await until(enough))[-1]

    @contextmanager
    def blobs_missing(self):
        blobs, aside = self.home / "store" / "blobs", self.folder / "aside"
        blobs.rename(aside)
        yield
        shutil.copytree(aside, blobs, dirs_exist_ok=True)
        shutil.rmtree(aside)

    async def has_scheduled(self, activity):
        """Wait until the session has an activity of this type under way."""

        async def pending():
            described = await self.temporal.get_workflow_handle(self.session).describe()
            return any(one.activity_type.name == activity for one in described.raw_description.pending_activities)

        await until(pending)

    async def keep_histories(self):
        """Keep every run on the server, as SESSION.NUMBER.json. The id is quoted, since a subagent's has a slash."""
        await asyncio.sleep(2)  # Temporal lists a run some time after it starts, and gives no sign when it has.
        runs = sorted([run async for run in self.temporal.list_workflows()], key=lambda run: run.start_time)
        for session in {run.id for run in runs}:
            for number, run in enumerate((run for run in runs if run.id == session), 1):
                history = await self.temporal.get_workflow_handle(session, run_id=run.run_id).fetch_history()
                write_history(history, self.kept / "histories" / f"{quote(session, safe='')}.{number:02}.json")
        shutil.copytree(self.home / "store", self.kept / "store")

    def keep_server(self):
        """Keep the server's database, the host's claims and the workspace, from which the open sessions can go on."""
        shutil.copytree(self.workspace, self.kept / "workspace")
        shutil.copytree(self.home / "operations", self.kept / "operations")
        copy = self.kept / "server" / "temporal.db"
        copy.parent.mkdir()
        with closing(sqlite3.connect(self.folder / "server" / "temporal.db")) as database:
            database.execute("VACUUM INTO ?", [str(copy)])
        # The server's own housekeeping workflows name the machine. A name of the same length keeps the file valid.
        machine = os.uname().nodename.encode()
        in_identity_or_queue = rb"(?<=@)%s(?=@)|%s(?=:[0-9a-f]{8}-)" % ((re.escape(machine),) * 2)
        copy.write_bytes(re.sub(in_identity_or_queue, b"x" * len(machine), copy.read_bytes()))


def gated(name):
    """A command that leaves a line in ~/NAME.ran, and ends once ~/NAME.go exists."""
    return f"echo x >> ~/{name}.ran; until [ -e ~/{name}.go ]; do sleep 0.05; done; echo {name}-done"


def write_history(history, path):
    def without_trace(fields):
        # A stack trace names the folder in which Dawam is installed. Replay never reads one.
        return {name: value for name, value in fields.items() if name != "stackTrace"}

    events = json.loads(history.to_json(), object_hook=without_trace)["events"]
    lines = ",\n".join(json.dumps(event, separators=",:") for event in events)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"events":[\n{lines}\n]}}\n')


@asynccontextmanager
async def new_stage():
    with (
        tempfile.TemporaryDirectory(prefix="dawam-", dir="/tmp") as name,
        pytest.MonkeyPatch.context() as patch,
        Provider() as provider,
    ):
        patch.setattr("socket.gethostname", lambda: NAME)
        server = Path(name) / "server"
        try:
            stage = Stage(embedded.start(server, ports=None).address, provider, Path(name), patch)
            with stage.cleanup:
                async with stage:
                    yield stage
        finally:
            embedded.stop(server)
