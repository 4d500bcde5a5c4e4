"""The one fold of a log into its calls."""

import json

from dawam.session.calls.operations import WITHHELD, Outcome
from dawam.session.log.calls import LoggedCalls
from dawam.session.log.forks import current_branch
from support.simulation import call, working
from support.tree import Tree, agent

ASK = {"approvals": {"Bash": "ask"}}
BUILT = "built\n[exit code 0]"


def logged(session, call_id):
    return LoggedCalls.of(session.log)[call_id]


def statuses(one):
    return [period.status for period in one.periods]


def test_call_has_its_tool_arguments_turn_times_and_result(session):
    session.finish(*session.model_calls("ls"))
    (make,), began = session.model_calls("make"), session.now
    running = logged(session, make)
    assert (running.tool, json.loads(running.arguments), running.turn) == ("Bash", {"command": "make"}, 2)
    assert (running.status, running.is_open, running.made_at, running.ended_at) == ("running", True, began, None)
    session.advance(seconds=5)
    session.finish(make, "built")
    ended = logged(session, make)
    assert (ended.status, ended.is_open, ended.ended_at, ended.result.text) == ("ended", False, began + 5, BUILT)
    assert [(period.start, period.end) for period in ended.periods] == [(began, began + 5)]


def test_calls_are_listed_in_the_order_in_which_they_were_made(session):
    slow, fast = session.model_calls("make", "ls")
    session.finish(fast)
    assert [(one.id, one.status) for one in LoggedCalls.of(session.log)] == [(slow, "running"), (fast, "ended")]


def test_call_that_cannot_be_translated_ends_without_running(session):
    broken = logged(session, *session.model_calls(call("Bash", '{"command": "ls')))
    assert (broken.status, broken.periods, broken.starts, broken.result.cause) == ("ended", [], [], "not-run")


def test_denied_call_never_starts():
    session = working(**ASK)
    (held,) = session.model_calls("deploy")
    assert logged(session, held).status == "held"
    session.control("deny", call_id=held)
    denied = logged(session, held)
    assert (denied.status, statuses(denied), denied.starts) == ("ended", ["held"], [])


def test_amended_call_keeps_both_arguments_and_starts_only_its_new_operation():
    session = working(**ASK)
    (held,) = session.model_calls("rm -r x")
    session.control("approve", call_id=held, arguments={"command": "rm x"})
    amended = logged(session, held)
    assert json.loads(amended.model_arguments) == {"command": "rm -r x"}
    assert json.loads(amended.arguments) == {"command": "rm x"}
    assert [start.operation.input for start in amended.starts] == [{"command": "rm x"}]
    assert statuses(amended) == ["held", "running"]


def test_running_call_is_held_if_a_stricter_rule_arrives_before_it_starts(session):
    (deploy,) = session.model_calls("deploy")
    session.control("settings", settings=ASK)
    session.end(deploy, WITHHELD)
    session.control("approve", call_id=deploy)
    released = logged(session, deploy)
    assert statuses(released) == ["running", "held", "running"]
    assert len({start.operation.id for start in released.starts}) == 2


def test_background_command_goes_on_after_its_result(session):
    (server,) = session.model_calls(call("Bash", command="serve", background=True))
    session.end(server, Outcome(output={"text": "Listening"}, runs_on=True))
    assert (logged(session, server).status, logged(session, server).is_open) == ("background", False)
    session.finish(server, "Bye")
    assert (logged(session, server).status, logged(session, server).exit.text) == ("ended", "Bye\n[exit code 0]")
    assert list(LoggedCalls.of(session.items("exit"))) == []


def test_agent_call_names_its_child_and_waits_while_the_child_does():
    tree = Tree()
    (helper,) = tree.root.model_calls(agent())
    assert (logged(tree.settle(), helper).status, logged(tree.root, helper).waiting.wait.on) == ("agent", "agent")
    tree[helper].model_calls(call("Sleep", seconds=600))
    resting = logged(tree.settle(), helper)
    assert (resting.status, resting.child.session) == ("waiting", f"root/{helper}")


def test_call_that_was_open_at_a_fork_point_keeps_its_first_result(session):
    (make,), point = session.model_calls("make"), session.state.seq
    session.finish(make, "built")
    session.model_says("Done.")
    session.control("fork", at=point)
    assert logged(session, make).result.text == BUILT
    assert LoggedCalls.of(current_branch(session.log))[make].result.cause == "lost"


def test_call_after_a_fork_does_not_replace_one_of_the_abandoned_branch(session):
    session.model_says("One.")
    point = session.state.seq
    for command in ("abandoned", "kept"):
        session.control("fork", at=point)
        session.send("Next")
        session.finish(*session.model_calls(command))
        session.model_says("Done.")
    assert [json.loads(one.arguments)["command"] for one in LoggedCalls.of(session.log)] == ["abandoned", "kept"]


def test_call_whose_response_was_not_read_has_what_its_later_items_say(session):
    (make,), seen = session.model_calls("make"), len(session.log)
    session.finish(make, "built")
    (partial,) = LoggedCalls.of(session.log[seen:])
    assert (partial.id, partial.tool, partial.arguments, partial.turn) == (make, "Bash", "", None)
    assert (partial.status, partial.result.text) == ("ended", BUILT)
