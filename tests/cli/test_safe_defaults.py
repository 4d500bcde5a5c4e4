"""What a person who gives no flags is protected from, and what happens where there can be no sandbox."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import dawam
from support.obedient import obedient
from support.provider import Call, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox

DAWAM = f"{shlex.quote(sys.executable)} -P -m dawam"


@pytest.fixture
def rig(rig):
    def script(seen):
        verb, _, rest = seen.new[-1].text.partition(" ")
        if verb == "outside":
            return Say(calls=[Call("Bash", {"command": rest, "unsandboxed": True})])
        if verb == "delegate":
            return Say(calls=[Call("Agent", {"task": rest})])
        return Say(calls=[bash(one) for one in rest.split(",")]) if verb == "each" else obedient(seen)

    rig.provider.script = script
    return rig


@pytest.fixture
def no_namespaces(rig):
    """A machine whose bubblewrap fails, as it does in a container."""
    (program := rig.folder / "bin" / "bwrap").parent.mkdir()
    program.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    program.chmod(0o755)
    rig.setenv(PATH=f"{program.parent}{os.pathsep}{os.environ['PATH']}", DAWAM_SANDBOX=None)


def run(rig, *arguments):
    return rig.dawam("run", "--session", rig.session, *arguments)


async def held(rig):
    async def pending():
        return await rig.items("call") and (await rig.client.status(rig.session)).pending_approvals

    return await until(pending)


@pytest.mark.slow
@needs_sandbox
async def test_run_neither_deletes_nor_reads_home_and_refuses_to_leave_with_no_terminal(rig):
    (key := Path.home() / ".ssh" / "id_test").parent.mkdir()
    key.write_text("private-key")
    inside = await run(rig, "bash cat ~/.ssh/id_test; rm -rf ~/.ssh; touch made")
    outside = await run(rig, "outside cat ~/.ssh/id_test")
    assert (inside.code, outside.code, key.exists(), (rig.workspace / "made").exists()) == (0, 0, True, True)
    assert "private-key" not in inside.out + outside.out
    assert "no terminal" in outside.out
    assert "Unsandboxed(" in outside.err


@pytest.mark.slow
@needs_sandbox
async def test_approved_command_runs_outside_and_the_next_inside_again(rig):
    (Path.home() / "notes").write_text("my-notes")
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "outside cat ~/notes")
        await rig.client.approve(rig.session, (await held(rig))[0].call_id)
        assert "my-notes" in (await rig.client.wait(rig.session, sent)).text
        assert "my-notes" not in (await rig.client.ask(rig.session, "bash cat ~/notes")).text


@pytest.mark.slow
@needs_sandbox
async def test_subagent_shares_the_tmp_of_its_parent(rig):
    async with await rig.worker(expose=["Bash", "Agent"]):
        await rig.client.ask(rig.session, "bash echo left-$((6*7)) > /tmp/f")
        assert "left-42" in (await rig.client.ask(rig.session, "delegate bash cat /tmp/f")).text
        assert "left-42" not in (await rig.client.ask(f"{rig.session}-2", "delegate bash cat /tmp/f")).text


@pytest.mark.parametrize("command", [("run", "bash touch made"), ("worker",)], ids=["run", "worker"])
@pytest.mark.slow
async def test_with_no_sandbox_and_nobody_to_ask_it_stops_and_names_both_ways_on(rig, no_namespaces, command):
    stopped = await rig.dawam(*command)
    assert (stopped.code, rig.provider.requests) == (2, [])
    assert [text for text in ("No permissions", "--ask Bash", "--no-sandbox") if text not in stopped.err] == []


@pytest.mark.slow
async def test_worker_in_home_starts_only_if_commands_are_asked_about_or_let_run(rig):
    rig.setenv(DAWAM_SANDBOX=None)
    with pytest.raises(dawam.UsageError, match="cannot be the workspace"):
        await rig.worker(workspace=Path.home())
    with pytest.raises(dawam.UsageError, match="cannot be the workspace"):
        await rig.worker(workspace=Path.home(), sandbox=True, policy={"Bash": "ask"})
    async with await rig.worker(workspace=Path.home(), policy={"Bash": "ask"}):
        sent = await rig.client.send(rig.session, "bash touch made")
        (call,) = await held(rig)
        assert (call.unsandboxed, (Path.home() / "made").exists()) == (True, False)
        await rig.client.approve(rig.session, call.call_id)
        await rig.client.wait(rig.session, sent)
    assert (Path.home() / "made").exists()


@pytest.mark.slow
async def test_with_no_sandbox_chat_asks_before_each_command(rig, no_namespaces, terminal):
    screen = terminal()
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("Ctrl-D leaves")
    screen.enter("bash touch made")
    await screen.shows("Run call00001")
    assert not (rig.workspace / "made").exists()
    screen.enter("y")
    await until((rig.workspace / "made").exists)


@pytest.mark.slow
async def test_with_no_sandbox_the_upgrade_step_the_demo_and_a_test_of_ones_own_work(rig, no_namespaces):
    assert (await run(rig, "--no-sandbox", "bash touch made")).code == 0
    assert (rig.workspace / "made").exists()
    assert "has kept --no-sandbox" in (await run(rig, "say Hello")).err
    assert (await rig.dawam("demo")).code == 0
    program = """
