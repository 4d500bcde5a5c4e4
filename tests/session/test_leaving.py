"""Leaving the sandbox takes a person's yes, and the person is shown what a held call would do."""

import pytest

from dawam.session.log.draft import Draft
from dawam.session.log.importing import detach
from dawam.session.settings.configuration import RuleLists
from dawam.translators.tools.builtin import Toolbox
from support.simulation import WORKSPACE_INFO, Simulation, call

FILE_TOOLS = [Toolbox([]).known[name] for name in ("Read", "Edit", "Write")]


def hosted(level="default", policy=None, workspace_info=(), **settings):
    """A session at work on a worker with this level of sandbox."""
    session = Simulation(*FILE_TOOLS, policy=policy, unopened=True, **settings)
    session.workspace_info = WORKSPACE_INFO.model_copy(
        update={"sandbox": "offline", "sandbox_level": level, **dict(workspace_info)}
    )
    session.send("Do the task")
    return session


def outside(command):
    return call("Bash", command=command, unsandboxed=True)


def held(session):
    return {one.call_id: one for one in session.status.pending_approvals}


def fate(session, tool_call):
    (call_id,) = session.model_calls(tool_call)
    return "runs" if call_id in session.running else "held" if call_id in held(session) else "refused"


@pytest.mark.parametrize(
    ("settings", "command", "expected"),
    [
        ({}, "npm ci", "held"),
        ({"allow": ["Bash"]}, "npm ci", "held"),
        ({"allow": ["Bash(npm ci)", "*"]}, "npm ci", "held"),
        ({"allow": ["Unsandboxed(npm ci)"]}, "npm ci", "runs"),
        ({"allow": ["Unsandboxed(npm ci)"]}, "npm ci; id", "held"),
        ({"allow": ["Unsandboxed(npm *)"]}, "npm ci $(id)", "held"),
        ({"allow": ["Unsandboxed"]}, "id > x", "runs"),
        ({"allow": ["Unsandboxed(npm ci)"], "approvals": {"Bash": "ask"}}, "npm ci", "held"),
        ({"allow": ["Unsandboxed"], "approvals": {"Bash(git push*)": "deny"}}, "git push", "refused"),
        ({"allow": ["Unsandboxed"], "approvals": {"Unsandboxed(git push*)": "deny"}}, "git push", "refused"),
        ({"approvals": {"Unsandboxed": "deny"}}, "npm ci", "refused"),
        ({"allow": ["Unsandboxed"], "sandbox": True}, "npm ci", "refused"),
        ({"sandbox": False}, "npm ci", "held"),
    ],
)
def test_command_leaves_only_by_approval_or_a_rule_named_for_that(settings, command, expected):
    assert fate(hosted(**settings), outside(command)) == expected


def test_rule_that_a_worker_no_longer_has_lets_nothing_out():
    session = Simulation(unopened=True)
    session.offer = {"given_rules": RuleLists(allow=("Unsandboxed",))}
    session.workspace_info = WORKSPACE_INFO.model_copy(update={"sandbox": "offline", "sandbox_level": "default"})
    session.send("Do the task")
    assert session.state.settings.worker_rules.allow == ("Unsandboxed",)
    assert fate(session, outside("git push")) == "held"


def test_imported_session_does_not_bring_its_leave_to_run_outside():
    session = hosted(allow=["Bash(ls *)", "Unsandboxed(git push)"])
    session.model_says("Done")
    for text in detach(Draft(session.state, session.now), [], None):
        session.signal(text)
    session.send("Push")
    assert (fate(session, outside("git push")), session.last_request.settings.allow) == ("held", ("Bash(ls *)",))


def test_rule_on_leaving_says_nothing_of_a_command_that_stays_inside():
    assert fate(hosted(approvals={"Unsandboxed": "deny"}), "npm ci") == "runs"


def test_strict_worker_refuses_and_tells_the_model_what_to_do():
    session = hosted(True, allow=["Unsandboxed"], sandbox="default")
    assert fate(session, outside("npm ci")) == "refused"
    assert "tell the user what you need" in session.items("result")[-1].text


def test_with_no_sandbox_on_purpose_there_is_nothing_to_leave():
    assert fate(hosted(workspace_info={"sandbox": None}), outside("npm ci")) == "runs"


def test_session_stays_strict_on_a_looser_worker():
    session = hosted(True)
    session.model_says("Done")
    session.workspace_info = session.workspace_info.model_copy(update={"sandbox_level": "default"})
    session.resume()
    session.send("More")
    assert fate(session, outside("npm ci")) == "refused"


