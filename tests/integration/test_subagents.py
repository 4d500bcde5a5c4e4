"""Child sessions on a real server. `tests/session/test_children.py` tests their logic in the core."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel
from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecutionStatus

from dawam import Agent, DawamError, Deferred, Settings, ToolContext, UsageError, tool
from dawam.client import sending
from dawam.local.target import Choices, find_target
from dawam.session.signals import STOP
from dawam.store.log.segments import Segments
from support.durable import replay, roll_over
from support.hosts import held, results
from support.provider import Call, Say, bash
from support.rig import until

ONE = "call00001"


def delegating(request):
    """The task `down N` is handed on N times, and then `refund` is called."""
    task = request.user_texts[0]
    if request.turn:
        return Say(request.new[-1].text)
    if (depth := int(task.split()[1])) > 0:
        return Say(calls=[Call("Agent", {"task": f"down {depth - 1}"})])
    return Say(calls=[Call("refund")])


@pytest.fixture
def desk(rig):
    @tool(needs_approval=True)
    def refund(call: ToolContext):
        paid.append((call.session, call.context))
        return "paid"

    rig.provider.script, paid = delegating, []
    return paid, {"tools": [refund], "expose": ["refund", "Agent"]}


async def has_ended(rig, session):
    return (await rig.temporal.get_workflow_handle(session).describe()).status != WorkflowExecutionStatus.RUNNING


async def test_named_agent_is_a_child_workflow_with_its_own_prompt_tools_log_and_typed_answer(rig):
    class Verdict(BaseModel):
        amount: int

    def script(request):
        if request.system.startswith("You do billing"):
            return Say('{"amount": 7}' if request.turn else "Seven")
        return (
            Say(request.new[-1].text) if request.turn else Say(calls=[Call("Agent", {"task": "Go", "agent": "bill"})])
        )

    rig.provider.script, child = script, f"{rig.session}/{ONE}"
    billing = Agent("bill", description="Refunds", system_prompt="You do billing", tools=["Bash"], output=Verdict)
    async with await rig.worker(agents=[billing]):
        assert '"amount"' in (await rig.client.ask(rig.session, "Refund")).text
        await until(lambda: has_ended(rig, child))
    assert "- bill: Refunds" in rig.provider.requests[0].system
    assert rig.provider.requests[1].tools == ["Bash"]
    assert (await rig.temporal.get_workflow_handle(child).describe()).parent_id == rig.session
    root, own = await rig.client.status(rig.session), await rig.client.status(child)
    assert (own.parent, own.usage.turns, root.usage.turns, root.agents) == (rig.session, 2, 4, 1)


@pytest.mark.slow
async def test_grandchilds_call_is_approved_at_the_root_after_rollovers_and_a_new_worker(rig, desk):
    paid, options = desk
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    async with await rig.worker(**options):
        sent = await rig.client.send(rig.session, "down 2", overrides=Settings(context="ann"))
        (call_id,) = await until(lambda: held(rig))
    async with await rig.worker(**options):
        await rig.client.approve(rig.session, call_id)
        with pytest.raises(UsageError):
            await rig.client.approve(rig.session, call_id)
        assert (await rig.client.wait(rig.session, sent)).text.endswith("paid")
    assert paid == [(f"{rig.session}/{ONE}/{ONE}", "ann")]
    assert sum(request.turn == 0 for request in rig.provider.requests) == 3


@pytest.mark.slow
async def test_stop_returns_once_no_descendant_is_left_to_pay_a_held_refund(rig, desk):
    paid, options = desk
    grandchild = f"{rig.session}/{ONE}/{ONE}"
    async with await rig.worker(**options):
        await rig.client.send(rig.session, "down 2")
        (call_id,) = await until(lambda: held(rig))
        await rig.client.stop(rig.session)
        for session, name in ((rig.session, call_id), (grandchild, ONE)):
            with pytest.raises(UsageError, match="no call"):
                await rig.client.approve(session, name)
    assert paid == []


@pytest.mark.slow
async def test_tree_with_a_wait_a_timer_and_a_reply_ends_from_the_bottom_up_and_replays(rig):
    @tool
    def await_carrier() -> Deferred:
        return Deferred(timeout=timedelta(days=2))

    def script(request):
        if request.turn:
            return Say("Done")
        own = [Call("await_carrier"), Call("Sleep", {"seconds": 0.1})]
        return Say(calls=[*own, Call("Agent", {"task": "Help"})] if request.user_texts[0] == "Go" else own)

    async def waiting():
        calls = (await rig.client.status(rig.session)).running_calls
        return [call.waits_for for call in calls] == ["result", "agent", "result"] and calls[::2]

    async def timers_have_fired():
        """A step that comes after its time ends a sleep too, so a session can close before its timer fires."""
        return all(["TimerFired" in await event_names(run) for run in runs])

    rig.provider.script, child = script, f"{rig.session}/call00003"
    runs = [rig.temporal.get_workflow_handle(session) for session in (rig.session, child)]
    to = {"workflow_id": f"{rig.session}-order", "signal": "answer"}
    order = await rig.temporal.start_workflow("Order", id=to["workflow_id"], task_queue=f"{rig.queue}-unpolled")
    async with await rig.worker(tools=[await_carrier], expose=["await_carrier", "Agent", "Sleep"]):
        sent = await rig.client.send(rig.session, "Go", reply_to=to)
        calls = await until(waiting)
        await until(timers_have_fired)
        for call in calls:
            await rig.client.complete(rig.session, call.call_id, "shipped")
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
        await rig.client.stop(rig.session)
    assert "WorkflowExecutionSignaled" in await event_names(order)
    for run in runs:
        assert "ExternalWorkflowExecutionSignaled" in await event_names(run)
        await replay(rig, (await run.describe()).raw_info.first_run_id, run.id)


async def event_names(run):
    names = (EventType.Name(event.event_type) for event in (await run.fetch_history()).events)
    return {name.removeprefix("EVENT_TYPE_").title().replace("_", "") for name in names}


@pytest.mark.slow
async def test_stop_returns_only_once_a_child_that_is_slow_to_seal_its_log_has_ended(rig, desk, monkeypatch):
    write_head = Segments.write_head

    async def slowly(segments, head, *more):
        await asyncio.sleep(1 if head.sealed and head.run_start.state.tree.parent else 0)
        return await write_head(segments, head, *more)

    monkeypatch.setattr(Segments, "write_head", slowly)
    async with await rig.worker(**desk[1]):
        await rig.client.send(rig.session, "down 1")
        await until(lambda: held(rig))
        await rig.client.stop(rig.session)
        assert await has_ended(rig, f"{rig.session}/{ONE}")


@pytest.mark.slow
async def test_child_whose_log_its_parent_cannot_read_is_stopped_with_the_call(rig, desk, monkeypatch):
    def unreadable(state):
        raise DawamError("the log is damaged")

    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    async with await rig.worker(**desk[1]):
        sent = await rig.client.send(rig.session, "down 1")
        await until(lambda: held(rig))
        monkeypatch.setattr("dawam.activities.find_child.bulletin_of", unreadable)
        await roll_over(rig)
        assert "the log is damaged" in (await rig.client.wait(rig.session, sent)).text
        await until(lambda: has_ended(rig, f"{rig.session}/{ONE}"))


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [False, True])
async def test_tree_that_has_no_worker_moves_whole_to_another_queue(rig, desk, is_terminated):
    (paid, options), queue = desk, f"{rig.queue}-other"
    async with await rig.worker(**options):
        sent = await rig.client.send(rig.session, "down 2")
        (call_id,) = await until(lambda: held(rig))
    if is_terminated:
        await rig.temporal.get_workflow_handle(rig.session).terminate()
    await (await find_target(rig.client._connection, Choices(rig.session, queue))).prepare()
    async with await rig.worker(**options, task_queue=queue):
        await asyncio.wait_for(rig.client.approve(rig.session, call_id), 30)
        assert (await rig.client.wait(rig.session, sent)).text.endswith("paid")
    assert len(paid) == 1


async def test_id_that_another_session_has_is_an_error_for_the_call(rig, desk):
    async with await rig.worker(**desk[1]):
        await rig.client.send(f"{rig.session}/{ONE}", "down 0")
        assert "another session or workflow has the agent's id" in (await rig.client.ask(rig.session, "down 1")).text


@pytest.mark.slow
@pytest.mark.parametrize("rollover_events", [30, 2000])
async def test_terminated_child_is_an_error_for_the_call_and_leaves_no_orphan(rig, desk, rollover_events):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=rollover_events)
    child = f"{rig.session}/{ONE}"
    async with await rig.worker(**desk[1]):
        await rig.client.send(rig.session, "down 2")
        await until(lambda: held(rig))
        await rig.temporal.get_workflow_handle(child).terminate()
        await rig.client.interrupt(rig.session)
        await until(lambda: has_ended(rig, f"{child}/{ONE}"))
    assert (await results(rig))[0].is_error


@pytest.mark.slow
async def test_stop_ends_a_child_that_was_terminated_again_while_it_was_being_stopped(rig, desk):
    child = f"{rig.session}/{ONE}"
    async with await rig.worker(**desk[1]):
        await rig.client.send(rig.session, "down 2")
        await until(lambda: held(rig))
    for session in (rig.session, child):
        await rig.temporal.get_workflow_handle(session).terminate()
    await sending.deliver(rig.client._connection, child, STOP, rig.queue)
    await rig.temporal.get_workflow_handle(child).terminate()
    async with await rig.worker(**desk[1]):
        await rig.client.stop(child)
        assert [(await rig.client.status(one)).state for one in (child, f"{child}/{ONE}")] == ["closed"] * 2
    assert not desk[0]


@pytest.mark.slow
async def test_terminated_parent_gets_the_answer_that_its_child_gave_meanwhile(rig):
    def script(request):
        if request.user_texts[0] == "Go":
            return Say("Done") if request.turn else Say(calls=[Call("Agent", {"task": "Work"})])
        return Say("Found it") if request.turn else Say(calls=[bash("until [ -e go ]; do sleep 0.05; done")])

    async def has_heard():
        return await rig.items("bulletin")

    rig.provider.script = script
    async with await rig.worker(expose=["Agent", "Bash"]):
        await rig.client.send(rig.session, "Go")
        await until(has_heard)
        await rig.temporal.get_workflow_handle(rig.session).terminate()
        (rig.workspace / "go").touch()
        await until(lambda: has_ended(rig, f"{rig.session}/{ONE}"))
        await rig.client.resume(rig.session)
    assert [result.text for result in await results(rig)] == ["Found it"]


async def test_agent_file_narrows_the_tools_and_a_broken_one_is_named(rig):
    (folder := rig.workspace / ".claude" / "agents").mkdir(parents=True)
    (folder / "look.md").write_text("---\nname: look\ndescription: Looks\ntools: ViewImage\n---\nYou only look")
    (folder / "broken.md").write_text("---\nname: broken\n---\n")
    rig.provider.script = lambda request: (
        Say("Done") if request.turn or request.system.startswith("You only look")
        else Say(calls=[Call("Agent", {"task": "Go", "agent": "look"})])
    )  # fmt: skip
    async with await rig.worker(expose=["*", "Agent"]):
        await rig.client.ask(rig.session, "Go")
    assert rig.provider.requests[1].tools == ["ViewImage"]
    assert {"AskUser", "Sleep"}.isdisjoint(rig.provider.requests[0].tools)
    assert "broken.md" in (await rig.items("settings"))[0].warnings[0]


@pytest.mark.parametrize(
    ("agents", "error"),
    [
        ([Agent("a", description="", tools=["refnd"])], "there is no tool 'refnd'"),
        ([Agent("a", description="", tools="Bash")], "agent a: tools"),
        ([Agent("a", description="", output=dict)], "must be a pydantic model"),
        ([Agent("a", description="")] * 2, "a name of its own"),
    ],
)
async def test_wrong_agent_is_refused_as_the_worker_is_made(rig, agents, error):
    with pytest.raises(UsageError, match=error):
        await rig.worker(agents=agents)
