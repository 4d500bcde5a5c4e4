"""Where each try at an operation goes, and when it is given up."""

import pytest

from dawam.session.calls.dispatch import MAX_ERRORS, MAX_TRIES, SHORT_WAIT, Dispatch, Locate, Try
from dawam.session.calls.operations import Outcome
from dawam.session.commands import HostAway
from support.simulation import call, working

LOST = Outcome(state="lost", error="from the host")


def dispatching(*, cancel=False, fresh=True, remote=True, moves=0):
    dispatch = Dispatch("home", 60, cancel=cancel, fresh=fresh, remote=remote, moves=moves)
    dispatch.first()
    return dispatch


@pytest.mark.parametrize("report", ["reached_another_host", "not_taken", "handed_over", "worker_died"])
def test_only_the_first_try_goes_to_the_sessions_own_queue(report):
    dispatch = Dispatch("home", 60, cancel=False, fresh=True, remote=False, moves=0)
    assert dispatch.first() == Try(direct=False, timeout=60)
    assert getattr(dispatch, report)() == Try(direct=True, timeout=60)


def test_host_is_waited_for_as_long_as_no_other_answers():
    dispatch = dispatching()
    for _ in range(10):
        assert (dispatch.not_taken(), dispatch.located("home")) == (Locate(), Try(direct=True, timeout=60))


@pytest.mark.parametrize(("fresh", "was_taken", "may_have_started"), [(1, 0, False), (1, 1, True), (0, 0, True)])
def test_host_gets_one_last_try_once_another_answers(fresh, was_taken, may_have_started):
    dispatch = dispatching(fresh=fresh)
    if was_taken:
        dispatch.handed_over()
    assert (dispatch.not_taken(), dispatch.located("other")) == (Locate(), Try(direct=True, timeout=SHORT_WAIT))
    assert dispatch.not_taken() == HostAway("other", may_have_started)


def test_host_that_takes_its_last_try_is_waited_for_again():
    dispatch = dispatching()
    dispatch.not_taken()
    dispatch.located("other")
    assert (dispatch.handed_over(), dispatch.not_taken()) == (Try(direct=True, timeout=60), Locate())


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
