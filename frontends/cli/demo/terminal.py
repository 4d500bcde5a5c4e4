"""`dawam demo`: a slow command beside a subagent, a duplicate input, and a worker killed midway."""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from dawam.client.client import Client
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.render.feed import Feed
from dawam.frontends.cli.render.timeline import chart
from dawam.frontends.cli.text import command, out
from dawam.session.errors import DawamError
from dawam.session.log import items as log
from dawam.session.settings.fields import Settings
from dawam.session.state import State
from dawam.session.subagents.protocol import AGENT_TOOL
from dawam.store.live import Live

_PROMPT = "Run the build, and tell me how long the notes are."
_SECONDS = 60
# These variables override the user's own settings. A lone comma is an empty list.
_DEMO_VARIABLES = {
    "DAWAM_TOOLS": ",",
    "DAWAM_ASK": ",",
    "DAWAM_DENY": ",",
    "DAWAM_EXPOSE": "Bash,Agent",
    "DAWAM_SANDBOX": "0",
}


class _Worker:
    def __init__(self, queue: str, workspace: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "dawam.frontends.cli.demo.model", queue]
        self._workspace = workspace
        self._environment = os.environ | _DEMO_VARIABLES
        self._environment.pop("DAWAM_MCP_CONFIG", None)
        self.log = workspace / "worker.log"
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self._workspace,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


async def demo() -> None:
    out("Dawam demo. The model is SCRIPTED. The Temporal server, the workers and the commands are real.")
    out("Its three commands are fixed, so it does without the sandbox that a real model gets.\n")
    connection, session = await connect_quietly(), f"demo-{secrets.token_hex(3)}"
    client = Client(connection, task_queue=session)
    with tempfile.TemporaryDirectory(prefix="dawam-demo-") as folder:
        workspace = Path(folder)
        (workspace / "notes.md").write_text("A session never loses an input, and never repeats a side effect.\n")
        worker = _Worker(session, workspace)
        play, deadline = asyncio.create_task(_play(client, session, worker)), time.monotonic() + _SECONDS
        try:
            while not (await asyncio.wait([play], timeout=0.5))[0]:
                if worker.process.poll() is not None or time.monotonic() > deadline:
                    raise DawamError(f"the demo did not finish. Its worker said: {worker.log.read_text()[-2000:]}")
            play.result()
        finally:
            play.cancel()
            worker.kill()
        builds = len((workspace / "builds.txt").read_text().splitlines())
    items = await client.log(session)
    inputs = sum(isinstance(item, log.Received) for item in items)
    out("\n" + "\n".join(chart(items, min(shutil.get_terminal_size().columns, 100), time.time())))
    out(f"\nInputs in the log: {inputs}, from 2 deliveries. Lines in builds.txt: {builds}, across 2 workers.")
    if (inputs, builds) != (1, 1):
        raise DawamError("something was lost or repeated")
    out(f"The whole log: {command('log', session)}")
    if link := connection.link(session):
        out(f"Temporal UI:   {link}  (`dawam down` ends the embedded server)")


async def _play(client: Client, session: str, worker: _Worker) -> None:
    started, feed = time.monotonic(), Feed(session, State())
    has_delegated = killed = False

    def say(text: str) -> None:
        out(f"{time.monotonic() - started:5.1f}s  {text}")

    await client.send(session, _PROMPT, input_id="evt-1", settings=Settings(max_turns=20, max_agents=1, max_depth=1))
    await client.send(session, _PROMPT, input_id="evt-1")
    say("** The input evt-1 was delivered twice.")
    async for item in client.follow(session):
        assert not isinstance(item, Live)
        for line in feed.lines_for(item):
            say(f"scripted model: {line.text}" if isinstance(item, log.Responded) else line.text)
        has_delegated = has_delegated or (isinstance(item, log.Resulted) and item.tool == AGENT_TOOL)
        if isinstance(item, log.Responded) and has_delegated and not killed:
            worker.kill()
            say(f"** kill -9 of the worker's process group ({worker.process.pid}), in the middle of the build.")
            worker.start()
            say(f"** A new worker ({worker.process.pid}) starts.")
            killed = True
        if isinstance(item, log.Answered):
            await client.stop(session, when_idle=True)
            if item.state != "answered":
                raise DawamError(item.text)
