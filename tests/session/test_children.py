"""How a tree of sessions works. The first ten tests are the ways in which other agents' subagents have failed."""

import random

import pytest

from dawam.session.commands import Failure, MonitorChild
from dawam.session.context.messages import Usage
from dawam.session.inputs.interim import interim_answer
from dawam.session.settings.configuration import AgentDefinition
from dawam.session.subagents.protocol import child_id
from support.simulation import WORKSPACE_INFO, call
from support.tree import Tree, agent

DAY = 86400
ONE, TWO, THREE = "call00001", "call00002", "call00003"
GRANDCHILD = f"{ONE}/{ONE}"


def results(session):
    return {one.call_id: one.text for one in session.items("result")}


def with_grandchild(**options):
    tree = Tree(**options)
    tree.root.model_calls(agent())
    tree[ONE].model_calls(agent())
    return tree


def with_held_grandchild():
    tree = with_grandchild(approvals={"Bash": "ask"})
    tree[GRANDCHILD].model_calls("refund")
    (held,) = tree.settle().status.pending_approvals
    return tree, held


def test_fan_out_is_bounded_for_the_whole_tree():
    tree = Tree(max_agents=7, max_depth=5)
    tree.root.model_calls(*[agent()] * 3)
    for _ in range(2):
        for name in tree.open[1:]:
            if tree[name].asking:
                tree[name].model_calls(*[agent()] * 3)
    assert (len(tree.open), tree.root.status.agents) == (1 + 7, 7)
    assert "all 7 agents for this input (max_agents) are used" in results(tree[THREE])[ONE]


def test_nothing_starts_after_a_stop_and_the_root_closes_last():
    tree = with_grandchild(max_depth=5)
    tree[GRANDCHILD].model_calls(agent(), "sleep 600")
    tree.root.control("stop")
    assert tree.open == ["root", ONE, GRANDCHILD]
    tree[GRANDCHILD].confirm_cancels()
    assert (tree.open, len(tree.sessions)) == ([], 3)


def test_grandchilds_held_call_shows_at_the_root_and_is_approved_there():
    tree, held = with_held_grandchild()
    assert (held.call_id, held.session, held.preview) == (f"{GRANDCHILD}/{ONE}", f"root/{GRANDCHILD}", "refund")
    first, second = tree.root.control("approve", call_id=held.call_id), tree.root.control("deny", call_id=held.call_id)
    assert (tree[GRANDCHILD].running, tree.root.status.pending_approvals) == ([ONE], ())
    assert (tree.root.answer(first)[0], tree.root.answer(second)[0]) == ("answered", "rejected")


def test_child_of_a_read_only_parent_cannot_write_whatever_its_agent_names():
    writer = AgentDefinition(name="writer", description="", tools=("Bash", "ViewImage"))
    tree = Tree(agents=[writer], tools=["Agent", "ViewImage"])
    tree.root.model_calls(agent(agent="writer"))
    assert [one.name for one in tree[ONE].last_request.context.tools] == ["ViewImage"]
    tree[ONE].model_calls("rm x")
    assert not tree[ONE].running


def test_finished_children_close_and_take_nothing_from_the_next_input():
    tree = Tree(max_agents=1)
    for call_id in (ONE, TWO):
        tree.root.model_calls(agent())
        tree[call_id].model_says("Found it")
        assert (tree.open, tree.root.last_request.results[call_id]) == (["root"], "Found it")
        tree.root.model_says("Done")
        tree.root.send("Again")


def test_parent_pays_for_no_request_while_its_child_works():
    tree = Tree()
    tree.root.model_calls(agent())
    for _ in range(5):
        tree[ONE].finish(*tree[ONE].model_calls("ls"))
        tree.settle().advance(DAY)
    assert len(tree.root.requests) == 1
    assert tree.root.status.running_calls[0].detail == "5 turns, last Bash: ls"


def test_result_that_lands_in_a_turn_gets_a_turn_of_its_own():
    tree = Tree()
    tree.root.model_calls(agent())
    tree.settle().advance(1)
    tree.root.send("Any news?")
    tree[ONE].model_says("Found it")
    tree.settle().model_says("Not yet")
    assert tree.root.last_request.user_texts[-1].endswith("Found it")


def test_resumed_parent_waits_for_no_child_that_was_stopped_with_it():
    tree = with_grandchild()
    tree.settle().control("stop")
    assert tree.open == []
    tree.root.control("continue")
    assert "The agent was cancelled" in tree.root.last_request.results[ONE]


