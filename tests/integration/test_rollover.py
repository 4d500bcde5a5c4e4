"""Continue-as-new, at any point of a session's work."""

import asyncio
import json

import pytest

from dawam import Answer, DawamError, Settings, tool
from dawam.embedded import server
from dawam.store.blobs.base import FolderStore
from support.durable import (
    GATED,
    control,
    echo,
    ended,
    handle,
    held,
    histories,
    queried,
    roll_over,
    run_id,
    said,
    signal,
    size,
    task_failures,
)
from support.provider import Call, Say
from support.rig import until


@pytest.fixture(autouse=True)
def _small_runs(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    rig.provider.script = echo


@pytest.mark.slow
async def test_a_thousand_fast_inputs_are_each_recorded_once_and_in_order(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=300)

    async def send(numbers):
        for number in numbers:
            await handle(rig).signal("input", said(f"n{number}"))

    async with await rig.worker():
        first = await signal(rig, said("n0"))
        await asyncio.gather(*(send(range(start, 1000, 8)) for start in range(1, 9)))

        # Plain signals that overlap can hold the rollover back for as long as they come.
        async def has_rolled_over():
            return await run_id(rig) != first.result_run_id

        await until(has_rolled_over)
        runs = await histories(rig, first.result_run_id)
        signals = (event.workflow_execution_signaled_event_attributes for run in runs for event in run.events)
        ids = [json.loads(one.input.payloads[0].data)["id"] for one in signals if one.signal_name]
        assert len(set(ids)) == 1000
        await rig.client.stop(rig.session, when_idle=True)
        await signal(rig, said(ids[0]))
        await ended(rig)
        for input_id in (ids[-100], ids[-1]):
            assert (await queried(rig, input_id)).state == "answered"

        # The oldest ids are only in the store by now.
        assert (await queried(rig, ids[0])).state == "unknown"
        oldest = next(item for item in await rig.items("answer") if ids[0] in item.inputs)
        assert await rig.client.ask(rig.session, "again", input_id=ids[0]) == Answer(state="answered", text=oldest.text)
        assert await ended(rig) == "COMPLETED"
    assert [item.id for item in await rig.items("input")] == ids
    assert rig.provider.requests[-1].user_texts == ids
    assert task_failures(runs) == []
    assert max(history.events[0].ByteSize() for history in runs) < 100_000


@pytest.mark.slow
async def test_burst_through_the_client_keeps_its_order_and_does_not_starve_rollover(rig):
    ids = [f"n{number}" for number in range(300)]
    async with await rig.worker():
        first = await signal(rig, said("first"))
        await asyncio.gather(*(rig.client.send(rig.session, one, input_id=one) for one in ids))
        assert len(await histories(rig, first.result_run_id)) > 2
        await rig.client.wait(rig.session, ids[-1])
    assert [item.id for item in await rig.items("input")] == ["first", *ids]


@pytest.mark.slow
async def test_run_that_is_full_of_signals_refuses_clearly_and_then_goes_on(rig, monkeypatch):
    ids = [f"n{number}" for number in range(40)]
    limit = f"--dynamic-config-value=history.maximumSignalsPerExecution={len(ids)}"
    monkeypatch.setattr(server, "_FLAGS", (*server._FLAGS, limit))
    async with rig.own_server():
        for one in ids:
            await rig.client.send(rig.session, one, input_id=one)
        with pytest.raises(DawamError, match=r"not delivered\. Send it again"):
            await rig.client.send(rig.session, "more", input_id="more")
        async with await rig.worker():
            await rig.client.wait(rig.session, ids[-1])
            assert (await rig.client.ask(rig.session, "more", input_id="more")).text == "re: more"
        assert [item.id for item in await rig.items("input")] == [*ids, "more"]


@pytest.mark.slow
async def test_input_that_arrives_while_a_closing_run_is_sealed_is_answered(rig, monkeypatch):
    sealing, go, put = asyncio.Event(), asyncio.Event(), FolderStore.put

    async def slow_put(store, key, data):
        if b'"kind":"closed"' in data:
            sealing.set()
            await go.wait()
        await put(store, key, data)

    monkeypatch.setattr(FolderStore, "put", slow_put)
    async with await rig.worker():
        first = await signal(rig, said("a"))
        await signal(rig, control("stop", "stop-when-idle"))
        await until(sealing.is_set)
        await rig.client.send(rig.session, "b", input_id="b")
        go.set()
        assert (await rig.client.wait(rig.session, "b")).text == "re: b"
    assert len(await histories(rig, first.result_run_id)) > 1
    assert rig.provider.requests[-1].user_texts == ["a", "b"]


async def test_input_id_counts_once_at_once_after_a_rollover_and_after_a_close(rig):
    async with await rig.worker():
        await asyncio.gather(signal(rig, said("a", "Hello")), signal(rig, said("a", "Hello")))
        await rig.client.wait(rig.session, "a")
        await roll_over(rig)
        await signal(rig, said("a", "Hello"))
        await rig.client.stop(rig.session)
        before = await rig.items()
        await signal(rig, said("a", "Hello"))
        assert await ended(rig) == "COMPLETED"
        assert await rig.items() == before
        assert await queried(rig, "a") == Answer(state="answered", text="re: Hello")
        await rig.client.ask(rig.session, "Hello", input_id="b")
    assert [seen.user_texts for seen in rig.provider.requests] == [["Hello"], ["Hello", "Hello"]]


@pytest.mark.slow
async def test_command_and_python_tool_run_once_across_three_rollovers(rig):
    starts, go = [], asyncio.Event()

    @tool
    async def slow() -> str:
        """Take a while."""
        starts.append(1)
        await go.wait()
        return "slow is done"

    calls = [Call("slow"), Call("Bash", {"command": GATED})]
    rig.provider.script = lambda seen: Say("Fine") if seen.turn else Say(calls=calls)
    async with await rig.worker(tools=[slow], expose=["*"]):
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: starts and (rig.workspace / "f").exists())
        for _ in range(3):
            await roll_over(rig)
        go.set()
        (rig.workspace / "go").touch()
        await rig.client.wait(rig.session, sent)
    assert (starts, (rig.workspace / "f").read_text()) == ([1], "x\n")
    assert sorted(item.text for item in await rig.items("result")) == ["done\n[exit code 0]", "slow is done"]


