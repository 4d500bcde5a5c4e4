"""The client waits on an Update, and follows the log where that brings no answer."""

import asyncio
import os

import pytest
from temporalio.client import WorkflowUpdateStage

from dawam import Answer, DawamError, Settings
from dawam.embedded import server
from dawam.store.log.history import History
from support.durable import GATED, echo, expire, handle, held, replay, roll_over, said
from support.rig import until


@pytest.fixture(autouse=True)
def _echo(rig):
    rig.provider.script = echo


@pytest.fixture
def reads(rig, monkeypatch):
    """The client's reads of history. Workers get all the time that a busy machine takes to accept an Update."""
    monkeypatch.setattr("dawam.client.answers.waiting._ACCEPT_SECONDS", 60)
    seen = []

    def spy(method):
        def spying(history, *arguments, **options):
            if history is rig.client._logs.history:
                seen.append(method.__name__)
            return method(history, *arguments, **options)

        return spying

    for method in (History.read, History.pages):
        monkeypatch.setattr(History, method.__name__, spy(method))
    return seen


async def updates(rig, count):
    """Wait until the latest run has accepted this many Updates."""

    async def accepted():
        events = (await handle(rig).fetch_history()).events
        return sum(event.HasField("workflow_execution_update_accepted_event_attributes") for event in events) >= count

    await until(accepted)


async def gated_ask(rig):
    asking = asyncio.create_task(rig.client.ask(rig.session, f"$ {GATED}"))
    await until((rig.workspace / "f").exists)
    await updates(rig, 1)
    return asking


async def test_ask_reads_no_history(rig, reads):
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "a")).text == "re: a"
        assert (await rig.client.ask(rig.session, "b", settings=Settings(max_turns=5))).text == "re: b"
    assert reads == []


@pytest.mark.slow
async def test_ask_reads_no_history_across_a_rollover(rig, reads):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    async with await rig.worker():
        asking = await gated_ask(rig)
        await roll_over(rig)
        await updates(rig, 1)
        (rig.workspace / "go").touch()
        assert "done" in (await asking).text
    assert reads == []


@pytest.mark.slow
async def test_answer_that_is_in_the_log_needs_no_worker(rig):
    async with await rig.worker():
        await rig.client.send(rig.session, "a", input_id="a")
        await until(lambda: rig.items("answer"))
    events = (await handle(rig).describe()).history_length
    assert await rig.client.wait(rig.session, "a") == Answer(state="answered", text="re: a")
    assert (await handle(rig).describe()).history_length == events
    assert await rig.client.ask(rig.session, "again", input_id="a") == Answer(state="answered", text="re: a")


@pytest.mark.slow
async def test_waits_give_way_to_other_updates_and_still_get_their_answers(rig):
    async with await rig.worker(policy={"Bash": "ask"}):
        await rig.client.send(rig.session, "$ true")
        [call] = await held(rig)
        waits = []
        for number in range(12):
            waits.append(asyncio.create_task(rig.client.ask(rig.session, f"n{number}", delivery="queue")))
            await updates(rig, number + 1)
        for abandoned in waits[6:]:
            abandoned.cancel()
        asks = [
            await handle(rig).start_update(
                "ask", said(f"u{number}") | {"delivery": "queue"}, wait_for_stage=WorkflowUpdateStage.ACCEPTED
            )
            for number in range(10)
        ]
        # Temporal now refuses any further Update.
        await rig.client.approve(rig.session, call)
        assert [answer.state for answer in await asyncio.gather(*waits[:6])] == ["answered"] * 6
        assert [(await one.result())["state"] for one in asks] == ["answered"] * 10
    assert all(abandoned.cancelled() for abandoned in waits[6:])
    await replay(rig, asks[0].workflow_run_id)


@pytest.mark.slow
@pytest.mark.parametrize("end", [lambda rig: handle(rig).terminate(), expire], ids=["terminated", "deleted"])
async def test_wait_says_that_the_run_is_gone(rig, end):
    async with await rig.worker():
        asking = await gated_ask(rig)
        await end(rig)
        with pytest.raises(DawamError, match=r"was terminated|no longer has the run"):
            await asyncio.wait_for(asking, 15)


@pytest.mark.slow
async def test_ask_rides_out_an_outage(rig):
    async with rig.own_server() as folder, await rig.worker():
        asking = asyncio.create_task(rig.client.ask(rig.session, f"$ {GATED}"))
        await until((rig.workspace / "f").exists)
        await asyncio.to_thread(server.stop, folder)
        # The outage is longer than the SDK's own retries.
        assert not (await asyncio.wait([asking], timeout=12))[0]
        restarted = await asyncio.to_thread(server.start, folder, ports=None)
        assert restarted.address == os.environ["TEMPORAL_ADDRESS"]
        (rig.workspace / "go").touch()
        assert "done" in (await asking).text