def test_failure_of_one_child_leaves_its_siblings_alone_and_no_call_of_its_own_open():
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent(), agent())
    tree[ONE].model_calls("refund", call("Sleep", seconds=0))
    tree[ONE].advance(1)
    tree[ONE].model_fails("the key is wrong")
    assert (tree.open, tree.root.status.pending_approvals, tree[TWO].asking) == (["root", TWO], (), True)
    assert "The agent gave no answer (failed): the key is wrong" in results(tree.root)[ONE]


def test_call_of_an_unreadable_child_ends_with_the_cause_though_the_childs_stop_is_reported_first():
    tree = Tree()
    tree.root.model_calls(agent())
    ((key, monitor),) = tree.settle()._of(MonitorChild).items()
    tree.root.step_loop.unreadable_children.add(monitor.operation)
    tree[ONE].control("stop")
    assert (tree.open, results(tree.root)) == (["root"], {})
    tree.root._end(key, Failure(message="the log is damaged"))
    assert "the log is damaged" in results(tree.root)[ONE]


def test_approval_for_one_child_reruns_no_sibling():
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent(), agent(), agent())
    tree[ONE].model_says("Done")
    tree[TWO].model_calls("a")
    tree[THREE].model_calls("b")
    tree.settle().roll_over()
    tree.root.control("approve", call_id=f"{TWO}/{ONE}")
    assert [(len(tree[one].requests), tree[one].running) for one in (ONE, TWO, THREE)] == [(1, []), (1, [ONE]), (1, [])]


@pytest.mark.parametrize(
    "control", [("stop", {}), ("interrupt", {}), ("cancel", {"call_id": ONE}), ("fork", {"at": 3})]
)
def test_held_call_of_a_descendant_cannot_be_approved_once_the_root_has_cancelled(control):
    tree, held = with_held_grandchild()
    sent = tree.root.control(control[0], **control[1])
    assert tree.root.status.pending_approvals == ()
    late = tree.root.control("approve", call_id=held.call_id)
    assert (tree.open[1:], tree[GRANDCHILD].starts) == ([], {})
    tree.root._run()
    assert (tree.root.answer(sent)[0], tree.root.answer(late)[0]) == ("answered", "rejected")


def test_descendants_question_is_answered_at_the_root_which_can_give_an_interim_reply_meanwhile():
    tree = with_grandchild()
    tree.settle().advance(1)
    sent = tree.root.send("Any news?", interim=True)
    tree.root.model_says("They are at work")
    assert interim_answer(tree.root.state, sent) is None
    tree[GRANDCHILD].model_calls(call("AskUser", question="Which?"))
    assert "AskUser (question)" in tree.settle().last_request.user_texts[-1]
    tree.root.model_says("They have a question")
    assert interim_answer(tree.root.state, sent).text == "They have a question"
    question = tree.root.status.running_calls[-1]
    assert (question.waits_for, question.detail) == ("question", "Which?")
    tree.root.control("result", call_id=question.call_id, text="That one")
    assert tree[GRANDCHILD].last_request.results == {ONE: "That one"}


def test_nobody_but_the_child_can_give_an_agent_call_its_result():
    tree = with_grandchild()
    assert "does not wait for a result" in tree.root.answer(tree.root.control("result", call_id=ONE, text="x"))[1]


def test_call_past_the_depth_or_for_an_unknown_agent_gets_a_clear_error():
    tree = with_grandchild(agents=[AgentDefinition(name="billing", description="Refunds")])
    tree[GRANDCHILD].model_calls(agent(), agent(agent="nobody"))
    assert "only 2 deep (max_depth)" in results(tree[GRANDCHILD])[ONE]
    assert "pick from: billing" in results(tree[GRANDCHILD])[TWO]


def test_root_sums_its_tree_and_stops_it_when_the_budget_is_spent():
    tree, spend = Tree(max_tokens=1000), {"usage": Usage(input_tokens=300), "cost": 0.25}
    tree.root.model_calls(agent(), **spend)
    assert tree[ONE].last_request.settings.max_tokens == 700
    tree[ONE].model_calls(agent(), **spend)
    (listing,) = tree[GRANDCHILD].model_calls("ls", **spend)
    usage = tree.settle().status.usage
    assert (usage.input_tokens, usage.cost, usage.turns) == (900, 0.75, 3)
    tree[GRANDCHILD].finish(listing)
    tree[GRANDCHILD].model_calls(call("Sleep", seconds=9), **spend)
    assert (tree.open, tree.root.answer("task")[0]) == (["root"], "limit")
    assert "used 1200 tokens of its 1000" in results(tree.root)[ONE]


