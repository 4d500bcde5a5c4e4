"""The free backtest: recorded calls under new tools, rules and hooks."""

import json
import sys
from pathlib import Path

import pytest

import dawam
from dawam import Settings
from support.durable import expire, held
from support.hosts import bytes_under
from support.provider import Call, Say
from support.rig import until
from support.shop import PAID, RENAMED, TOOLS, calls, lookup, pay, refunding


async def found(rig, sessions=None, **options):
    report = await dawam.backtest(rig.client, sessions or [rig.session], **options)
    assert report.problems == []
    return [(one.turn, one.kind, one.call.name) for one in report.differences]


async def test_each_change_of_a_tool_or_a_rule_is_reported_and_nothing_runs_or_changes(rig):
    async with await rig.worker(tools=TOOLS, policy={"lookup": "ask"}):
        await rig.client.ask(rig.session, refunding(amount=50))
        await rig.client.ask(rig.session, calls(("refund", {"order": 8, "cents": 5})))
        asked = await rig.client.send(rig.session, calls(("lookup", {"order": 7})))
        await rig.client.approve(rig.session, *await held(rig))
        await rig.client.wait(rig.session, asked)
        await rig.client.stop(rig.session)
    before = await rig.items(), bytes_under(rig.home / "store"), len(rig.provider.requests)
    ask = {"lookup": "ask"}

    assert (await dawam.backtest(rig.client, rig.session, tools=TOOLS, policy=ask)).passed
    assert await found(rig, tools=TOOLS) == [(5, "unasked", "lookup")]
    assert await found(rig, tools=RENAMED, policy=ask) == [(1, "invalid", "refund"), (3, "unasked", "refund")]
    assert await found(rig, tools=[lookup], policy=ask) == [(1, "invalid", "refund")]
    assert await found(rig, tools=TOOLS, policy={"*": "deny"}) == [(1, "denied", "refund"), (5, "denied", "lookup")]
    for limit, expected in ((49, [(1, "held", "refund")]), (50, [])):
        refund = dawam.tool(pay, name="refund", needs_approval=lambda amount, limit=limit: amount > limit)
        assert await found(rig, tools=[lookup, refund], policy=ask) == expected
    newer = dawam.tool(pay, name="refund", version=2)
    assert await found(rig, tools=[lookup, newer], policy=ask) == [(1, "invalid", "refund")]

    assert (await rig.items(), bytes_under(rig.home / "store"), len(rig.provider.requests)) == before
    assert PAID == [(7, 50)]


@pytest.mark.slow
async def test_sessions_own_rules_stay_and_those_from_the_old_workers_defaults_go(rig):
    own, defaulted = f"{rig.session}-own", f"{rig.session}-default"
    async with await rig.worker(tools=TOOLS, defaults=Settings(approvals={"refund": "deny"})):
        await rig.client.ask(own, refunding(), settings=Settings(approvals={"refund": "deny"}))
        await rig.client.ask(defaulted, refunding())
    assert await found(rig, [own], tools=TOOLS) == []
    assert await found(rig, [defaulted], tools=TOOLS) == [(1, "unasked", "refund")]


@pytest.mark.slow
async def test_subagent_is_judged_alike_whether_it_or_its_parent_is_named(rig):
    options, child = {"tools": TOOLS, "expose": ["Agent", "refund"]}, f"{rig.session}/call00001"
    async with await rig.worker(**options, defaults=Settings(approvals={"refund": "deny"})):
        await rig.client.ask(rig.session, calls(("Agent", {"task": refunding()})))
    for sessions in ([rig.session], [child], [child, rig.session]):
        assert await found(rig, sessions, **options) == [(1, "unasked", "refund")]


@pytest.mark.slow
async def test_removed_tool_that_overrides_named_hides_no_difference(rig):
    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(rig.session, calls(("lookup", {"order": 1})), overrides=Settings(tools=["lookup"]))
        await rig.client.ask(rig.session, refunding())
    assert await found(rig, tools=RENAMED[1:]) == [(1, "invalid", "lookup"), (3, "invalid", "refund")]


