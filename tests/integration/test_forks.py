"""Forks, and sessions as wholes: export, restore and remove."""

import asyncio
import json
import zipfile

import pytest
from PIL import Image
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest, RespondWorkflowTaskFailedRequest

from dawam import Settings, UnknownSessionError, UsageError
from dawam.session.log.items import Received, Responded
from dawam.session.state import State
from dawam.store.log import creation
from support.durable import GATED, echo, handle, histories, run_id, stored, task_failures
from support.provider import Call, Say
from support.rig import until


@pytest.fixture(autouse=True)
def _script(rig):
    def script(seen):
        return Say(calls=[Call("ViewImage", {"path": "dot.png"})]) if seen.new[-1].text == "Look" else echo(seen)

    Image.new("RGB", (8, 8), "red").save(rig.workspace / "dot.png")
    rig.provider.script = script


def images_sent(rig):
    return sum(message.images for message in rig.provider.requests[-1].messages)


@pytest.mark.slow
async def test_fork_in_place_goes_on_from_an_earlier_point_and_keeps_the_abandoned_branch(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        point = (await rig.items())[-1].seq
        await rig.client.ask(rig.session, "Two", input_id="two")
        before, first = await rig.items(), await run_id(rig)
        with pytest.raises(UsageError, match="there is no item 999"):
            await rig.client.fork(rig.session, 999)
        await rig.client.fork(rig.session, point, settings=Settings(model="openai:other"))
        assert (await rig.client.ask(rig.session, "Two", input_id="two")).text == "re: Two"
        await rig.client.ask(rig.session, "Three")
        assert (rig.provider.requests[-1].model, rig.provider.requests[-1].user_texts) == ("other", ["One", "Three"])
        assert await run_id(rig) != first
        assert [item.text for item in await rig.client.log(rig.session) if item.kind == "input"] == ["One", "Three"]

        await rig.client.stop(rig.session)
        await rig.client.fork(rig.session, before[-1].seq)
        await rig.client.ask(rig.session, "Four")
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Four"]
    items = await rig.items()
    assert items[: len(before)] == before
    assert [item.seq for item in items] == list(range(1, len(items) + 1))


@pytest.mark.slow
async def test_fork_beside_a_running_command_neither_reruns_nor_ends_it(rig):
    child = f"{rig.session}-child"
    async with await rig.worker():
        sent = await rig.client.send(rig.session, f"$ {GATED}")
        await until((rig.workspace / "f").exists)
        (call,) = await rig.items("call")
        await rig.client.fork(rig.session, call.seq, new=child)
        with pytest.raises(UsageError, match="exists already"):
            await rig.client.fork(rig.session, call.seq, new=child)
        assert "forked while this call was open" in (await rig.client.resume(child)).text
        await rig.client.ask(child, "$ echo child")
        await rig.client.stop(child)
        (rig.workspace / "go").touch()
        assert "done" in (await rig.client.wait(rig.session, sent)).text
        await rig.client.ask(rig.session, "$ echo parent")
    assert (rig.workspace / "f").read_text() == "x\n"
    lineage = (await rig.client.status(child)).lineage
    assert (lineage.parent, lineage.seq) == (rig.session, call.seq)
    # The same call id on both sides, and still each ran its own command.
    ours, theirs = (await rig.items("result"))[-1], (await rig.items("result", child))[-1]
    assert (ours.call_id, ours.text[:6], theirs.text[:5]) == (theirs.call_id, "parent", "child")


@pytest.mark.slow
async def test_fork_shares_its_parents_segments_and_outlives_its_removal(rig):
    child = f"{rig.session}-child"
    async with await rig.worker():
        await rig.client.ask(rig.session, "Look")
        await rig.client.stop(rig.session)
        point = (await rig.items())[-1].seq
        await rig.client.ask(rig.session, "Only the parent's " + "x" * 100_000)
        with pytest.raises(UsageError, match="is open"):
            await rig.client.remove(rig.session)
        await rig.client.stop(rig.session)

        await rig.client.fork(rig.session, point, new=child)
        assert sum(b'"text":"Look"' in data for data in stored(rig).values()) == 1
        await rig.client.remove(rig.session)
        assert not any(b"Only the parent's" in data for data in stored(rig).values())
        assert child in (sessions := await rig.client.sessions())
        assert rig.session not in sessions
        with pytest.raises(UnknownSessionError):
            await rig.client.remove(rig.session)

        await rig.client.ask(child, "Again")
        assert images_sent(rig) == 1
        await rig.client.stop(child)
        await rig.client.remove(child)
        assert [key for key in stored(rig) if not key.startswith("heads/")] == ["stamps/store"]

        await rig.client.ask(rig.session, "A new life")
    assert rig.provider.requests[-1].user_texts == ["A new life"]


@pytest.mark.slow
async def test_export_holds_images_seen_ids_and_unread_inputs_for_another_home(rig):
    copy, file = f"{rig.session}-copy", rig.folder / "export.zip"
    async with await rig.worker():
        await rig.client.ask(rig.session, "Look", input_id="look")
        await rig.client.send(rig.session, f"$ {GATED}")
        await until((rig.workspace / "f").exists)
    unread = await rig.client.send(rig.session, "Unread")
    await rig.client.export(rig.session, file)
    await handle(rig).terminate()
    with pytest.raises(UsageError, match="exists already"):
        await rig.client.restore(file)

    rig.setenv(DAWAM_HOME=rig.folder / "elsewhere")
    client = await rig.connect()
    assert await client.restore(file, session=copy) == copy
    async with await rig.worker():
        await client.send(copy, "Look", input_id="look")
        assert (await client.wait(copy, unread)).state == "answered"
    last = rig.provider.requests[-1]
    assert (images_sent(rig), last.user_texts.count("Look"), last.user_texts[-1]) == (1, 1, "Unread")
    assert "exported while this call was open" in last.text
    assert (rig.workspace / "f").read_text() == "x\n"


async def test_input_that_temporal_still_buffers_is_exported_and_known(rig):
    file = rig.folder / "export.zip"
    await rig.client.send(rig.session, "One")
    # As a worker that takes the workflow task, and dies.
    service, namespace = rig.temporal.workflow_service, rig.temporal.namespace
    task = await service.poll_workflow_task_queue(
        PollWorkflowTaskQueueRequest(namespace=namespace, task_queue=TaskQueue(name=rig.queue))
    )
    buffered = await rig.client.send(rig.session, "Two")
    events = (await handle(rig).fetch_history()).events
    assert sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events) == 1
    reading = asyncio.gather(rig.client.export(rig.session, file), rig.client.answer(rig.session, buffered))
    await asyncio.wait([reading], timeout=0.5)
    await service.respond_workflow_task_failed(
        RespondWorkflowTaskFailedRequest(namespace=namespace, task_token=task.task_token)
    )
    assert (await reading)[1].state == "pending"
    with zipfile.ZipFile(file) as export:
        unread = json.loads(export.read("manifest.json"))["mail"]
    assert [json.loads(text)["payload"] for text in unread] == ["One", "Two"]


