"""What tells sessions apart in a list: the title, and whether the last task failed."""

import pytest

from dawam.session.summary import Summary, summary_key
from support.simulation import Simulation, working
from support.tree import Tree, agent


def summary(session):
    return Summary.of("s", session.state)


@pytest.mark.parametrize(
    ("prompt", "title"),
    [
        ("Hi,\n\n\tplease refund  order 7\n", "Hi, please refund order 7"),
        ("\n" * 1000 + "After blank lines", "After blank lines"),
        ("x" * 100_000, "x" * 79 + "…"),
        ("\x1b[2Jrun \u202etxt.exe", "[2Jrun txt.exe"),
        ("<b>👩\u200d🔧</b>", "<b>👩\u200d🔧</b>"),
    ],
    ids=["lines", "blank", "long", "controls", "markup"],
)
def test_title_is_the_start_of_the_prompt_in_one_line(prompt, title):
    session = Simulation()
    assert summary(session).title is None
    session.send(prompt)
    assert summary(session).title == title


def test_title_outlasts_later_prompts_a_rollover_and_a_resume(session):
    session.model_says("One.")
    session.roll_over()
    session.control("stop")
    session.resume()
    session.send("Second task")
    assert summary(session).title == "Do the task"


def test_text_that_a_hook_refused_is_no_title():
    session = Simulation(hooks=("on_input",))
    session.send("Something rude")
    session.send("Something kind")
    assert summary(session).title is None
    session.hooks_answer(refusal="be kind")
    before = summary_key(session.state)
    session.hooks_answer()
    assert summary(session).title == "Something kind"
    assert summary_key(session.state) != before


def test_fork_has_the_title_of_its_point(session):
    session.model_says("One.")
    end = session.state.seq
    assert summary(session.fork_beside(end)).title == "Do the task"
    session.control("fork", at=1, keep_settings=True)
    assert summary(session).title is None
    session.send("Other task")
    assert summary(session).title == "Other task"
    session.control("fork", at=end)
    assert summary(session).title == "Do the task"


def test_title_of_a_subagent_is_its_task():
    tree = Tree()
    tree.root.model_calls(agent("Look it up"))
    assert summary(tree["call00001"]).title == "Look it up"


def test_failure_shows_until_another_task_begins(session):
    session.model_fails()
    session.roll_over()
    assert (summary(session).state, summary(session).failure) == ("idle", "failed")
    session.control("settings", settings={"max_turns": 9})
    assert summary(session).failure == "failed"
    session.send("Again")
    assert summary(session).failure is None
    session.model_says("Done.")
    assert summary(session).failure is None


def test_limit_shows_in_a_closed_session_too():
    session = working(max_turns=1)
    session.finish(*session.model_calls("ls"))
    session.control("stop")
    assert (summary(session).state, summary(session).failure) == ("closed", "limit")


def test_fork_to_before_a_failed_task_leaves_no_failure(session):
    session.model_says("One.")
    end = session.state.seq
    session.send("Second task")
    session.model_fails()
    session.control("fork", at=end)
    assert summary(session).failure is None


def test_interrupt_is_no_failure(session):
    session.control("interrupt")
    assert summary(session).failure is None