def test_spent_budget_is_the_answer_only_once_every_child_has_stopped():
    tree = Tree(max_tokens=1000)
    tree.root.model_calls(agent(), agent(), usage=Usage(input_tokens=1))
    tree[ONE].model_calls("sleep 600", usage=Usage(input_tokens=600))
    tree[TWO].model_calls(call("Sleep", seconds=9), usage=Usage(input_tokens=600))
    tree.settle().advance(1)
    assert (tree.open, tree.root.answer("task")[0], tree.root.step_loop.due) == (["root", ONE], "pending", None)
    tree[ONE].confirm_cancels()
    assert (tree.open, tree.root.answer("task")[0]) == (["root"], "limit")


def test_child_has_the_settings_of_the_input_that_made_the_call_however_late_it_is_approved():
    tree = Tree(approvals={"Agent": "ask"}, system_prompt="Be brief")
    tree.root.model_says("Hello")
    tree.root.send("Refund", overrides={"context": "ann", "approvals": {"Bash": "deny"}, "output_schema": {}})
    tree.root.model_calls(agent("Check order 7"))
    tree.root.send("Hello", overrides={"context": "bob"})
    tree.root.control("approve", call_id=ONE)
    sent = tree[ONE].last_request
    assert (sent.settings.context, sent.settings.approvals["Bash"]) == ("ann", "deny")
    assert (sent.user_texts, sent.settings.output_schema) == (["Check order 7"], None)
    assert sent.context.system.startswith("Be brief")


@pytest.mark.parametrize(
    "patch",
    [
        {"approvals": None},
        {"tools": None},
        {"context": "bob"},
        {"workspace": "/"},
        {"max_depth": 9},
        {"sandbox": False},
    ],
)
def test_child_refuses_settings_that_loosen_what_it_inherited(patch, monkeypatch):
    monkeypatch.setattr("support.simulation.WORKSPACE_INFO", WORKSPACE_INFO.model_copy(update={"sandbox": "offline"}))
    tree = Tree(approvals={"Bash": "ask"}, tools=["Agent", "Bash"], context="ann", max_depth=1)
    tree.root.model_calls(agent())
    child = tree[ONE]
    for sent in (child.control("settings", settings=patch), child.send("Hi", settings=patch)):
        assert child.answer(sent)[0] == "rejected"
        assert "inherits this from its parent" in child.answer(sent)[1]


@pytest.mark.parametrize("at", [1, 5])
def test_fork_of_a_child_keeps_the_bounds_that_it_has_now_and_reports_to_nobody(at):
    tree = Tree()
    tree.root.model_calls(agent())
    tree.settle().control("settings", settings={"approvals": {"Bash": "deny"}})
    fork = tree[ONE].fork_beside(at)
    fork.control("settings", settings={"approvals": None})
    fork.send("Go on")
    assert (fork.last_request.settings.approvals, fork.outgoing) == ({"Bash": "deny"}, [])


def test_right_that_the_root_loses_is_lost_by_its_running_descendants():
    tree, _ = with_held_grandchild()
    tree.root.control("settings", settings={"approvals": {"Bash": "deny"}})
    assert "policy denies" in results(tree[GRANDCHILD])[ONE]


@pytest.mark.parametrize("is_on_an_input", [False, True])
def test_descendant_loses_a_right_as_soon_as_the_root_does_which_is_before_a_worker_has_checked_it(is_on_an_input):
    tree, held = with_held_grandchild()
    tree.root.slow_worker, tighter = True, {"approvals": {"Bash": "deny"}}
    with tree.root.at_once():
        tree.root.send("No more", settings=tighter) if is_on_an_input else tree.root.control(
            "settings", settings=tighter
        )
        tree.root.control("approve", call_id=held.call_id)
    step_loop = tree[GRANDCHILD].step_loop
    assert [step_loop.permissions(one).may_start for one in step_loop.under_way.values()] == [False]


def test_settings_that_the_root_rejects_cost_a_descendant_neither_a_right_nor_an_approval():
    tree, held = with_held_grandchild()
    tree.root.slow_worker = True
    tree.root.send("No more", settings={"approvals": {"Bash": "deny"}, "tools": ["Agent", "Bsh"]})
    tree.settle().worker_answers()
    tree.settle().control("approve", call_id=held.call_id)
    step_loop = tree[GRANDCHILD].step_loop
    assert [step_loop.permissions(one).may_start for one in step_loop.under_way.values()] == [True]


