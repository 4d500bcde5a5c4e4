"""Where each try at an operation goes, and when it is given up."""

import pytest

from dawam import tool
from dawam.session.calls.dispatch import FIRST_WAIT, MAX_ERRORS, MAX_TRIES, SHORT_WAIT, Dispatch, Locate, Try
from dawam.session.calls.operations import Outcome
from dawam.session.commands import HostAway, HostStatus, Operate
from support.simulation import BUILT_IN, Simulation, call, working

LOST = Outcome(state="lost", error="from the host")
HOME = HostStatus(answered_by="home")
PRESENT = HostStatus(answered_by="other", unseen=2)
GONE = HostStatus(answered_by="other", unseen=3600, is_away=True)


def away(seconds):
    return HostStatus(answered_by="other", unseen=seconds, is_away=True)


def direct(timeout):
    return Try(direct=True, timeout=timeout)


def dispatching(*, cancel=False, fresh=True, remote=True, moves=0, can_move=False):
    dispatch = Dispatch("home", 60, cancel=cancel, fresh=fresh, remote=remote, moves=moves, can_move=can_move)
    dispatch.first()
    return dispatch


@pytest.mark.parametrize("report", ["not_taken", "handed_over", "worker_died", "worker_too_old"])
def test_only_the_first_try_goes_to_the_sessions_own_queue(report):
    dispatch = Dispatch("home", 60, cancel=False, fresh=True, remote=False, moves=0, can_move=False)
    assert dispatch.first() == Try(direct=False, timeout=60)
    assert getattr(dispatch, report)() == direct(FIRST_WAIT)


def test_host_is_waited_for_as_long_as_no_other_answers():
    dispatch = dispatching()
    for _ in range(10):
        assert (dispatch.not_taken(), dispatch.located(HOME)) == (Locate(), direct(60))


def test_wait_for_a_host_is_counted_from_when_it_was_last_seen():
    dispatch = dispatching(remote=False)
    assert dispatch.reached_another_host(away(45)) == direct(15)
    assert (dispatch.not_taken(), dispatch.located(away(60))) == (Locate(), direct(SHORT_WAIT))
    assert dispatch.not_taken() == HostAway("other", may_have_started=False)


def test_host_that_seems_present_but_takes_nothing_is_given_up_too():
    dispatch, timeouts = dispatching(), [FIRST_WAIT]
    while dispatch.not_taken() == Locate():
        timeouts.append(dispatch.located(PRESENT).timeout)
    assert timeouts == [1, 58, 1, SHORT_WAIT]


@pytest.mark.parametrize(("fresh", "was_taken", "may_have_started"), [(1, 0, False), (1, 1, True), (0, 0, True)])
def test_host_that_is_long_gone_gets_one_last_try(fresh, was_taken, may_have_started):
    dispatch = dispatching(fresh=fresh)
    if was_taken:
        dispatch.handed_over()
    assert (dispatch.not_taken(), dispatch.located(GONE)) == (Locate(), direct(SHORT_WAIT))
    assert dispatch.not_taken() == HostAway("other", may_have_started)


def test_host_that_takes_its_last_try_is_waited_for_again():
    dispatch = dispatching()
    dispatch.not_taken()
    dispatch.located(GONE)
    assert (dispatch.handed_over(), dispatch.not_taken()) == (direct(FIRST_WAIT), Locate())


def test_operation_with_a_claim_in_the_store_leaves_a_host_that_is_away_at_once():
    assert dispatching(remote=False, can_move=True).reached_another_host(away(0)) == HostAway("other", False)


def test_operation_with_a_claim_in_the_store_prefers_a_host_that_is_present():
    dispatch = dispatching(remote=False, can_move=True)
    assert (dispatch.reached_another_host(PRESENT), dispatch.not_taken()) == (direct(5), HostAway("other", False))


def test_operation_with_a_claim_in_the_store_does_not_wait_for_a_host_that_died_under_it():
    dispatch = dispatching(can_move=True)
    assert (dispatch.worker_died(), dispatch.not_taken()) == (direct(FIRST_WAIT), Locate())
    assert dispatch.located(PRESENT) == HostAway("other", may_have_started=True)


def test_host_that_is_too_old_uses_up_no_try_and_is_waited_for_whatever_its_record_says():
    dispatch = dispatching()
    for _ in range(2 * MAX_ERRORS):
        assert dispatch.worker_too_old() == Locate(direct=True, timeout=SHORT_WAIT)
        assert (dispatch.not_taken(), dispatch.located(GONE)) == (Locate(), direct(55))
    assert (dispatch.not_taken(), dispatch.located(GONE)) == (Locate(), direct(SHORT_WAIT))
    assert dispatch.not_taken() == HostAway("other", may_have_started=False)


