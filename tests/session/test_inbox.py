"""An id takes effect once, and a malformed input harms nothing."""

import json

import pytest

from dawam.session.inputs.state import REMEMBERED_INPUTS


def test_redelivered_input_makes_one_turn(session):
    session.send("Do the task", id="task")
    session.roll_over()
    session.send("Other text", id="task")
    session.model_says("Done.")
    session.send("Do the task", id="task")
    assert (len(session.requests), len(session.items("input"))) == (1, 1)
    assert session.answer("task") == ("answered", "Done.")


def test_duplicates_in_one_batch_make_one_message(session):
    with session.at_once():
        session.send("Twice", id="same")
        session.send("Twice", id="same")
    session.model_says("Done.")
    assert session.last_request.user_texts == ["Do the task", "Twice"]


def test_same_text_under_a_new_id_makes_another_turn(session):
    session.model_says("Done.")
    session.send("Do the task")
    assert session.last_request.user_texts == ["Do the task"] * 2


def test_controls_and_crash_reports_share_the_ids_of_inputs(session):
    session.control("stop", id="task")
    for _ in range(2):
        session.send({"reason": "out of memory"}, id="crash", type="crash")
        session.control("settings", id="change", settings={"max_turns": 5})
    assert session.asking
    assert (len(session.items("crash")), len(session.items("control"))) == (1, 1)


def test_redelivery_leaves_a_closed_session_closed(session):
    session.control("stop")
    length = len(session.log)
    session.send("Do the task", id="task")
    assert (session.status.state, len(session.log)) == ("closed", length)


def test_id_that_the_state_has_forgotten_is_still_dropped(session):
    session.model_says("Done.")
    for _ in range(REMEMBERED_INPUTS):
        session.control("interrupt")
    session.roll_over()
    assert len(session.state.inputs.answers) == REMEMBERED_INPUTS and not session.state.inputs.has_seen("task")
    session.send("Do the task", id="task")
    assert len(session.items("input")) == 1


def test_rollover_forgets_no_pending_input(session):
    with session.at_once():
        ids = [session.send(f"Number {number}") for number in range(1000)]
    session.roll_over()
    session.model_says("One.")
    assert session.last_request.user_texts[1:] == [f"Number {number}" for number in range(1000)]
    assert session.answer(ids[0])[0] == "pending"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "type"),
        ({"type": "letter", "payload": "Hi"}, "letter"),
        ({"type": "external-input"}, "payload"),
        ({"type": "external-input", "payload": " \n"}, "empty"),
        ({"type": "external-input", "payload": {"text": "Hi"}}, "payload"),
        ({"type": "external-input", "payload": "Hi", "delivery": "now"}, "delivery"),
        ({"type": "external-input", "payload": "Hi", "priority": 1}, "priority"),
        ({"type": "control", "payload": {"action": "halt"}}, "halt"),
        ({"type": "control", "payload": {"action": "approve"}}, "call_id"),
        ({"type": "control", "payload": {"action": "fork", "at": 0}}, "at"),
        ({"type": "control", "payload": {"action": "fork", "at": True}}, "at"),
        ({"type": "crash", "payload": "out of memory"}, "payload"),
        ({"type": "stored", "payload": "heads/other"}, "payload"),
    ],
)
def test_malformed_input_is_rejected_once_and_its_id_stays_free(session, fields, named):
    for _ in range(2):
        session.signal(json.dumps({"id": "bad", **fields}))
    state, reason = session.answer("bad")
    assert state == "rejected" and named in reason
    assert len(session.items("rejected")) == 1 and session.asking
    session.send("Mended", id="bad")
    assert session.answer("bad")[0] == "pending"


@pytest.mark.parametrize(
    "text",
    ["", "{", "null", "[]", '{"id": 7}', '{"id": NaN}', "[" * 100_000, "9" * 5000, json.dumps({"id": "x" * 257})],
    ids=lambda text: text[:12],
)
def test_signal_with_no_usable_id_is_recorded_as_rejected(session, text):
    session.signal(text)
    (rejected,) = session.items("rejected")
    assert rejected.id is None and 0 < len(rejected.reason) < 500
    assert session.asking


def test_nul_and_lone_surrogates_of_an_input_are_replaced(session):
    session.send("a\0b\ud83d 😀", delivery="interrupt")
    assert session.last_request.user_texts[-1] == "a\ufffdb\ufffd 😀"
