"""An input runs under the settings and overrides that were sent with it, or not at all."""

import json
import re

import pytest

from dawam.session.calls.operations import WITHHELD
from dawam.session.commands import Operate
from dawam.session.inputs.state import REMEMBERED_INPUTS
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import WorkspaceInfo
from support.simulation import BUILT_IN, Simulation, working
from support.simulation_rules import RUNNING

DENY, ASK = {"approvals": {"Bash": "deny"}}, {"approvals": {"Bash": "ask"}}
CUSTOMER, STAFF = {"context": {"user": "customer"}}, {"context": {"user": "staff"}}
DENIED = "Not run: policy denies the use of Bash."


def user(session):
    return (session.last_request.settings.context or {}).get("user")


def operate_of(session, call_id):
    (command,) = [
        one for one in session.step_loop.under_way.values() if isinstance(one, Operate) and one.call_id == call_id
    ]
    return command


@pytest.fixture
def idle(session):
    session.model_says("Done.")
    return session


# Settings


@pytest.mark.parametrize("restricted", [0, 1])
def test_either_of_two_inputs_that_race_to_open_a_session_keeps_its_restriction(restricted):
    session = Simulation(unopened=True)
    with session.at_once():
        for number in range(2):
            session.send(f"Input {number}", settings=DENY if number == restricted else {"effort": "low"})
    (call,) = session.model_calls("ls")
    assert session.last_request.user_texts == ["Input 0", "Input 1"]
    assert (session.last_request.results[call], session.last_request.settings.effort) == (DENIED, "low")


def test_settings_of_the_opening_input_are_those_of_the_opening():
    session = Simulation(unopened=True)
    session.send("Go", settings=DENY)
    assert [item.kind for item in session.log] == ["opened", "input", "settings", "turn"]
    assert session.log[0].settings == DENY


@pytest.mark.parametrize("delivery", ["queue", "next-turn", "interrupt"])
def test_each_message_runs_as_its_own_user(session, delivery):
    customer = session.send("From the customer", delivery=delivery, settings=CUSTOMER)
    staff = session.send("From the staff", delivery=delivery, settings=STAFF)
    for expected in (None, "customer", "staff"):
        (call,) = session.model_calls("whoami")
        assert (operate_of(session, call).open_operation.context or {}).get("user") == user(session) == expected
        assert session.last_request.user_texts[-1] == (f"From the {expected}" if expected else "Do the task")
        session.finish(call)
        session.model_says(f"For {expected}")
    assert [session.answer(one)[1] for one in (customer, staff)] == ["For customer", "For staff"]


def test_plain_text_does_not_pass_an_input_whose_settings_wait(session):
    session.send("From the staff", settings=STAFF)
    session.send("And this")
    session.model_says("Done.")
    assert (user(session), session.last_request.user_texts[1:]) == ("staff", ["From the staff", "And this"])


def test_harmless_settings_join_the_next_turn_and_stay(session):
    (slow,) = session.model_calls("sleep 600")
    session.advance(seconds=2)
    session.send("Meanwhile", settings={"model": "test:second"})
    assert (session.last_request.model, session.last_request.results) == ("test:second", {slow: RUNNING})
    session.model_says("Waiting.")
    session.send("Later")
    assert session.last_request.model == "test:second"


def test_settings_that_change_nothing_cost_no_resolving():
    session = working(**CUSTOMER)
    before = len(session.log)
    session.send("More", settings=CUSTOMER)
    assert [item.kind for item in session.log[before:]] == ["input"]


@pytest.mark.parametrize(
    ("before", "looser"),
    [
        (DENY, ASK),
        (ASK, {"approvals": None}),
        ({"approvals": {"B*": "ask"}}, ASK),
        ({"tools": ["Bash"]}, {"tools": ["Bash", "Cancel"]}),
        ({"tools": ["Bash"]}, {"tools": None}),
        ({}, {"workspace": "/workspace/other"}),
    ],
)
def test_what_loosens_or_moves_waits_until_earlier_inputs_are_answered(before, looser):
    session = working(**before)
    settings = session.state.configuration.settings
    session.send("Later", settings=looser)
    assert (session.state.configuration.settings, session.items("accepted")[0].after_answers) == (settings, True)
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.") and session.last_request.settings != settings


