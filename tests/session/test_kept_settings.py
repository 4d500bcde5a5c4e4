"""The settings that a session has now and will have, across forks that are to keep them."""

import pytest

from support.simulation import working

DENY = {"approvals": {"Bash": "deny"}}


def answered(**settings):
    session = working()
    session.model_says("Done")
    session.send("More", settings=settings)
    session.model_says("Done")
    return session


@pytest.mark.parametrize("settings", [DENY, {"model": "test:second"}, {"max_turns": 900}, {"context": {"tenant": 7}}])
def test_forks_in_a_row_keep_the_latest_settings(settings):
    session = answered(**settings)
    for at in (session.items("answer")[0].seq, 3, 1):
        session.control("fork", at=at, keep_settings=True)
        assert session.state.settings.upcoming.model_dump(include=set(settings)) == settings
    session.send("Anew")
    assert session.last_request.settings.model_dump(include=set(settings)) == settings


def test_fork_keeps_what_a_queued_input_has_tightened_and_a_change_that_is_on_its_way():
    session = working()
    session.slow_worker = True
    session.send("Careful", settings=DENY, delivery="queue")
    session.control("settings", settings={"model": "test:second"})
    session.control("fork", at=1, keep_settings=True)
    while session.awaits_worker:
        session.worker_answers()
    session.slow_worker = False
    session.send("Anew")
    assert (session.last_request.settings.approvals, session.last_request.model) == (DENY["approvals"], "test:second")


def test_status_names_the_model_that_the_next_input_will_get():
    session = answered(model="test:second")
    session.control("fork", at=session.items("answer")[0].seq, keep_settings=True)
    assert session.status.model == "test:second"


def test_wrong_value_that_waits_is_passed_over_and_hides_no_right_one():
    session = answered(model="test:second")
    session.control("fork", at=3, settings={"model": "test:third", "max_turns": "many"})
    upcoming = session.state.settings.upcoming
    assert (upcoming.model, upcoming.max_turns) == ("test:third", 200)


def test_new_session_gets_the_restrictions_that_are_on_their_way_and_a_loosening_that_was_requested():
    settings = answered(max_cost=1, max_turns=5).state.settings.opened({"max_cost": 10, "max_turns": 50})
    settings = settings.with_change("change", {"max_turns": 20, "max_cost": 99}).with_input("queued", DENY)
    kept = settings.to_hand_over
    assert (kept["approvals"], kept["max_cost"], kept["max_turns"]) == (DENY["approvals"], 10, 20)
