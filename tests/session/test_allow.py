"""A session's `allow`, and approving with `always`."""

import pytest

from support.simulation import Simulation, working
from support.tree import Tree, agent

ASK = {"approvals": {"Bash": "ask"}}
LS = ASK | {"allow": ["Bash(ls *)"]}


def held(session):
    return {one.call_id: one.always for one in session.status.pending_approvals}


def test_allowed_command_runs_and_another_is_held_with_the_rule_that_always_would_add():
    session = working(**LS)
    listing, making = session.model_calls("ls -l", "ls; make")
    assert (session.running, held(session)) == ([listing], {making: ("Bash(make)",)})


def test_denied_command_is_refused_with_the_pattern():
    session = working(approvals={"Bash(rm *)": "deny"})
    removing, listing = session.model_calls("ls && rm x", "ls")
    assert session.running == [listing]
    assert "`rm *`" in next(item.text for item in session.items("result") if item.call_id == removing)


def test_always_runs_the_call_and_those_like_it_now_and_later():
    session = working(**LS)
    first, alike, other = session.model_calls("git diff", "git diff HEAD", "make")
    approval = session.control("approve", call_id=first, always=True)
    assert (session.answer(approval)[0], session.running, [*held(session)]) == ("answered", [first, alike], [other])
    session.roll_over()
    session.send("More")
    session.advance(seconds=1)
    assert {*session.model_calls("git diff --stat", "ls")} < {*session.running}


def test_always_twice_in_a_row_keeps_both_rules():
    session = working(**LS)
    calls = session.model_calls("make", "date")
    with session.at_once():
        for call_id in calls:
            session.control("approve", call_id=call_id, always=True)
    assert session.state.configuration.settings.allow == ("Bash(ls *)", "Bash(make)", "Bash(date)")


@pytest.mark.parametrize(
    ("policy", "command", "fields"),
    [({"Bash": "ask"}, "make", {}), (None, "make > log", {}), (None, "make", {"arguments": {"command": "ls"}})],
    ids=["the host's rule", "no safe rule", "changed arguments"],
)
def test_always_that_cannot_hold_is_refused_and_the_call_stays_held(policy, command, fields):
    session = working(policy=policy, **ASK)
    (call_id,) = session.model_calls(command)
    state, text = session.answer(session.control("approve", call_id=call_id, always=True, **fields))
    assert (state, "still held" in text, [*held(session)]) == ("rejected", True, [call_id])
    assert session.state.configuration.settings.allow is None


def test_allow_that_comes_with_an_input_does_not_release_the_calls_of_an_earlier_one():
    session = working(**ASK)
    calls = session.model_calls("ls")
    session.send("And this", settings=LS)
    assert [*held(session)] == calls


def test_emptied_allow_holds_at_once():
    session = working(**LS)
    session.send("Later", delivery="queue", settings={"allow": None})
    assert session.model_calls("ls") == [*held(session)]


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        (ASK, {"allow": ["Bash"]}),
        (LS, {"allow": []}),
        ({"approvals": {"Bash(ls -R*)": "ask"}, "allow": ["Bash(ls *)"]}, ASK),
    ],
)
def test_overrides_only_tighten(settings, overrides):
    session = Simulation(**settings)
    session.send("Go", overrides=overrides)
    assert session.model_calls("ls -R") == [*held(session)]


def tree_with_child(**settings):
    tree = Tree(**settings)
    (child,) = tree.root.model_calls(agent())
    return tree, child


def test_child_inherits_allow_and_cannot_add_to_it():
    tree, child = tree_with_child(**LS)
    listing, making = tree[child].model_calls("ls", "make")
    assert (tree[child].running, held(tree.settle())) == ([listing], {f"{child}/{making}": None})
    refused = [
        tree[child].control("settings", settings={"allow": ["Bash"]}),
        tree[child].control("approve", call_id=making, always=True),
    ]
    assert [tree[child].answer(one)[0] for one in refused] == ["rejected", "rejected"]
    assert tree.root.answer(tree.root.control("approve", call_id=f"{child}/{making}", always=True))[0] == "rejected"


def test_child_of_a_parent_with_no_allow_gets_none():
    tree, child = tree_with_child(**ASK)
    assert tree[child].answer(tree[child].control("settings", settings=LS))[0] == "rejected"


def test_child_loses_what_its_parent_no_longer_allows():
    tree, child = tree_with_child(**LS)
    tree.settle().control("settings", settings={"allow": None})
    assert tree[child].model_calls("ls") == [*held(tree[child])]
