"""Live text and retries as a follower sees them, and ending a request in flight."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager

import pytest

from support.hosts import histories
from support.provider import Fail, Say
from support.rig import until


@asynccontextmanager
async def following(rig):
    """The live updates so far, read through a client that shares nothing with the worker."""
    updates = []

    async def follow():
        async for update in (await rig.connect()).follow(rig.session, live=True):
            if update.kind == "live":
                updates.append(update)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(follow())
        yield updates
        task.cancel()


@pytest.mark.slow
async def test_text_of_a_dropped_attempt_is_replaced_and_not_doubled(rig):
    rig.provider.script = [Say("Hel", stall=True), Say(pieces=["Hel", "lo"], stall=True)]
    rig.setenv(DAWAM_STALL_TIMEOUT=1.5)
    async with await rig.worker():
        await rig.client.send(rig.session, "Hi")
        async with following(rig) as updates:
            await until(lambda: updates and updates[-1].text == "Hello")
            await rig.client.stop(rig.session)
    texts = [(update.attempt, update.text) for update in updates if update.text]
    assert texts[0] == (1, "Hel") and texts[-1] == (2, "Hello")
    assert all("Hello".startswith(text) for _, text in texts)


@pytest.mark.slow
async def test_follower_sees_why_it_waits_and_retry_after_is_kept(rig):
    rig.provider.script = [Fail(429, "RESOURCE_EXHAUSTED: check quota", headers={"retry-after": "2"}), Say("Hello")]
    async with await rig.worker():
        began = time.time()
        sent = await rig.client.send(rig.session, "Hi")
        async with following(rig) as updates:
            assert (await rig.client.wait(rig.session, sent)).text == "Hello"
    first, second = rig.provider.requests
    assert second.time - first.time >= 2
    waiting = next(update for update in updates if update.error)
    assert "check quota" in waiting.error and began + 2 <= waiting.retry_at <= time.time()


@pytest.mark.slow
async def test_long_stream_reaches_a_follower_whole_and_adds_no_history(rig):
    pieces = [f"{number:04} " * 20 for number in range(200)]
    rig.provider.script = [Say("Short"), Say(pieces=["x"] * 20_000), Say(pieces=pieces, delay=0.01, stall=True)]
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        (short,) = await histories(rig)
        assert (await rig.client.ask(rig.session, "Two")).text == "x" * 20_000
        (long,) = await histories(rig)
        assert len(long.events) < 2 * len(short.events)
        async with following(rig) as updates:
            await rig.client.send(rig.session, "Three")
            await until(lambda: updates and updates[-1].text.endswith(pieces[-1]))
            await rig.client.stop(rig.session)
    assert max((update.text for update in updates), key=len) == "".join(pieces)


@pytest.mark.slow
async def test_stop_and_interrupts_close_the_request_and_the_next_turn_works(rig):
    client, session = rig.client, rig.session
    endings = [client.stop, client.stop, client.interrupt, lambda _: client.send(session, "No", delivery="interrupt")]
    rig.provider.script = [Say(stall=True), Say("Hel", stall=True), Say(stall=True), Say(stall=True), Say("Hello")]
    async with await rig.worker():
        for number, end in enumerate(endings):
            sent = await client.send(session, "Hi")
            (request,) = await until(lambda number=number: rig.provider.requests[number:])
            await end(session)
            await until(request.closed.is_set, 2)
        assert (await client.wait(session, sent)).text == "Hello"
    assert [item.text for item in await rig.items("response")] == ["Hello"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupt", "stop", "urgent input"])
async def test_reply_that_is_cut_off_stays_in_the_log_whole_and_is_not_sent_to_the_model(rig, how):
    pieces = [f"{number:04} " * 20 for number in range(200)]
    rig.provider.script = [Say(pieces=pieces, stall=True), Say("Next")]
    async with await rig.worker():
        await rig.client.send(rig.session, "Hi")
        async with following(rig) as updates:
            await until(lambda: updates and updates[-1].text.endswith(pieces[-1]))
        if how != "urgent input":
            await getattr(rig.client, how)(rig.session)
        await rig.client.wait(rig.session, await rig.client.send(rig.session, "Go on", delivery="interrupt"))
    assert [item.text for item in await rig.items("aborted")] == ["".join(pieces)]
    assert "0199 0199" not in rig.provider.requests[-1].text


@pytest.mark.slow
async def test_reply_that_another_worker_was_writing_stays_too(rig):
    rig.provider.script = [Say("Half a sen", stall=True)]
    first = rig.spawn("worker", "--task-queue", rig.queue)
    await rig.client.send(rig.session, "Hi")
    async with following(rig) as updates:
        await until(lambda: updates and updates[-1].text)
    first.signal(signal.SIGSTOP)
    async with await rig.worker():
        await rig.client.interrupt(rig.session)
    assert [item.text for item in await rig.items("aborted")] == ["Half a sen"]