@pytest.mark.parametrize("tighter", [DENY, {"tools": ["Cancel"]}, DENY | STAFF])
@pytest.mark.parametrize("delivery", ["queue", "next-turn"])
def test_what_tightens_holds_for_a_response_in_flight_before_any_worker_has_seen_it(session, tighter, delivery):
    session.slow_worker = True
    session.send("Careful now", delivery=delivery, settings=tighter)
    session.model_calls("rm -r build")
    assert (session.items("result")[0].text, session.starts) == (DENIED, {})


def test_tighter_limit_of_a_queued_input_holds_at_once(session):
    session.send("Later", delivery="queue", settings={"max_turns": 1})
    session.finish(*session.model_calls("ls"))
    assert session.answer("task")[0] == "limit"


def test_queued_input_with_other_tools_leaves_the_present_ones_alone():
    session = working(tools=["Bash"])
    session.send("Later", delivery="queue", settings={"tools": ["ViewImage"]})
    assert session.model_calls("ls") == session.running


@pytest.mark.parametrize("how", ["input", "control", "resume", "deploy"])
def test_held_call_is_refused_once_its_tool_is_denied(how):
    session = working(**ASK)
    (held,) = session.model_calls("deploy")
    if how == "deploy":
        session.deploy(*BUILT_IN, policy={"Bash": "deny"})
        session.roll_over()
    else:
        send = {"input": lambda **new: session.send("More", settings=new), "resume": session.resume}
        send.get(how, lambda **new: session.control("settings", settings=new))(**DENY)
    assert session.answer(session.control("approve", call_id=held))[0] == "rejected"
    assert (session.items("result")[0].text, session.starts) == (DENIED, {})


def test_rejected_settings_cost_nobody_a_held_call():
    session = working(**ASK)
    session.model_calls("deploy")
    session.control("settings", settings={"tools": ["Bsah"]})
    session.send("More", settings={"tools": ["Bsah"]})
    assert len(session.status.pending_approvals) == 1


def test_raised_limit_does_not_wait_for_a_held_call():
    session = working(**ASK)
    session.model_calls("deploy")
    session.advance(seconds=2)
    session.send("More", settings={"max_turns": 500})
    assert session.last_request.settings.max_turns == 500


def test_queued_input_does_not_undo_the_restriction_of_a_later_control(session):
    session.send("From the staff", settings=STAFF | {"approvals": {"Cancel": "ask"}})
    session.control("settings", settings=DENY)
    session.model_says("Done.")
    assert (user(session), session.last_request.settings.approvals) == ("staff", {"Cancel": "ask", "Bash": "deny"})


def test_input_that_fails_as_it_is_about_to_join_leaves_its_restriction(session):
    failing = session.send("From the staff", settings=STAFF | DENY)
    session.send("And this")
    session.slow_worker = True
    session.model_says("Done.")
    session.worker_answers("the workspace is gone")
    session.worker_answers()
    assert (session.answer(failing)[0], session.last_request.settings.approvals) == ("failed", DENY["approvals"])


@pytest.mark.parametrize("fault", [{"overrides": {"tools": ["Bsah"]}}, {"delivery": "now"}])
def test_rejected_input_that_opens_a_session_leaves_only_its_restrictions(fault):
    session = working(**DENY, **CUSTOMER)
    session.control("stop") if "overrides" in fault else session.model_says("Done.")
    with session.at_once():
        session.resume()
        rejected = session.send("Never", settings={"approvals": {"Cancel": "ask"}} | STAFF, **fault)
    session.send("Plain")
    assert (session.answer(rejected)[0], user(session)) == ("rejected", "customer")
    assert session.last_request.settings.approvals == {"Bash": "deny", "Cancel": "ask"}


def test_operation_may_not_start_once_a_tighter_rule_is_so_much_as_delivered(session):
    (call,) = session.model_calls("deploy")
    assert session.step_loop.permissions(operate_of(session, call)).may_start
    with session.at_once():
        session.send("Careful now", settings=DENY)
        assert not session.step_loop.permissions(operate_of(session, call)).may_start
    session.end(call, WITHHELD)
    assert "tightened before it started" in session.last_request.results[call]


