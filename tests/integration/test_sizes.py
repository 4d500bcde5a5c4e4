"""Nothing that a user, model or tool sends can reach Temporal's limits or the model's window."""

import asyncio
import random

import pytest
from PIL import Image

from dawam import Settings, UnknownSessionError, UsageError, tool
from dawam.session.inputs.inbox import MAX_INPUT_BYTES
from support.durable import echo, handle, histories, run_id, said, signal, size, task_failures
from support.provider import Call, Say, bash
from support.rig import until


def largest_event(runs):
    events = (event for run in runs for event in run.events)
    return max(
        event.ByteSize() for event in events if not event.HasField("workflow_execution_signaled_event_attributes")
    )


async def test_six_signals_of_900_kb_in_one_workflow_task_are_all_answered(rig):
    rig.provider.script = echo
    texts = {f"n{number}": str(number) * 900_000 for number in range(6)}
    first, *_ = [await signal(rig, said(input_id, text)) for input_id, text in texts.items()]
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, "n5")).state == "answered"
    assert {item.id: item.text for item in await rig.items("input")} == texts
    runs = await histories(rig, first.result_run_id)
    assert task_failures(runs) == []
    assert largest_event(runs) < 100_000


@pytest.mark.slow
async def test_input_of_9_mb_is_kept_whole_and_the_session_goes_on(rig):
    rig.provider.script = echo
    text = "start " + "é" * 4_500_000 + " end"
    async with await rig.worker():
        sent = await rig.client.send(rig.session, text)
        first = await run_id(rig)
        assert (await rig.client.wait(rig.session, sent)).state == "answered"
        assert (await rig.client.ask(rig.session, "Next")).text == "re: Next"
    assert (await rig.items("input"))[0].text == text
    assert (await rig.items("response"))[0].report.truncated
    assert sum(map(size, await histories(rig, first))) < 100_000


@pytest.mark.parametrize("character", ["x", "é"])
async def test_input_past_the_limit_is_refused_before_anything_is_sent(rig, character):
    with pytest.raises(UsageError, match="16 MiB at most"):
        await rig.client.send(rig.session, character * (MAX_INPUT_BYTES // len(character.encode()) + 1))
    with pytest.raises(UnknownSessionError):
        await rig.client.log(rig.session)


async def test_large_input_from_a_client_with_another_store_is_rejected_by_name(rig):
    worker = await rig.worker()
    rig.setenv(DAWAM_HOME=rig.folder / "elsewhere")
    stranger = await rig.connect()
    async with worker:
        answer = await stranger.ask(rig.session, "x" * 3_000_000)
    assert answer.state == "rejected"
    assert "a store that the worker shares" in answer.text


@pytest.mark.slow
async def test_response_with_dozens_of_very_large_calls(rig):
    # Under 64 KB a call travels in history, and these add up to more than one workflow task may hold.
    lengths = [60_000] * 75 + [1_000_000] * 3
    calls = [bash(f"echo {number} >> f # {'x' * length}") for number, length in enumerate(lengths)]
    rig.provider.script = lambda seen: Say("Fine") if rig.provider.requests[1:] else Say(calls=calls)
    async with await rig.worker():
        first = await signal(rig, said("Go"))
        assert (await rig.client.wait(rig.session, "Go")).text == "Fine"
    assert sorted(map(int, (rig.workspace / "f").read_text().split())) == list(range(len(calls)))
    runs = await histories(rig, first.result_run_id)
    assert task_failures(runs) == []
    assert largest_event(runs) < 100_000


@pytest.mark.slow
async def test_hundred_running_calls_hold_back_no_turn_and_requests_stay_out_of_history(rig):
    started, go = [], asyncio.Event()

    @tool
    async def page() -> str:
        """Read a page."""
        started.append(1)
        await go.wait()
        return "x" * 5000

    rig.provider.script = lambda seen: Say("Fine") if seen.turn else Say(calls=[Call("page")] * 100)
    async with await rig.worker(tools=[page], defaults=Settings(context_window=10**6)):
        first = await signal(rig, said("big", "y" * 800_000))
        await until(lambda: len(started) == 100)
        await handle(rig).signal("input", said("meanwhile"))
        await until(lambda: "meanwhile" in rig.provider.requests[-1].user_texts)
        go.set()
        assert (await rig.client.wait(rig.session, "big")).text == "Fine"
    assert len(rig.provider.requests[-1].text) > 1_300_000
    runs = await histories(rig, first.result_run_id)
    inputs = [event.activity_task_scheduled_event_attributes.input for run in runs for event in run.events]
    assert max(one.ByteSize() for one in inputs) < 2000
    assert sum(map(size, runs)) < 3 * 1_300_000


@pytest.mark.slow
async def test_image_and_result_of_3_mb_are_stored_by_reference(rig):
    @tool
    async def dump() -> str:
        """Dump everything."""
        return "z" * 3_000_000

    Image.frombytes("RGB", (1000, 1000), random.Random(0).randbytes(3_000_000)).save(rig.workspace / "noise.png")
    calls = [Call("ViewImage", {"path": "noise.png"}), Call("dump")]
    rig.provider.script = lambda seen: Say("Fine") if rig.provider.requests[1:] else Say(calls=calls)
    async with await rig.worker(tools=[dump], expose=["*"]):
        first = await signal(rig, said("Go"))
        assert (await rig.client.wait(rig.session, "Go")).text == "Fine"
    assert [item.is_error for item in await rig.items("result")] == [None, None]
    assert sum(message.images for message in rig.provider.requests[-1].messages) == 1
    assert sum(map(size, await histories(rig, first.result_run_id))) < 500_000


async def test_overflow_compacts_and_the_task_carries_on_with_its_instruction(rig):
    pages = []

    @tool
    async def page() -> str:
        """Read a page."""
        pages.append(1)
        return "word " * 800

    def script(seen):
        if not seen.tools:
            return Say("A summary.")
        return Say(calls=[Call("page")]) if "Task B" in seen.text and len(pages) < 8 else Say("Finished")

    rig.provider.script, rig.provider.context_window = script, 5000
    async with await rig.worker(tools=[page]):
        await rig.client.ask(rig.session, "Task A")
        assert (await rig.client.ask(rig.session, "Task B: read 8 pages")).text == "Finished"
    assert len(pages) == 8
    assert {item.compaction for item in await rig.items("turn")} == {None, "overflow"}
    last = rig.provider.requests[-1].text
    assert "Task B: read 8 pages" in last
    assert "A summary." in last