def test_agents_count_for_the_input_that_led_to_them_whatever_inputs_come_between():
    tree = Tree(max_agents=1)
    tree.root.model_calls(agent())
    tree[ONE].model_calls(call("AskUser", question="Which?"))
    tree.settle().advance(1)
    tree.root.send("Hello", overrides={"context": "bob"})
    tree.root.model_calls(agent())
    tree[TWO].model_says("Hi")
    tree.settle().model_says("Hi")
    tree.root.send("Any news?", overrides={"context": "bob"})
    tree.root.model_says("No")
    tree.root.control("result", call_id=f"{ONE}/{ONE}", text="That one")
    tree[ONE].model_calls(agent())
    assert "all 1 agents" in results(tree[ONE])[TWO]
    tree[ONE].model_says("Done")
    tree.settle().model_calls(agent())
    assert ("all 1 agents" in results(tree.root)[THREE], tree.root.status.agents) == (True, 2)


def test_agent_call_behind_more_held_calls_than_a_bulletin_lists_still_starts(monkeypatch):
    monkeypatch.setattr("dawam.session.subagents.messages._MOST_LISTED", 2)
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent())
    tree[ONE].model_calls("a", "b", agent())
    assert f"{ONE}/{THREE}" in tree.open


def test_descendants_move_with_their_root():
    tree = with_grandchild()
    tree.settle().control("move", task_queue="other")
    assert tree[GRANDCHILD].state.task_queue == "other"


def test_child_that_finds_its_parent_gone_stops_with_its_own_children():
    tree = with_grandchild()
    tree.settle()
    del tree.sessions["root"]
    tree[GRANDCHILD].model_calls(call("AskUser", question="Which?"))
    assert tree.open == []


@pytest.mark.parametrize(("wish", "model"), [("small", "test:small-2"), ("huge", "test:first")])
def test_agent_file_picks_only_among_the_models_that_the_worker_allows(wish, model):
    defined = AgentDefinition(name="a", description="", model=wish, file="a.md", without=("bash",), max_turns=999)
    tree = Tree(agents=[defined], agent_models=["test:small-2"])
    tree.root.model_calls(agent(agent="a"))
    settings = tree[ONE].last_request.settings
    assert (settings.model, "Bash" in settings.tools, settings.max_turns) == (model, False, 200)


def test_long_id_is_shortened_and_stays_its_own():
    ids = {child_id("é" * 99 + end, ONE) for end in "ab"}
    assert [len(one.encode()) <= 200 and one.endswith(f"/{ONE}") for one in ids] == [True, True]


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(one, marks=pytest.mark.slow) for one in range(12, 40))])
def test_random_tree_keeps_its_bounds_and_always_comes_to_an_end(seed):
    chance, tree = random.Random(seed), Tree(max_agents=6, max_depth=3, approvals={"Bash": "ask"})
    calls = [agent(), agent(), "ls", call("AskUser", question="?"), call("Sleep", seconds=2)]
    for _ in range(150):
        session = chance.choice([one for one in tree.sessions.values() if not one.state.closed])
        status = tree.root.status
        listed = [*status.running_calls, *status.pending_approvals]
        match chance.randrange(12):
            case 0 | 1 if session.asking:
                session.model_calls(*chance.sample(calls, 2), usage=Usage(input_tokens=1))
            case 2 if session.asking and session is not tree.root:
                session.model_fails() if chance.random() < 0.3 else session.model_says("Done")
            case 3 if listed:
                control = chance.choice(
                    [{"action": "approve"}, {"action": "result", "text": "x"}, {"action": "cancel"}]
                )
                tree.root.control(**control, call_id=chance.choice(listed).call_id)
            case 4:
                session.roll_over()
            case 5:
                session.advance(1)
                session.confirm_cancels()
            case _:
                tree.carry_one(chance.choice)
    tree.root.control("stop")
    for _ in range(5):
        tree.settle()
        for session in tree.sessions.values():
            session.confirm_cancels()
    sessions = tree.sessions.values()
    spent = sum(one.usage.input_tokens for session in sessions for one in session.items("response") if one.usage)
    assert (tree.open, tree.root.status.usage.input_tokens) == ([], spent)
    assert len(sessions) <= 7
    assert all(answer.state != "pending" for session in sessions for answer in session.state.inputs.answers.values())
    assert all(len(session.items("result")) == session.state.calls.made for session in sessions)