def test_withheld_call_is_held_if_the_tighter_rule_only_asks():
    session = working(**CUSTOMER)
    (call,) = session.model_calls("deploy")
    first = operate_of(session, call).open_operation.id
    session.control("settings", settings=ASK | STAFF)
    session.end(call, WITHHELD)
    assert [one.call_id for one in session.status.pending_approvals] == [call]
    session.control("approve", call_id=call)
    again = operate_of(session, call)
    assert session.step_loop.permissions(again).may_start and again.open_operation.id != first
    assert again.open_operation.context == CUSTOMER["context"]


WRONG = [
    ({"aprovals": {"Bash": "deny"}}, "aprovals"),
    ({"max_turns": 0}, "max_turns"),
    ({"approvals": {"Bash": "never"}}, "approvals"),
    ({"approvals": {"bash": "deny"}}, "approvals"),
    ({"tools": ["Bsh"]}, "tools"),
    (["approvals"], "(settings|overrides|not an object)"),
]


@pytest.mark.parametrize(("wrong", "named"), WRONG)
@pytest.mark.parametrize("field", ["settings", "overrides"])
def test_wrong_settings_reject_the_input_by_name_and_leave_its_id_free(idle, field, wrong, named):
    idle.send("Never this", id="second", **{field: wrong})
    state, reason = idle.answer("second")
    assert (state, idle.status.state, len(idle.requests)) == ("rejected", "idle", 1)
    assert re.search(named, reason)
    idle.send("But this", id="second", **{field: DENY})
    assert idle.last_request.user_texts == ["Do the task", "But this"]


@pytest.mark.parametrize(("wrong", "named"), WRONG)
def test_wrong_settings_that_open_a_session_fail_later_inputs_until_they_are_corrected(wrong, named):
    session = Simulation(unopened=True)
    for one in session.send("First", settings=wrong), session.send("Second"):
        state, reason = session.answer(one)
        assert state in ("rejected", "failed") and re.search(named, reason)
    assert not session.requests
    session.send("Third", settings={"max_turns": 5, "tools": None, **DENY})
    assert session.last_request.settings.approvals == DENY["approvals"]


def test_malformed_signal_under_the_id_of_an_unchecked_input_does_not_take_it_away(idle):
    idle.slow_worker = True
    idle.send("Second", id="second", settings=DENY)
    idle.signal(json.dumps({"id": "second"}))
    idle.worker_answers()
    assert idle.last_request.user_texts[-1] == "Second"


def test_redelivery_brings_no_settings(idle):
    idle.send("Do the task", id="task", settings=STAFF)
    idle.control("stop")
    with idle.at_once():
        idle.send("Do the task", id="task", settings=STAFF)
        idle.send("Next")
    assert user(idle) is None


@pytest.mark.parametrize("place", ["input", "payload"])
def test_continue_carries_settings(place):
    session = working(max_tokens=10)
    session.finish(*session.model_calls("ls"))
    assert session.answer("task")[0] == "limit"
    raised = {"settings": {"max_tokens": None}}
    payload, fields = ({}, raised) if place == "input" else (raised, {})
    again = session.send({"action": "continue", **payload}, type="control", **fields)
    session.model_says("Done.")
    assert session.answer(again) == ("answered", "Done.")


def test_other_controls_carry_none(session):
    stop = session.send({"action": "stop"}, type="control", settings=DENY)
    assert session.answer(stop) == (
        "rejected",
        "control: Value error, settings and overrides go with text or `continue`, not with `stop`",
    )


def test_stopped_input_never_runs_under_other_settings_and_what_it_tightened_stays(session):
    session.send("Plain", delivery="queue")
    stopped = session.send("From the staff", delivery="queue", settings=STAFF | DENY)
    behind = session.send("And this", delivery="queue")
    session.control("interrupt")
    assert [session.answer(one)[0] for one in (stopped, behind)] == ["stopped", "stopped"]
    session.control("continue")
    *inputs, _note_of_the_interrupt = session.last_request.user_texts
    assert (inputs, user(session)) == (["Do the task", "Plain"], None)
    assert session.last_request.settings.approvals == DENY["approvals"]
    for _ in range(REMEMBERED_INPUTS):
        session.control("interrupt")
    session.roll_over()
    session.send("From the staff", id=stopped, settings=STAFF)
    assert session.status.state == "idle"


