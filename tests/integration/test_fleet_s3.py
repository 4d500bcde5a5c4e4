"""Two session workers, an operations worker and S3, with no folder in common."""

import sys

import pytest

from support.hosts import gated, results, serving
from support.link import link
from support.provider import Say
from support.rig import until
from support.s3 import seaweed

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]


class Fleet:
    def __init__(self, rig):
        self.rig, self.workers = rig, {}
        self.sessions = [f"{rig.session}-{number}" for number in range(3)]
        self.workspace = rig.folder / "operations" / "files"

    async def start(self, name, prefix=(), **environment):
        rig, operations = self.rig, f"{self.rig.queue}-operations"
        (files := rig.folder / name / "files").mkdir(parents=True, exist_ok=True)
        environment["DAWAM_HOME"] = rig.folder / name / "home"
        arguments = ["--role=sessions", "--task-queue", rig.queue, "--operations-queue", operations]
        if name == "operations":
            environment |= dict.fromkeys(rig.provider.env)
            arguments = ["--role=operations", "--task-queue", operations]
        command = [*prefix, sys.executable, "-P", "-m", "dawam", "worker", *arguments]
        self.workers[name] = await serving(rig.start(*command, cwd=files, env=environment))

    async def begin(self, step):
        """Have every session start a command."""
        for session in self.sessions:
            await self.rig.client.send(session, f"Run {session}-{step}", input_id=step)
        await until(lambda: len(list(self.workspace.glob(f"*-{step}.ran"))) == len(self.sessions), 90)

    def release(self, step):
        for session in self.sessions:
            (self.workspace / f"{session}-{step}.go").touch()

    async def finish(self, step):
        for session in self.sessions:
            assert (await self.rig.client.wait(session, step)).state == "answered"
            assert (await results(self.rig, session))[-1].text == f"{session}-{step}-done\n[exit code 0]"
            assert (self.workspace / f"{session}-{step}.ran").read_text() == "x\n"


@pytest.fixture
async def fleet(rig):
    def script(seen):
        verb, _, name = seen.new[-1].text.partition(" ")
        return Say(calls=[gated(name)]) if verb == "Run" else Say("Done")

    rig.provider.script = script
    with seaweed(rig.folder / "s3") as environment:
        rig.setenv(DAWAM_ROLLOVER_EVENTS=30, **environment)
        rig.client = await rig.connect()
        fleet = Fleet(rig)
        fleet.s3 = environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        for name in "first", "second":
            await fleet.start(name)
        yield fleet
    assert list(rig.folder.glob("*/home/store")) == []


async def test_each_process_killed_in_turn_leaves_each_effect_once(fleet):
    await fleet.start("operations")
    for name in "first", "second", "operations":
        await fleet.begin(name)
        fleet.workers[name].kill()
        fleet.release(name)
        if name == "operations":
            await fleet.start(name)
        await fleet.finish(name)
        if name != "operations":
            await fleet.start(name)


async def test_cut_link_to_the_operations_worker_leaves_each_effect_once(rig, fleet, server):
    async def waits_for_the_host():
        statuses = [await rig.client.status(session) for session in fleet.sessions]
        return all("the worker of the host" in (status.waiting_for or "") for status in statuses)

    async with link() as wire:
        temporal, s3 = await wire.relay(server.address), await wire.relay(fleet.s3)
        await fleet.start("operations", wire.far, TEMPORAL_ADDRESS=temporal, AWS_ENDPOINT_URL=f"http://{s3}")
        await fleet.begin("cut")
        wire.set("down")
        fleet.release("cut")
        await until(waits_for_the_host, 90)
        wire.set("up")
        await fleet.finish("cut")
        await fleet.begin("mended")
        fleet.release("mended")
        await fleet.finish("mended")
