"""What is missing, damaged or of an unknown version is named at once, and nothing is lost or changed."""

import asyncio
import json
import re
import zipfile
from contextlib import aclosing

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowFailureError

from dawam import DawamError, ModelTranslator, Tool, Work
from dawam.session.log.items import Received
from dawam.session.record import Record
from dawam.store.blobs.base import session_key
from dawam.workflows.payloads import Batch
from support.durable import echo, said, signal, stored
from support.provider import Call, Say

UNKNOWN = "version 99; supported: 1"


@pytest.fixture
async def head(rig):
    """The file of a closed session's head, with a worker running."""
    rig.provider.script = echo
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.stop(rig.session)
        yield rig.home / "store" / "heads" / session_key(rig.session)


def segment_and_items(rig, head):
    segment = json.loads(head.read_bytes())["checkpoint"]["segment"]
    return segment, json.loads(stored(rig)[segment])["items"]


async def assert_resume_fails(rig, message, input_id="Two"):
    def log_blobs():
        return {key: data for key, data in stored(rig).items() if key.startswith(("heads/", "blobs/"))}

    before = log_blobs()
    with pytest.raises(WorkflowFailureError) as failure:
        await (await signal(rig, said(input_id))).result()
    assert re.search(message, failure.value.cause.message)
    with pytest.raises(DawamError, match=message):
        await rig.client.log(rig.session)
    assert log_blobs() == before


@pytest.mark.slow
async def test_missing_or_damaged_blob_is_named_and_inputs_wait_until_it_is_restored(rig, head):
    key = segment_and_items(rig, head)[1]
    file = rig.home / "store" / key
    sound = file.read_bytes()
    file.unlink()
    await assert_resume_fails(rig, f"{key} is missing", "Two")
    file.write_bytes(sound.replace(b"One", b"Won"))
    await assert_resume_fails(rig, f"{key} is damaged", "Three")
    with pytest.raises(DawamError, match=f"{key} is damaged"):
        await rig.client.ask(rig.session, "Four")
    file.write_bytes(sound)
    await rig.client.ask(rig.session, "Five")
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Three", "Four", "Five"]


@pytest.mark.slow
async def test_damaged_sessions_protect_the_blobs_of_others_and_can_themselves_be_removed(rig, head):
    sound, broken = f"{rig.session}-sound", f"{rig.session}-broken"
    last = (await rig.client.status(rig.session)).seq  # A fork shares only whole segments.
    for child in (sound, broken):
        await rig.client.fork(rig.session, last, new=child)
    for session in (rig.session, broken):
        head.with_name(session_key(session)).write_text("{")
    await assert_resume_fails(rig, f"heads/{head.name} is damaged")
    with pytest.raises(DawamError, match="nothing was removed"):
        await rig.client.remove(sound)
    await rig.client.remove(rig.session)
    await rig.client.remove(broken)
    assert await rig.client.sessions() == [sound]
    assert (await rig.client.ask(sound, "Two")).state == "answered"


@pytest.mark.slow
async def test_head_of_an_unknown_version(rig, head):
    sound = head.read_bytes()
    head.write_text(json.dumps(json.loads(sound) | {"v": 99, "new_field": True}))
    await assert_resume_fails(rig, UNKNOWN)
    before = stored(rig)
    for attempt in (rig.client.send(rig.session, "Refused"), rig.client.remove(rig.session)):
        with pytest.raises(DawamError, match=UNKNOWN):
            await attempt
    assert stored(rig) == before
    head.write_bytes(sound)
    await rig.client.ask(rig.session, "Three")
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Three"]


async def test_sealed_item_of_an_unknown_version(rig, head):
    stored_head = json.loads(head.read_bytes())
    run_start = stored_head["checkpoint"]
    run_start["state"]["seq"] += 1
    item = Received(v=99, seq=run_start["state"]["seq"], id="new", text="From a later release")
    run_start["segment"] = await rig.client._logs.segments.append(run_start["segment"], [item])
    head.write_text(json.dumps(stored_head))
    await assert_resume_fails(rig, f"a log item has {UNKNOWN}")


def as_a_later_release_records_it(batch):
    is_marker = batch.parent is None
    return Record.to_json(batch).replace(b'"v":1', b'"v":99' if is_marker else b'"v":1')


@pytest.mark.slow
async def test_follower_is_told_of_a_worker_too_old_for_an_open_run_which_a_newer_one_takes_up(rig, monkeypatch):
    rig.provider.script = echo
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "to_json", as_a_later_release_records_it)
        async with await rig.worker(), asyncio.timeout(30):
            sent = await rig.client.send(rig.session, "One")
            async with aclosing(rig.client.follow(rig.session, live=True)) as updates:
                async for update in updates:
                    if UNKNOWN in (update.waiting_for or ""):
                        break
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, sent)).text == "re: One"


@pytest.mark.slow
@pytest.mark.parametrize("member", ["manifest.json", "log.jsonl"])
async def test_export_of_an_unknown_version(rig, head, member):
    file, later = rig.folder / "export.zip", rig.folder / "later.zip"
    await rig.client.export(rig.session, file)
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(later, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"v":1', b'"v":99' if name == member else b'"v":1'))
    before = stored(rig)
    with pytest.raises(DawamError, match=UNKNOWN):
        await rig.client.restore(later, session=f"{rig.session}-copy")
    assert stored(rig) == before


async def test_operation_of_an_unknown_version_fails_once_and_does_not_run(rig):
    class Touch(BaseModel):
        """Make a file."""

    class Later(ModelTranslator[Touch]):
        name, arguments = "Touch", Touch

        def plan(self, call):
            return [Work(type="bash", version=99, input={"command": "touch f"})]

    rig.provider.script = lambda seen: echo(seen) if seen.turn else Say(calls=[Call("Touch")])
    async with await rig.worker(tools=[Tool(Later())]):
        assert UNKNOWN in (await rig.client.ask(rig.session, "Go")).text
    assert [item.state for item in await rig.items("operation")] == ["failed"]
    assert not (rig.workspace / "f").exists()
