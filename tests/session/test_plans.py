"""A plan keeps the model from changing anything, from the moment that it arrives until it is lifted."""

import pytest

from dawam import tool
from dawam.activities.mcp.definitions import define_tools
from dawam.session.calls.operations import WITHHELD
from dawam.session.commands import Operate
from dawam.session.context.prompt import PLAN_BEGUN, PLAN_LIFTED
from dawam.session.replay.script import Script
from dawam.translators.tools.builtin import Toolbox
from support.simulation import BUILT_IN, WORKSPACE_INFO, Simulation, call
from support.tree import Tree, agent


@tool
def refund() -> str:
    return "paid"


@tool(read_only=True)
def look_up() -> str:
    return "found"


MCP_TOOLS, _ = define_tools("wiki", [{"name": "edit"}, {"name": "search", "annotations": {"readOnlyHint": True}}])
TOOLS = [
    *(Toolbox([]).known[name] for name in ("Read", "Edit", "Write", "Sleep")),
    refund.translator,
    look_up.translator,
]
SANDBOX = {"sandbox": "offline", "sandbox_level": "default"}
HOSTS = {"sandbox": SANDBOX, "turned off": {}, "none to be had": SANDBOX | {"no_sandbox": "no namespaces"}}
ALLOWING_ALL = {"allow": ["*", "Bash(*)", "Unsandboxed", "Write(*)"]}


def at_work(host="sandbox", **settings):
    session = Simulation(*TOOLS, unopened=True, **settings)
    session.workspace_info = WORKSPACE_INFO.model_copy(update={"tools": tuple(MCP_TOOLS), **HOSTS[host]})
    session.send("Do the task")
    return session


def write(path):
    return call("Write", path=path, content="x")


def fate(session, made):
    (call_id,) = session.model_calls(made)
    if open_call := session.state.calls.open.get(call_id):
        return "held" if open_call.held else "runs"
    assert "present your plan" in session.items("result")[-1].text
    return "refused"


def permissions(session):
    (command,) = session._of(Operate).values()
    return session.step_loop.permissions(command)


def told(session):
    """The notes on plans that the latest request has."""
    names = {PLAN_BEGUN: "begun", PLAN_LIFTED: "lifted"}
    return [names[text] for one in session.last_request.context.messages for text in names if text in one.text]


def plan(session, is_on):
    return session.control("settings", settings={"plan": is_on})


@pytest.mark.parametrize(
    ("made", "in_sandbox", "without"),
    [
        ("pytest -q", "runs", "refused"),
        ("git diff --stat && grep -rn total src | head -5", "runs", "runs"),
        ("cat a > b", "runs", "refused"),
        ("git diff --output=a", "runs", "refused"),
        ("ls $(touch a)", "runs", "refused"),
        ("git commit -am Fix", "runs", "refused"),
        (call("Bash", command="ls", unsandboxed=True), "refused", "refused"),
        (call("Read", path="a.py"), "runs", "runs"),
        (write("a.py"), "refused", "refused"),
        (write("/tmp/../workspace/a.py"), "refused", "refused"),
        (call("Edit", path="a.py", old="1", new="2"), "refused", "refused"),
        (write("/tmp/notes"), "runs", "refused"),
        (write("~/notes"), "runs", "refused"),
        (call("Sleep", seconds=1), "runs", "runs"),
        (call("refund"), "refused", "refused"),
        (call("look_up"), "runs", "runs"),
        (call("mcp__wiki__edit"), "refused", "refused"),
        (call("mcp__wiki__search"), "runs", "runs"),
    ],
)
def test_plan_refuses_what_no_sandbox_holds_whatever_is_allowed(made, in_sandbox, without):
    fates = [fate(at_work(host, plan=True, **ALLOWING_ALL), made) for host in HOSTS]
    assert fates == [in_sandbox, without, without]


def test_other_rules_still_hold_in_a_plan():
    assert fate(at_work(plan=True, approvals={"Bash": "ask"}), "ls") == "held"
    assert fate(at_work("none to be had", plan=True), "ls") == "held"


def test_command_that_has_not_started_is_read_only_before_any_worker_has_resolved_the_plan():
    session = at_work()
    session.model_calls("make")
    assert not permissions(session).is_read_only
    session.slow_worker = True
    plan(session, True)
    assert permissions(session).is_read_only