@pytest.mark.slow
async def test_only_before_call_is_asked_and_a_session_with_that_hook_is_not_tried_without(rig):
    asked = []

    class Limits(dawam.Hooks):
        limit = 100

        async def before_call(self, call, session):
            asked.append((session.backtest, session.context, session.labels))
            if call.arguments["amount"] > self.limit:
                raise dawam.Hold("too much") if self.limit else dawam.Refuse("closed")

        async def on_input(self, text, session):
            asked.append("on_input")

    hooks = Limits()
    async with await rig.worker(tools=TOOLS, hooks=hooks):
        await rig.client.ask(
            rig.session, refunding(), settings=Settings(labels={"a": "b"}), overrides=Settings(context=1)
        )
    assert await found(rig, tools=TOOLS, hooks=hooks) == []
    assert asked == ["on_input", (False, 1, {"a": "b"}), (True, 1, {"a": "b"})]
    for hooks.limit, after in ((10, "held: too much"), (0, "denied: closed")):
        report = await dawam.backtest(rig.client, [rig.session], tools=TOOLS, hooks=hooks)
        assert [one.after for one in report.differences] == [after]
    assert "it has the hook before_call" in (await dawam.backtest(rig.client, [rig.session], tools=TOOLS)).problems[0]
    assert await found(rig, tools=TOOLS, hooks=dawam.Hooks()) == []


@pytest.mark.slow
async def test_subagents_are_tried_under_their_agents_new_definition_and_a_fork_only_for_its_own_calls(rig):
    def agents(name="payer", tools=("refund",)):
        return {"tools": TOOLS, "agents": [dawam.Agent(name, description="Pays", tools=tools)]}

    async with await rig.worker(**agents()):
        await rig.client.ask(rig.session, calls(("Agent", {"agent": "payer", "task": refunding()})))
    await rig.client.fork(rig.session, (await rig.client.status(rig.session)).seq, new=f"{rig.session}-fork")
    await rig.client.export(rig.session, export := rig.folder / "tree.zip")
    child = f"{rig.session}/call00001"
    for sessions in ([rig.session, f"{rig.session}-fork", child], [export]):
        assert await found(rig, sessions, **agents()) == []
        assert await found(rig, sessions, **agents(tools=["lookup"])) == [(1, "invalid", "refund")]
        assert await found(rig, sessions, **agents(name="clerk")) == [(1, "invalid", "Agent")]
    report = await dawam.backtest(rig.client, [export], **agents(tools=["lookup"]))
    assert f"dawam request {export} --subagent {child} --turn 1" in str(report)


@pytest.mark.slow
async def test_agent_file_stays_beside_the_workers_own_agents(rig):
    (folder := rig.workspace / ".claude/agents").mkdir(parents=True)
    (folder / "reader.md").write_text("---\nname: reader\ndescription: Reads\n---\nRead.")
    options = {"tools": TOOLS, "agents": [dawam.Agent("payer", description="Pays")]}
    async with await rig.worker(**options):
        for name in ("reader", "payer"):
            await rig.client.ask(rig.session, calls(("Agent", {"agent": name, "task": "Hi"})))
    assert await found(rig, **options) == []
    assert await found(rig, tools=TOOLS, expose=["*", "Agent"]) == [(3, "invalid", "Agent")]


@pytest.mark.slow
async def test_labels_find_open_sessions_and_those_that_temporal_has_forgotten(rig, quick_deletes):
    labels, old = {"test": rig.session}, f"{rig.session}-old"
    async with await rig.worker(tools=TOOLS):
        for session in (rig.session, old):
            await rig.client.ask(session, refunding(), settings=Settings(labels=labels))
        await rig.client.ask(f"{rig.session}-other", refunding())
        await rig.client.stop(old)
    await expire(rig, session=old)

    async def is_listed():
        return rig.session in [one.session async for one in rig.client.find(labels=labels)]

    await until(is_listed)
    report = await dawam.backtest(rig.client, labels=labels, tools=RENAMED)
    assert [one.session for one in report.differences] == [rig.session, old]
    with pytest.raises(dawam.UsageError, match="no session has these labels"):
        await dawam.backtest(rig.client, labels={"test": "nobody"})


