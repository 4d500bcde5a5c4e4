"""Inputs and controls, as they reach a real workflow."""

import asyncio

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from dawam import Answer, Settings, Status, UnknownSessionError, UsageError
from support.durable import GATED, control, echo, ended, handle, histories, queried, said, signal, task_failures
from support.provider import Fail, Say
from support.rig import until


@pytest.fixture(autouse=True)
def _script(rig):
    rig.provider.script = echo


@pytest.mark.slow
async def test_malformed_signals_are_recorded_as_rejected_and_harm_nothing(rig):
    not_json = RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b'{"id": \xff'))
    malformed = [
        (),
        (said("a"), said("b")),
        (b"\x00\xff",),
        (not_json,),
        (None,),
        ("text",),
        ([said("c")],),
        ({"type": "external-input", "payload": "no id"},),
        ({"id": "number", "type": "external-input", "payload": 7},),
        (control("action", "explode"),),
    ]
    async with await rig.worker():
        first = await signal(rig, *malformed[0])
        for arguments in malformed[1:]:
            await signal(rig, *arguments)
        await handle(rig).signal("another name", said("d"))
        assert (await rig.client.ask(rig.session, "Hello")).text == "re: Hello"
        rejection = await queried(rig, "number")
    assert rejection.state == "rejected"
    assert "payload" in rejection.text
    assert len(await rig.items("rejected")) == len(malformed)
    assert [seen.user_texts for seen in rig.provider.requests] == [["Hello"]]
    assert task_failures(await histories(rig, first.result_run_id)) == []


@pytest.mark.slow
async def test_rejected_id_is_free_for_a_corrected_input(rig):
    async with await rig.worker():
        await signal(rig, {"id": "evt", "type": "external-input", "payload": 7})
        assert (await rig.client.wait(rig.session, "evt")).state == "rejected"
    await rig.client.send(rig.session, "Seven", input_id="evt")
    waiting = asyncio.create_task(rig.client.wait(rig.session, "evt"))
    await rig.client.status(rig.session)
    async with await rig.worker():
        assert await waiting == Answer(state="answered", text="re: Seven")


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "named"), [("text", "not an object"), ({"modle": "x"}, "modle")])
async def test_wrong_settings_argument_fails_the_input_by_name_and_can_be_mended(rig, settings, named):
    async with await rig.worker():
        await signal(rig, said("a"), settings=settings)
        answer = await rig.client.wait(rig.session, "a")
        assert answer.state == "failed"
        assert named in answer.text
        assert rig.provider.requests == []
        await rig.client.stop(rig.session)
        await signal(rig, said("b"), settings={"model": "chat:mended"})
        assert (await rig.client.wait(rig.session, "b")).state == "answered"
    assert [(seen.model, seen.user_texts) for seen in rig.provider.requests] == [("mended", ["a", "b"])]


@pytest.mark.slow
async def test_crash_report_is_shown_to_the_model_once(rig):
    with pytest.raises(UnknownSessionError):
        await rig.client.report_crash(rig.session, "too early")
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello")
        for _ in range(2):
            await rig.client.report_crash(rig.session, "the sandbox ran out of memory", input_id="oom")
            assert "ran out of memory" in (await rig.client.wait(rig.session, "oom")).text
        await rig.client.stop(rig.session)
    assert len(await rig.items("crash")) == 1
    assert len(rig.provider.requests) == 2


@pytest.mark.slow
async def test_stop_ends_a_stalled_request_twice_and_the_next_turn_works(rig):
    rig.provider.script = [Say(stall=True), Say(stall=True), Say("Here")]
    async with await rig.worker():
        for number in range(2):
            sent = await rig.client.send(rig.session, "Anyone?")
            (seen,) = await until(lambda number=number: rig.provider.requests[number:])
            await rig.client.stop(rig.session)
            await until(seen.closed.is_set)
            assert (await rig.client.wait(rig.session, sent)).state == "stopped"
            result = await handle(rig).result()
            assert (result["state"], result["reason"]) == ("stopped", "stop")
        assert (await rig.client.ask(rig.session, "Now?")).text == "Here"


@pytest.mark.slow
async def test_stop_with_one_of_two_calls_finished_leaves_each_one_result(rig):
    async with await rig.worker():
        await rig.client.send(rig.session, f"$ echo quick\n$ {GATED}")
        await until(lambda: rig.items("result"))
        await until((rig.workspace / "f").exists)
        await rig.client.stop(rig.session)
        assert (await rig.client.resume(rig.session)).state == "answered"
    assert [item.state for item in await rig.items("operation")] == ["completed", "cancelled"]
    assert len(rig.provider.requests[-1].results) == 2
    assert (rig.workspace / "f").read_text() == "x\n"


