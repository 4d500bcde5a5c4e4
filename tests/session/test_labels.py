"""Labels are settings of the whole session, and are published with its state and held calls."""

import pytest
from pydantic import ValidationError

from dawam import Settings
from dawam.session.summary import Summary, summary_key
from support.simulation import call, working
from support.tree import Tree, agent

ACME = {"tenant": "acme"}


def labels(session):
    return session.state.configuration.session_settings.labels


def test_new_labels_replace_the_old_and_other_settings_leave_them():
    session = working(labels=ACME | {"topic": "refund"})
    session.control("settings", settings={"max_turns": 9})
    assert labels(session) == ACME | {"topic": "refund"}
    session.control("settings", settings={"labels": ACME})
    assert labels(session) == ACME


@pytest.mark.parametrize("value", [{"tenant": "other"}, None])
def test_labels_cannot_be_an_override(value):
    session = working(labels=ACME)
    session.send("Hello", id="a", overrides={"labels": value})
    assert (session.answer("a")[0], labels(session)) == ("rejected", ACME)
    assert "labels: they belong to the whole session" in session.answer("a")[1]


def test_descendants_inherit_labels():
    tree = Tree(labels=ACME)
    tree.root.model_calls(agent())
    tree["call00001"].model_calls(agent())
    assert labels(tree["call00001/call00001"]) == ACME


@pytest.mark.parametrize(
    "wrong",
    [
        {"": "a"},
        {"a": ""},
        {"a": 7},
        {"a": "b\n"},
        {"k" * 65: "a"},
        {"a": "v" * 257},
        dict.fromkeys("abcdefghijklmnopq", "a"),
    ],
)
def test_labels_past_their_limits_are_refused(wrong):
    with pytest.raises(ValidationError, match="labels"):
        Settings(labels=wrong)


def test_ordinary_turns_and_calls_leave_the_summary_key_as_it_was(session):
    session.finish(*session.model_calls("pwd", cost=0.3))
    before = summary_key(session.state)
    (listing,) = session.model_calls("ls", cost=0.1)
    assert summary_key(session.state) == before
    session.finish(listing)
    assert summary_key(session.state) == before
    session.model_says("Done")
    assert summary_key(session.state) != before


def test_summary_has_the_first_held_calls_and_questions_of_the_tree_in_short():
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent())
    tree["call00001"].model_calls(call("AskUser", question="?" * 4000), *(f"refund {n}" for n in range(30)))
    held = Summary.of("root", tree.settle().state).held
    assert [one.waits_for for one in held] == ["question"] + ["approval"] * 9
    assert (held[0].call_id, len(held[0].detail), held[1].arguments) == ("call00001/call00001", 300, None)
