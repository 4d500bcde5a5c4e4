"""Replies that are no answer: cut off, empty, refused, unreadable, or the same failing call again."""

import pytest

from dawam.session.turns.lifecycle import MAX_NUDGES
from dawam.session.turns.repeats import MOST_INVALID, MOST_REPEATS, TOLD_AT
from support.simulation import call, working


def test_reply_that_is_cut_off_goes_on_and_is_answered_whole(session):
    session.model_says("One, tw", stop="length")
    assert "cut off" in session.last_request.user_texts[-1]
    session.model_says("o, thr", stop="length")
    session.model_says("ee.")
    assert session.answer("task") == ("answered", "One, two, three.")
    second = session.send("More")
    session.model_says("Four.")
    assert session.answer(second) == ("answered", "Four.")


def test_reply_that_never_ends_is_said_to_be_incomplete(session):
    for _ in range(MAX_NUDGES + 1):
        session.model_says("and so on ", stop="length")
    state, why = session.answer("task")
    assert state == "failed" and "incomplete" in why and "max_output_tokens" in why


def test_half_a_reply_is_no_part_of_the_next_answer(session):
    session.model_says("One, tw", stop="length")
    session.control("interrupt")
    second = session.send("Something else")
    session.model_says("Fine.")
    assert session.answer(second) == ("answered", "Fine.")


def test_half_a_reply_and_then_nothing_is_no_answer(session):
    session.model_says("1. Back up. 2. Dro", stop="length")
    while session.asking:
        session.model_says("")
    assert session.answer("task")[0] == "failed"


def test_reply_to_a_new_input_is_not_glued_to_a_cut_off_word(session):
    session.send("And the capital of France?")
    session.model_says("Once upon a ti", stop="length")
    session.model_says("Paris.")
    assert session.answer("task") == ("answered", "Once upon a ti\n\nParis.")


def test_reply_that_the_provider_stopped_is_no_answer(session):
    session.model_says("Here is how you", stop="refusal")
    assert session.answer("task") == ("failed", "the model refused the request: Here is how you")


@pytest.mark.parametrize("empty", ["", " \n"])
def test_empty_reply_is_asked_for_again_and_fails_if_it_stays_empty(session, empty):
    session.finish(*session.model_calls("ls"))
    for _ in range(MAX_NUDGES):
        session.model_says(empty)
        assert "empty" in session.last_request.user_texts[-1]
    session.model_says(empty)
    state, why = session.answer("task")
    assert state == "failed" and "empty" in why


def test_empty_replies_far_apart_do_not_add_up(session):
    for _ in range(2 * MAX_NUDGES):
        session.model_says("")
        session.finish(*session.model_calls("ls"))
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")


def test_empty_reply_while_a_call_runs_is_sleep(session):
    session.finish(session.model_calls("sleep 60", "ls")[1])
    session.advance(seconds=2)
    session.model_says("")
    assert not session.asking and not session.items("note")


def test_call_that_the_provider_cannot_read_is_told_to_the_model_a_few_times(session):
    for _ in range(MAX_NUDGES):
        session.provider_refuses("Failed to call a function: <function=Bash", "call")
        assert "<function=Bash" in session.last_request.user_texts[-1]
    session.provider_refuses("Failed to call a function", "call")
    assert session.answer("task") == ("failed", "Failed to call a function")


def turns_until_settled(session, turn):
    for number in range(1, 50):
        turn(number)
        if session.answer("task")[0] != "pending":
            return number
    return None


@pytest.mark.parametrize(
    "invalid", [call("Bash", "{"), call("Nothing"), call("Bash", cmd="ls"), call("ViewImage", path="a")]
)
def test_same_invalid_call_is_pointed_out_and_soon_ends_the_input(invalid):
    session = working(approvals={"ViewImage": "deny"})
    assert turns_until_settled(session, lambda _: session.model_calls(invalid)) == MOST_REPEATS
    assert "repeating yourself" in session.requests[TOLD_AT].user_texts[-1]
    assert session.answer("task")[0] == "failed"
    session.send("Try something else")
    assert session.asking


def test_invalid_calls_that_differ_end_the_input_too(session):
    assert turns_until_settled(session, lambda number: session.model_calls(call(f"Tool{number}"))) == MOST_INVALID


def test_success_beside_the_invalid_call_does_not_excuse_it(session):
    def turn(number):
        session.finish(session.model_calls("date", call("Nothing"))[0], f"day {number}")

    assert turns_until_settled(session, turn) == MOST_REPEATS


def test_command_that_fails_at_once_in_the_same_way_is_a_repeat(session):
    assert turns_until_settled(session, lambda _: session.finish(*session.model_calls("make"), "no", 2)) == MOST_REPEATS


def test_failing_test_between_edits_is_no_repeat(session):
    def turn(number):
        session.finish(*session.model_calls(f"edit {number}"))
        session.finish(*session.model_calls("pytest"), "1 failed", 1)

    assert turns_until_settled(session, turn) is None and not session.items("note")


def test_slow_check_is_a_way_to_wait_and_no_repeat(session):
    def turn(_):
        (check,) = session.model_calls("sleep 30; curl -f localhost")
        session.advance(seconds=30)
        session.finish(check, "refused", 7)

    assert turns_until_settled(session, turn) is None


def test_many_failures_in_one_turn_count_once(session):
    session.model_calls(*[call("Nothing")] * 30)
    assert session.asking and not session.items("note")