def test_later_operations_queue_rejects_an_input_that_waits_for_another(idle):
    idle.slow_worker = True
    typo = idle.send("Second", settings={"operations_queue": "typo"})
    idle.send("Third", settings={"operations_queue": "right"})
    idle.worker_answers()
    assert idle.answer(typo)[0] == "rejected" and idle.last_request.user_texts == ["Do the task", "Third"]


# Overrides


def test_overrides_are_for_one_input(idle):
    before = idle.status
    typed = idle.send("As JSON", overrides={"tools": [], "output_schema": {"type": "object"}, "model": "test:second"})
    assert idle.last_request.context.tools == ()
    idle.model_says("{}")
    assert (idle.answer(typed), idle.status.model) == (("answered", "{}"), before.model)
    plain = idle.send("In prose")
    assert idle.last_request.settings == idle.requests[0].settings
    idle.model_says("Prose.")
    assert idle.answer(plain) == ("answered", "Prose.")


def test_overrides_tighten_and_never_loosen():
    session = working(tools=["Bash", "Cancel"], max_turns=5, **ASK)
    session.model_says("Done.")
    looser = {"approvals": {"Bash": "allow", "Cancel": "deny"}, "tools": ["Bash", "ViewImage"], "max_turns": 50}
    session.send("Second", overrides=looser)
    settings = session.last_request.settings
    assert (settings.approvals, settings.tools, settings.max_turns) == ({"Bash": "ask", "Cancel": "deny"}, ("Bash",), 5)
    assert [warning.split()[3] for warning in session.items("settings")[-1].warnings] == ["max_turns,", "tools,"]
    session.model_says("Done.")
    session.send("Third", overrides=dict.fromkeys(looser))
    assert session.last_request.settings == session.requests[0].settings


def test_operations_queue_cannot_be_overridden(idle):
    state, reason = idle.answer(idle.send("Elsewhere", overrides={"operations_queue": "other"}))
    assert state == "rejected" and "operations_queue" in reason


def test_equal_overrides_share_a_turn_and_others_wait_for_the_request_and_the_running_calls(idle):
    idle.send("One", overrides=CUSTOMER)
    idle.send("Two", overrides=CUSTOMER)
    staff = idle.send("Three", overrides=STAFF)
    (slow,) = idle.model_calls("sleep 600")
    idle.advance(seconds=2)
    assert idle.last_request.user_texts[1:] == ["One", "Two"]
    idle.model_says("Waiting.")
    idle.finish(slow)
    assert (user(idle), "Three" in idle.last_request.user_texts) == ("customer", False)
    idle.model_says("For the customer.")
    assert (user(idle), idle.last_request.user_texts[-1], idle.answer(staff)[0]) == ("staff", "Three", "pending")


@pytest.fixture
def suspended(idle):
    """The input `customer` has call00001 held, and the request for the input `staff` is in flight."""
    idle.send("Refund me", id="customer", overrides=CUSTOMER | ASK)
    idle.model_calls("refund")
    idle.send("Any news?", id="staff", overrides=STAFF)
    assert user(idle) == "staff"
    return idle


def test_other_overrides_do_not_wait_for_a_held_call_and_get_their_own_answer(suspended):
    suspended.model_says("Not yet.")
    assert (suspended.answer("staff"), suspended.answer("customer")[0]) == (("answered", "Not yet."), "pending")
    suspended.roll_over()
    suspended.control("approve", call_id="call00001")
    assert operate_of(suspended, "call00001").open_operation.context == CUSTOMER["context"]
    suspended.finish("call00001", "refunded")
    assert user(suspended) == "customer" and "refunded" in suspended.last_request.user_texts[-1]
    suspended.model_says("Refunded.")
    assert (suspended.answer("customer"), suspended.status.state) == (("answered", "Refunded."), "idle")


@pytest.mark.parametrize(("decision", "told"), [("approve", "refunded"), ("deny", "denied"), ("cancel", "cancelled")])
def test_late_result_is_kept_from_the_turns_of_other_overrides(suspended, decision, told):
    suspended.control(decision, call_id="call00001")
    if decision == "approve":
        suspended.finish("call00001", "refunded")
    suspended.finish(*suspended.model_calls("ls"))
    assert user(suspended) == "staff" and not any(told in message.text for message in suspended.last_request.messages)
    suspended.model_says("For the staff.")
    assert user(suspended) == "customer" and told in suspended.last_request.user_texts[-1]