@pytest.mark.slow
async def test_export_restored_over_a_removed_session_has_nothing_of_its_later_life(rig):
    file = rig.folder / "export.zip"
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.export(rig.session, file)
        exported = await rig.items()
        await rig.client.ask(rig.session, "Two")
        await rig.client.stop(rig.session)
        await rig.client.remove(rig.session)
        await rig.client.restore(file)
        assert [item async for item in rig.client.follow(rig.session)] == exported
        await rig.client.ask(rig.session, "Three")
    assert rig.provider.requests[-1].user_texts == ["One", "Three"]


async def test_unsound_export_is_refused_and_nothing_is_written(rig):
    file, broken = rig.folder / "export.zip", rig.folder / "broken.zip"
    async with await rig.worker():
        await rig.client.ask(rig.session, "Look")
    await rig.client.export(rig.session, file)
    before = stored(rig)
    faults = {
        "is damaged": lambda name, data: data + b"!" if name.startswith("blobs/") else data,
        "does not hold the items": lambda name, data: data.partition(b"\n")[2] if name == "log.jsonl" else data,
        "manifest|Invalid JSON": lambda name, data: b"{" if name == "manifest.json" else data,
    }
    for message, change in faults.items():
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(broken, "w") as target:
            for name in source.namelist():
                target.writestr(name, change(name, source.read(name)))
        with pytest.raises(UsageError, match=message):
            await rig.client.restore(broken, session=f"{rig.session}-copy")
    broken.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(UsageError, match="not a valid export"):
        await rig.client.restore(broken, session=f"{rig.session}-copy")
    assert stored(rig) == before


@pytest.mark.slow
async def test_session_of_55000_inputs_resumes_and_forks_with_a_small_continuation(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
    items = await rig.items()
    answer, ids = items[-1], [f"n{number}" for number in range(55_000)]
    await handle(rig).terminate()
    more = [Received(id=input_id, text="?") for input_id in ids]
    more += [next(item for item in items if item.kind == "turn"), Responded(model="chat:scripted", text="!", tokens=9)]
    more.append(answer.model_copy(update={"inputs": tuple(ids), "text": "!"}))
    items += [item.model_copy(update={"seq": seq}) for seq, item in enumerate(more, len(items) + 1)]
    await creation.create(rig.client._logs, rig.session, None, items, State.of(items))

    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "?", input_id=ids[-300])).text == "!"
        first = await run_id(rig)
        await rig.client.fork(rig.session, answer.seq)
        await rig.client.ask(rig.session, "Two")
    assert rig.provider.requests[-1].user_texts == ["One", "Two"]
    runs = await histories(rig, first)
    assert task_failures(runs) == []
    assert len(stored(rig)[next(key for key in stored(rig) if key.startswith("heads/"))]) < 50_000
