"""A tree keeps to its budget, and what it has spent is known."""

import random

import pytest

from dawam.session.commands import Ask, Failure
from dawam.session.context.messages import Usage
from dawam.session.summary import Summary, summary_key
from support.simulation import call, working
from support.tree import Tree, agent

COST, TOKENS = 0.09, 9000


def paid(share=1):
    tokens = int(TOKENS * share)
    return {"usage": Usage(input_tokens=tokens), "cost": COST * share, "tokens": tokens}


def asking(tree):
    return [one for one in tree.sessions.values() if one.asking]


def spend_all(tree, chance, *, nested=False, size=lambda state: 1):
    """Every agent works on for ever. Signals and responses come in any order. Returns the most requests at once."""
    most = 0
    while tree.root.answer("task")[0] == "pending":
        most = max(most, len(asking(tree)))
        if (chance.random() < 0.8 or not asking(tree)) and tree.carry_one(chance.choice):
            continue
        if not asking(tree):
            before = len(tree.root.log)
            tree.root.advance(seconds=61)
            assert len(tree.root.log) > before, "the tree is stuck"
            continue
        session = chance.choice(asking(tree))
        cost = paid(size(session.state))
        if (
            nested
            and session.state.tree.parent
            and session.state.tree.parent.depth == 1
            and session.state.turns.count == 1
        ):
            session.model_calls(agent(), agent(), **cost)
        else:
            session.finish(*session.model_calls(f"echo {session.state.turns.count}", **cost))
    return most


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("budget", "requests"), [({"max_cost": 3}, 3 / COST), ({"max_cost": 0.5}, 0.5 / COST), ({"max_tokens": 1e5}, 11.1)]
)
@pytest.mark.parametrize("nested", [False, True])
def test_tree_uses_its_budget_and_passes_it_by_two_requests_at_most(seed, budget, requests, nested):
    tree = Tree(**budget, max_agents=30)
    tree.root.model_calls(*[agent()] * (6 if nested else 20), **paid())
    spend_all(tree, random.Random(seed), nested=nested)
    assert (tree.root.answer("task")[0], tree.open) == ("limit", ["root"])
    assert requests <= sum(len(one.requests) for one in tree.sessions.values()) <= requests + 2


def test_requests_that_differ_in_size_pass_it_by_no_more():
    tree = Tree(max_cost=5)
    tree.root.model_calls(*[agent()] * 20, **paid())
    chance = random.Random(1)
    assert spend_all(tree, chance, size=lambda state: chance.uniform(0.7, 1.3)) > 5
    assert 5 <= tree.root.status.usage.cost <= 5 + 2 * COST


def test_ample_budget_holds_no_agent_back_and_none_costs_no_messages():
    ample, without = Tree(max_cost=100), Tree()
    for tree in (ample, without):
        tree.root.model_calls(*[agent()] * 20, **paid())
        tree.settle()
        assert len(asking(tree)) == 20
    assert not without.root.items("reserved") and not without.root.items("bulletin")


def test_agents_of_unknown_size_start_few_at_a_time_until_three_have_had_a_response():
    tree = Tree(max_tokens=250_000)
    tree.root.model_calls(*[agent()] * 10, **paid(0.01))
    for _ in range(3):
        tree.settle()
        assert len(asking(tree)) == 2
        asking(tree)[0].model_calls("sleep 600", **paid(0.1))
    tree.settle()
    assert len(asking(tree)) == 7


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "is_cheap",
    [lambda state: state.turns.count == 1, lambda state: state.tree.parent.call_id == "call00001"],
    ids=["turn", "agent"],
)
def test_cheap_requests_do_not_let_expensive_ones_through(seed, is_cheap):
    tree, dear = Tree(max_tokens=600_000, context_window=10**6), 10
    tree.root.model_calls(*[agent()] * 20, **paid(0.1))
    spend_all(tree, random.Random(seed), size=lambda state: dear if state.tree.parent and not is_cheap(state) else 0.1)
    assert 600_000 <= tree.root.state.budget.spent.tokens <= 600_000 + 2 * dear * TOKENS
    assert sum(len(one.items("aborted")) for one in tree.sessions.values()) <= 1


def test_budget_that_comes_while_agents_work_holds_for_them():
    tree = Tree()
    tree.root.model_calls(*[agent()] * 5, **paid())
    tree.settle().control("settings", settings={"max_cost": 1})
    tree.settle()
    spend_all(tree, random.Random(1))
    assert 1 <= sum(len(one.requests) for one in tree.sessions.values()) * COST <= 1 + 2 * COST


def test_reservations_outlast_rollovers():
    tree = Tree(max_cost=0.3)
    tree.root.model_calls(agent(), agent(), agent(), **paid())
    tree.settle()
    for session in list(tree.sessions.values()):
        session.roll_over()
    tree.settle()
    assert len(asking(tree)) == 1
    spend_all(tree, random.Random(1))
    assert sum(len(one.requests) for one in tree.sessions.values()) == 4


def test_interrupted_requests_count_until_the_budget_is_spent():
    session = working(max_cost=0.4)
    session.model_says("Done", **paid())
    while session.answer(sent := session.send("Again"))[0] != "limit":
        assert session.answer(sent)[0] == "pending" and len(session.requests) < 10
        session.control("interrupt")
    assert (len(session.requests), round(session.status.usage.cost, 2)) == (5, 0.45)


def test_request_of_a_terminated_run_counts_when_it_is_sent_again():
    session = working()
    session.finish(*session.model_calls("ls", **paid()))
    session.resume()
    assert session.status.usage.cost == pytest.approx(2 * COST)


def test_request_of_a_terminated_run_is_sent_again_only_while_the_budget_lasts():
    session = working(max_cost=0.4)
    session.finish(*session.model_calls("ls", **paid()))
    for _ in range(4):
        assert session.asking
        session.resume()
    assert (session.asking, session.answer("task")[0]) == (False, "limit")
    assert session.status.usage.cost == pytest.approx(5 * COST)


def test_no_summary_is_paid_for_once_the_budget_is_spent():
    session = working(max_cost=COST / 2)
    session.model_says("Done", **paid())
    state, text = session.answer(session.control("compact"))
    assert (state, "raise max_cost" in text, session.asking, session.status.state) == ("failed", True, False, "idle")


def test_turn_whose_attempts_break_off_is_tried_again_only_while_the_budget_lasts():
    broken = Failure(message="the stream ended", cut_off=2, down=True, may_retry=True)
    for budget, ending, turns in [(0.4, "limit", 2), (100, "failed", 4)]:
        session = working(max_cost=budget)
        session.finish(*session.model_calls("ls", **paid()))
        while session.asking:
            session._end(session._only(Ask), broken)
        assert (session.answer("task")[0], len(session.items("aborted"))) == (ending, turns)
        assert session.status.usage.cost == pytest.approx(COST * (1 + 2 * turns))


def test_published_cost_is_exact_at_rest_and_at_least_half_while_the_session_works():
    tree = Tree()
    session, published, last = tree.root, None, None
    for turn in range(40):
        calls = session.model_calls("ls" if turn < 39 else call("Sleep", seconds=9), **paid(0.1))
        if summary_key(session.state) != last:
            published, last = Summary.of("root", session.state).usage.cost, summary_key(session.state)
        assert published > session.status.usage.cost / 2
        if turn < 39:
            session.finish(*calls)
    assert published == session.status.usage.cost
