"""An export as the script of a test."""

import asyncio
import io
import threading

import PIL.Image
import pytest

import dawam
from dawam import Settings
from dawam.testing import ScriptedModel, serving
from support.durable import held
from support.provider import Call, Fail, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox
from support.shop import PAID, RENAMED, TOOLS, calls, lookup, refund, refunding

pytestmark = pytest.mark.slow
ASK = {"refund": "ask"}


async def exported(rig):
    await rig.client.export(rig.session, path := rig.folder / "session.zip")
    PAID.clear()
    return path


async def play(path, run_tools=False, **options):
    model = ScriptedModel.from_export(path, run_tools=run_tools)
    async with serving(model, **options) as client:
        played = await model.play(client)
        return played, await client.log(played.session), model


def results(log):
    return [item.text for item in log if item.kind == "result"]


@pytest.fixture
async def approvals(rig):
    """Of two refunds, an approver lowered one and denied the other."""
    async with await rig.worker(tools=TOOLS, policy=ASK):
        first = await rig.client.send(rig.session, refunding(7, 500))
        await rig.client.approve(rig.session, *await held(rig), arguments={"amount": 100}, by="u-1")
        await rig.client.wait(rig.session, first)
        second = await rig.client.send(rig.session, refunding(8, 900))
        await rig.client.deny(rig.session, *await held(rig), "too much")
        await rig.client.wait(rig.session, second)
    return await exported(rig)


async def test_inputs_replies_and_approvals_are_played_and_tools_run_only_if_the_test_says_so(rig, approvals):
    answers = [item.text for item in await rig.items("answer")]
    for run_tools, paid in ((False, []), (["lookup"], []), (True, [(7, 100)])):
        played, log, _ = await play(approvals, run_tools, tools=TOOLS, policy=ASK)
        assert ([one.text for one in played.answers], played.differences, PAID) == (answers, [], paid)
        assert results(log) == results(await rig.items())
    played, log, _ = await play(approvals)
    assert (played.differences, PAID) == ([], [(7, 100)]) and results(log)[0].endswith("paid 100")
    played, *_ = await play(approvals, policy={"refund": "deny"})
    assert [one.after for one in played.differences] == ["Not run: policy denies the use of refund."] * 2
    with pytest.raises(dawam.UsageError, match="a list of some of: lookup, refund"):
        ScriptedModel.from_export(approvals, run_tools=["refnud"])


async def test_a_test_may_send_the_inputs_itself(rig, approvals):
    model = ScriptedModel.from_export(approvals)
    assert model.inputs == [refunding(7, 500), refunding(8, 900)]
    async with serving(model, tools=TOOLS, policy=ASK) as client:
        answers = [(await client.ask("mine", one)).text for one in model.inputs]
        assert answers == [item.text for item in await rig.items("answer")]


async def test_changed_tools_and_rules_show_as_differences_and_never_hang(rig, approvals):
    played, *_ = await play(approvals, tools=RENAMED, policy=ASK)
    assert [(one.turn, one.kind) for one in played.differences] == [(1, "result"), (3, "result")]
    played, *_ = await play(approvals, tools=TOOLS)
    assert [one.turn for one in played.differences if one.kind == "unasked"] == [1, 3] and PAID == []

    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(other := f"{rig.session}-unasked", refunding())
    await rig.client.export(other, path := rig.folder / "unasked.zip")
    played, *_ = await play(path, tools=TOOLS, policy=ASK)
    assert ([one.state for one in played.answers], [one.kind for one in played.differences]) == (["waiting"], ["held"])


@pytest.mark.parametrize("is_slow_again", [False, True])
async def test_slow_call_and_an_input_in_mid_task_play_to_the_same_answer_however_long_calls_take(rig, is_slow_again):
    release = asyncio.Event()

    @dawam.tool
    async def trace() -> str:
        await release.wait()
        return "found"

    rig.provider.script = [
        Say(calls=[Call("trace"), Call("lookup", {"order": 1})]),
        Say("Still tracing"),
        Say(calls=[Call("lookup", {"order": 2})]),
        Say("Still tracing"),
        Say("All done"),
    ]
    async with await rig.worker(tools=[trace, lookup]):
        first = await rig.client.send(rig.session, "Trace it")
        await until(lambda: len(rig.provider.requests) == 2)
        await rig.client.send(rig.session, "And order 2")
        await until(lambda: len(rig.provider.requests) == 4)
        release.set()
        await rig.client.wait(rig.session, first)

    release.clear()
    model = ScriptedModel.from_export(await exported(rig), run_tools=is_slow_again)
    async with serving(model, tools=[trace, lookup]) as client:
        playing = asyncio.create_task(model.play(client))
        await until(lambda: not is_slow_again or len(model.requests) >= 3)
        release.set()
        played = await playing
    assert ([one.text for one in played.answers], played.differences) == (["All done"] * 2, [])
    assert {"found", "order 2 is late"} <= {
        line for one in model.requests[-1].messages for line in one.text.split("\n")
    }


