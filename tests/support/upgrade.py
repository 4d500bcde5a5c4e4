"""Workers of the last release beside today's, and sessions that keep them busy. benchmarks/upgrade.py shares this.

Each input asks for one effect, which appends a token to a file. So the file shows what was lost or doubled.
"""

import asyncio
import io
import itertools
import re
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError, WorkflowQueryFailedError
from temporalio.service import RPCError

from .durable import control, said
from .provider import Call, Say, bash
from .rig import until

RELEASE = "c5df38a"
KINDS = ("pay", "bash", "agent", "refund", "resume")


def unpack_release(folder, commit=RELEASE):
    """Returns the PYTHONPATH under which `dawam` is the last release, or None if this checkout lacks that commit."""
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        command = ["git", "archive", "--prefix=dawam/", commit, "--", ".", ":!tests", ":!docs"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        return folder
    return None


def model(seen):
    new = "\n".join(message.text for message in seen.new)
    asked = re.search(r"do (\w+) (\S+)", new)
    if not asked or seen.new[0].role == "tool":
        return Say(new)
    kind, token = asked.groups()
    calls = {
        "bash": bash(f"echo {token} >> effects; sleep 0.2; echo did {token}"),
        "agent": Call("Agent", {"task": f"do pay {token}"}),
        "refund": Call("refund", {"token": token}),
    }
    return Say(calls=[calls.get(kind, Call("pay", {"token": token}))])


class Fleet:
    def __init__(self, rig, release):
        self.rig, self._release = rig, release
        self.asked, self.faults = [], []
        self.seconds = {kind: [] for kind in KINDS}
        self.sessions = set()
        self._numbers = itertools.count()
        rig.provider.script = model
        rig.setenv(DAWAM_STORE=rig.folder / "store", DAWAM_ROLLOVER_EVENTS=80, DAWAM_HOST_TIMEOUT=5, DAWAM_SANDBOX=0)

    async def start(self, home, *, old):
        script = Path(__file__).with_name("upgrade_worker.py")
        environment = {"DAWAM_HOME": self.rig.folder / home, "PYTHONPATH": self._release if old else None}
        worker = self.rig.start(sys.executable, "-P", script, self.rig.queue, env=environment)
        await until(lambda: worker.out or worker.code is not None, 60)
        assert worker.code is None, worker.err
        assert (str(self._release) in worker.out) == old
        return worker

    async def stop(self, worker):
        worker.signal(signal.SIGTERM)
        assert (await worker.ended()).code == 0, worker.err

    async def send(self, session, message):
        """As a client that knows nothing of Dawam."""
        return await self.rig.temporal.start_workflow(
            "Session", id=session, task_queue=self.rig.queue, start_signal="input", start_signal_args=[message]
        )

    async def ask(self, kind, name="", patience=90):
        """Have the session of this kind cause one effect, and note what went wrong."""
        session, token = f"{self.rig.session}-{kind}{name}", f"t{next(self._numbers)}x"
        self.sessions.add(session)
        self.asked.append(token)
        began = time.monotonic()
        await self.send(session, said(token, f"do {kind} {token}"))
        try:
            async with asyncio.timeout(patience):
                answer = await self._answer(session, token, approves=kind == "refund")
                self.seconds[kind].append(time.monotonic() - began)
                if kind == "resume":
                    await (await self.send(session, control(f"stop-{token}", "stop"))).result()
        except TimeoutError:
            self.faults.append(f"{session} is stuck on {token}")
        except WorkflowFailureError as error:
            self.faults.append(f"{session} failed as it stopped: {error.cause}")
        else:
            if answer["state"] != "answered" or f"did {token}" not in answer["text"]:
                self.faults.append(f"{session} got {answer} for {token}")

    async def _answer(self, session, token, *, approves):
        handle = self.rig.temporal.get_workflow_handle(session)
        while True:
            # An old worker that has not been noticed yet fails a query of a run that it cannot read.
            with suppress(RPCError, WorkflowQueryFailedError):
                if (answer := await handle.query("answer", token))["state"] not in ("pending", "unknown"):
                    return answer
                for call in (await handle.query("status"))["pending_approvals"] if approves else ():
                    await self.send(session, control(f"yes-{token}", "approve", call_id=call["call_id"]))
            await asyncio.sleep(0.2)

    async def histories(self):
        """Every run of every session, and of their subagents."""
        found, wanted = [], [(session, None) for session in self.sessions]
        wanted += [(run.id, run.run_id) async for run in self.rig.temporal.list_workflows()]
        seen = set()
        while wanted:
            session, run = wanted.pop()
            if session.startswith(self.rig.session):
                described = await self.rig.temporal.get_workflow_handle(session, run_id=run).describe()
                if described.run_id not in seen:
                    seen.add(described.run_id)
                    if described.status == WorkflowExecutionStatus.FAILED:
                        self.faults.append(f"a run of {session} failed")
                    handle = self.rig.temporal.get_workflow_handle(session, run_id=described.run_id)
                    found.append(await handle.fetch_history())
        return found

    def wrong_effects(self):
        """The tokens that did not take effect exactly once, with how often they did."""
        counts = Counter((self.rig.workspace / "effects").read_text().split())
        return {token: counts[token] for token in self.asked if counts[token] != 1}


def tasks_taken(histories, worker, since):
    """How many tasks the worker started, of those that were scheduled on the shared queue after this time."""
    count = 0
    for history in histories:
        for event in history.events:
            for kind in ("workflow", "activity"):
                started = getattr(event, f"{kind}_task_started_event_attributes")
                if started.identity.startswith(f"{worker.pid}@"):
                    scheduled = history.events[started.scheduled_event_id - 1]
                    is_hosts_own = "@" in scheduled.activity_task_scheduled_event_attributes.task_queue.name
                    count += not is_hosts_own and scheduled.event_time.ToNanoseconds() > since * 1e9
    return count
