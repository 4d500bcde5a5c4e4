"""A host's policy, a session's tightening of it, and answering held calls."""

import pytest

from dawam import Settings, ToolContext, UsageError, tool
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.settings.resolving import Configuring, Resolver
from support.hosts import calling, held, results, run_calls
from support.provider import Call, bash
from support.rig import until


@pytest.mark.slow
async def test_only_approved_calls_run_once_each_across_a_restart_and_rollovers(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    rig.provider.script = calling(*(bash(f"echo {number} >> ran") for number in (1, 2, 3)))
    async with await rig.worker(policy={"Bash": "ask"}):
        sent = await rig.client.send(rig.session, "Go")
        first, second, third = await until(lambda: held(rig))
        await rig.client.approve(rig.session, third)
        await rig.client.deny(rig.session, first, "not on a Friday")
        for call_id in (third, first, "call99999"):
            with pytest.raises(UsageError, match=f"no call '{call_id}' awaits approval"):
                await rig.client.approve(rig.session, call_id)
        await until((rig.workspace / "ran").exists)
    assert await held(rig) == [second]
    approval = {"id": "a", "type": "control", "payload": {"action": "approve", "call_id": second}}
    await rig.temporal.get_workflow_handle(rig.session).signal("input", approval)
    async with await rig.worker(policy={"Bash": "ask"}):
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
    assert (rig.workspace / "ran").read_text() == "3\n2\n"
    assert "not on a Friday" in rig.provider.requests[-1].text


@pytest.mark.slow
async def test_held_call_runs_with_the_workspace_and_context_that_it_was_made_in(rig):
    @tool(needs_approval=True)
    def where(call: ToolContext):
        return f"{call.workspace.name} {call.context}"

    (rig.workspace / "other").mkdir()
    rig.provider.script = calling(Call("where"))
    async with await rig.worker(tools=[where]):
        sent = await rig.client.send(rig.session, "Go", settings=Settings(context="first"))
        (call_id,) = await until(lambda: held(rig))
        await rig.client.configure(rig.session, Settings(workspace="other", context="second"))
        await rig.client.approve(rig.session, call_id)
        await rig.client.wait(rig.session, sent)
    assert (await results(rig))[0].text == "workspace first"


@pytest.mark.slow
async def test_session_can_tighten_the_policy_but_not_loosen_it(rig):
    ran = []
    names = ("asked", "marked", "denied", "free", "tightened", "banned")
    tools = [tool(name=name, needs_approval=name == "marked")(lambda: ran.append(1)) for name in names]
    rig.provider.script = calling(*map(Call, names))
    approvals = {"*": "allow", "asked": "allow", "marked": "allow", "denied": "ask", "tight*": "ask", "banned": "deny"}
    async with await rig.worker(tools=tools, policy={"asked": "ask", "marked": "allow", "denied": "deny"}):
        await rig.client.send(rig.session, "Go", settings=Settings(approvals=approvals))
        # The model works on while calls are held.
        await until(lambda: ran and rig.provider.requests[1:])
        pending = (await rig.client.status(rig.session)).pending_approvals
        await rig.client.stop(rig.session)
    assert [call.tool for call in pending] == ["asked", "marked", "tightened"]
    assert [result.tool for result in await results(rig) if "policy denies" in result.text] == ["denied", "banned"]
    assert len(ran) == 1


@pytest.mark.slow
async def test_misspelt_rule_is_refused_and_does_not_leave_the_tool_open(rig):
    with pytest.raises(UsageError, match="no tool 'bash'"):
        async with await rig.worker(policy={"bash": "ask"}):
            pass
    rig.provider.script = calling(bash("touch ran"))
    async with await rig.worker(expose=["Bash"]):
        answer = await rig.client.ask(rig.session, "Go", settings=Settings(approvals={"bash": "deny"}))
        assert answer.state == "failed" and "no tool 'bash'" in answer.text
        rules = {"Bash": "deny", "ViewImage": "deny", "github_*": "ask"}
        (result,) = await run_calls(rig, bash("touch ran"), settings=Settings(approvals=rules))
    assert "policy denies" in result.text
    assert not (rig.workspace / "ran").exists()


@pytest.mark.parametrize("rule", ["ViewImage(a*)", "Bash(a; b)", "Bash:touch *", "Bash,View*", "Bash|View*", "Bas["])
async def test_worker_refuses_a_rule_that_cannot_hold_even_if_it_does_not_know_every_tool(rig, rule):
    for given in {"policy": {rule: "deny"}}, {"defaults": Settings(approvals={rule: "ask"})}:
        with pytest.raises(UsageError, match="cannot hold"):
            await rig.worker(role="sessions", **given)


@pytest.mark.slow
async def test_session_refuses_a_rule_that_cannot_hold_and_warns_of_a_glob_that_matches_nothing(rig):
    rig.provider.script = calling(bash("touch ran"))
    wrong = {"Bash()": "deny"}
    async with await rig.worker():
        first = await rig.client.ask(rig.session, "Go", settings=Settings(approvals=wrong))
        await run_calls(rig, bash("true"), settings=Settings(approvals={"bash*": "deny", "[VS]*": "ask"}))
        rig.provider.script = calling(bash("touch ran"))
        signal = {"id": "raw", "type": "external-input", "payload": "Go", "overrides": {"approvals": wrong}}
        await rig.temporal.get_workflow_handle(rig.session).signal("input", signal)
        later = await rig.client.wait(rig.session, "raw")
        with pytest.raises(UsageError, match="Write 'Bash'"):
            await rig.client.configure(rig.session, Settings(approvals=wrong))
        assert (await rig.client.ask(rig.session, "Hi")).state == "answered"
    assert [(one.state, "Write 'Bash'" in one.text) for one in (first, later)] == [("failed", True), ("rejected", True)]
    assert not (rig.workspace / "ran").exists()
    (warning,) = (await rig.items("settings"))[0].warnings
    assert "'bash*' matches no tool" in warning


def test_rule_that_a_session_already_has_gives_a_warning_and_can_be_tightened():
    resolver = Resolver(Settings(model="chat:m", max_turns=1, retry_for=0), [], "", known=["Bash", "mcp__git__push"])
    old = {"Bash()": "deny", "mcp__git": "ask"}
    request = Configuring(current=Settings(approvals=old), patch={"approvals": old | {"Bash": "deny"}})
    resolution = resolver.resolve(request, resolver.choose(request), WorkspaceInfo(host="h", workspace="/w"), None)
    on_arguments, on_server = resolution.warnings
    assert "Write 'Bash'" in on_arguments and "write 'mcp__git__*'" in on_server


@pytest.mark.slow
async def test_rule_on_paths_lets_a_file_be_written_but_not_through_a_link(rig):
    for folder in "src", "kept":
        (rig.workspace / folder).mkdir()
    (rig.workspace / "src/link").symlink_to("../kept")
    calls = [Call("Write", {"path": path, "content": "x"}) for path in ("src/a", "src/link/b", "src/../kept/c")]
    async with await rig.worker(policy={"Bash": "ask", "Write(kept)": "deny"}, allow=["Write(src/*)"]):
        await run_calls(rig, *calls)
    texts = {item.call_id: item.text for item in await rig.items("result")}
    assert ("leads this path to kept/b" in texts["call00002"], "policy denies" in texts["call00003"]) == (True, True)
    assert ((rig.workspace / "src/a").read_text(), [*(rig.workspace / "kept").iterdir()]) == ("x", [])


async def test_denying_bash_denies_the_file_tools(rig):
    (rig.workspace / "a").write_text("old")
    edit, write = {"path": "a", "old": "old", "new": "new"}, {"path": "a", "content": "new"}
    async with await rig.worker(policy={"Bash": "deny"}):
        refused = await run_calls(rig, Call("Read", {"path": "a"}), Call("Edit", edit), Call("Write", write))
    assert ["policy denies" in one.text for one in refused] == [True] * 3
    assert (rig.workspace / "a").read_text() == "old"