def test_reply_that_lands_with_the_check_of_other_overrides_is_still_an_answer(session):
    session.slow_worker = True
    session.send("Any news?", overrides=STAFF)
    with session.at_once():
        session.model_says("Done.")
        session.worker_answers()
    assert session.answer("task") == ("answered", "Done.")


def test_continue_waits_with_a_suspended_input(suspended):
    suspended.model_says("Not yet.")
    again = suspended.control("continue")
    suspended.control("deny", call_id="call00001")
    suspended.model_says("Refused.")
    assert (user(suspended), suspended.answer(again)) == ("customer", ("answered", "Refused."))


def test_settings_of_a_continue_replace_the_overrides_that_it_takes_up_but_lift_no_rule(idle):
    idle.send("Refund me", overrides=CUSTOMER | DENY)
    idle.model_fails()
    idle.send({"action": "continue"}, type="control", settings=STAFF | {"approvals": None})
    assert (user(idle), idle.last_request.settings.approvals) == ("staff", DENY["approvals"])


def test_one_inputs_denial_does_not_refuse_anothers_held_call(idle):
    idle.send("Refund me", overrides=ASK)
    (held,) = idle.model_calls("refund")
    idle.send("Only talk", overrides=DENY)
    idle.control("approve", call_id=held)
    assert idle.step_loop.permissions(operate_of(idle, held)).may_start


def test_queued_input_waits_for_a_suspended_one_and_a_stop_settles_all(suspended):
    queued = suspended.send("Afterwards", delivery="queue")
    suspended.model_says("Not yet.")
    assert not suspended.asking
    suspended.control("stop")
    assert [suspended.answer(one)[0] for one in ("customer", queued)] == ["stopped", "stopped"]
    assert suspended.status.state == "closed" and len(suspended.items("result")) == 1


def test_continue_keeps_the_overrides_of_the_input_that_failed(idle):
    idle.send("Refund me", overrides=CUSTOMER | DENY)
    idle.model_fails()
    idle.control("settings", settings={"effort": "low"})
    idle.control("continue")
    assert (user(idle), idle.last_request.settings.approvals) == ("customer", DENY["approvals"])


def test_crash_report_after_an_answer_does_not_run_as_the_last_user(idle):
    idle.send("Hello", overrides=STAFF)
    idle.model_says("Hello.")
    idle.send({"reason": "out of memory"}, type="crash")
    assert user(idle) is None


# The sandbox


def sandboxed(session, sandbox):
    session.workspace_info = WorkspaceInfo(host="host-1", workspace="/workspace", sandbox=sandbox)
    session.resume()


@pytest.mark.parametrize(("later", "lift"), [(None, {"sandbox": False}), ("online", {"sandbox_network": True})])
@pytest.mark.parametrize("copy", ["itself", "fork in place", "fork beside"])
def test_sandbox_follows_the_session_even_to_a_point_before_it_until_it_is_lifted(idle, copy, later, lift):
    point = idle.state.seq
    sandboxed(idle, "offline")
    idle.send("In the sandbox")
    idle.model_says("Done.")
    session = idle.fork_beside(point) if copy == "fork beside" else idle
    if copy == "fork in place":
        session.control("fork", at=point)
    sandboxed(session, later)
    for fields, expected in [({}, "offline"), ({"overrides": lift}, "offline"), ({"settings": lift}, later)]:
        session.send("Outside", **fields)
        assert restrictions.isolation(restrictions.of(session.last_request.settings)) == expected
        session.model_says("Done.")


def test_result_that_was_kept_from_anothers_turn_comes_when_the_time_budget_ends_that_turn():
    session = Simulation(max_seconds=30, approvals={"Bash": "ask"})
    session.send("Deploy", overrides={"context": "ann"})
    (held,) = session.model_calls("deploy")
    session.advance(seconds=31)
    session.send("Hello", overrides={"context": "bob"})
    session.advance(seconds=2)
    session.control("deny", call_id=held)
    assert session.asking and held in session.state.calls.open
    session.advance(seconds=30)
    assert [item.call_id for item in session.log if item.kind == "result"] == [held]