def test_operation_with_a_claim_in_the_store_leaves_a_host_that_is_too_old():
    dispatch = dispatching(can_move=True)
    assert (dispatch.worker_too_old(), dispatch.located(PRESENT)) == (
        Locate(was_missed=False),
        HostAway("other", False),
    )


def test_cancel_of_an_operation_with_a_claim_in_the_store_goes_to_another_host_if_one_answers():
    answered, alone = (dispatching(cancel=True, can_move=True) for _ in range(2))
    assert answered.not_taken() == alone.not_taken() == Locate(timeout=SHORT_WAIT)
    assert (answered.located(GONE).successor, alone.not_taken().successor) == ("other", "home")


def test_cancel_gets_two_short_tries():
    dispatch = dispatching(cancel=True, fresh=False)
    assert (dispatch.not_taken(), dispatch.not_taken()) == (
        Try(direct=True, timeout=SHORT_WAIT),
        HostAway("home", True),
    )


def test_operation_is_not_restarted_once_three_workers_have_died_under_it():
    dispatch = dispatching()
    assert [dispatch.worker_died().may_restart for _ in range(4)] == [True, True, False, False]
    assert "died each of the 3 times" in dispatch.ended(LOST).error


def test_command_that_outlives_many_workers_keeps_its_outcome():
    dispatch = dispatching()
    for _ in range(10):
        assert isinstance(dispatch.worker_died(), Try)
    assert dispatch.ended(Outcome(output="done")) == Outcome(output="done")


def test_handovers_are_no_deaths():
    dispatch = dispatching()
    assert all(dispatch.handed_over().may_restart for _ in range(10))
    assert dispatch.ended(LOST) == LOST


def test_manager_that_keeps_raising_is_tried_ever_more_slowly_and_then_given_up():
    dispatch = dispatching()
    *tries, last = (dispatch.manager_failed("no disk") for _ in range(MAX_ERRORS))
    assert ([one.delay for one in tries], last) == (
        [1, 2, 3, 4],
        Outcome(state="lost", error="Outcome unknown: no disk"),
    )


def test_operation_that_outlives_each_of_its_hosts_is_lost_after_three():
    session = working()
    (look,) = session.model_calls(call("ViewImage", path="a.png"))
    while session.running:
        session.end(look, HostAway(f"host-{session.state.seq}", may_have_started=True))
    assert session.starts[look] == MAX_TRIES and "Outcome unknown" in session.last_request.results[look]


def with_a_function(*others):
    session = Simulation()
    session.deploy(tool(lambda: "paid", name="pay").translator, *others)
    session.step_loop.tools.has_store_claims = True
    session.send("Go")
    return session


def sent_to(session):
    operations = [one.open_operation for one in session.step_loop.under_way.values() if isinstance(one, Operate)]
    return [(one.operation.claim, one.host) for one in operations]


def notes(session):
    return [item.cause for item in session.log if item.kind == "note"]


def test_function_moves_to_another_host_and_leaves_the_workspace_where_it_is():
    session = with_a_function(*BUILT_IN)
    home = session.state.host
    (pay,) = session.model_calls(call("pay"))
    session.end(pay, HostAway("other", may_have_started=True))
    assert sent_to(session) == [("store", "other")]
    session.end(pay, Outcome(output="paid"))
    pay, command = session.model_calls(call("pay"), "ls")
    assert (sent_to(session), notes(session)) == ([("store", "other"), ("host", home)], [])
    session.end(pay, Outcome(output="paid"))
    session.finish(command)
    session.model_calls(call("pay"))
    assert sent_to(session) == [("store", home)]


def test_cancelled_function_is_lost_only_if_no_other_host_answers():
    session = with_a_function()
    (pay,) = session.model_calls(call("pay"))
    session.control("cancel", call_id=pay)
    session.end(pay, HostAway("other", may_have_started=True))
    assert sent_to(session) == [("store", "other")]
    session.end(pay, HostAway("other", may_have_started=True))
    assert "Outcome unknown" in session.last_request.results[pay]


def test_model_is_told_once_that_its_workspace_is_another():
    session = working()
    calls = session.model_calls("ls", "pwd")
    session.workspace_info = session.workspace_info.model_copy(update={"host": "other"})
    for call_id in calls:
        session.end(call_id, HostAway("other", may_have_started=False))
    assert (sent_to(session), notes(session)) == ([("host", "other")] * 2, ["workspace"])
