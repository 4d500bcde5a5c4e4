"""Plans, with real commands in the real sandbox."""

import pytest

from dawam import Settings
from dawam.local.attached import AttachedSession
from dawam.local.target import Choices, find_target
from support.obedient import WAIT, obedient
from support.provider import Call, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox

pytestmark = [pytest.mark.slow, needs_sandbox]


async def outcome_of(rig, made):
    """Have the model make one call, and return its result."""
    rig.provider.script = lambda seen: Say(calls=[made]) if seen.new[-1].text == "Go" else Say("Done")
    await rig.client.ask(rig.session, "Go")
    return (await rig.items("result"))[-1].text


async def test_nothing_of_the_hosts_can_be_written_until_the_plan_is_lifted(rig):
    (extra := rig.folder / "extra").mkdir()
    rig.setenv(DAWAM_SANDBOX_WRITE=extra)
    (rig.workspace / "a.txt").write_text("one\n")
    (rig.workspace / "link").symlink_to(extra)
    await rig.start("git", "init", "-q").ended()
    commit = "git -c user.name=A -c user.email=a@b.c commit --allow-empty -m Fix"
    async with await rig.worker():
        await outcome_of(rig, Call("Bash", {"command": "sh", "tty": True, "background": True}))
        await rig.client.configure(rig.session, Settings(plan=True))
        assert "Not typed" in await outcome_of(rig, Call("BashInput", {"call_id": "call00001", "text": "touch b\n"}))
        for command in ("echo two > a.txt", "rm a.txt", commit, f"touch {extra}/b"):
            result = await outcome_of(rig, bash(command))
            assert "Read-only file system" in result
            assert "present your plan" in result
        assert "present your plan" in await outcome_of(rig, Call("Write", {"path": f"{extra}/b", "content": "b"}))
        await outcome_of(rig, bash(f"ln -s {rig.workspace} /tmp/project"))
        assert "present your plan" in await outcome_of(rig, Call("Write", {"path": "/tmp/project/b", "content": "b"}))
        await outcome_of(rig, Call("Write", {"path": "/tmp/notes", "content": "noted\n"}))
        reading = "cp a.txt ~/copy && cat /tmp/notes ~/copy && git status -s a.txt"
        assert await outcome_of(rig, bash(reading)) == "noted\none\n?? a.txt\n[exit code 0]"
        started = await outcome_of(rig, Call("Bash", {"command": "cat", "tty": True, "background": True}))
        typing = Call("BashInput", {"call_id": started.removesuffix("]").split()[-1], "text": "typed\n"})
        assert "typed\ntyped" in await outcome_of(rig, typing)
        assert sorted(path.name for path in (*rig.workspace.iterdir(), *extra.iterdir())) == [".git", "a.txt", "link"]

        await rig.client.configure(rig.session, Settings(plan=False))
        assert "[exit code 0]" in await outcome_of(rig, bash(f"echo two > a.txt && touch {extra}/b && {commit}"))


async def test_run_plans_until_told_otherwise(rig):
    rig.provider.script, made = obedient, rig.workspace / "a"
    assert "Read-only" in (await rig.dawam("run", "-s", rig.session, "--plan", "bash touch a")).out
    assert "still planning" in (await rig.dawam("run", "-s", rig.session, "bash touch a")).err
    assert "no sandbox here" in (await rig.dawam("run", "-s", rig.session, "--no-sandbox", "bash touch a")).out
    by_model = await rig.dawam("run", "-s", rig.session, "--no-plan", "bash touch a", env={"DAWAM_MODEL_COMMAND": 1})
    assert ("only a person" in by_model.err, made.exists()) == (True, False)
    await rig.dawam("run", "-s", rig.session, "--no-plan", "bash touch a")
    assert made.exists()


async def test_chat_turns_a_plan_on_and_off(rig, terminal):
    screen = terminal()
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter("/plan")
    screen.enter("bash touch a")
    await screen.shows("Heard: touch: cannot touch")
    await screen.shows("plan: read-only")
    screen.enter("/plan now")
    await screen.shows("write /plan [on|off]")
    screen.enter("/plan")
    screen.enter("bash touch b")
    await screen.shows("Heard: [exit code 0]")
    assert "plan: read-only" not in await screen.shows("Ctrl-D leaves · /help")
    assert [path.name for path in rig.workspace.iterdir()] == ["b"]


async def test_chat_names_a_subagent_whose_command_began_before_the_plan(rig, terminal):
    (agents := rig.workspace / ".claude/agents").mkdir(parents=True)
    (agents / "builder.md").write_text("---\nname: builder\ndescription: Builds\n---\nBuild.\n")
    delegating = Say(calls=[Call("Agent", {"agent": "builder", "task": f"bash {WAIT}"})])
    rig.provider.script = lambda seen: delegating if seen.new[-1].text == "Go" else obedient(seen)
    screen = terminal()
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter("Go")
    await screen.shows("↳ call00001")
    await until((rig.workspace / "started").exists)
    screen.enter("/plan")
    await screen.shows("perhaps still writing: call00001")


async def test_plan_that_is_lifted_before_any_worker_has_seen_it_does_not_come_back_with_the_prompt(rig):
    rig.provider.script = obedient
    choices = Choices(rig.session, task_queue=rig.queue, settings={"max_turns": 9})
    attached = AttachedSession(await find_target(rig.client._connection, choices))
    for is_on in True, False:
        await attached.send(attached.change_of_settings({"plan": is_on}))
    await attached.send(prompt := attached.prompt("bash touch a"))
    async with await rig.worker():
        await rig.client.wait(rig.session, prompt.id)
    assert (rig.workspace / "a").exists()
