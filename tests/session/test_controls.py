"""Each control, but for forks, compaction and approvals, which have their own files."""

import pytest

from dawam.session.calls.operations import Outcome
from support.simulation import Simulation, call, working


def test_stop_ends_the_request_and_closes(session):
    session.control("stop")
    assert (session.asking, session.status.state, session.answer("task")[0]) == (False, "closed", "stopped")


def test_stop_closes_once_the_calls_have_ended_and_each_has_one_result(session):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast)
    session.control("stop")
    assert (session.status.state, session.cancelling, session.running) == ("stopping", [slow], [])
    session.confirm_cancels()
    assert session.status.state == "closed"
    session.send("Continue")
    assert session.last_request.results == {slow: "[cancelled]", fast: "done\n[exit code 0]"}


def test_input_behind_a_stop_waits_and_then_resumes_the_session(session):
    session.model_calls("sleep 600")
    with session.at_once():
        session.control("stop")
        session.send("Next")
    assert len(session.items("input")) == 1
    session.confirm_cancels()
    assert [item.kind for item in session.log[-5:]] == ["closed", "opened", "input", "settings", "turn"]


def test_stop_twice_and_the_next_turn_works(session):
    session.control("stop")
    session.control("stop")
    again = session.send("Again")
    session.model_says("Done.")
    assert session.answer(again) == ("answered", "Done.")


def test_stop_settles_queued_inputs_and_keeps_their_text(session):
    queued = session.send("Later", delivery="queue")
    session.control("stop")
    assert session.answer(queued)[0] == "stopped"
    session.control("continue")
    assert session.last_request.user_texts == ["Do the task", "Later"]


def test_stop_when_idle_lets_the_work_and_the_queue_finish(session):
    queued = session.send("Later", delivery="queue")
    session.control("stop-when-idle")
    session.finish(*session.model_calls("ls"))
    session.model_says("One.")
    assert session.status.state == "running"
    session.model_says("Two.")
    assert (session.answer(queued), session.state.closed) == (("answered", "Two."), "stop-when-idle")


def test_interrupt_cancels_the_calls_and_leaves_the_session_open(session):
    session.model_calls("sleep 600")
    session.control("interrupt")
    session.confirm_cancels()
    assert (session.status.state, session.answer("task")[0], len(session.requests)) == ("idle", "stopped", 1)


def test_cancel_ends_one_call_and_the_model_is_told(session):
    first, second = session.model_calls("sleep 600", "sleep 700")
    session.control("cancel", call_id=first)
    assert (session.cancelling, session.running) == ([first], [second])
    session.end(first, Outcome(state="cancelled", output={"text": "so far"}))
    session.advance(seconds=2)
    assert session.last_request.results[first] == "so far\n[cancelled]"


def test_call_that_ended_before_its_cancel_keeps_its_result(session):
    (only,) = session.model_calls("ls")
    with session.at_once():
        late = session.control("cancel", call_id=only)
        session.finish(only)
    assert session.answer(late) == ("rejected", f"no call '{only}' is running")
    assert session.last_request.results == {only: "done\n[exit code 0]"}


def test_continue_repeats_a_failed_request(session):
    session.model_fails()
    again = session.control("continue")
    assert session.requests[0].messages == session.requests[1].messages
    session.model_says("Done.")
    assert session.answer(again) == ("answered", "Done.")


def test_continue_with_nothing_left_to_do_gives_the_last_answer(session):
    session.model_says("Done.")
    assert session.answer(session.control("continue")) == ("answered", "Done.")
    assert len(session.requests) == 1


@pytest.mark.parametrize("action", ["continue", "compact"])
def test_control_that_needs_a_conversation_is_refused_without_one(action):
    session = Simulation()
    assert session.answer(session.control(action)) == (
        "rejected",
        "the session has no conversation yet. Send it a message first",
    )


def test_settings_apply_from_the_next_turn_and_null_restores_a_default(session):
    change = session.control("settings", settings={"model": "test:second", "system_prompt": "Be brief."})
    assert session.answer(change)[0] == "answered"
    session.finish(*session.model_calls("ls"))
    session.control("settings", settings={"model": None})
    session.finish(*session.model_calls("ls"))
    assert [sent.model for sent in session.requests] == ["test:first", "test:second", "test:first"]
    assert session.last_request.context.system.startswith("Be brief.")


def test_no_turn_starts_until_changed_settings_are_resolved(session):
    session.model_says("Done.")
    session.slow_worker = True
    session.control("settings", settings={"tools": []})
    session.send("Next")
    assert not session.asking
    session.worker_answers()
    assert session.last_request.context.tools == ()


