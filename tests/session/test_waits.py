"""Calls that wait for a result or a timer, interim replies, and `reply_to`."""

import json

import pytest

from dawam import tool
from dawam.session.calls.operations import Outcome, Wait
from dawam.session.inputs.interim import interim_answer
from dawam.session.signals import MAX_REPLY_BYTES
from dawam.translators.tools.in_workflow import AskUserTranslator, SleepTranslator
from support.simulation import Simulation, call, working
from support.simulation_rules import RUNNING

DAY = 86400
TO = {"workflow_id": "order-7", "signal": "answer"}
TOOLS = (tool(name="carrier")(lambda: None).translator, SleepTranslator(), AskUserTranslator())


@pytest.fixture
def session():
    return working(*TOOLS)


def defer(session, seconds=None):
    (call_id,) = session.model_calls(call("carrier"))
    session.end(call_id, Outcome(wait=Wait(on="result", what="the carrier", seconds=seconds)))
    return call_id


def interim(session, input_id):
    answer = interim_answer(session.state, input_id)
    return answer and answer.text


def replies(session):
    return [(signal.reply.id, signal.reply.state, signal.reply.text) for signal in session.outgoing]


def test_waiting_call_needs_no_activity_timer_or_turn_and_outlasts_a_rollover_and_a_deploy(session):
    call_id = defer(session)
    session.advance(30 * DAY)
    session.deploy()
    session.roll_over()
    assert (session.step_loop.under_way, session.step_loop.due, len(session.requests)) == ({}, None, 1)
    assert [(one.call_id, one.waits_for, one.detail) for one in session.status.running_calls] == [
        (call_id, "result", "the carrier")
    ]
    session.control("result", call_id=call_id, text="shipped")
    assert session.last_request.results == {call_id: "shipped"}


def test_timeout_is_an_error_to_the_model_and_a_late_result_says_that_it_is_late(session):
    call_id = defer(session, 2 * DAY)
    session.advance(DAY)
    session.roll_over()
    session.advance(DAY - 1)
    assert not session.asking
    session.advance(1)
    (result,) = session.items("result")
    assert (result.is_error, result.text) == (True, "Timed out: no result came within 172800 seconds.")
    state, why = session.answer(session.control("result", call_id=call_id, text="shipped"))
    assert (state, "has ended" in why, len(session.items("result"))) == ("rejected", True, 1)


def test_result_that_cannot_be_used_changes_nothing_and_says_why():
    session = working(*TOOLS, approvals={"Sleep": "ask"})
    command, held = session.model_calls("sleep 9", call("Sleep", seconds=1))
    for call_id, why in ((command, "does not wait"), (held, "awaits approval"), ("call00009", "there is no call")):
        state, text = session.answer(session.control("result", call_id=call_id, text="x"))
        assert (state, why in text) == ("rejected", True)
    for fields in ({}, {"text": "a", "error": "b"}):
        assert "either text or an error" in session.answer(session.control("result", call_id=command, **fields))[1]
    assert not session.items("result")


@pytest.mark.parametrize("outcome", [Outcome(wait=Wait(on="result")), Outcome(state="lost", error="unknown")])
def test_result_that_comes_just_before_the_wait_is_kept_and_a_second_is_refused(session, outcome):
    (call_id,) = session.model_calls(call("carrier"))
    assert session.answer(session.control("result", call_id=call_id, error="lost at sea"))[0] == "answered"
    assert session.answer(session.control("result", call_id=call_id, text="shipped"))[0] == "rejected"
    session.roll_over()
    session.end(call_id, outcome)
    assert [(one.text, one.is_error) for one in session.items("result")] == [("lost at sea", True)]


def test_sleep_is_a_timer_and_a_question_waits_for_its_answer(session):
    nap, question = session.model_calls(call("Sleep", seconds=DAY), call("AskUser", question="Which one?"))
    assert not session.running
    session.advance(DAY)
    assert session.last_request.results[nap] == "86400 seconds have passed."
    assert "waits for the user's answer" in session.last_request.results[question]
    session.model_says("I need to know which")
    session.control("result", call_id=question, text="The red")
    assert session.last_request.user_texts[-1].endswith("The red")


@pytest.mark.parametrize("action", ["stop", "interrupt", "cancel"])
@pytest.mark.parametrize("has_begun", [True, False])
def test_wait_is_cancelled_also_if_it_begins_after_the_cancel(session, action, has_begun):
    call_id = defer(session) if has_begun else session.model_calls(call("carrier"))[0]
    sent = session.control(action, **{"call_id": call_id} if action == "cancel" else {})
    if not has_begun:
        session.end(call_id, Outcome(wait=Wait(on="result")))
    assert (session.state.calls.open, session.answer(sent)[0]) == ({}, "answered")
    assert "Cancelled while it waited" in session.items("result")[0].text


def test_model_is_told_what_a_call_waits_for_and_what_it_was_told_is_never_edited():
    session = working(*TOOLS, approvals={"Bash": "ask"})
    held, slow = session.model_calls("rm x", call("carrier"))
    session.advance(1)
    session.send("Any news?")
    assert "waits for a person to approve it" in session.last_request.results[held]
    assert session.last_request.results[slow] == RUNNING
    session.model_says("Not yet")
    session.end(slow, Outcome(wait=Wait(on="result", what="the carrier", seconds=60)))
    session.control("approve", call_id=held)
    session.send("And now?")
    told = "\n".join(session.last_request.user_texts)
    assert f"{held} no longer waits" in told
    assert f"{slow} waits for the carrier, for 60 seconds at most" in told