@pytest.mark.slow
async def test_mcp_tools_are_listed_anew_and_stay_as_recorded_if_their_server_is_down(rig):
    def configure(*command):
        (path := rig.folder / "mcp.json").write_text(
            json.dumps({"mcpServers": {"s": {"command": command[0], "args": command[1:]}}})
        )
        rig.setenv(DAWAM_MCP_CONFIG=path)

    server = Path(__file__).parents[1] / "support/mcp_server.py"
    configure(sys.executable, str(server))
    rig.provider.script = [Say(calls=[Call("mcp__s__count", {"fail": False})]), Say("Done")]
    async with await rig.worker():
        await rig.client.ask(rig.session, "Count")
    (changed := rig.folder / "changed.py").write_text(server.read_text().replace("fail: bool = False", "step: int"))
    for command, kinds, warns in (
        (server, [], False),
        (changed, ["invalid"], False),
        (rig.folder / "gone.py", [], True),
    ):
        configure(sys.executable, str(command))
        report = await dawam.backtest(await rig.connect(), [rig.session])
        assert ([one.kind for one in report.differences], bool(report.warnings)) == (kinds, warns)

    # The model is never told that a tool is read-only, and the last release did not record it.
    changed.write_text(server.read_text().replace("@server.tool()", "@server.tool(annotations={'readOnlyHint': True})"))
    configure(sys.executable, str(changed))
    rig.provider.script = lambda seen: Say("Done")
    report = await dawam.backtest(await rig.connect(), [rig.session], requests=True)
    assert (report.compared, report.warnings, dict(report.changes)) == (2, [], {})


@pytest.mark.slow
async def test_command_reports_by_kind_names_what_it_cannot_read_and_exits_by_what_it_found(rig):
    async with await rig.worker(tools=TOOLS):
        for order in range(7):
            await rig.client.ask(rig.session, refunding(order))
    (rig.workspace / "broken.zip").write_bytes(b"PK")

    same = await rig.dawam("backtest", rig.session, "--tools", "support.shop:TOOLS")
    assert (same.code, same.out) == (0, "Nothing differs in 1 session, 7 calls.\n")
    report = await rig.dawam("backtest", rig.session, "--tools", "support.shop:RENAMED")
    assert report.code == 1 and report.out.startswith("Calls of refund that would now be invalid: 7\n")
    assert f"$ dawam request {rig.session} --turn 1\n" in report.out and "… and 2 more" in report.out

    flags = [
        "--tools",
        "support.shop:TOOLS",
        "--ask",
        "refund",
        "--json",
        "--workspace",
        "/srv/gone",
        "--task-queue",
        "q",
    ]
    partly = await rig.dawam("backtest", "nobody", "broken.zip", rig.session, *flags)
    lines = [json.loads(line) for line in partly.out.splitlines()]
    assert [(one["session"], one["before"], one["after"]) for one in lines] == [(rig.session, "runs", "held")] * 7
    assert partly.code == 2 and "no session 'nobody'" in partly.err and "broken.zip is not a valid export" in partly.err
    for wrong in (
        [],
        [rig.session, "--baseline"],
        [rig.session, "--deny", "refnud"],
        [rig.session, "--requests", "--budget", "nan"],
    ):
        assert (await rig.dawam("backtest", *wrong)).code == 2


@pytest.mark.slow
async def test_session_of_run_is_unchanged_under_no_flags_with_its_workspaces_instructions(rig):
    (rig.workspace / "AGENTS.md").write_text("Use tabs.")
    async with rig.own_server():
        ran = await rig.dawam("run", "--session", rig.session, calls(("Bash", {"command": "echo hi"})))
        assert ran.code == 0, ran.err
        (rig.workspace / "AGENTS.md").unlink()
        again = await rig.dawam("backtest", rig.session, "--requests")
        assert again.code == 0 and "Nothing is changed" in again.err
        assert [seen.body for seen in rig.provider.requests[2:]] == [seen.body for seen in rig.provider.requests[:2]]
        assert (await rig.dawam("backtest", rig.session, "--deny", "Bash(echo *)")).code == 1
