"""Heartbeats are rare, and watchers, interrupts and takeovers still need not wait for a heartbeat."""

import asyncio
import json
import time
from contextlib import aclosing

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

import dawam
from dawam.activities.llm.attempt import MOST_LOST, Counts
from dawam.session.record import Record
from support.hosts import calling, gated, start_worker
from support.provider import Call, Say, bash
from support.rig import until


@pytest.fixture(autouse=True)
def _no_heartbeat_is_due(rig):
    rig.setenv(DAWAM_WORKER_TIMEOUT="1h")


async def pending(rig):
    return (await rig.temporal.get_workflow_handle(rig.session).describe()).raw_description.pending_activities


async def first_text(rig):
    async with asyncio.timeout(30), aclosing((await rig.connect()).follow(rig.session, live=True)) as updates:
        async for update in updates:
            if update.kind == "live" and update.text:
                return update.text
    return None


@pytest.mark.slow
async def test_request_and_command_send_no_heartbeat_whether_or_not_they_are_watched(rig):
    calls = [bash("sleep 2.2; touch slept; sleep 60"), bash("true")]
    rig.provider.script = [Say(calls=calls), Say("So far", stall=True)]
    async with await rig.worker():
        await rig.client.send(rig.session, "Go")
        await until((rig.workspace / "slept").exists)
        assert await first_text(rig) == "So far"
        assert [one.HasField("last_heartbeat_time") for one in await pending(rig)] == [False, False]
        await rig.client.stop(rig.session)


@pytest.mark.slow
async def test_request_of_a_worker_that_is_stopping_still_has_live_text(rig):
    rig.provider.script = [Say("So far", stall=True)]
    leaving = await start_worker(rig)
    await rig.client.send(rig.session, "Go")
    await until(lambda: rig.provider.requests)
    leaving.signal(15)
    await until(lambda: "handing over" in leaving.err)
    assert await first_text(rig) == "So far"


@pytest.mark.slow
async def test_worker_takes_over_a_request_and_a_command_from_a_dead_one_of_its_machine(rig):
    replies = iter([Say(calls=[gated("job"), bash("true")]), Say(stall=True)])
    rig.provider.script = lambda seen: next(replies, Say("Done" if "job-done\n" in seen.text else "Waiting"))
    doomed = await start_worker(rig)
    sent = await rig.client.send(rig.session, "Go")
    await until(lambda: len(rig.provider.requests) == 2)
    doomed.kill()
    async with await rig.worker(), asyncio.timeout(30):
        (rig.workspace / "job.go").touch()
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
    assert (rig.workspace / "job.ran").read_text() == "x\n"
    assert (await rig.items("response"))[1].attempts == 2
    assert (await rig.client.status(rig.session)).retries == 1


@pytest.mark.slow
async def test_request_whose_attempts_keep_being_lost_is_given_up(rig):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT=0)
    rig.provider.script = lambda seen: Say(stall=True)
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "Go")
        for number in range(1, MOST_LOST + 1):

            async def is_counted(number=number):
                (request,) = await pending(rig)
                beats = request.heartbeat_details.payloads
                return number == 1 or (beats and f'"sent":{number}'.encode() in beats[0].data)

            await until(lambda number=number: len(rig.provider.requests) == number)
            await until(is_counted)
            (request,) = await pending(rig)
            handle = rig.temporal.get_async_activity_handle(
                workflow_id=rig.session, run_id=None, activity_id=request.activity_id
            )
            await handle.fail(ApplicationError("as if its worker had died"))
        answer = await rig.client.wait(rig.session, sent)
    assert answer.state == "failed" and "died or stalled" in answer.text
    assert len(rig.provider.requests) == (await rig.items("aborted"))[0].attempts == MOST_LOST


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ask", "Another"])
async def test_worker_that_cannot_read_a_request_uses_up_no_attempt(rig, name, monkeypatch):
    @activity.defn(name=name)
    async def too_old(request: Record) -> None:
        """Its argument has no fields, and rejects any."""

    async def is_tried(times):
        return [one for one in await pending(rig) if one.activity_type.name == "Ask" and one.attempt > times]

    rig.provider.script = [Say("Hello")]
    with monkeypatch.context() as patch:
        patch.setattr("dawam.activities.llm.activity.Model.ask", staticmethod(too_old))
        async with await rig.worker():
            sent = await rig.client.send(rig.session, "Go")
            await until(lambda: is_tried(2))
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, sent)).text == "Hello"
    (response,) = await rig.items("response")
    assert (response.attempts, response.cut_off) == (None, None)


def test_details_of_the_last_release_are_read_and_it_can_read_todays():
    written = {"turn": 3, "attempt": 2, "text": "Hel", "offset": 6000, "retry_at": 1.5, "sent": 2, "failures": 1}
    counts = Counts.model_validate(written)
    assert json.loads(counts.to_json()) == {"turn": 3, "attempt": 2, "sent": 2, "failures": 1}


@pytest.mark.slow
async def test_request_with_the_first_releases_short_timeout_is_heartbeated_in_time(rig):
    rig.setenv(DAWAM_WORKER_TIMEOUT=4)
    rig.provider.script = lambda seen: Say(pieces="slowly", delay=1)
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Go")).text == "slowly"
    assert len(rig.provider.requests) == 1


@pytest.mark.slow
async def test_tool_that_blocks_the_loop_is_named_and_no_bystanders_request_is_sent_again(rig, caplog):
    @dawam.tool
    async def crunch() -> str:
        for _ in range(3):
            time.sleep(2)  # noqa: ASYNC251
            await asyncio.sleep(0)
        return "crunched"

    rig.setenv(DAWAM_WORKER_TIMEOUT=5)
    script = calling(Call("crunch"))
    rig.provider.script = lambda seen: Say(pieces="slowly", delay=1) if seen.text == "Write" else script(seen)
    async with await rig.worker(tools=[crunch]):
        sent = await rig.client.send(rig.session, "Write")
        await until(lambda: rig.provider.requests)
        await rig.client.ask(f"{rig.session}-busy", "Go")
        assert (await rig.client.wait(rig.session, sent)).text == "slowly"
    assert [seen.text for seen in rig.provider.requests].count("Write") == 1
    assert "the tool crunch blocked this worker" in caplog.text
