"""`dawam.workflow.ask` ends with an error or the answer, whatever becomes of the session."""

import asyncio
import os
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, Worker

import dawam
from dawam import workflow
from support.durable import echo, handle
from support.orders import Order
from support.provider import Call, Say
from support.rig import until


@dawam.tool
def await_carrier() -> dawam.Deferred:
    """Ask the carrier."""
    return dawam.Deferred()


@activity.defn
async def pack():
    """The application's own."""


@pytest.fixture
async def theirs(rig, monkeypatch):
    monkeypatch.setattr(workflow, "_PLUGIN_SECONDS", 0.3)
    monkeypatch.setattr(workflow, "_SIGNAL_SECONDS", 0.3)
    rig.provider.script = lambda seen: Say(calls=[Call("await_carrier")]) if not seen.turn else echo(seen)
    return await Client.connect(os.environ["TEMPORAL_ADDRESS"])


def worker(rig, client, *, plugged=True, **options):
    """Temporal's sandbox would import `dawam.workflow` anew, with its long timers."""
    plugins = [dawam.Plugin(task_queue=rig.queue, workspace=rig.workspace, tools=[await_carrier])] if plugged else []
    options |= {"workflow_runner": UnsandboxedWorkflowRunner(), "debug_mode": True}
    return Worker(client, task_queue=f"own-{rig.queue}", workflows=[Order], plugins=plugins, **options)


async def order(rig, client):
    asks = [{"session": rig.session, "text": "Track it", "input_id": "a"}]
    return await client.start_workflow(
        Order.run, args=[asks, False], id=f"o-{rig.session}", task_queue=f"own-{rig.queue}"
    )


async def looks_for_the_answer(rig, ordered):
    async def was_told_to_wait():
        pending = (await ordered.describe()).raw_description.pending_activities
        is_retried = any(one.last_failure.application_failure_info.type == "Pending" for one in pending)
        return is_retried and await rig.items("call")

    await until(was_told_to_wait)


async def failure_of(ordered):
    with pytest.raises(WorkflowFailureError) as failure:
        await asyncio.wait_for(ordered.result(), 30)
    await replay(await ordered.fetch_history())
    return failure.value.cause


async def replay(history):
    await Replayer(workflows=[Order], debug_mode=True).replay_workflow(history)


@pytest.mark.slow
@pytest.mark.parametrize("activities", [[], [pack]], ids=["no activities", "other activities"])
async def test_without_the_plugin_the_input_is_rejected(rig, theirs, activities):
    async with worker(rig, theirs, plugged=False, activities=activities):
        cause = await failure_of(await order(rig, theirs))
    assert (cause.type, "dawam.Plugin" in cause.message) == ("Rejected", True)


@pytest.mark.slow
async def test_late_delivery_and_late_answer_are_waited_for(rig, theirs):
    async with worker(rig, theirs, no_remote_activities=True):
        ordered = await order(rig, theirs)

        async def timer_has_fired():
            events = (await ordered.fetch_history()).events
            return events[-1].HasField("workflow_task_completed_event_attributes") and any(
                event.HasField("timer_fired_event_attributes") for event in events
            )

        await until(timer_has_fired)
    async with worker(rig, theirs):
        await looks_for_the_answer(rig, ordered)
        await rig.client.complete(rig.session, "call00001", "shipped")
        ((state, text),) = await ordered.result()
    assert (state, "shipped" in text) == ("answered", True)
    await replay(await ordered.fetch_history())


@pytest.mark.slow
@pytest.mark.parametrize("is_removed", [False, True], ids=["terminated", "removed"])
async def test_session_that_has_gone_gives_an_error(rig, theirs, is_removed):
    async with worker(rig, theirs):
        ordered = await order(rig, theirs)
        await looks_for_the_answer(rig, ordered)
        await handle(rig).terminate()
        if is_removed:
            await rig.client.remove(rig.session)
        assert (await failure_of(ordered)).type == "Unanswered"


@pytest.mark.slow
async def test_answer_whose_signal_is_lost_is_fetched(rig, theirs, monkeypatch):
    monkeypatch.setattr(workflow.workflow, "set_signal_handler", lambda *_: None)
    rig.provider.script = echo
    async with worker(rig, theirs):
        assert await asyncio.wait_for((await order(rig, theirs)).result(), 30) == [["answered", "re: Track it"]]


async def test_history_from_before_the_timers_replays():
    """Commit c5df38a recorded it: several asks at once, one of them typed, one rejected, and one that still waits."""
    await replay(WorkflowHistory.from_json("order", (Path(__file__).parent / "order_c5df38a.json").read_text()))
