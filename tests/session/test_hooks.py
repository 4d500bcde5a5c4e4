"""When a session waits for its hooks, and what it does with their decisions."""

import pytest

import dawam
from dawam.session.calls.operations import Outcome, Wait
from dawam.session.hooks.reviews import PATIENCE
from dawam.translators.tools.files import WriteTranslator
from dawam.translators.tools.in_workflow import AskUserTranslator
from support.simulation import BUILT_IN, Simulation, call, working
from support.tree import Tree, agent


@dawam.tool
def charge():
    """Charge a card."""


def logged(session):
    return "".join(item.to_json().decode() for item in session.log)


def subjects(session):
    return [one for group in session.asked_of_hooks.subjects.values() for one in group]


def asking(*translators, hooks, **settings):
    session = working(*translators, hooks=hooks, **settings)
    while session.asked_of_hooks:
        session.hooks_answer()
    return session


# Inputs


@pytest.mark.parametrize("fields", [{}, {"delivery": "queue"}, {"settings": {"max_turns": 3}}])
def test_refused_text_enters_neither_the_log_nor_a_later_request(fields):
    session = Simulation(hooks=("on_input",))
    rude = session.send("Something rude", **fields)
    session.send("Something kind")
    session.hooks_answer(refusal="be kind")
    session.hooks_answer()
    assert session.answer(rude) == ("rejected", "be kind")
    assert session.last_request.user_texts == ["Something kind"]
    assert "rude" not in logged(session)


def test_hook_gets_the_labels_and_context_that_come_with_the_first_input():
    session = Simulation(hooks=("on_input",), unopened=True)
    session.send(
        "Hi", id="one", settings={"labels": {"tenant": "acme"}, "context": "ann"}, overrides={"context": "bob"}
    )
    (subject,) = subjects(session)
    assert (subject.session.input_id, subject.session.labels, subject.session.context) == (
        "one",
        {"tenant": "acme"},
        "bob",
    )


def test_review_of_an_input_does_not_hold_back_the_work_on_an_earlier_one():
    session = asking(hooks=("on_input",))
    session.send("And this")
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")


def test_review_starts_again_after_a_rollover_and_the_input_joins_once():
    session = working(hooks=("on_input",))
    session.send("Do the task", id="task")
    session.roll_over()
    session.hooks_answer()
    assert session.last_request.user_texts == ["Do the task"]
    assert not session.asked_of_hooks


def test_stop_waits_a_little_for_a_review_and_then_gives_the_input_up():
    session = working(hooks=("on_input",))
    session.control("stop")
    session.advance(PATIENCE - 1)
    assert not session.state.closed
    session.advance(2)
    assert session.state.closed and session.answer("task")[0] == "stopped"
    assert "Do the task" not in logged(session)


def test_interrupt_waits_once_for_all_the_reviews_ahead_of_it_and_gives_up_nothing_behind_it():
    session = Simulation(hooks=("on_input",))
    ahead = [session.send("One"), session.send("Two"), session.send("Three")]
    session.advance(60)
    session.control("interrupt", id="interrupt")
    session.send("Four")
    session.advance(PATIENCE + 1)
    assert [session.answer(one)[0] for one in (*ahead, "interrupt")] == ["stopped"] * 3 + ["answered"]
    session.control("interrupt", id="interrupt")
    session.advance(60)
    session.hooks_answer()
    assert session.last_request.user_texts == ["Four"]


def test_every_way_for_a_person_s_words_to_reach_the_model_is_reviewed():
    session = asking(AskUserTranslator(), hooks=("on_input",), approvals={"Bash": "ask"})
    held, question = session.model_calls("ls", call("AskUser", question="Which?"))
    for payload, kind in [
        ({"reason": "rude"}, "crash"),
        ({"action": "deny", "call_id": held, "reason": "rude"}, "control"),
        ({"action": "approve", "call_id": held, "reason": "rude"}, "control"),
        ({"action": "result", "call_id": question, "text": "rude"}, "control"),
    ]:
        sent = session.send(payload, type=kind)
        assert [one.content for one in subjects(session)] == ["rude"]
        session.hooks_answer(refusal="be kind")
        assert session.answer(sent) == ("rejected", "be kind")
    assert "rude" not in logged(session)
    assert list(session.state.calls.open) == [held, question]


