"""A store that is restored from an older backup is rebuilt from the histories, or else the session has a gap."""

import asyncio
import io
import random
import shutil
import uuid

import pytest
from PIL import Image as Picture

from dawam import Image, Settings
from dawam.activities.log import journal
from dawam.store.blobs import base
from dawam.store.blobs.base import FolderStore
from dawam.store.log.reader import Logs
from dawam.store.log.segments import head_key
from support.delegating import ONE, calls_that, tree_worker
from support.durable import echo, ended, expire, handle, held, replay, reset, roll_over, run_id
from support.provider import Say
from support.rig import until

pytestmark = pytest.mark.slow
LARGE = random.Random(0).randbytes(40_000).hex()


@pytest.fixture(autouse=True)
def script(rig):
    rig.provider.script = echo
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)


def back_up(rig):
    """Returns the function that restores the store."""
    store, backup = rig.home / "store", rig.folder / "backup"
    store.mkdir(parents=True, exist_ok=True)
    shutil.copytree(store, backup, ignore=shutil.ignore_patterns(".*"))

    def restore():
        store.rename(rig.folder / f"lost-{uuid.uuid4()}")
        backup.rename(store)

    return restore


@pytest.mark.parametrize(("is_warm", "has_head"), [(True, True), (False, False)])
async def test_log_is_rebuilt_from_the_histories(rig, is_warm, has_head):
    async def go_on():
        restore()
        await rig.client.export(rig.session, rig.folder / "copy.zip")
        await rig.client.send(rig.session, "$ echo x >> f", input_id="two")
        assert (await rig.client.ask(rig.session, "Three")).text == "re: Three"
        await rig.client.fork(rig.session, at=len(before))
        await rig.client.stop(rig.session)
        await ended(rig)

    restore = None if has_head else back_up(rig)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore = restore or back_up(rig)
        await roll_over(rig)
        await rig.client.ask(rig.session, "$ echo x >> f", input_id="two")
        await roll_over(rig)
        await rig.client.ask(rig.session, "Warm")
        before = await rig.items()
        if is_warm:
            await go_on()
    if not is_warm:
        async with await rig.worker():
            await go_on()
    rig.client = await rig.connect()
    assert (await rig.items())[: len(before)] == before
    assert rig.provider.requests[-1].user_texts == ["One", "$ echo x >> f", "Warm", "Three"]
    assert (rig.workspace / "f").read_text() == "x\n"


async def test_without_the_histories_it_goes_on_after_a_gap(rig, quick_deletes):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.stop(rig.session)
        await ended(rig)
        restore = back_up(rig)
        await rig.client.ask(rig.session, "Lost")
        lost = await run_id(rig)
        await roll_over(rig)
        await rig.client.ask(rig.session, "$ echo x >> f", input_id="kept", settings=Settings(max_turns=7))
        await expire(rig, lost)
        restore()
        assert (await rig.client.ask(rig.session, "Three")).text == "re: Three"
        assert "exit code 0" in (await rig.client.ask(rig.session, "$ echo x >> f", input_id="kept")).text
    one, gap, three = rig.provider.requests[-1].user_texts
    assert (one, "echo x >> f" in gap, three) == ("One", True, "Three")
    assert [item.configuration for item in await rig.items("settings") if item.configuration][-1].max_turns == 7
    assert (rig.workspace / "f").read_text() == "x\n"


async def test_deleted_run_that_had_replaced_another_is_a_gap_though_the_head_is_restored_again(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore = back_up(rig)
        await roll_over(rig)
        await rig.client.ask(rig.session, "Two")
        restore()
        restore, replaced = back_up(rig), await run_id(rig)
        rig.setenv(DAWAM_ROLLOVER_EVENTS=2000)
    async with await rig.worker():
        await rig.client.ask(rig.session, "Lost")
        assert await run_id(rig) != replaced
        await expire(rig)
        restore()
        await rig.client.ask(rig.session, "Three")
    assert [item.cause for item in await rig.items("note")] == ["gap"]


@pytest.mark.parametrize("has_head", [True, False])
async def test_run_that_a_restored_head_does_not_name_is_sealed_before_its_next_input_has_an_effect(rig, has_head):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=2000)
    async with await rig.worker():
        await rig.client.ask(f"{rig.session}-other", "Gives the store its id")
        if has_head:
            await rig.client.ask(rig.session, "One")
            await rig.client.stop(rig.session)
            await ended(rig)
        restore = back_up(rig)
        await rig.client.ask(rig.session, "Two")
        restore()
        unnamed = await run_id(rig)
        await rig.client.ask(rig.session, "$ echo x >> f", input_id="effect")
        await replay(rig, unnamed)
        await expire(rig)
        await rig.client.ask(rig.session, "$ echo x >> f", input_id="effect")
        await rig.client.ask(rig.session, "Three")
    assert [item.cause for item in await rig.items("note")] == ["gap"]
    assert "Two" in rig.provider.requests[-1].user_texts
    assert (rig.workspace / "f").read_text() == "x\n"


