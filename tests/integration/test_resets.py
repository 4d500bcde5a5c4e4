"""A reset in Temporal becomes a fork. Nothing runs until a new input, and the model is told what has run."""

import asyncio

import pytest

from dawam import Settings, tool
from support.delegating import ONE, calls_that, tree_worker
from support.durable import GATED, control, echo, ended, handle, replay, reset, roll_over, run_id, said, signal
from support.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def script(rig):
    rig.provider.script = echo


async def forked(rig, count=1, session=None):
    async def has_forks():
        return len(await rig.items("fork", session)) == count

    await until(has_forks)


async def tasks_of(rig):
    events = (await handle(rig).fetch_history()).events
    return sum(event.HasField("workflow_task_completed_event_attributes") for event in events)


@pytest.mark.timeout(240)
async def test_reset_to_each_task_of_a_run_runs_nothing_again(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "$ echo x >> f", input_id="one")
        first = await run_id(rig)
        await handle(rig).execute_update("ask", said("two"))
        tasks = await tasks_of(rig)
        await rig.client.stop(rig.session)
        await ended(rig)
        before, asked = await rig.items(), len(rig.provider.requests)
        # Each but the first finds the session open, and in a later run.
        for count, task in enumerate([-1, *reversed(range(tasks))], 1):
            copy = await reset(rig, first, task, reapply=count % 2)
            await forked(rig, count)
        assert len(rig.provider.requests) == asked
        await rig.client.send(rig.session, "$ echo x >> f", input_id="one")
        assert (await rig.client.ask(rig.session, "Three")).text == "re: Three"
    after = await rig.items()
    assert after[: len(before)] == before
    assert [item.seq for item in after] == list(range(1, len(after) + 1))
    points = [item.point.seq for item in await rig.items("fork")]
    assert points == sorted(points, reverse=True)
    assert (points[0], points[-1]) == (len(before), 1)
    assert (rig.workspace / "f").read_text() == "x\n"
    (seen,) = rig.provider.requests[asked:]
    note, three = seen.user_texts
    assert ("echo x >> f" in note, "[exit code 0]" in note, three) == (True, True, "Three")
    await replay(rig, copy)


async def test_reset_with_no_worker_ends_the_command_and_keeps_unread_inputs_and_restrictions(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await roll_over(rig)
        sent = await rig.client.send(rig.session, f"$ {GATED}", settings=Settings(max_turns=7))
        await until((rig.workspace / "f").exists)
        shell = rig.shell()
    waiting = asyncio.create_task(rig.client.wait(rig.session, sent))
    unread = await rig.client.send(rig.session, "Unread")
    await replay(rig, await run_id(rig))
    await reset(rig, await run_id(rig), 0, reapply=False)
    async with await rig.worker():
        assert (await waiting).state == "stopped"
        assert (await rig.client.wait(rig.session, unread)).text == "re: Unread"
        await until(lambda: not shell.is_running())
    assert rig.provider.requests[-1].user_texts[0] == "One"
    assert [item.configuration for item in await rig.items("settings") if item.configuration][-1].max_turns == 7
    assert (rig.workspace / "f").read_text() == "x\n"


@pytest.mark.parametrize("is_child", [False, True], ids=["parent", "child"])
async def test_reset_in_a_tree_closes_the_child_and_starts_no_other(rig, is_child):
    child = f"{rig.session}/{ONE}"
    target = child if is_child else rig.session
    async with await tree_worker(rig):
        sent = await rig.client.send(rig.session, "agent call refund")
        await until(lambda: calls_that(rig, "approval"))
        await reset(rig, (await handle(rig, target).describe()).run_id, 2, target)
        answer = await rig.client.wait(rig.session, sent)
        await forked(rig, session=target)
        assert (await rig.client.status(child)).state == "closed"
        assert "gave no answer" in answer.text if is_child else answer.state == "stopped"
        await handle(rig, child).result()
        await reset(rig, (await handle(rig, child).describe()).run_id, 0, child)
        await forked(rig, 1 + is_child, child)
        await handle(rig, child).result()
    assert len(await rig.items("response", child)) == 1


async def test_child_that_is_reset_while_it_stops_ends_closed(rig):
    child, started, released = f"{rig.session}/{ONE}", asyncio.Event(), asyncio.Event()

    @tool
    async def linger() -> str:
        started.set()
        try:
            return await asyncio.Future()
        finally:
            await released.wait()

    async def is_reopened():
        return len(await rig.items("opened", child)) > 1

    async def is_closed():
        return (await rig.client.status(child)).state == "closed"

    async with await tree_worker(rig, linger):
        await rig.client.send(rig.session, "agent call linger")
        await started.wait()
        await handle(rig, child).signal("input", control("halt", "stop"))
        await until(lambda: rig.items("cancelling", child))
        await reset(rig, (await handle(rig, child).describe()).run_id, 2, child)
        await until(is_reopened)
        released.set()
        await forked(rig, session=child)
        assert await until(is_closed)


async def test_run_returns_when_its_session_is_reset(rig):
    run = rig.spawn("run", "--session", rig.session, f"$ {GATED}")
    await until((rig.workspace / "f").exists)
    await reset(rig, await run_id(rig), -2)
    await run.ended()
    assert (await rig.items("answer"))[0].state == "stopped"
    assert (rig.workspace / "f").read_text() == "x\n"
    assert (len(await rig.items("fork")), "Traceback" in run.err) == (1, False)


@pytest.mark.parametrize("task", [-4, -1])
async def test_step_that_a_copy_records_before_it_notices_the_reset_counts_for_nothing(rig, task):
    async def follow():
        return [item async for item in rig.client.follow(rig.session)]

    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        await rig.client.ask(rig.session, "Two")
        await signal(rig, control("nudge", "cancel", call_id="none"))
        await until(lambda: rig.items("control"))
    before, following = await rig.items(), asyncio.create_task(follow())
    await reset(rig, await run_id(rig), task, reapply=False)
    sent = await rig.client.send(rig.session, "Three")
    async with await rig.worker():
        assert (await asyncio.wait_for(rig.client.wait(rig.session, sent), 20)).text == "re: Three"
        await rig.client.stop(rig.session)
    after = await rig.items()
    assert (after[len(before)].kind, await following) == ("opened", after)