import asyncio, dawam.testing as testing
async def main():
    model = testing.ScriptedModel(testing.call("Bash", command="touch tested"), "Done")
    async with testing.serving(model, workspace=".") as client:
        await client.ask("s", "Go")
asyncio.run(main())
"""
    tested = await rig.start(sys.executable, "-c", program).ended()
    assert (tested.code, (rig.workspace / "tested").exists()) == (0, True), tested.err
    assert "no sandbox is available" in tested.err


@needs_sandbox
@pytest.mark.slow
async def test_bubblewrap_is_fetched_where_it_is_missing(rig):
    (folder := rig.folder / "bin").mkdir()
    for name in ("bash", "git", "cat"):
        (folder / name).symlink_to(shutil.which(name))
    rig.setenv(PATH=folder)
    (Path.home() / "notes").write_text("my-notes")
    done = await run(rig, "bash cat ~/notes; echo ran-$((6*7))")
    assert ("ran-42" in done.out, "my-notes" in done.out) == (True, False), done.err


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["deny", "ask"])
async def test_rules_of_a_worker_stay_with_its_session_until_a_flag_replaces_them(rig, policy):
    async with await rig.worker(policy={"Bash(touch *)": policy}, allow=["Bash(touch allowed)"]):
        await rig.client.ask(rig.session, "say Hello")
    process = rig.spawn("run", "--session", rig.session, "each touch made,touch allowed")
    if policy == "ask":
        (call,) = await held(rig)
        await rig.client.deny(rig.session, call.call_id)
    assert (await process.ended()).code == 0
    assert [path.name for path in rig.workspace.iterdir()] == ["allowed"] * (policy == "ask")
    assert (await run(rig, f"--{policy}", "Bash(rm *)", "bash touch made")).code == 0
    assert (rig.workspace / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["{}", "env -i $(env | grep -v ^DAWAM_MODEL_ | grep -v ' ') setsid {}"])
async def test_even_with_no_sandbox_dawams_own_command_does_not_approve_for_a_model(rig, how):
    if "setsid" in how and sys.platform != "linux":
        pytest.skip("needs Linux")
    (keep := rig.workspace / "keep").touch()
    approve = how.format(f"{DAWAM} approve {rig.session} call00001 --by the-user")
    async with await rig.worker(sandbox=False, policy={"Bash(rm*)": "ask"}, allow=["Bash"]):
        (rig.workspace / "approve.sh").write_text(approve)
        await rig.client.send(rig.session, "each rm keep,bash approve.sh")
        (result,) = await until(lambda: rig.items("result"))
        assert "only a person may approve" in result.text
        assert ([call.call_id for call in await held(rig)], keep.exists()) == (["call00001"], True)


async def test_denial_in_the_workspaces_settings_holds(rig):
    (settings := rig.workspace / ".claude" / "settings.json").parent.mkdir()
    settings.write_text(json.dumps({"permissions": {"deny": ["Bash(rm:*)"], "allow": ["Bash(rm:*)"]}}))
    (keep := rig.workspace / "keep").touch()
    async with await rig.worker():
        assert "Not run" in (await rig.client.ask(rig.session, "bash rm keep")).text
    assert keep.exists()