async def test_earlier_gap_note_does_not_hide_a_later_deleted_run(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "Lost first")
        await expire(rig)
        await rig.client.ask(rig.session, "One")
        restore = back_up(rig)
        await roll_over(rig)
        await rig.client.ask(rig.session, "Lost next")
        await expire(rig)
        restore()
        await rig.client.ask(rig.session, "Two")
    assert [item.cause for item in await rig.items("note")] == ["gap", "gap"]


async def test_log_with_a_gap_is_rebuilt_from_a_backup_that_has_no_head(rig):
    async def is_indexed():
        return await rig.client._logs.history.runs(rig.session)

    restore = back_up(rig)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await until(is_indexed)
        await roll_over(rig)
        await rig.client.ask(rig.session, "Lost")
        await expire(rig)
        await rig.client.ask(rig.session, "Two")
    before = await rig.items()
    restore()
    assert await rig.items() == before


async def test_session_goes_on_though_a_restore_brings_back_the_longer_log_that_had_its_id(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=2000)
    async with await rig.worker():
        for text in ("Old", "Older", "Oldest"):
            await rig.client.ask(rig.session, text)
        await rig.client.stop(rig.session)
        await ended(rig)
        restore = back_up(rig)
        await rig.client.remove(rig.session)
        await rig.client.ask(rig.session, "One")
        restore()
        await rig.client.send(rig.session, "Two")
        await until(lambda: rig.provider.requests[-1].user_texts == ["One", "Two"])
    assert [item.text for item in await rig.items("input")] == ["One", "Two"]


async def test_worker_with_the_wrong_store_makes_no_gap_and_says_why_the_session_waits(rig, quick_deletes):
    async def is_told():
        return "not the one that holds the session" in ((await rig.client.status(rig.session)).waiting_for or "")

    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        expired = await run_id(rig)
        await roll_over(rig)
        await rig.client.ask(rig.session, "Two")
    await expire(rig, expired)
    rig.setenv(DAWAM_STORE=rig.folder / "other")
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "Three")
        await until(is_told)
    rig.setenv(DAWAM_STORE=None)
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, sent)).text == "re: Three"
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Three"]


@pytest.mark.parametrize("is_warm", [True, False])
async def test_lost_large_payload_is_a_gap_and_its_input_does_not_run_again(rig, is_warm):
    async def follow():
        async for item in rig.client.follow(rig.session):
            if item.kind == "answer" and item.text == "re: Three":
                return

    async def go_on():
        restore()
        assert (await rig.client.ask(rig.session, "Three")).text == "re: Three"

    rig.setenv(DAWAM_ROLLOVER_EVENTS=2000)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore, following = back_up(rig), asyncio.create_task(follow())
        await rig.client.ask(rig.session, f"$ echo x >> f\n{LARGE}")
        if is_warm:
            await go_on()
    if not is_warm:
        async with await rig.worker():
            await go_on()
    await following
    assert [item.cause for item in await rig.items("note")] == ["gap"]
    assert "echo x >> f" in rig.provider.requests[-1].text
    assert (rig.workspace / "f").read_text() == "x\n"


async def test_lost_image_becomes_a_note_and_the_session_can_be_exported(rig):
    Picture.new("RGB", (8, 8)).save(data := io.BytesIO(), "PNG")
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore = back_up(rig)
        await rig.client.ask(rig.session, ["Look", Image(data.getvalue(), name="dot.png")])
        restore()
        assert (await rig.client.ask(rig.session, "Three")).text == "re: Three"
    assert "dot.png has been lost" in rig.provider.requests[-1].text
    await rig.client.export(rig.session, rig.folder / "copy.zip")
    assert await rig.client.restore(rig.folder / "copy.zip", session=f"{rig.session}-copy")


