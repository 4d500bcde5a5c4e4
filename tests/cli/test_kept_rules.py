"""Rules that are kept for a workspace, and `/permissions`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from dawam import Config, Settings, UsageError
from dawam.local.kept_rules import KeptRules
from dawam.local.target import Choices, find_target
from support.rig import until


def kept_for(workspace):
    return KeptRules.of(Config.load(), str(workspace))


async def allow_given(rig, **choices):
    target = await find_target(rig.client._connection, Choices(rig.session, **{"workspace": rig.workspace} | choices))
    return target.settings.get("allow")


async def test_rules_that_are_kept_at_once_are_all_there(rig):
    rules = [f"Bash(make {number})" for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rule: kept_for(rig.workspace).add([rule]), rules))
    assert sorted(kept_for(rig.workspace).read()) == sorted(rules)


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"workspace": "/a", "allow": ["Bash("]}'])
async def test_damaged_file_is_named_and_left_as_it_is(rig, damage):
    kept = kept_for(rig.workspace)
    kept.path.write_text(damage)
    with pytest.raises(UsageError, match=f"Mend or delete {kept.path}"):
        await allow_given(rig)
    with pytest.raises(UsageError, match="Mend or delete"):
        kept.add(["Bash(ls)"])
    assert kept.path.read_text() == damage


async def test_models_command_cannot_keep_a_rule(rig):
    rig.setenv(DAWAM_MODEL_COMMAND=1)
    with pytest.raises(UsageError, match="only a person"):
        kept_for(rig.workspace).add(["Unsandboxed"])
    assert kept_for(rig.workspace).read() == ()


async def test_kept_rules_join_the_flags_of_the_users_own_sessions_in_that_workspace_only(rig):
    kept_for(rig.workspace).add(["Bash(make)"])
    (below := rig.workspace / "below").mkdir()
    assert await allow_given(rig, rules={"ask": ["Bash"]}) == ["Bash(make)"]
    assert await allow_given(rig, rules={"allow": ["Read"]}) == ["Read", "Bash(make)"]
    assert await allow_given(rig, rules={"allow": []}) == []
    assert await allow_given(rig, workspace=below) is None
    assert await allow_given(rig, task_queue=rig.queue) is None
    assert await allow_given(rig, settings={"operations_queue": "elsewhere"}) is None


@pytest.mark.slow
async def test_session_of_a_worker_gets_none_even_when_this_machine_serves_it(rig):
    kept_for(rig.workspace).add(["Bash(touch a)"])
    async with await rig.worker():
        await rig.client.send(rig.session, "bash touch a", settings=Settings(approvals={"Bash": "ask"}))
        await until(lambda: rig.items("call"))
    assert (await rig.items("call"))[0].held
    assert await allow_given(rig) is None
    refused = await rig.dawam("approve", rig.session, "call00001", "--keep")
    assert (refused.code, "use --always" in refused.err) == (2, True)


@pytest.mark.slow
async def test_approve_keeps_a_rule_and_a_session_has_it_only_while_its_workspace_does(rig):
    kept, second = kept_for(rig.workspace), f"{rig.session}-2"
    await rig.dawam("run", "-d", "-s", rig.session, "--ask", "Bash", "bash touch a")
    await until(lambda: rig.items("call"))
    approved = await rig.dawam("approve", rig.session, "call00001", "--keep")
    assert f"Kept for {rig.workspace}: Bash(touch a)" in approved.err

    # A kept rule for a tool that this session lacks does not stop it.
    kept.add(["mcp__wiki__search"])
    unasked = await rig.dawam("run", "-s", second, "--ask", "Bash", "bash touch a")
    assert ("exit code 0" in unasked.out, "make exceptions to --ask" in unasked.err) == (True, True)
    assert (await rig.items("settings", second))[0].configuration.settings.allow[-1] == "mcp__wiki__search"
    resumed = await rig.dawam("run", "-s", second, "--ask", "Bash(touch *)", "bash touch a")
    assert "make exceptions to --ask" in resumed.err
    assert "policy denies" in (await rig.dawam("run", "-s", second, "--deny", "Bash(touch *)", "bash touch a")).out

    (other := rig.folder / "other").mkdir()
    rig.session = second
    assert await allow_given(rig) is None
    assert await allow_given(rig, workspace=other) == []
    assert await allow_given(rig, task_queue=rig.queue) == []
    kept.remove(["mcp__wiki__search"])
    assert await allow_given(rig) == ["Bash(touch a)"]

    at, rig.session = len(await rig.items()), f"{second}-fork"
    await rig.dawam("fork", second, "--at", at, "--as", rig.session, "--task-queue", rig.queue)
    assert await allow_given(rig) == []


@pytest.mark.slow
async def test_chat_shows_changes_and_keeps_rules(rig, terminal):
    (rig.workspace / ".claude").mkdir()
    (rig.workspace / ".claude/settings.json").write_text(json.dumps({"permissions": {"deny": ["Read(.env)"]}}))
    screen = terminal(120, DAWAM_DENY="Attach")
    screen.dawam("chat", "--session", rig.session, "--allow", "Read")
    await screen.shows("/help")
    for typed, shown in [
        ("/permissions deny Bsah", "there is no tool 'Bsah'"),
        ("/permissions ask Bash(a && b)", "cannot hold"),
        ("/permissions remove Attach", "neither the session's rule nor a kept one"),
        ("/permissions allow", "write /permissions"),
        ("/permissions ask Bash", "Asked about in this session: Bash"),
        ("/permissions deny 'Bash(git push*)'", "Denied in this session: Bash(git push*)"),
        ("/permissions deny Bash(echo 'a  b')", "Denied in this session: Bash(echo 'a  b')"),
        ("/permissions remove Bash(echo 'a  b')", "Removed: Bash(echo 'a  b')"),
        ("bash touch a", "Run call00001? Type y, a (always), w (always in this workspace), n"),
        ("a", "✓ call00001"),
        ("bash touch b", "Run call00002?"),
        ("w", "✓ call00002"),
        ("/permissions keep Bash(touch c)", "Allowed in this workspace: Bash(touch c)"),
        ("/permissions ask Bash(touch c)", "that rule is kept for this workspace"),
        ("bash touch a b c; touch c", "Run call00003?"),
        ("/permissions allow Bash(touch a b c)", "✓ call00003"),
        ("/permissions", "To change them"),
    ]:
        screen.enter(typed)
        await screen.shows(shown)
    assert (
        "The host deny Attach The workspace's files deny Read(.env) This session ask Bash deny Bash(git push*) "
        'allow Read allow Bash(touch a b c) "Always", in this session allow Bash(touch a) '
        "Kept for this workspace allow Bash(touch b) allow Bash(touch c) To change"
    ) in re.sub(r"\s+", " ", screen.screen())

    screen.enter("/permissions remove Bash(touch b)")
    screen.enter("bash touch b")
    await screen.shows("Run call00004?")
    assert kept_for(rig.workspace).read() == ("Bash(touch c)",)