@pytest.mark.slow
async def test_request_in_flight_is_not_repeated_by_a_rollover(rig):
    rig.provider.script = [Say(pieces="slowly", delay=0.1)]
    async with await rig.worker():
        first = await signal(rig, said("a"))
        await until(lambda: rig.provider.requests)
        await roll_over(rig)
        assert (await rig.client.wait(rig.session, "a")).text == "slowly"
    assert len(rig.provider.requests) == 1
    assert len(await histories(rig, first.result_run_id)) > 1


@pytest.mark.slow
async def test_approval_and_stop_at_the_boundary_both_apply_and_the_client_follows(rig):
    rig.setenv(DAWAM_ASK="Bash")
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "$ echo x >> f; echo ran")
        (call,) = await held(rig)
        waiting = asyncio.create_task(rig.client.wait(rig.session, sent))
        await roll_over(rig)
        before = await run_id(rig)
        await asyncio.gather(*(handle(rig).signal("input", said(sent)) for _ in range(30)))
        await handle(rig).signal("input", control("yes", "approve", call_id=call))
        await handle(rig).signal("input", control("stop", "stop-when-idle"))
        assert "ran" in (await waiting).text
        assert await ended(rig) == "COMPLETED"
    assert await run_id(rig) != before
    assert (rig.workspace / "f").read_text() == "x\n"


@pytest.mark.slow
async def test_five_hundred_calls_of_one_turn_finish_across_rollovers(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=200)
    ran = []

    @tool
    async def note(number: int) -> int:
        """Note a number."""
        ran.append(number)
        return number

    calls = [Call("note", {"number": number}) for number in range(500)]
    rig.provider.script = lambda seen: Say("Fine") if seen.turn else Say(calls=calls)
    async with await rig.worker(tools=[note]):
        first = await signal(rig, said("Go"))
        assert (await rig.client.wait(rig.session, "Go")).text == "Fine"
    assert sorted(ran) == sorted(int(item.text) for item in await rig.items("result")) == list(range(500))
    assert rig.provider.requests[-1].user_texts[0] == "Go"
    runs = await histories(rig, first.result_run_id)
    assert len(runs) > 1
    # Each run attaches to the open calls again, which must not become most of the work.
    activities = sum(event.HasField("activity_task_scheduled_event_attributes") for run in runs for event in run.events)
    assert activities < 1500


@pytest.mark.slow
async def test_follower_that_reconnects_by_seq_gets_each_item_once_and_history_has_no_deltas(rig):
    rig.provider.script = lambda seen: Say(pieces=["x"] * (20_000 if seen.turn == 1 else 1))

    async def follow():
        items = []
        while not items or items[-1].kind != "closed":
            following = rig.client.follow(rig.session, after=len(items))
            async for item in following:
                items.append(item)
                if len(items) % 7 == 0:
                    break
            await following.aclose()
        return items

    async def follow_without_a_break():
        return [item async for item in rig.client.follow(rig.session)]

    async with await rig.worker():
        first = await signal(rig, said("first"))
        followers = asyncio.gather(follow(), follow_without_a_break())
        await rig.client.wait(rig.session, "first")
        for _ in range(5):
            await rig.client.ask(rig.session, "More")
        await rig.client.stop(rig.session)
    assert await followers == [await rig.items()] * 2
    assert len((await rig.items("response"))[1].text) == 20_000
    runs = await histories(rig, first.result_run_id)
    assert len(runs) > 1
    assert sum(len(run.events) for run in runs) < 300


@pytest.mark.slow
async def test_history_of_a_hundred_turns_of_4_kb_is_at_most_three_times_their_content(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=None)
    rig.provider.script = lambda seen: Say(calls=[Call("page")]) if seen.turn < 100 else Say("Read")

    @tool
    async def page() -> str:
        """Read a page."""
        return "x" * 4096

    async with await rig.worker(tools=[page], defaults=Settings(context_window=10**6)):
        first = await signal(rig, said("Read"))
        assert (await rig.client.wait(rig.session, "Read")).text == "Read"
        await rig.client.stop(rig.session)
    assert len(await rig.items("result")) == 100
    assert sum(map(size, await histories(rig, first.result_run_id))) <= 3 * 100 * 4096