def test_held_edit_cannot_be_approved_once_a_plan_has_arrived():
    session = at_work(approvals={"Write": "ask"})
    approved, waiting = session.model_calls(write("a.py"), write("b.py"))
    session.slow_worker = True
    plan(session, True)
    session.control("approve", call_id=approved)
    assert not permissions(session).may_start
    session.end(approved, WITHHELD)
    session.worker_answers()
    assert not session.state.calls.open
    assert "present your plan" in {one.call_id: one.text for one in session.items("result")}[waiting]


def test_overrides_can_plan_for_one_input_but_cannot_lift_a_plan():
    for settings, overrides in ({"plan": True}, {"plan": False}), ({}, {"plan": True}):
        session = at_work(**settings)
        session.model_says("Done")
        session.send("Go on", overrides=overrides)
        assert fate(session, write("a.py")) == "refused"


def test_model_is_told_once_of_each_change_and_the_start_of_the_request_stays():
    session = at_work()
    first = session.last_request.context
    for is_on, expected in (True, ["begun"]), (True, ["begun"]), (False, ["begun", "lifted"]):
        session.model_says("Done")
        plan(session, is_on)
        assert not session.asking
        session.send("Go on")
        latest = session.last_request.context
        assert (told(session), latest.messages[-1].text) == (expected, "Go on")
        assert (latest.system, latest.tools) == (first.system, first.tools)
    assert fate(session, write("a.py")) == "runs"


def test_tool_that_a_deploy_declares_read_only_leaves_the_earlier_requests_as_they_were():
    @tool(name="look_up")
    def undeclared() -> str:
        return "found"

    session = Simulation(undeclared.translator)
    session.send("Do the task")
    session.model_says("Done")
    session.deploy(*BUILT_IN, look_up.translator)
    session.send("Go on")
    assert len(session.items("settings")) == 2
    assert not session.last_request.replies[0].rebased


def test_plan_and_its_lifting_outlast_a_rollover():
    session = at_work(plan=True)
    session.roll_over()
    assert fate(session, write("a.py")) == "refused"
    session.model_says("Done")
    plan(session, False)
    session.roll_over()
    session.send("Go on")
    assert (told(session), fate(session, write("a.py"))) == (["begun", "lifted"], "runs")


def test_model_is_told_again_after_a_compaction():
    session = at_work(plan=True)
    session.model_says("Done")
    session.control("compact")
    session.model_summarizes()
    session.send("Go on")
    assert [one.cause for one in session.items("note")] == ["plan", "plan"]
    assert told(session)[-1] == "begun"


@pytest.mark.parametrize(("is_on", "expected"), [(True, ["begun"]), (False, ["begun", "lifted"])])
def test_fork_neither_lifts_a_plan_nor_brings_one_back(is_on, expected):
    session = at_work(plan=not is_on)
    session.model_says("Done")
    point = session.state.seq
    plan(session, is_on)
    session.send("Go on")
    session.model_says("Done")
    session.control("fork", at=point)
    session.send("Again")
    assert told(session) == expected
    assert fate(session, write("a.py")) == ("refused" if is_on else "runs")


def test_plan_reaches_subagents_that_are_at_work_and_they_cannot_lift_it():
    tree = Tree(*TOOLS[:3])
    tree.root.model_calls(agent())
    tree["call00001"].model_calls(agent())
    grandchild = tree["call00001/call00001"]
    plan(tree.root, True)
    tree.settle()
    assert grandchild.answer(plan(grandchild, False))[0] == "rejected"
    assert fate(grandchild, write("a.py")) == "refused"
    assert told(grandchild) == ["begun"]


def test_subagent_begins_in_its_parents_plan():
    tree = Tree(*TOOLS[:3], plan=True)
    tree.root.model_calls(agent())
    assert told(tree["call00001"]) == ["begun"]
    assert fate(tree["call00001"], write("a.py")) == "refused"


def test_played_session_plans_where_it_did():
    session = at_work(plan=True)
    session.model_says("The plan")
    session.send("Do it", settings={"plan": False})
    session.model_says("Done")
    assert [send.settings["plan"] for send in Script(session.log).sends] == [True, False]