@pytest.mark.parametrize("name", ["max_turns", "api_key", "base_url"])
def test_wrong_settings_are_refused_by_name_and_change_nothing(session, name):
    before = session.state.configuration
    state, reason = session.answer(session.control("settings", settings={"model": "test:second", name: "x"}))
    assert state == "rejected" and name in reason
    assert session.state.configuration == before and session.asking


def test_wrong_opening_settings_fail_each_input_until_they_are_mended():
    session = working(tools=["Bash"], max_turns=0)
    assert session.answer("task")[0] == session.answer(session.send("Again"))[0] == "failed"
    session.control("settings", settings={"max_turns": 5})
    session.control("continue")
    assert [tool.name for tool in session.last_request.context.tools] == ["Bash"]


def test_resume_with_wrong_settings_ends_the_request_that_it_found(session):
    session.resume(tools=[], max_turns=0)
    assert (session.answer("task")[0], session.asking, session.status.state) == ("failed", False, "idle")


def test_move_names_the_new_queue_and_resolves_the_settings_again(session):
    session.slow_worker = True
    session.control("move", task_queue="other")
    assert session.status.task_queue == "other" and session.awaits_worker


def test_reasoning_goes_back_only_to_the_model_that_made_it(session):
    session.finish(*session.model_calls("ls"))
    signed = session.last_request.replies[0].replay
    for model, expected in [("test:second", None), ("test:first", signed)]:
        session.control("settings", settings={"model": model})
        session.finish(*session.model_calls("ls"))
        assert session.last_request.replies[0].replay == expected
    assert signed and not session.last_request.replies[0].rebased


@pytest.mark.parametrize("change", [{"system_prompt": "Be brief."}, {"tools": ["Bash"]}, {"context_window": 2000}])
def test_reasoning_is_void_if_the_prompt_changed_during_its_turn(session, change):
    session.control("settings", settings=change)
    session.model_calls(call("Missing"))
    session.model_calls(call("Missing"))
    assert [reply.rebased for reply in session.last_request.replies] == [True, False]


def test_compact_is_answered_once_the_summary_is_in_the_log(session):
    session.finish(*session.model_calls("ls"))
    first = session.control("compact")
    session.model_says("Done.")
    second = session.control("compact")
    assert session.answer(first) == ("pending", "")
    session.model_summarizes()
    assert (session.answer(first)[0], session.answer(second)[0]) == ("answered", "pending")
    session.model_summarizes()
    assert (session.answer(second)[0], session.status.state) == ("answered", "idle")


def test_compact_outlives_an_input_that_cuts_in_but_not_an_interrupt(session):
    session.model_says("Done.")
    control = session.control("compact")
    session.send("Now", delivery="interrupt")
    assert session.compacting == "control"
    session.control("interrupt")
    assert (session.answer(control)[0], session.status.state) == ("stopped", "idle")


@pytest.mark.parametrize("action", [{"action": "cancel", "call_id": "call00001"}, {"action": "interrupt"}])
def test_cancelling_control_is_answered_once_the_call_has_ended(session, action):
    session.model_calls("sleep 600")
    control = session.control(**action)
    session.roll_over()
    assert session.answer(control)[0] == "pending"
    session.confirm_cancels()
    assert session.answer(control)[0] == "answered"


@pytest.mark.parametrize(
    "control",
    [
        {"action": "approve", "call_id": "call00009"},
        {"action": "cancel", "call_id": "call00009"},
        {"action": "fork", "at": 999},
        {"action": "settings", "settings": {"tools": ["Nothing"]}},
    ],
)
def test_refused_control_leaves_a_closed_session_closed(session, control):
    session.control("stop")
    sent = session.control(**control)
    assert (session.answer(sent)[0], session.status.state) == ("rejected", "closed")
    session.send("Hello again")
    session.control(**control)
    session.model_says("Hello.")
    assert session.status.state == "idle"


def test_run_start_is_small_however_long_the_answers_were(session):
    session.model_says("Short.")
    for number in range(30):
        session.send("Write", id=f"long-{number}")
        session.model_says("é" * 20_000, tokens=10)
    session.roll_over()
    assert len(session.state.to_json()) < 200_000
    assert session.answer("task") == ("answered", "Short.") and session.answer("long-29")[0] == "answered"
    before = len(session.log)
    session.send("Write", id="long-3")
    assert len(session.log) == before