@pytest.mark.slow
async def test_stop_returns_though_a_later_input_opens_the_session_again(rig):
    await rig.client.send(rig.session, "One")
    stopping = asyncio.create_task(rig.client.stop(rig.session))

    async def stop_is_delivered():
        events = (await handle(rig).fetch_history()).events
        return sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events) == 2

    await until(stop_is_delivered)
    later = await rig.client.send(rig.session, "Two")
    async with await rig.worker():
        await asyncio.wait_for(stopping, 10)
        assert (await rig.client.wait(rig.session, later)).text == "re: Two"


@pytest.mark.slow
async def test_stop_when_idle_waits_for_the_answer_which_is_the_result(rig):
    async with await rig.worker():
        await signal(rig, said("a", f"$ {GATED}"))
        await signal(rig, control("b", "stop-when-idle"))
        await until((rig.workspace / "f").exists)
        status = await handle(rig).query("status", result_type=Status)
        assert (status.state, [call.tool for call in status.running_calls]) == ("running", ["Bash"])
        (rig.workspace / "go").touch()
        assert await ended(rig) == "COMPLETED"
    result = await handle(rig).result()
    assert (result["state"], result["reason"]) == ("answered", "stop-when-idle")
    assert "done" in result["answer"]


@pytest.mark.slow
async def test_cancel_ends_one_call_and_interrupt_the_rest(rig):
    async with await rig.worker():
        sent = await rig.client.send(rig.session, f"$ {GATED}\n$ {GATED}")
        await until(lambda: (rig.workspace / "f").exists() and (rig.workspace / "f").read_text() == "x\nx\n")
        with pytest.raises(UsageError, match="no call 'call00009' is running"):
            await rig.client.cancel(rig.session, "call00009")
        await rig.client.cancel(rig.session, "call00001")
        await until(lambda: rig.items("result"))
        assert [call.call_id for call in (await rig.client.status(rig.session)).running_calls] == ["call00002"]
        await rig.client.interrupt(rig.session)
        assert (await rig.client.wait(rig.session, sent)).state == "stopped"
        await until(lambda: _is_idle(rig))
    assert [item.state for item in await rig.items("operation")] == ["cancelled", "cancelled"]


async def _is_idle(rig):
    return (await rig.client.status(rig.session)).state == "idle"


@pytest.mark.slow
async def test_settings_apply_from_the_next_turn_and_refused_ones_hold_back_their_input(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.configure(rig.session, Settings(model="anthropic:other"))
        with pytest.raises(UsageError, match="exposes no tool 'Nope'"):
            await rig.client.send(rig.session, "Never", settings=Settings(tools=("Nope",)))
        await rig.client.ask(rig.session, "Two", settings=Settings(tools=("Bash",)))
    last = rig.provider.requests[-1]
    assert (last.protocol, last.model, last.user_texts, len(last.tools)) == ("messages", "other", ["One", "Two"], 1)


async def test_redelivery_does_not_bring_its_settings_back(rig):
    async with await rig.worker():
        first = {"input_id": "a", "settings": Settings(model="chat:first")}
        await rig.client.ask(rig.session, "One", **first)
        await rig.client.configure(rig.session, Settings(model="chat:second"))
        await rig.client.ask(rig.session, "One", **first)
        await rig.client.ask(rig.session, "Two")
    assert [seen.model for seen in rig.provider.requests] == ["first", "second"]


async def test_input_whose_settings_were_refused_can_be_redelivered_once_the_cause_is_mended(rig):
    moving = {"input_id": "a", "settings": Settings(workspace="later")}
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        with pytest.raises(UsageError, match="is not a folder"):
            await rig.client.send(rig.session, "Two", **moving)
        (rig.workspace / "later").mkdir()
        assert (await rig.client.ask(rig.session, "Two", **moving)).state == "answered"


async def test_continue_takes_up_a_failed_turn(rig):
    rig.provider.script = [Fail(400, "out of order"), Say("Mended")]
    async with await rig.worker():
        assert "out of order" in (await rig.client.ask(rig.session, "Hello")).text
        assert (await rig.client.resume(rig.session)).text == "Mended"
    assert rig.provider.requests[-1].user_texts == ["Hello"]


@pytest.mark.slow
async def test_compact_puts_a_summary_in_requests_and_keeps_the_log_whole(rig):
    async with await rig.worker():
        for word in ("alpha", "beta", "gamma"):
            await rig.client.ask(rig.session, f"{word} " * 200)
        await rig.client.compact(rig.session)
        await rig.client.ask(rig.session, "delta")
    text = rig.provider.requests[-1].text
    assert "A summary." in text
    assert "alpha " * 200 not in text
    assert len(await rig.items("input")) == 4
    assert (await rig.items("response"))[-1].report.compacted_through


async def test_move_takes_an_open_session_to_another_queue(rig):
    other = f"{rig.queue}-other"
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await signal(rig, control("move", "move", task_queue=other))

        async def moved():
            return (await handle(rig).describe()).task_queue == other

        await until(moved)
    async with await rig.worker(task_queue=other):
        await rig.client.ask(rig.session, "Two")
    assert rig.provider.requests[-1].user_texts == ["One", "Two"]
