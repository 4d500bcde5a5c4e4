"""What a terminated or deleted workflow leaves behind is ended, and the replies that it owed are sent."""

import asyncio
import shutil

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus

from dawam.activities.orphans import cleanup
from dawam.session.signals import STOP
from dawam.store.blobs.codec import payload_folder
from dawam.workflows.children import Tree
from dawam.workflows.payloads import LOOK
from support.delegating import ONE, calls_that, tree_worker
from support.durable import GATED, control, echo, expire, handle, roll_over, said, signal, stored
from support.provider import Call, Say, bash
from support.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_sweeps(rig, monkeypatch):
    rig.provider.script = echo
    rig.setenv(DAWAM_WORKER_TIMEOUT=4)
    monkeypatch.setattr(cleanup, "SWEEP_SECONDS", 0.5)
    monkeypatch.setattr(cleanup, "GRACE_SECONDS", 0.5)


async def started(rig):
    await until((rig.workspace / "f").exists)
    return rig.shell()


async def closed(rig, *sessions):
    async def have_closed():
        return all([(await rig.client.status(session)).state == "closed" for session in sessions])

    await until(have_closed)


async def test_command_of_a_terminated_session_ends_and_the_model_is_told(rig):
    async with await rig.worker():
        await rig.client.send(rig.session, f"$ {GATED}")
        shell = await started(rig)
        await handle(rig).terminate()
        await until(lambda: not shell.is_running())
        assert (await handle(rig).describe()).status == WorkflowExecutionStatus.TERMINATED
        await rig.client.ask(rig.session, "Two")
    assert [item.state for item in await rig.items("operation")] == ["cancelled"]
    assert not list((rig.home / "running").iterdir())


async def test_background_command_of_a_deleted_session_ends_though_its_id_is_used_anew(rig):
    rig.provider.script = [Say(calls=[bash(GATED, background=True)]), Say("Started")]
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        shell = await started(rig)
    assert shell.is_running()
    await expire(rig)
    rig.provider.script = echo
    sent = await rig.client.send(rig.session, "$ until [ -e go ]; do sleep 0.05; done; echo new")
    async with await rig.worker():
        await until(lambda: not shell.is_running())
        (rig.workspace / "go").touch()
        assert "new\n[exit code 0]" in (await rig.client.wait(rig.session, sent)).text
    assert (await rig.items("result"))[0].call_id != ONE


async def test_stop_ends_the_command_of_a_deleted_session_that_no_worker_serves(rig):
    async with await rig.worker():
        await rig.client.send(rig.session, f"$ {GATED}")
        shell = await started(rig)
    await expire(rig)
    assert (await rig.dawam("stop", rig.session)).code == 0
    await until(lambda: not shell.is_running())


@pytest.mark.parametrize("is_deleted", [False, True], ids=["terminated twice", "deleted"])
async def test_parent_that_has_rolled_over_hears_of_a_dead_child(rig, is_deleted):
    async def signals():
        events = (await handle(rig).fetch_history()).events
        return {event.workflow_execution_signaled_event_attributes.signal_name for event in events}

    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    child = f"{rig.session}/{ONE}"
    async with await tree_worker(rig):
        sent = await rig.client.send(rig.session, "agent agent call refund")
        await until(lambda: calls_that(rig, "approval"))
        await roll_over(rig)
        await asyncio.sleep(3 * cleanup.SWEEP_SECONDS)
        assert LOOK not in await signals()
    if is_deleted:
        await expire(rig, session=child)
    else:
        await handle(rig, child).terminate()
        await cleanup.stop_child(rig.temporal, child, rig.queue)
        await handle(rig, child).terminate()
    async with await tree_worker(rig):
        assert "gave no answer" in (await rig.client.wait(rig.session, sent)).text
        await closed(rig, child, f"{child}/{ONE}")
        await until(lambda: not any(key.startswith("children/") for key in stored(rig)))
    assert STOP.id in [item.id for item in await rig.items("control", f"{child}/{ONE}")]