def test_control_may_be_sent_again_under_its_id_after_the_hook_has_failed():
    session = asking(AskUserTranslator(), hooks=("on_input",))
    (question,) = session.model_calls(call("AskUser", question="Which?"))
    session.control("result", id="reply", call_id=question, text="Blue")
    session.hooks_answer(refusal="the hook failed", failed=True)
    assert session.answer("reply") == ("rejected", "the hook failed")
    session.control("result", id="reply", call_id=question, text="Blue")
    session.hooks_answer()
    assert session.last_request.results == {question: "Blue"}


def test_task_of_a_subagent_is_reviewed_before_the_subagent_starts():
    tree = Tree(hooks=("on_input",))
    tree.root.hooks_answer()
    (started,) = tree.root.model_calls(agent("Something rude"))
    assert [(one.session.id, one.content) for one in subjects(tree.root)] == [("root/call00001", "Something rude")]
    tree.root.hooks_answer(refusal="be kind")
    assert tree.settle().last_request.results == {started: "Not run: be kind"}
    assert tree.open == ["root"]


# Instructions


def test_instructions_change_the_prompt_only_when_their_text_changes():
    session, prompts = Simulation(hooks=("instructions",), system_prompt="Help.", tools=[]), []
    for text in ("Likes tea", "Likes tea", "Likes coffee", None):
        session.send("Hi")
        session.hooks_answer(text)
        prompts.append((session.last_request.context.system, len(session.items("settings"))))
        session.model_says("Hello.")
    assert prompts == [("Help.\n\nLikes tea", 2), ("Help.\n\nLikes tea", 2), ("Help.\n\nLikes coffee", 3), ("Help.", 4)]


def test_input_that_resumes_after_another_user_s_gets_its_own_instructions_again():
    session = Simulation(hooks=("instructions",), approvals={"Bash": "ask"})
    session.send("As Ann", overrides={"context": "ann"})
    session.hooks_answer("For Ann")
    (held,) = session.model_calls("ls")
    session.send("As Bob", overrides={"context": "bob"})
    session.hooks_answer("For Bob")
    session.model_says("Hello Bob.")
    session.control("deny", call_id=held)
    assert session.asked_of_hooks.context == "ann"
    session.hooks_answer("For Ann")
    assert session.last_request.context.system.endswith("For Ann")
    assert "For Bob" not in session.last_request.context.system


def test_no_request_is_made_without_the_instructions():
    session = working(hooks=("instructions",))
    session.hooks_answer(refusal="the hook failed", failed=True)
    assert session.answer("task") == ("failed", "the hook failed")
    assert not session.requests


def test_instructions_leave_the_prompt_with_their_hook():
    session = working(hooks=("instructions",))
    session.hooks_answer("Likes tea")
    session.model_says("Done.")
    session.deploy(*BUILT_IN, hooks=())
    session.send("Again")
    assert "tea" not in session.last_request.context.system


# Calls


def test_call_starts_only_after_its_review_and_a_slow_review_costs_no_turn():
    session = asking(hooks=("before_call",))
    (listing,) = session.model_calls("ls")
    session.advance(20)
    assert not session.running and not session.asking
    session.hooks_answer()
    assert session.running == [listing]


def test_held_call_says_why_and_an_approver_s_changes_are_reviewed_too():
    session = asking(hooks=("before_call",))
    (held,) = session.model_calls("pay 900")
    session.hooks_answer(hold="over the limit")
    assert [(one.detail, one.always) for one in session.status.pending_approvals] == [("over the limit", None)]
    changed = session.control("approve", call_id=held, arguments={"command": "pay 9000"})
    assert [one.content.arguments for one in subjects(session)] == [{"command": "pay 9000"}]
    session.hooks_answer(refusal="never")
    assert session.answer(changed) == ("rejected", "never") and not session.running
    session.control("approve", call_id=held)
    assert session.running == [held]


@pytest.mark.parametrize(("rule", "held"), [("ask", 1), ("deny", 0)])
def test_hook_s_consent_does_not_lift_a_rule_that_came_during_the_review(rule, held):
    session = asking(hooks=("before_call",))
    session.model_calls("ls")
    session.control("settings", settings={"approvals": {"Bash": rule}})
    session.hooks_answer()
    assert not session.running and len(session.status.pending_approvals) == held


