"""A host's policy, a session's tightening of it, and answering held calls."""

import pytest

from dawam import Settings, ToolContext, UsageError, tool
from support.hosts import calling, held, results, run_calls
from support.provider import Call, bash
from support.rig import until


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
