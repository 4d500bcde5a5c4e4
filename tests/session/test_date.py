"""The model knows today's date, however long ago its session began."""

from dawam.session.context.prompt import date_at
from support.simulation import WORKSPACE_INFO, Simulation

DAY = 86_400


def began_today():
    session = Simulation(unopened=True)
    session.workspace_info = WORKSPACE_INFO.model_copy(
        update={"host_description": "It began today.", "date": date_at(session.now)}
    )
    session.send("Hello")
    session.model_says("Hello")
    return session


def dates(session):
    return [text.rpartition("Today is ")[2] for text in session.last_request.user_texts if "Today is" in text]


def test_new_date_is_told_once_and_ahead_of_the_input_with_the_prompt_unchanged():
    session = began_today()
    session.send("The same day")
    assert dates(session) == []
    session.model_says("Yes")
    session.advance(DAY)
    for text in ("The next day", "Still that day"):
        session.send(text)
        assert (dates(session), session.last_request.user_texts[-1]) == ([f"{date_at(session.now)}."], text)
        session.model_says("Yes")
    assert len(session.items("settings")) == 1


def test_task_that_passes_midnight_is_told():
    session = began_today()
    session.send("Build")
    (build,) = session.model_calls("make")
    session.now += DAY
    session.finish(build)
    assert dates(session) == [f"{date_at(session.now)}."]


def test_date_is_told_again_when_a_fork_has_dropped_the_note():
    session = began_today()
    point = session.state.seq
    session.advance(DAY)
    session.send("The next day")
    session.control("fork", at=point)
    session.send("Once more")
    assert dates(session) == [f"{date_at(session.now)}."]
