"""Sessions that an earlier release left waiting go on under a worker with today's defaults, the sandbox included."""

from pathlib import Path

import pytest
from stored.recording.left_waiting import TOOLS
from stored.recording.schedules import fire, firing_id
from stored.recording.script import call
from stored.replaying import archives, release_of
from stored.restoring import own_temporal, restored

from dawam import Answer
from support.rig import until
from support.sandbox import HAS_SANDBOX, needs_sandbox

pytestmark = pytest.mark.slow


async def approve(rig, session):
    """Approve the one held call of the session's tree, and return the text of the answer."""
    (held,) = (await rig.client.status(session)).pending_approvals
    await rig.client.approve(session, held.call_id)
    answer = await rig.client.wait(session, "task")
    assert answer.state == "answered"
    return answer.text


async def sandbox_setting(rig, session):
    configurations = [item.configuration for item in await rig.items("settings", session) if item.configuration]
    return configurations[-1].settings.sandbox


async def held_calls_run_once_approved(rig):
    assert {one.session async for one in rig.client.find(held=True)} == {"parent", "edit", "overrides", "question"}
    assert "child-done" in await approve(rig, "parent")
    assert (await rig.client.status("parent/call00001")).state == "closed"
    assert "held-done" in await approve(rig, "overrides")
    await approve(rig, "edit")
    assert (rig.workspace / "notes").read_text() == "two\n"


async def waits_end(rig):
    (question,) = (await rig.client.status("question")).running_calls
    await rig.client.complete("question", question.call_id, "The first")
    assert "The first" in (await rig.client.wait("question", "task")).text

    assert (await rig.client.wait("timer", "task")).state == "answered"
    (slept,) = await rig.items("result", "timer")
    assert not slept.is_error


async def background_commands_are_accounted_for(rig):
    async def both():
        exits = await rig.items("exit", "background")
        return len(exits) == 2 and sorted(exits, key=lambda item: item.call_id)

    ended, killed = await until(both)
    assert "ended-done" in ended.text and "Outcome unknown" in killed.text


async def schedule_fires(rig):
    """The relay of 2020 was left open."""
    (schedule,) = await rig.client.schedules()
    assert (schedule.session, schedule.prompt, schedule.settings.model) == ("schedule", "Report", "chat:other")
    await (await fire(await own_temporal(), "schedule", 2021)).result()
    for year in (2020, 2021):
        assert (await rig.client.wait("schedule", firing_id("schedule", year))).text == "re: Report"
    assert [item.model for item in await rig.items("response", "schedule")][1:] == ["chat:other"] * 2


@pytest.mark.parametrize("archive", archives("left-waiting"), ids=release_of)
async def test_waiting_sessions_go_on_in_the_same_run(rig, archive):
    async with restored(rig, archive) as sessions:
        (rig.workspace / "killed.go").touch()  # If it were wrongly run again, it would end and leave its mark.
        async with await rig.worker(task_queue="stored", expose=TOOLS):
            await held_calls_run_once_approved(rig)
            await waits_end(rig)
            await background_commands_are_accounted_for(rig)
            await schedule_fires(rig)
            for session in (one for one in sessions if "/" not in one):
                assert await rig.client.ask(session, "Now") == Answer(state="answered", text="re: Now")
                assert rig.provider.requests[-1].user_texts[0] == "First"

            (Path.home() / "private").write_text("in-home")
            answer = await rig.client.ask("question", f"$ cat {Path.home()}/private")
            assert ("in-home" in answer.text) != HAS_SANDBOX

        marks = {path.stem: path.read_text() for path in rig.workspace.glob("*.ran")}
        assert marks == dict.fromkeys(("child", "held", "ended", "killed"), "x\n")


@needs_sandbox
@pytest.mark.parametrize("worker_setting", [None, 0], ids=["default", "no-sandbox"])
@pytest.mark.parametrize("archive", archives("left-sandboxed"), ids=release_of)
async def test_session_that_stored_a_sandbox_keeps_it_with_no_way_out(rig, archive, worker_setting):
    rig.setenv(DAWAM_SANDBOX=worker_setting)
    (private := Path.home() / "private").write_text("in-home")
    async with restored(rig, archive):
        assert await sandbox_setting(rig, "sandboxed") is True
        (rig.workspace / "path-to-read").write_text(str(private))
        async with await rig.worker(task_queue="stored", expose=TOOLS):
            text = await approve(rig, "sandboxed")
            assert "held-done" in text and "in-home" not in text
            await rig.client.ask("sandboxed", call("Bash", command=f"cat {private}", unsandboxed=True))
        refused = (await rig.items("result", "sandboxed"))[-1]
        assert refused.is_error and "sandbox" in refused.text
        assert (rig.workspace / "held.ran").read_text() == "x\n"
        assert await sandbox_setting(rig, "sandboxed") is True