def test_only_an_input_that_wants_an_interim_reply_pays_for_a_turn_when_its_call_is_held():
    session = Simulation(approvals={"Bash": "ask"})
    sent = session.send("Tidy up", interim=True)
    (held,) = session.model_calls("rm x")
    assert interim(session, sent) is None
    session.advance(1)
    session.model_says("I have asked for approval")
    assert (interim(session, sent), session.answer(sent)[0]) == ("I have asked for approval", "pending")
    session.advance(DAY)
    session.control("approve", call_id=held)
    assert interim(session, sent) is None
    session.finish(held)
    session.model_says("Tidied")
    assert (session.answer(sent), len(session.requests)) == (("answered", "Tidied"), 3)


def test_interim_reply_waits_for_calls_that_were_just_made_but_not_for_older_ones(session):
    old, _ = session.model_calls("sleep 600", call("AskUser", question="Which?"))
    session.advance(5)
    sent = session.send("Any news?", interim=True)
    (fresh,) = session.model_calls("date")
    session.advance(5)
    assert interim(session, sent) is None
    session.finish(fresh)
    session.model_says("None")
    assert (interim(session, sent), session.running) == ("None", [old])


def test_other_overrides_do_not_wait_for_a_waiting_call_and_each_input_keeps_its_own_interim_reply():
    session = Simulation(*TOOLS)
    first = session.send("Track it", interim=True, overrides={"context": "ann"})
    call_id = defer(session)
    session.advance(1)
    session.model_says("Ann, it is on its way")
    second = session.send("Hello", overrides={"context": "bob"})
    session.model_says("Hello Bob")
    assert (session.answer(second)[1], interim(session, first)) == ("Hello Bob", "Ann, it is on its way")
    session.control("result", call_id=call_id, text="shipped")
    assert session.last_request.settings.context == "ann"


def test_input_that_cannot_join_until_a_wait_is_over_still_gets_an_interim_answer(session):
    defer(session)
    assert interim(session, session.send("Later", delivery="queue", interim=True)) == ""


def test_reply_goes_once_when_the_input_is_settled_and_again_for_a_later_redelivery():
    session = Simulation()
    for _ in range(2):
        session.send("Hi", id="a", reply_to=TO)
        session.roll_over()
    assert replies(session) == []
    session.model_says("Hello")
    session.roll_over()
    assert replies(session) == [("a", "answered", "Hello")]
    session.control("stop")
    session.send("Hi", id="a", reply_to=TO)
    assert (replies(session), session.state.closed) == ([("a", "answered", "Hello")] * 2, "stop")


@pytest.mark.parametrize(("reply_to", "needs_a_run"), [(TO, True), (None, False)])
def test_redelivery_that_comes_as_a_session_closes_gets_another_run_if_it_wants_a_reply(session, reply_to, needs_a_run):
    session.control("stop")
    session.step_loop.pending_inputs.add(
        json.dumps({"id": "task", "type": "external-input", "payload": "Hi", "reply_to": reply_to})
    )
    assert session.step_loop.has_unread_inputs == needs_a_run


def test_redelivery_of_an_input_that_only_the_store_remembers_gets_its_answer(monkeypatch):
    monkeypatch.setattr("dawam.session.inputs.state.REMEMBERED_INPUTS", 1)
    session = Simulation()
    for name in "ab":
        session.send("Hi", id=name)
        session.model_says(f"Hello {name}")
    session.roll_over()
    session.send("Hi", id="a", reply_to=TO)
    assert replies(session) == [("a", "answered", "Hello a")]


def test_rejected_and_stopped_inputs_get_replies_and_a_malformed_twin_does_not_take_the_real_one(session):
    session.send("Hi", id="a", reply_to=TO)
    session.send(" ", id="a", reply_to=TO)
    session.send("Hi", id="b", reply_to=TO, settings={"tools": ["nothing"]})
    session.signal(json.dumps({"reply_to": TO}))
    session.control("stop")
    assert [reply[:2] for reply in replies(session)] == [
        ("a", "rejected"), ("b", "rejected"), (None, "rejected"), ("a", "stopped")
    ]  # fmt: skip


def test_long_answer_is_cut_and_says_so_and_a_missing_target_is_only_a_note(session):
    session.send("Hi", reply_to=TO)
    session.model_says("First")
    session.model_says("é" * MAX_REPLY_BYTES)
    (signal,) = session.outgoing
    assert (signal.reply.text, signal.reply.truncated) == ("é" * (MAX_REPLY_BYTES // 2), True)
    session.step_loop.undelivered.append((signal, "not found"))
    session._run()
    assert (session.items("reply")[-1].failure, len(session.outgoing), session.state.idle) == ("not found", 1, True)


def test_fork_does_not_answer_its_parents_callers(session):
    session.send("Hi", reply_to=TO)
    assert session.fork_beside(session.state.seq).outgoing == []