async def test_subagents_waits_files_failures_interrupts_and_forks_are_played(rig):
    @dawam.tool
    def trace(call: dawam.ToolContext[int]) -> dawam.Deferred:
        return dawam.Deferred(waits_for="the carrier")

    PIL.Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    options = {"tools": [trace, refund], "expose": ["trace", "refund", "Agent", "Bash"]}
    tasks = [("Agent", {"task": calls(("trace", {}))}), ("Agent", {"task": refunding()})]
    clerk = rig.provider.script
    scripted = {"Fail": Fail(401, "no key"), "Hang": Say(calls=[bash("sleep 600")])}
    rig.provider.script = lambda seen: scripted.get(seen.new[-1].text) or clerk(seen)

    async def is_waiting(kind, session=rig.session):
        return session in await rig.client.sessions(descendants=True) and await rig.items(kind, session)

    async with await rig.worker(**options):
        attached = [dawam.Image(picture.getvalue(), "a.png"), dawam.File(b"1,2", "b.csv")]
        await rig.client.ask(rig.session, ["Look", *attached], settings=Settings(context=5))
        point = (await rig.client.status(rig.session)).seq
        await rig.client.ask(rig.session, refunding(1))
        await rig.client.fork(rig.session, point)
        await rig.client.ask(rig.session, "Fail")
        await rig.client.send(rig.session, "Hang")
        await until(lambda: running(rig))
        await rig.client.interrupt(rig.session)
        asked = await rig.client.send(rig.session, calls(*tasks))
        await until(lambda: is_waiting("waiting", f"{rig.session}/call00003"))
        await rig.client.complete(f"{rig.session}/call00003", "call00001", "lost")
        last = await rig.client.wait(rig.session, asked)

    played, log, model = await play(await exported(rig), **options)
    assert [one.state for one in played.answers] == ["answered", "failed", "stopped", "answered"]
    assert (played.answers[-1], played.differences, PAID) == (last, [], [])
    assert sorted(results(log)[-2:]) == ["Heard: lost", "Heard: paid 50"]
    assert log[1].text == (await rig.items("input"))[0].text == "Look\n[Image: a.png]\n[File: b.csv]"
    assert model.requests[0].messages[0].images and model.inputs[0][2].data == b"1,2"


@pytest.mark.parametrize("first", ["One", calls(("lookup", {"order": 1}))])
async def test_input_that_came_during_an_answer_gets_its_own_replies(rig, first):
    clerk, sent = rig.provider.script, threading.Event()

    def answering_late(seen):
        reply = clerk(seen)
        assert reply.calls or sent.wait(30)
        return reply

    rig.provider.script = answering_late
    async with await rig.worker(tools=TOOLS):
        await rig.client.send(rig.session, first)
        await until(lambda: len(rig.provider.requests) == (1 if first == "One" else 2))
        second = await rig.client.send(rig.session, refunding())
        await until(lambda: inputs(rig, 2))
        sent.set()
        await rig.client.wait(rig.session, second)
    played, *_ = await play(await exported(rig), True, tools=TOOLS)
    assert [one.text for one in played.answers] == [item.text for item in await rig.items("answer")]
    assert (played.differences, PAID) == ([], [(7, 50)])


async def inputs(rig, count):
    return len(await rig.items("input")) == count


async def test_reply_that_is_no_longer_reached_is_a_difference_and_after_call_is_not_applied_twice(rig):
    class Marking(dawam.Hooks):
        async def after_call(self, call, result, session):
            return dawam.Result(text=f"<{result.text}>")

    async with await rig.worker(tools=TOOLS, hooks=Marking()):
        await rig.client.ask(rig.session, refunding())
    path = await exported(rig)
    for run_tools in (False, True):
        played, log, _ = await play(path, run_tools, tools=TOOLS, hooks=Marking())
        assert (played.differences, results(log)) == ([], ["<paid 50>"])
    played, *_ = await play(path, tools=TOOLS, defaults=Settings(max_turns=1))
    assert [(one.kind, one.before) for one in played.differences] == [("answer", "Heard: <paid 50>")]


async def test_agents_get_stand_ins_and_a_subagent_that_a_forks_export_lacks_gives_its_result(rig):
    async with await rig.worker(tools=TOOLS, agents=[dawam.Agent("payer", description="Pays")]):
        answer = await rig.client.ask(rig.session, calls(("Agent", {"agent": "payer", "task": refunding()})))
    await rig.client.fork(rig.session, (await rig.client.status(rig.session)).seq, new=f"{rig.session}-fork")
    await rig.client.export(f"{rig.session}-fork", fork := rig.folder / "fork.zip")
    for path in (await exported(rig), fork):
        played, log, _ = await play(path)
        assert (played.answers, played.differences, results(log)) == ([answer], [], ["Heard: paid 50"])


async def test_an_interrupt_cancels_no_call_that_had_finished_before_it(rig):
    rig.provider.script = [Say(calls=[bash("sleep 1; echo built")]), Say(stall=True)]
    async with await rig.worker():
        await rig.client.send(rig.session, "Build")
        await until(lambda: len(rig.provider.requests) == 2)
        await rig.client.interrupt(rig.session)
        await until(lambda: rig.items("answer"))
    played, log, _ = await play(await exported(rig), True)
    assert (played.answers[0].state, played.differences) == ("stopped", []) and "built" in results(log)[0]


async def running(rig):
    return (await rig.client.status(rig.session)).running_calls


async def test_command_that_left_the_sandbox_is_never_run_again(rig):
    rig.provider.script = [Say(calls=[bash(f"echo x >> {rig.folder}/pushed", unsandboxed=True)]), Say("Pushed")]
    async with await rig.worker(sandbox=False):
        await rig.client.ask(rig.session, "Push")
    played, *_ = await play(await exported(rig), True, sandbox=False)
    assert played.answers[0].text == "Pushed" and (rig.folder / "pushed").read_text() == "x\n"


@needs_sandbox
async def test_plan_is_played_alike_with_and_without_a_sandbox(rig):
    rig.provider.script = [
        Say(calls=[bash("seq 2")]),
        Say(calls=[Call("Write", {"path": "a", "content": ""})]),
        Say("A"),
    ]
    async with await rig.worker():
        await rig.client.ask(rig.session, "Plan it", settings=Settings(plan=True))
    path, recorded = await exported(rig), results(await rig.items())
    for sandbox in True, False:
        played, log, _ = await play(path, sandbox=sandbox)
        assert (played.differences, results(log)) == ([], recorded)