@pytest.mark.parametrize("end", [lambda rig: handle(rig).terminate(), expire], ids=["terminated", "deleted"])
async def test_descendants_of_a_dead_parent_are_stopped_even_if_the_store_has_lost_their_keys(rig, end):
    async with await tree_worker(rig):
        await rig.client.send(rig.session, "agent agent call refund")
        await until(lambda: calls_that(rig, "approval"))
    shutil.rmtree(rig.home / "store" / "children")
    async with await tree_worker(rig):
        await end(rig)
        await closed(rig, f"{rig.session}/{ONE}", f"{rig.session}/{ONE}/{ONE}")


async def test_parent_hears_of_a_child_that_was_terminated_between_its_close_and_its_last_bulletin(rig, monkeypatch):
    async def hang_at_an_outcome(tree, posts):
        await workflow.wait_condition(lambda: not any(getattr(post.message, "outcome", None) for post in posts))
        await send(tree, posts)

    send, child = Tree.send, f"{rig.session}/{ONE}"
    monkeypatch.setattr(Tree, "send", hang_at_an_outcome)
    monkeypatch.setattr(cleanup, "SWEEP_SECONDS", 3600)
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    async with await tree_worker(rig):
        await rig.client.send(rig.session, "agent call refund")
        await until(lambda: calls_that(rig, "approval"))
        await roll_over(rig)
        await rig.client.approve(child, ONE)
        await until(lambda: rig.items("closed", child))
        await handle(rig, child).terminate()
        await cleanup.stop_child(rig.temporal, child, rig.queue)
        (result,) = await until(lambda: rig.items("result"))
    assert result.text == "paid"


async def test_deleted_child_is_closed_even_if_the_store_has_lost_its_key(rig):
    child = f"{rig.session}/{ONE}"
    async with await tree_worker(rig):
        await rig.client.send(rig.session, "agent call refund")
        await until(lambda: calls_that(rig, "approval"))
    shutil.rmtree(rig.home / "store" / "children")
    await expire(rig, session=child)
    async with await tree_worker(rig):
        await until(lambda: rig.items("closed", child))
    assert [item.cause for item in await rig.items("note", child)] == ["gap"]


@pytest.mark.parametrize("was_sent", [False, True])
async def test_reply_of_a_terminated_run_arrives_once(rig, monkeypatch, was_sent):
    async def replies():
        events = (await desk.fetch_history()).events
        return sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events)

    async def is_recorded():
        return await rig.items("reply") and await replies() == was_sent

    async def lose(*_):
        pass

    desk = await rig.temporal.start_workflow("Desk", id=f"{rig.session}-desk", task_queue="nobody")
    with monkeypatch.context() as patch:
        if not was_sent:
            # The moment between a step and its signal is too short to aim a termination at.
            patch.setattr(Tree, "_send", lose)
        async with await rig.worker():
            await signal(rig, said("one") | {"reply_to": {"workflow_id": desk.id, "signal": "answer"}})
            await until(is_recorded)
    async with await rig.worker():
        for text in ("Two", "Three"):
            await handle(rig).terminate()
            await rig.client.ask(rig.session, text)
            assert await replies() == 1


async def test_child_that_has_lost_the_beginning_of_its_log_is_stopped(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    child = f"{rig.session}/{ONE}"
    async with await tree_worker(rig):
        task = {"task": "x" * 70_000}
        rig.provider.script = [Say(calls=[Call("Agent", task)]), Say(calls=[Call("refund")]), Say("Gave up")]
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: calls_that(rig, "approval"))
        await roll_over(rig)
        shutil.rmtree(rig.home / "store" / payload_folder(child))
        await rig.client._connection.logs.segments.delete_head(child)
        await handle(rig, child).signal("input", control("nudge", "cancel", call_id="none"))
        assert (await rig.client.wait(rig.session, sent)).text == "Gave up"
        await closed(rig, child)


async def test_no_call_id_is_used_again_though_the_run_after_a_gap_is_deleted_too(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "$ true")
        ids = [(await rig.items("result"))[-1].call_id]
        for _ in range(2):
            await expire(rig)
            await rig.client.ask(rig.session, "$ true")
            ids.append((await rig.items("result"))[-1].call_id)
    assert len(set(ids)) == 3
