"""Commands that outlive their call, and work that must end before later work starts."""

import pytest

from dawam.session.calls.operations import Outcome
from dawam.session.commands import HostAway
from dawam.session.log.draft import Draft
from dawam.session.log.importing import detach
from dawam.translators.tools.bash import BashInputTranslator, BashOutputTranslator
from dawam.translators.tools.files import EditTranslator
from support.simulation import call, working

LISTENING = Outcome(output={"text": "Listening\n", "state": "still running"}, runs_on=True)


@pytest.fixture
def session():
    return working(BashOutputTranslator(), BashInputTranslator())


def serve(session):
    (server,) = session.model_calls(call("Bash", command="serve", background=True))
    session.end(server, LISTENING)
    return server


def test_background_command_holds_back_no_answer_costs_no_turn_and_outlasts_a_rollover(session):
    server = serve(session)
    assert session.last_request.results == {server: "Listening\n[still running]"}
    session.model_says("It is up.")
    session.advance(86400)
    session.roll_over()
    assert (session.answer("task"), len(session.requests)) == (("answered", "It is up."), 2)
    assert (session.status.state, session.running) == ("idle", [server])
    assert [(one.preview, one.background) for one in session.status.running_calls] == [("serve", True)]


def test_exit_wakes_an_input_at_work_and_otherwise_waits_for_the_next(session):
    first, second = serve(session), serve(session)
    session.finish(first, "Crashed", 1)
    session.model_says("Both are up.")
    assert session.last_request.user_texts[-1] == f"[The background command {first} has ended]\nCrashed\n[exit code 1]"
    session.model_says("One is up.")
    session.finish(second, "Bye")
    assert (session.answer("task"), session.asking) == (("answered", "One is up."), False)
    session.send("And now?")
    assert [text.split("\n")[1:2] for text in session.last_request.user_texts[-2:]] == [["Bye"], []]


def test_interrupt_leaves_the_background_running_and_is_told_to_the_model(session):
    server = serve(session)
    (tests,) = session.model_calls("pytest")
    interrupt = session.control("interrupt")
    assert (session.cancelling, session.running) == ([tests], [server])
    session.confirm_cancels()
    assert (session.answer(interrupt)[0], session.asking) == ("answered", False)
    session.control("interrupt")
    session.send("Something else")
    (told,) = [text for text in session.last_request.user_texts if "interrupted" in text]
    assert server in told


@pytest.mark.parametrize("action", ["stop", "stop-when-idle"])
def test_session_closes_only_once_its_background_has_ended(session, action):
    server = serve(session)
    session.control(action)
    if action == "stop-when-idle":
        assert not session.cancelling
        session.model_says("It is up.")
    assert (session.cancelling, session.state.closed) == ([server], None)
    session.confirm_cancels()
    assert (session.state.closed, session.state.calls.background) == (action, {})


def test_model_and_user_can_cancel_it(session):
    first, second = serve(session), serve(session)
    session.model_calls(call("Cancel", call_id=first))
    control = session.control("cancel", call_id=second)
    assert (session.cancelling, session.answer(control)[0]) == ([first, second], "pending")
    session.confirm_cancels()
    assert ([one.call_id for one in session.items("exit")], session.answer(control)[0]) == ([first, second], "answered")


def test_first_output_that_crosses_a_cancel_does_not_save_the_command(session):
    (server,) = session.model_calls(call("Bash", command="serve", background=True))
    session.advance(2)
    session.send("Never mind")
    with session.at_once():
        session.model_calls(call("Cancel", call_id=server))
        session.end(server, LISTENING)
    assert (session.cancelling, session.items("background")) == ([server], [])


def test_fork_in_place_keeps_only_what_still_runs_of_what_its_point_knew(session):
    kept, ended = serve(session), serve(session)
    session.model_says("Up.")
    point = session.state.seq
    session.finish(ended)
    session.send("More")
    later = serve(session)
    session.control("fork", at=point)
    assert (session.cancelling, session.items("fork")) == ([later], [])
    session.confirm_cancels()
    session.send("Again")
    assert session.running == [kept]
    assert [ended in text for text in session.last_request.user_texts if "has ended" in text] == [True]


def test_fork_beside_and_import_leave_it_with_the_original_and_say_so(session):
    server = serve(session)
    session.model_says("Up.")
    fork, copy = session.fork_beside(session.state.seq), Draft(session.state, session.now)
    detach(copy, [], None)
    assert (fork.running, copy.state.calls.background, session.running) == ([], {}, [server])
    assert "forked from" in fork.items("exit")[0].text and "exported" in copy.items[0].text


def test_host_that_stays_away_ends_it_and_it_is_not_started_elsewhere(session):
    session.end(serve(session), HostAway("host-2", may_have_started=False))
    assert (session.running, "Outcome unknown" in session.items("exit")[0].text) == ([], True)


def test_look_at_what_does_not_run_names_what_does(session):
    server = serve(session)
    (look,) = session.model_calls(call("BashOutput", call_id="call00009"))
    assert f"These are running: {server}." in session.last_request.results[look]


@pytest.mark.parametrize("is_denied", [False, True])
def test_edits_of_one_file_keep_their_order_in_whatever_order_they_are_approved(is_denied):
    session = working(EditTranslator())
    session.control("settings", settings={"approvals": {"Edit": "ask"}})
    first, second, other = session.model_calls(*(call("Edit", path=path, old="a", new="b") for path in "xxy"))
    for call_id in (second, other):
        session.control("approve", call_id=call_id)
    assert session.running == [other]
    session.end(other, Outcome())
    session.control("deny" if is_denied else "approve", call_id=first)
    if not is_denied:
        assert session.running == [first]
        session.end(first, Outcome())
    assert session.running == [second]


def test_work_that_is_in_order_ends_before_later_work_starts_but_holds_up_no_cancel(session):
    server = serve(session)
    before, first, second, after = session.model_calls(
        "make", *(call("BashInput", call_id=server, text=text) for text in "ab"), "curl"
    )
    assert session.running == [server, before, first]
    session.end(first, Outcome())
    session.control("cancel", call_id=after)
    assert (session.running, session.cancelling) == ([server, before, second], [after])
