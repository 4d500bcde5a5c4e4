"""Record sessions and their histories for later releases to open and replay.

    PYTHONPATH=tests python tests/stored/generate.py tests/stored/NAME

A set that is committed is never made again: it stands for what users have on their disks.
"""

import asyncio
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from dawam import Settings, embedded
from support.durable import GATED, echo, held, histories, run_id
from support.provider import Call, Provider, Say
from support.rig import Rig, until

NAME = "stored"
"""Stands for the queue, the host and the machine, so that a set says nothing of where it was made."""


def script(seen):
    look = seen.new[-1].text == "Look"
    return Say(calls=[Call("ViewImage", {"path": "dot.png"})]) if look else echo(seen)


async def idle(rig):
    await rig.client.ask(rig.session, "$ echo hello")


async def mid_call(rig):
    await rig.client.send(rig.session, f"$ echo quick\n$ {GATED}")
    await until(lambda: _responses(rig, 2))


async def awaiting_approval(rig):
    await rig.client.send(rig.session, "$ echo held", settings=Settings(approvals={"Bash": "ask"}))
    await held(rig)


async def carried_over(rig):
    await awaiting_approval(rig)
    before = await run_id(rig)
    while await run_id(rig) == before:
        responses = len(await rig.items("response"))
        await rig.client.send(rig.session, "Meanwhile")
        await until(partial(_responses, rig, responses))


async def rolled_over(rig):
    await rig.client.ask(rig.session, "Look")
    await rig.client.ask(rig.session, "$ echo hello")
    await rig.client.stop(rig.session)


async def forked(rig):
    point = (await rig.items())[-1].seq
    await rig.client.ask(rig.session, "Abandoned")
    await rig.client.fork(rig.session, point)
    await rig.client.ask(rig.session, "Kept")
    await rig.client.stop(rig.session)
    await rig.client.fork(rig.session, point, new="forked-beside")


async def compacted(rig):
    for word in ("alpha ", "beta "):
        await rig.client.ask(rig.session, word * 80)
    await rig.client.compact(rig.session)
    await rig.client.ask(rig.session, "Kept")
    await rig.client.stop(rig.session)


async def _responses(rig, count):
    return len(await rig.items("response")) > count


async def record(rig, target):
    rig.queue = NAME
    rig.client = await rig.connect()
    (rig.home / "operations").mkdir()
    (rig.home / "operations" / "host-id").write_text(NAME)
    Image.new("RGB", (8, 8), "red").save(rig.workspace / "dot.png")
    (target / "histories").mkdir(parents=True)
    for scene in (idle, mid_call, awaiting_approval, carried_over, rolled_over, forked, compacted):
        rig.session = scene.__name__.replace("_", "-")
        rig.setenv(DAWAM_ROLLOVER_EVENTS=50 if scene in (carried_over, rolled_over) else None, RIG=rig.session)
        async with await rig.worker(expose=["Bash", "ViewImage"]):
            await rig.client.ask(rig.session, "First", input_id="first")
            first = await run_id(rig)
            await scene(rig)
            for number, history in enumerate(await histories(rig, first), 1):
                events = ",\n".join(json.dumps(one, separators=",:") for one in history.to_json_dict()["events"])
                (target / "histories" / f"{rig.session}.{number}.json").write_text(f'{{"events":[\n{events}\n]}}\n')
            if scene is mid_call:
                await rig.client.interrupt(rig.session)
                await rig.client.stop(rig.session)
    await rig.client.export("rolled-over", target / "export.zip")
    shutil.copytree(rig.home / "store", target / "store")


async def main(target):
    with (
        tempfile.TemporaryDirectory(prefix="dawam-", dir="/tmp") as name,
        pytest.MonkeyPatch.context() as patch,
        Provider(script) as provider,
    ):
        patch.setattr("socket.gethostname", lambda: NAME)
        server = Path(name) / "server"
        try:
            async with Rig(embedded.start(server, ports=None).address, provider, Path(name), patch) as rig:
                await record(rig, target)
        finally:
            embedded.stop(server)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).absolute()))