def test_hook_sees_arguments_that_are_too_long_for_an_approver():
    session = asking(WriteTranslator(), hooks=("before_call",))
    session.model_calls(call("Write", path="a", content="x" * 30_000))
    assert len(subjects(session)[0].content.arguments["content"]) == 30_000


def test_replaced_result_is_in_no_item_even_across_a_rollover():
    session = asking(hooks=("after_call",))
    (listing,) = session.model_calls("cat card")
    session.finish(listing, "4111 1111")
    session.roll_over()
    session.advance(20)
    assert not session.asking
    session.hooks_answer("a card number")
    assert session.last_request.results == {listing: "a card number"}
    assert "4111" not in logged(session) and session.starts[listing] == 1


def test_end_of_a_background_command_and_a_sent_result_are_reviewed_too():
    session = asking(AskUserTranslator(), hooks=("after_call",))
    server, question = session.model_calls(
        call("Bash", command="serve", background=True), call("AskUser", question="?")
    )
    session.end(server, Outcome(runs_on=True))
    session.finish(server, "4111 1111")
    session.control("result", call_id=question, text="4111 2222")
    while session.asked_of_hooks:
        session.hooks_answer("hidden")
    assert [item.text for item in (*session.items("result"), *session.items("exit"))] == ["hidden"] * 3
    assert "4111" not in logged(session)


def test_result_that_is_sent_before_its_call_waits_is_reviewed_too():
    session = asking(charge.translator, hooks=("after_call",))
    (charging,) = session.model_calls(call("charge"))
    session.control("result", call_id=charging, text="4111 1111")
    session.end(charging, Outcome(wait=Wait(on="result")))
    assert "4111" not in logged(session)
    session.hooks_answer()
    assert session.last_request.results == {charging: "4111 1111"}


# Which hooks a session has


def test_worker_without_hooks_starts_no_call_and_takes_no_approval():
    session = asking(hooks=("on_event",), approvals={"Bash(pay*)": "ask"})
    (held,) = session.model_calls("pay")
    session.send("Go on")
    session.advance(2)
    session.deploy(*BUILT_IN, hooks=None)
    session.model_calls("ls")
    session.control("approve", call_id=held)
    session.advance(600)
    assert not session.running and session.state.hooks.names == ("on_event",)


def test_worker_without_hooks_can_stop_a_session_whose_result_is_unreviewed():
    session = asking(hooks=("after_call",))
    (listing,) = session.model_calls("cat card")
    session.deploy(*BUILT_IN, hooks=None)
    session.finish(listing, "4111 1111")
    session.control("stop")
    assert session.state.closed and "4111" not in logged(session)


def test_forks_and_subagents_keep_the_hooks():
    session = working()
    session.deploy(*BUILT_IN, hooks=("around_request",))
    session.model_says("Done.")
    session.deploy(*BUILT_IN, hooks=None)
    assert session.fork_beside(2).state.hooks.names == ("around_request",)
    session.control("fork", at=2)
    assert session.state.hooks.names == ("around_request",)

    tree = Tree(hooks=("around_request",))
    tree.hooks = None
    tree.root.model_calls(agent())
    assert tree["call00001"].state.hooks.names == ("around_request",)


# Events


def test_root_has_one_event_for_each_held_call_question_and_answer_of_its_tree():
    tree = Tree(hooks=("on_event",), approvals={"Bash": "ask"})
    tree.root.model_calls(agent())
    child = tree["call00001"]
    child.model_calls("ls", call("AskUser", question="Which?"))
    tree.settle().roll_over()
    tree.root.control("deny", call_id="call00001/call00001")
    tree.root.control("result", call_id="call00001/call00002", text="That one")
    while tree.settle() and child.asking:
        child.model_says("Found.")
    tree.root.model_says("Done.")
    assert [(one.kind, one.text, one.call and one.call.call_id, one.input_ids) for one in tree.root.events] == [
        ("held", "", "call00001/call00001", ()),
        ("question", "Which?", "call00001/call00002", ()),
        ("answer", "Done.", None, ("task",)),
    ]
    assert len({one.id for one in tree.root.events}) == 3 and not child.events
