"""Any input continues a session, however its last run ended."""

import pytest

from dawam import DawamError, Settings
from support.durable import GATED, echo, ended, expire, handle, said, signal
from support.rig import until


@pytest.fixture(autouse=True)
def _script(rig):
    rig.provider.script = echo


@pytest.mark.slow
async def test_resume_after_a_cancel_which_ends_the_calls(rig):
    async with await rig.worker():
        await signal(rig, "malformed")
        await rig.client.send(rig.session, f"$ {GATED}", input_id="a")
        await until((rig.workspace / "f").exists)
        await handle(rig).cancel()
        assert await ended(rig) == "CANCELED"
        assert (await rig.client.ask(rig.session, "Again", input_id="a")).state == "stopped"
        await rig.client.ask(rig.session, "Two")
    assert [item.state for item in await rig.items("operation")] == ["cancelled"]
    assert rig.provider.requests[-1].user_texts[0] == f"$ {GATED}"
    assert len(await rig.items("rejected")) == 1


@pytest.mark.slow
async def test_cancel_before_any_worker_loses_no_input(rig):
    await rig.client.send(rig.session, "One")
    await handle(rig).cancel()
    async with await rig.worker():
        assert await ended(rig) == "CANCELED"
        await rig.client.ask(rig.session, "Two")
    assert rig.provider.requests[-1].user_texts == ["One", "Two"]


@pytest.mark.slow
async def test_resume_after_a_terminate_attaches_to_the_command_and_takes_up_unread_signals(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One", input_id="one")
        sent = await rig.client.send(rig.session, f"$ {GATED}")
        await until((rig.workspace / "f").exists)
    await rig.client.send(rig.session, "Unread")
    await handle(rig).terminate()
    with pytest.raises(DawamError, match="terminated"):
        await rig.client.wait(rig.session, sent)
    await rig.client.send(rig.session, "Never served")
    await handle(rig).terminate()
    (rig.workspace / "go").touch()
    async with await rig.worker():
        await rig.client.send(rig.session, "One", input_id="one")
        assert (await rig.client.wait(rig.session, sent)).state == "answered"
    assert [item.text for item in await rig.items("input")] == ["One", f"$ {GATED}", "Unread", "Never served"]
    assert [item.text for item in await rig.items("result")] == ["done\n[exit code 0]"]
    assert (rig.workspace / "f").read_text() == "x\n"
    assert await rig.items("note") == []


async def test_input_of_a_run_that_no_worker_saw_keeps_the_settings_it_came_with(rig):
    await rig.client.send(rig.session, "One", settings=Settings(tools=("ViewImage",), model="chat:first"))
    await handle(rig).terminate()
    async with await rig.worker():
        await rig.client.ask(rig.session, "Two", settings=Settings(model="chat:second"))
    (seen,) = rig.provider.requests
    assert (seen.user_texts, seen.model, len(seen.tools)) == (["One", "Two"], "second", 1)


@pytest.mark.slow
async def test_terminated_run_that_expires_unsealed_is_reported_as_a_gap(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One", input_id="one")
        await rig.client.stop(rig.session)
        await rig.client.ask(rig.session, "Two")
        await expire(rig)
        # A redelivery opens nothing, and must not use up the report.
        await rig.client.send(rig.session, "One", input_id="one")
        await ended(rig)
        await rig.client.ask(rig.session, "Three")
    assert [item.cause for item in await rig.items("note")] == ["gap"]
    one, gap, three = rig.provider.requests[-1].user_texts
    assert (one, three) == ("One", "Three")
    assert "missing" in gap


@pytest.mark.slow
async def test_resume_on_a_server_with_an_empty_database(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "$ echo kept", input_id="one")
        await rig.client.stop(rig.session)
    before = await rig.items()
    async with rig.own_server():
        client = rig.client
        assert await client.sessions() == [rig.session]
        assert "kept" in (await client.wait(rig.session, "one")).text
        async with await rig.worker():
            await client.send(rig.session, "$ echo kept", input_id="one")
            await client.ask(rig.session, "Two")
        assert (await client.log(rig.session))[: len(before)] == before
    last = rig.provider.requests[-1]
    assert last.user_texts == ["$ echo kept", "Two"]
    assert ["kept" in result for result in last.results.values()] == [True]


@pytest.mark.slow
async def test_session_resumed_on_a_senders_queue_goes_back_to_its_own(rig):
    other = f"{rig.queue}-other"
    async with await rig.worker(task_queue=other, expose=["ViewImage"]), await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.stop(rig.session)
        await signal(rig, said("Two"), queue=other, settings={"model": "chat:chosen"})
        await rig.client.wait(rig.session, "Two")
        assert (await handle(rig).describe()).task_queue == rig.queue
    first, second = rig.provider.requests
    assert (second.tools, second.model) == (first.tools, "chosen")


@pytest.mark.slow
async def test_client_sends_to_a_closed_sessions_queue_and_not_its_own(rig):
    own = f"{rig.queue}-own"
    async with await rig.worker(task_queue=own):
        await signal(rig, said("One"), queue=own)
        await rig.client.stop(rig.session, when_idle=True)
        assert (await rig.client.ask(rig.session, "Two")).text == "re: Two"
