"""The asynchronous loop: when a turn starts, and what it shows."""

import pytest

from dawam.session.commands import MAX_RUNNING_OPERATIONS, HostAway
from dawam.session.context.builder import build_context
from support.simulation import Simulation, call, working
from support.simulation_rules import RUNNING

DONE = "done\n[exit code 0]"


def test_new_session_is_idle_and_asks_nothing():
    session = Simulation()
    assert (session.status.state, session.requests, session.step_loop.due) == ("idle", [], None)


def test_reply_without_calls_answers_the_input(session):
    assert session.answer("task") == ("pending", "")
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")
    assert (session.status.state, session.step_loop.due) == ("idle", None)


def test_calls_start_at_once_and_their_results_share_a_turn(session):
    first, second = session.model_calls("ls", "pwd")
    assert session.running == [first, second]
    session.finish(second)
    assert not session.asking
    session.finish(first)
    assert session.last_request.results == {first: DONE, second: DONE}
    assert len(session.requests) == 2


def test_slow_call_holds_back_a_fast_result_for_one_second(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.advance(seconds=0.99)
    assert not session.asking
    session.advance(seconds=0.02)
    assert session.last_request.results == {slow: RUNNING, fast: DONE}


def test_no_request_is_made_only_to_show_placeholders(session):
    session.model_calls("sleep 600")
    session.advance(seconds=599)
    assert len(session.requests) == 1


def test_late_result_is_a_user_message_that_names_the_call(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.advance(seconds=2)
    session.model_says("Waiting.")
    session.finish(slow, "woke")
    assert session.last_request.results[slow] == RUNNING
    assert session.last_request.messages[-1].text == f"[Result of Bash call {slow}]\nwoke\n[exit code 0]"


def test_reply_without_calls_while_one_runs_is_sleep_and_no_answer(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.advance(seconds=2)
    session.model_says("Waiting.")
    session.advance(seconds=500)
    assert (session.asking, session.answer("task")[0]) == (False, "pending")
    session.finish(slow)
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")


def test_result_that_lands_during_a_turn_is_seen_before_the_answer(session):
    slow, fast = session.model_calls("sleep 2", "ls")
    session.finish(fast)
    session.advance(seconds=2)
    session.finish(slow, "failed", exit_code=1)
    assert len(session.requests) == 2
    session.model_says("Waiting.")
    assert session.answer("task")[0] == "pending"
    assert session.last_request.messages[-1].text.startswith(f"[Error from Bash call {slow}]")


def test_reply_with_calls_is_never_the_answer(session):
    session.model_says("All done.", call("Missing"))
    assert session.asking and session.answer("task")[0] == "pending"


def test_heartbeat_lists_what_runs_after_ten_quiet_minutes(session):
    (slow,) = session.model_calls("sleep 9999")
    session.advance(seconds=601)
    assert f"- {slow} Bash: sleep 9999 (10 minutes)" in session.last_request.messages[-1].text


def test_reminders_grow_seldom_so_that_an_hour_of_waiting_costs_one_and_a_day_five(session):
    session.model_calls("sleep 99999")
    minutes = []
    for minute in range(1, 24 * 60 + 1):
        session.advance(seconds=60)
        if session.asking:
            minutes.append(minute)
            session.model_says("Waiting.")
    assert minutes == [10, 70, 430, 790, 1150]


def test_heartbeats_count_toward_the_turn_limit():
    session = working(max_turns=2)
    session.model_calls("sleep 9999")
    session.advance(seconds=601)
    session.model_says("Waiting.")
    session.advance(seconds=9000)
    assert (session.answer("task")[0], len(session.requests)) == ("limit", 2)


def test_input_does_not_wait_for_running_calls_and_shares_the_answer(session):
    (slow,) = session.model_calls("sleep 600")
    session.advance(seconds=5)
    other = session.send("Also this")
    assert session.last_request.results == {slow: RUNNING}
    assert session.last_request.messages[-1].text == "Also this"
    session.model_says("Waiting.")
    session.finish(slow)
    session.model_says("Both done.")
    assert session.answer("task") == session.answer(other) == ("answered", "Both done.")


def test_input_during_a_turn_follows_its_reply_and_gets_its_own_answer(session):
    other = session.send("Also this")
    assert len(session.requests) == 1
    session.model_says("First.")
    assert [message.text for message in session.last_request.messages] == ["Do the task", "First.", "Also this"]
    session.model_says("Second.")
    assert (session.answer("task")[1], session.answer(other)[1]) == ("First.", "Second.")


def test_interrupting_input_replaces_the_request_and_leaves_calls_running(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.advance(seconds=2)
    session.send("No, this", delivery="interrupt")
    assert [item.cause for item in session.items("aborted")] == ["interrupt"]
    assert session.last_request.messages[-1].text == "No, this"
    assert session.running == [slow]


def test_queued_inputs_join_one_at_a_time_when_the_task_is_answered(session):
    second, third = session.send("Second", delivery="queue"), session.send("Third", delivery="queue")
    session.finish(*session.model_calls("ls"))
    assert session.last_request.user_texts == ["Do the task"]
    session.model_says("1")
    assert session.last_request.user_texts == ["Do the task", "Second"]
    session.model_says("2")
    session.model_says("3")
    assert [session.answer(one)[1] for one in ("task", second, third)] == ["1", "2", "3"]


def test_crash_report_is_shown_to_the_model(session):
    session.model_says("Done.")
    session.send({"reason": "out of memory"}, type="crash")
    assert session.last_request.messages[-1].text == "[The host reports a crash]\nout of memory"


def test_provider_failure_fails_the_input_and_the_next_takes_up_the_results(session):
    slow, fast = session.model_calls("sleep 5", "ls")
    session.finish(fast)
    session.advance(seconds=2)
    session.model_fails("no quota")
    session.finish(slow, "woke")
    assert (session.answer("task"), session.asking) == (("failed", "no quota"), False)
    session.send("Go on")
    assert "woke" in session.last_request.user_texts[-2]


def test_model_cancels_a_call_with_the_cancel_tool(session):
    (slow,) = session.model_calls("sleep 600")
    session.advance(seconds=601)
    cancel, wrong = session.model_calls(call("Cancel", call_id=slow), call("Cancel", call_id="nothing"))
    assert session.cancelling == [slow] and not session.running
    assert session.last_request.results[cancel].startswith(f"Cancelling {slow}")
    assert session.last_request.results[wrong] == "No call 'nothing' is running. These are: call00001."


def test_calls_get_our_own_ids_whatever_the_provider_gave(session):
    same = call("Bash", command="ls").model_copy(update={"id": "call_0"})
    session.finish(*session.model_calls(same))
    session.model_calls(same, same)
    assert session.starts == {"call00001": 1, "call00002": 1, "call00003": 1}


def test_operations_past_the_cap_wait_their_turn(session):
    first, *_, last = session.model_calls(*["true"] * (MAX_RUNNING_OPERATIONS + 1))
    assert last not in session.running
    session.finish(first)
    assert last in session.running


def test_lost_host_loses_a_command_and_moves_a_call_that_is_safe_to_retry(session):
    command, view = session.model_calls("echo x >> f", call("ViewImage", path="a.png"))
    session.end(command, HostAway("host-2", may_have_started=True))
    session.end(view, HostAway("host-2", may_have_started=True))
    session.advance(seconds=2)
    assert "Outcome unknown" in session.last_request.results[command]
    assert session.starts == {command: 1, view: 2}
    assert session.state.host == session.state.calls.open[view].operations[0].host == "host-2"


def test_command_that_never_reached_its_host_goes_to_the_next(session):
    (command,) = session.model_calls("ls")
    session.end(command, HostAway("host-2", may_have_started=False))
    assert session.running == [command] and not session.items("result")


def test_rollover_keeps_the_calls_the_timers_and_the_request(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.roll_over()
    session.advance(seconds=2)
    session.roll_over()
    assert session.last_request.results == {slow: RUNNING, fast: DONE}
    assert (session.asking, session.running, len(session.requests)) == (True, [slow], 2)


@pytest.mark.parametrize("count", [20, 200])
def test_many_results_that_trickle_in_take_one_turn(session, count):
    for call_id in session.model_calls(*["sleep 5"] * count):
        assert not session.asking
        session.advance(seconds=0.9)
        session.finish(call_id)
    assert len(session.requests) == 2


def test_slow_call_among_many_holds_the_other_results_back_only_for_a_while(session):
    slow, *quick = session.model_calls("sleep 600", *["make"] * 10)
    session.advance(seconds=10)
    for call_id in quick:
        session.finish(call_id)
    session.advance(seconds=1)
    assert [call_id for call_id, text in session.last_request.results.items() if "done" not in text] == [slow]


def test_later_call_does_not_wait_for_many_earlier_ones(session):
    first, *_ = session.model_calls(*["sleep 600"] * 20)
    session.advance(seconds=100)
    session.finish(first)
    session.advance(seconds=20)
    session.finish(*session.model_calls("ls"))
    assert session.asking


def test_input_does_not_wait_for_many_results(session):
    first, *_ = session.model_calls(*["make"] * 10)
    session.advance(seconds=100)
    session.finish(first)
    assert not session.asking
    session.send("How is it going?")
    assert session.asking


def test_request_is_made_from_the_items_that_it_is_given_whatever_was_read_before(session):
    session.model_says("First")
    session.send("Second")
    session.model_says("Noted")
    with session.at_once():
        session.send("Third")
    whole, previous = list(session.log), session.items("turn")[-2].seq
    build_context(whole[:previous])
    without_task = [item for item in whole if getattr(item, "id", None) != "task"]
    assert [one.text for one in build_context(without_task).messages] == ["First", "Second", "Noted", "Third"]
    assert build_context(whole) == session.last_request.context
