"""`dawam schedule`, and what other commands do about a scheduled session."""

import json
import shlex

import pytest

from dawam.client.sending import own_queue
from dawam.embedded import server
from support.obedient import WAIT
from support.rig import until
from support.schedules import YEARLY, fire, firing_id, relays, sweep


@pytest.fixture
async def rig(rig):
    yield rig
    await sweep(rig)


async def listed(inline):
    return [json.loads(line) for line in (await inline("schedule", "ls", "--json")).out.splitlines()]


async def delivered(rig, year):
    await (await until(lambda: relays(rig)))[-1].result()
    return await rig.client.wait(rig.session, firing_id(rig, year))


async def test_add_says_that_nobody_serves_and_ls_and_rm_follow(rig, inline):
    flags = "--every", "90m", "--task-queue", rig.queue, "--ask", "Bash", "--workspace", ".", "--max-time", "5m"
    added = await inline("schedule", "add", rig.session, "Look\n\x1b[2Jround", *flags)
    assert added.code == 0
    assert "nobody serves" in added.err
    assert f"dawam worker --task-queue {rig.queue} --workspace {rig.workspace}" in added.err
    (row,) = await listed(inline)
    assert (row["every"], row["served"], row["last"]) == (5400, False, None)
    assert row["settings"] == {"approvals": {"Bash": "ask"}, "workspace": str(rig.workspace), "max_seconds": 300}
    _, line = (await inline("schedule", "ls")).out.splitlines()
    assert [part for part in ("every 90m", "(no worker)", r"Look \u001b[2Jround") if part not in line] == []
    assert (await inline("schedule", "rm", rig.session)).code == 0
    assert "No schedules" in (await inline("schedule", "ls")).err


async def test_mistakes_are_usage_errors(rig, inline):
    await rig.client.send(rig.session, "say Hello")
    for flags, cause in [
        ([], "one of --cron"),
        (["--every", "soon"], "--every: 'soon' is not a duration"),
        (["--every", "0"], "from 1 s"),
        (["--every", "9" * 20], "too long"),
        (["--cron", "61 * * * *"], "Bad minute"),
        (["--cron", YEARLY, "--task-queue", "elsewhere"], f"is on the queue {rig.queue}"),
        (["--cron", YEARLY, "--max-turns", "0"], "--max-turns"),
        (["--cron", YEARLY, "--sandbox"], "No such option"),
    ]:
        ended = await inline("schedule", "add", rig.session, "Go", *flags)
        assert (ended.code, cause in ended.err) == (2, True), ended.err
    assert (await inline("schedule", "rm", rig.session)).code == 2


@pytest.mark.slow
async def test_ls_shows_a_failed_firing_stop_keeps_the_schedule_and_rm_ends_it(rig, inline):
    async with await rig.worker():
        added = await inline("schedule", "add", rig.session, "fail No", "--cron", YEARLY, "--task-queue", rig.queue)
        assert f"The workers of the queue {rig.queue} serve" in added.err
        await fire(rig, 2020)
        await delivered(rig, 2020)
        assert [(row["served"], row["last"]) for row in await listed(inline)] == [(True, "failed")]
        assert "next firing of its schedule resumes it" in (await inline("stop", rig.session)).err
        await rig.client.send(rig.session, "say Open again")
        assert (await inline("rm", rig.session)).code == 2
        assert len(await listed(inline)) == 1
        assert "and its schedule" in (await inline("rm", rig.session, "--force")).err
    assert await listed(inline) == []


@pytest.mark.slow
async def test_session_of_run_is_served_by_the_next_run_and_by_the_worker_that_add_names(rig, inline):
    await rig.dawam("run", "say Hello", "--session", rig.session, "--expose", "B*")
    added = await inline("schedule", "add", rig.session, "say Tick", "--cron", YEARLY)
    assert f"No worker polls the queue {own_queue(rig.session)}" in added.err
    assert "needs this session's --expose again" in added.err
    await fire(rig, 2020)
    await until(lambda: relays(rig))
    assert (await rig.dawam("fork", rig.session, "--at", "3")).code == 0
    assert firing_id(rig, 2020) not in [item.id for item in await rig.items("input")]

    run = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
    await (await relays(rig))[0].result()
    (rig.workspace / "go").touch()
    assert (await run.ended()).code == 0
    assert (await delivered(rig, 2020)).text == "Tick"

    rig.spawn(*shlex.split(added.err.rpartition("running: dawam ")[2]), cwd=rig.folder)
    await fire(rig, 2021)

    async def second():
        return len(await relays(rig)) == 2

    await until(second)
    assert (await delivered(rig, 2021)).text == "Tick"


@pytest.mark.slow
async def test_run_on_a_shared_queue_serves_the_firings_of_its_own_session_only(rig, inline):
    other = f"{rig.session}-b"
    for session in (other, rig.session):
        await inline("schedule", "add", session, "say Tick", "--cron", YEARLY, "--task-queue", rig.queue)
        await fire(rig, 2020, session=session)
    run = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
    await (await until(lambda: relays(rig)))[0].result()
    (theirs,) = await relays(rig, other)

    async def handed_back():
        events = (await theirs.fetch_history()).events
        return any(event.HasField("workflow_task_failed_event_attributes") for event in events)

    await until(handed_back)
    (rig.workspace / "go").touch()
    assert (await run.ended()).code == 0
    assert (await delivered(rig, 2020)).text == "Tick"
    assert await rig.client._logs.history.describe(other) is None


@pytest.mark.slow
async def test_schedule_moves_with_its_session(rig, inline):
    await rig.dawam("run", "say Hello", "--session", rig.session)
    await inline("schedule", "add", rig.session, "say Tick", "--cron", YEARLY)
    await fire(rig, 2020)
    await until(lambda: relays(rig))
    async with await rig.worker():
        assert (await rig.dawam("run", "say Moved", "--session", rig.session, "--task-queue", rig.queue)).code == 0
        await fire(rig, 2021)

        async def second():
            return len(await relays(rig)) == 2

        await until(second)
        assert (await delivered(rig, 2021)).text == "Tick"
        assert [(row["task_queue"], row["served"]) for row in await listed(inline)] == [(rig.queue, True)]


@pytest.mark.slow
async def test_namespace_that_allows_no_schedules_still_runs_stops_and_removes_sessions(rig, inline, monkeypatch):
    monkeypatch.setattr(server, "_FLAGS", (*server._FLAGS, "--dynamic-config-value=frontend.enableSchedules=false"))
    async with rig.own_server():
        assert (await rig.dawam("run", "say Hello", "--session", rig.session)).code == 0
        refused = await inline("schedule", "add", rig.session, "Go", "--cron", YEARLY)
        assert (refused.code, "Schedules are disabled" in refused.err) == (1, True), refused.err
        assert [(await inline(command, rig.session)).code for command in ("stop", "rm")] == [0, 0]