async def test_tree_goes_on_from_a_backup_made_before_it_began(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    restore = back_up(rig)
    async with await tree_worker(rig):
        sent = await rig.client.send(rig.session, "agent call refund")
        await until(lambda: calls_that(rig, "approval"))
    assert await rig.client._connection.logs.segments.head(f"{rig.session}/{ONE}")
    restore()
    async with await tree_worker(rig):
        await rig.client.approve(rig.session, f"{ONE}/{ONE}")
        assert "paid" in (await rig.client.wait(rig.session, sent)).text


@pytest.mark.parametrize("puts", [1, 2])
async def test_restore_in_the_middle_of_a_seal_leaves_no_head_that_names_a_lost_blob(rig, monkeypatch, puts):
    put, stored = FolderStore.put, []

    async def put_and_restore(self, key, data):
        await put(self, key, data)
        stored.extend([key] if key.startswith("blobs/") else [])
        if len(stored) == puts and key in stored:
            restore()

    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore = back_up(rig)
        monkeypatch.setattr(FolderStore, "put", put_and_restore)
        await rig.client.stop(rig.session)
        await ended(rig)
    rig.client = await rig.connect()
    assert [item.text for item in await rig.items("input")] == ["One"]


@pytest.mark.parametrize(("is_opening", "has_head"), [(True, True), (False, True), (True, False)])
async def test_restore_between_the_check_of_a_head_and_its_write_fails_no_input(rig, monkeypatch, is_opening, has_head):
    write = base.write_if_unchanged

    def restore_and_write(path, *arguments):
        if path.parent.name == "heads":
            monkeypatch.setattr(base, "write_if_unchanged", write)
            restore()
        return write(path, *arguments)

    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        if not has_head:
            (rig.home / "store" / head_key(rig.session)).unlink()
        restore = back_up(rig)
        monkeypatch.setattr(base, "write_if_unchanged", restore_and_write)
        await (handle(rig).terminate() if is_opening else rig.client.stop(rig.session))
        assert (await rig.client.ask(rig.session, "Two")).text == "re: Two"
    assert base.write_if_unchanged is write
    rig.client = await rig.connect()
    assert [item.text for item in await rig.items("input")] == ["One", "Two"]


async def test_deleted_run_takes_no_restriction_with_it_and_a_call_that_it_ran_is_not_said_to_be_unrun(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=None)
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "$ echo x >> f", settings=Settings(approvals={"Bash": "ask"}))
        await held(rig)
        await handle(rig).terminate()  # The next run seals the held call into the store.
        await rig.client.approve(rig.session, ONE)
        await rig.client.wait(rig.session, sent)
        await rig.client.ask(rig.session, "Careful", settings=Settings(approvals={"Bash": "deny"}))
        await expire(rig)
        assert "denies" in (await rig.client.ask(rig.session, "$ echo y >> f")).text
    assert (rig.workspace / "f").read_text() == "x\n"
    assert (await rig.items("result"))[0].cause == "lost"


@pytest.mark.parametrize("is_closed", [True, False], ids=["opening", "asking"])
async def test_restore_while_the_log_is_being_read_fails_no_input(rig, monkeypatch, is_closed):
    window = Logs.window

    async def restore_and_read(*arguments):
        monkeypatch.setattr(Logs, "window", window)
        restore()
        return await window(*arguments)

    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        restore = back_up(rig)
        await (rig.client.stop(rig.session) if is_closed else roll_over(rig))
    monkeypatch.setattr(Logs, "window", restore_and_read)
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Two")).text == "re: Two"


async def test_reasoning_that_rests_on_a_lost_image_is_not_sent_back(rig):
    Picture.new("RGB", (8, 8)).save(data := io.BytesIO(), "PNG")
    rig.provider.script = lambda _: Say("Seen", reasoning=True)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One", settings=Settings(model="anthropic:scripted"))
        restore = back_up(rig)
        await rig.client.ask(rig.session, ["Look", Image(data.getvalue(), name="dot.png")])
        restore()
        await rig.client.ask(rig.session, "Three")
    assert rig.provider.refused == []


async def test_child_that_is_reset_after_its_end_closes_again_though_the_store_is_restored_meanwhile(rig, monkeypatch):
    async def has_ended():
        return (await handle(rig, child).describe()).status.name == "COMPLETED"

    child, restore = f"{rig.session}/{ONE}", back_up(rig)
    monkeypatch.setattr(journal, "recap_after", lambda *_: restore())
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "agent say done")
        await handle(rig, child).result()
        await reset(rig, (await handle(rig, child).describe()).run_id, 0, child)
        await until(has_ended, 20)
    assert len(await rig.items("closed", child)) == 2