@pytest.mark.parametrize("command", ["git diff", "pip install x && pytest > log"])
def test_always_allows_just_that_command(command):
    session = hosted()
    (first,) = session.model_calls(outside(command))
    assert (held(session)[first].unsandboxed, held(session)[first].always) == (True, (f"Unsandboxed({command})",))
    session.control("approve", call_id=first, always=True)
    session.finish(first)
    same, longer = session.model_calls(outside(command), outside(f"{command} x"))
    assert (session.running, [*held(session)]) == ([same], [longer])


def test_always_is_not_offered_for_a_command_that_would_be_a_pattern():
    session = hosted()
    (call_id,) = session.model_calls(outside("rm -r *"))
    assert held(session)[call_id].always is None


@pytest.mark.parametrize("is_changed", [False, True])
def test_approver_without_the_right_cannot_let_a_command_out(is_changed):
    session = hosted(approvals={"Bash": "ask"})
    (call_id,) = session.model_calls("id" if is_changed else outside("id"))
    change = {"arguments": {"command": "id", "unsandboxed": True}} if is_changed else {}
    state, _ = session.answer(session.control("approve", call_id=call_id, sandboxed_only=True, **change))
    assert (state, session.running, [*held(session)]) == ("rejected", [], [call_id])


@pytest.mark.parametrize(
    ("tool_call", "expected"),
    [
        ("ls", "held"),
        ("pytest -q", "runs"),
        (outside("pytest -q"), "held"),
        (call("Read", path="src/a.py"), "runs"),
        (call("Write", path="/workspace/a.py", content=""), "runs"),
        (call("Read", path="../a"), "held"),
        (call("Read", path="~/notes"), "held"),
        (call("ViewImage", path="/etc/a.png"), "held"),
        (call("Write", path=".git/hooks/pre-commit", content=""), "held"),
    ],
)
def test_where_no_sandbox_can_be_had_whatever_needs_one_is_asked_about(tool_call, expected):
    session = hosted(workspace_info={"no_sandbox": "it needs Linux"}, allow=["Bash(pytest *)"])
    assert fate(session, tool_call) == expected


@pytest.mark.parametrize(
    ("workspace_info", "rule", "expected"),
    [
        ({"no_sandbox": "it needs Linux"}, "Bash(*)", "held"),
        ({"no_sandbox": "it needs Linux"}, "Unsandboxed(pytest *)", "runs"),
        ({}, "Bash(*)", "runs"),
    ],
)
def test_patterns_that_are_for_the_sandbox_only_let_nothing_run_without_one(workspace_info, rule, expected):
    approvals = {} if workspace_info else {"Bash": "ask"}
    assert (
        fate(hosted(workspace_info=workspace_info, approvals=approvals, allow=[rule], sandboxed_only=True), "pytest -q")
        == expected
    )


def test_strict_session_does_not_run_where_no_sandbox_can_be_had():
    session = hosted(workspace_info={"no_sandbox": "it needs Linux"}, sandbox=True)
    assert not session.asking
    assert "it needs Linux" in session.answer("input-1")[1]


@pytest.mark.parametrize(
    ("level", "workspace_info", "told", "not_told"),
    [
        ("default", {}, "`unsandboxed: true`", "No command can leave"),
        (True, {}, "No command can leave", "`unsandboxed: true`"),
        ("default", {"sandbox": "online"}, "the machine's network", "no network"),
        ("default", {"no_sandbox": "it needs Linux"}, "There is no sandbox here", "run in a sandbox"),
    ],
)
def test_prompt_tells_the_model_where_it_stands(level, workspace_info, told, not_told):
    system = hosted(level, workspace_info=workspace_info).last_request.context.system
    assert (told in system, not_told in system) == (True, False)


def test_workspace_rules_tighten_and_no_allow_lifts_them():
    rules = RuleLists(ask=("Bash(make*)",), deny=("Bash(rm *)",))
    fates = [
        fate(hosted(workspace_info={"rules": rules}, allow=["Bash", "Bash(make)"]), one)
        for one in ("rm x", "make", "ls")
    ]
    assert fates == ["refused", "held", "runs"]


def test_held_change_gets_its_diff_once_and_the_model_never_sees_it():
    session = hosted(approvals={"Write": "ask"})
    session.slow_worker = True
    (call_id,) = session.model_calls(call("Write", path="a", content="x"))
    assert held(session)[call_id].diff.state == "pending"
    session.slow_worker = False
    session.roll_over()
    session.roll_over()
    assert (held(session)[call_id].diff.state, len(session.items("diff"))) == ("whole", 1)
    assert not session.asking
    session.control("approve", call_id=call_id)
    assert session.running == [call_id]
