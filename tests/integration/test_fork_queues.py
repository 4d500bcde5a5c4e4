"""A fork or an import runs on the queue that its caller has named, and so with that queue's tools."""

import asyncio

import httpx
import pytest

import dawam
from dawam import Client, UsageError, Worker, tool
from support.provider import Call, Say


@pytest.fixture
async def refunds(rig):
    """Serves a session on `rig.queue`, and a second queue on another host. Lists the queues that have paid a refund."""
    paid = []

    async def worker(queue, home):
        @tool
        def refund() -> str:
            """Pay."""
            paid.append(queue)
            return "Paid"

        config = dawam.Config.load(home=home, store=str(rig.home / "store"))
        return Worker(await Client.connect(config, task_queue=queue), workspace=rig.workspace, tools=[refund])

    rig.provider.script = lambda seen: Say(calls=[Call("refund")]) if seen.new[-1].text == "Refund" else Say("Done")
    async with await worker(rig.queue, rig.home), await worker(f"{rig.queue}-eval", rig.folder / "eval"):
        await rig.client.ask(rig.session, "Refund")
        paid.clear()
        yield paid


async def copy(rig, way, queue):
    """Copy the session in one of the ways that there are, and return the copy's id."""
    new, at, file = f"{rig.session}-copy", (await rig.items())[-1].seq, rig.folder / "export.zip"
    named, plain = await Client.connect(task_queue=queue), await Client.connect()
    await plain.export(rig.session, file)
    match way:
        case "client":
            await named.fork(rig.session, at, new=new)
        case "argument":
            await rig.client.fork(rig.session, at, new=new, task_queue=queue)
        case "import":
            await named.restore(file, session=new)
        case "fork of an import":
            await plain.restore(file, session=f"{new}-0")
            await plain.fork(f"{new}-0", at, new=new)
            await named.ask(new, "Hello")
        case "http":
            app = dawam.asgi(named, authorize=lambda _: dawam.Access(sessions=True, write=True, grants={"fork"}))
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
                (await http.post(f"/sessions/{rig.session}/forks", json={"at": at, "new": new})).raise_for_status()
        case "dawam fork":
            await rig.dawam("fork", rig.session, "--at", at, "--as", new, "--task-queue", queue)
        case "dawam import":
            await rig.dawam("import", file, "--as", new, "--task-queue", queue)
    return new


COMMANDS = [pytest.param(way, marks=pytest.mark.slow) for way in ("dawam fork", "dawam import")]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["client", "argument", "import", "fork of an import", "http", *COMMANDS])
async def test_copy_runs_on_the_named_queue_whoever_resumes_it(rig, refunds, way):
    # A copy that looked for its parent's host on the new queue would wait a minute for it.
    async with asyncio.timeout(40):
        await rig.client.ask(await copy(rig, way, f"{rig.queue}-eval"), "Refund")
    assert refunds == [f"{rig.queue}-eval"]


@pytest.mark.slow
async def test_fork_stays_on_its_parents_queue_if_none_is_named(rig, refunds):
    await rig.client.ask(await copy(rig, "client", None), "Refund")
    assert refunds == [rig.queue]
    with pytest.raises(UsageError, match="in place stays on its queue"):
        await rig.client.fork(rig.session, 1, task_queue="other")
