"""Approvals that depend on a call's arguments and context, and that change its arguments."""

import pytest
from pydantic import BaseModel, Field

from dawam import ToolContext, UsageError, tool
from dawam.session.calls.operations import Outcome
from dawam.session.calls.state import KEPT_ARGUMENTS
from dawam.tools import context_types
from dawam.translators.registry import Registry
from support.simulation import Simulation, call, working
from support.tree import Tree, agent


class Tenant(BaseModel):
    limit: int


def refund(order: int, call: ToolContext[Tenant], amount: int = Field(gt=0), note: str = ""):
    """Pay back."""


def serving(one, **settings):
    session = Simulation(unopened=True, **settings)
    predicates = {one.translator.name: one.holds} if one.holds else {}
    session.step_loop.tools = Registry([one.translator], predicates=predicates, context_types=context_types([one]))
    return session


def desk(predicate=lambda amount, call: amount > call.context.limit):
    session = serving(tool(refund, needs_approval=predicate), context={"limit": 100})
    session.send("Refund", id="task")
    return session


def held(session):
    return [one.call_id for one in session.status.pending_approvals]


def test_predicate_decides_by_the_arguments_and_the_typed_context():
    session = desk()
    small, large = session.model_calls(call("refund", order=7, amount=100), call("refund", order=7, amount=101))
    assert (session.running, held(session)) == ([small], [large])
    assert session.status.pending_approvals[0].arguments == {"order": 7, "amount": 101}


@pytest.mark.parametrize("predicate", [lambda amount: 1 / 0, lambda: open(__file__).close(), lambda: exit()])  # noqa: PTH123
def test_predicate_that_raises_or_does_io_holds_the_call(predicate):
    session = desk(predicate)
    assert session.model_calls(call("refund", order=7, amount=1)) == held(session)


def test_predicate_of_a_tool_with_one_model_takes_the_model_or_its_fields():
    def pay(request: Tenant): ...

    for predicate in (lambda limit: limit > 1, lambda request: request.limit > 1):
        session = serving(tool(pay, needs_approval=predicate))
        session.send("Pay")
        assert session.model_calls(call("pay", limit=1), call("pay", limit=2))[1:] == held(session)


async def later(amount): ...


@pytest.mark.parametrize(("predicate", "error"), [(lambda amonut: True, "takes 'amonut'"), (later, "cannot be async")])
def test_predicate_that_could_never_work_is_refused_at_once(predicate, error):
    with pytest.raises(UsageError, match=error):
        tool(refund, needs_approval=predicate)


def test_changed_arguments_are_run_once_shown_to_the_model_and_logged_with_who_and_why():
    session = desk()
    (call_id,) = session.model_calls(call("refund", order=7, amount=500))
    session.roll_over()
    for _ in range(2):
        session.control("approve", id="a", call_id=call_id, arguments={"amount": 120}, by="u-1", reason="Half is used")
    (open_operation,) = session.state.calls.open[call_id].operations
    assert (open_operation.operation.input, session.starts, session.answer("a")[0]) == (
        {"order": 7, "amount": 120}, {call_id: 1}, "answered"
    )  # fmt: skip
    session.finish(call_id)
    told = session.last_request.results[call_id]
    assert told.startswith('[The approver changed the arguments to {"order": 7, "amount": 120}. Their reason: Half')
    assert ([one.control.by for one in session.items("control")], "u-1" in told) == (["u-1"], False)


@pytest.mark.parametrize("changes", [{"amount": -1}, {"amonut": 1}, {"call": {"context": {}}}])
def test_wrong_changes_are_refused_by_name_and_the_call_stays_held(changes):
    session = desk()
    (call_id,) = session.model_calls(call("refund", order=7, amount=500))
    state, why = session.answer(session.control("approve", call_id=call_id, arguments=changes))
    assert (state, next(iter(changes)) in why, held(session), session.starts) == ("rejected", True, [call_id], {})


def test_arguments_that_are_too_long_to_keep_can_be_approved_but_not_changed():
    session = working(approvals={"Bash": "ask"})
    (call_id,) = session.model_calls("x" * KEPT_ARGUMENTS)
    assert (
        "cannot be changed" in session.answer(session.control("approve", call_id=call_id, arguments={"timeout": 1}))[1]
    )
    session.control("approve", call_id=call_id)
    assert session.running == [call_id]


def test_descendants_call_is_changed_at_the_root():
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent())
    tree["call00001"].model_calls("rm -r x")
    (shown,) = tree.settle().status.pending_approvals
    tree.root.control("approve", call_id=shown.call_id, arguments={"command": "rm x"}, by="u-1")
    (open_operation,) = tree["call00001"].state.calls.open["call00001"].operations
    assert (shown.arguments, open_operation.operation.input) == ({"command": "rm -r x"}, {"command": "rm x"})


@pytest.mark.parametrize("how", ["settings", "overrides"])
@pytest.mark.parametrize(("context", "why"), [(None, "need one"), ({"limit": "many"}, "limit: Input should be")])
def test_worker_that_declares_a_context_rejects_an_input_without_it_and_the_model_never_sees_that(how, context, why):
    session = serving(tool(refund))
    session.send("Wrong", id="a", **{how: {"context": context}})
    assert (session.answer("a")[0], why in session.answer("a")[1], session.requests) == ("rejected", True, [])
    session.send("Right", id="a", **{how: {"context": {"limit": 1}}})
    assert session.last_request.user_texts == ["Right"]
    session.model_says("Done")
    assert session.answer(session.send("Without"))[0] == ("rejected" if how == "overrides" else "pending")
    assert session.answer(session.control("settings", settings={"context": 7}))[0] == "rejected"


def held_refund(**arguments):
    session = serving(tool(refund), context={"limit": 100}, approvals={"refund": "ask"})
    session.send("Refund")
    return session, *session.model_calls(call("refund", order=7, amount=500, **arguments))


def test_reason_of_an_approval_that_changes_nothing_reaches_the_model():
    session, held = held_refund()
    session.control("approve", call_id=held, reason="Tell her that it takes three days")
    session.end(held, Outcome(output="paid"))
    assert session.last_request.results[held].endswith("said: Tell her that it takes three days]\npaid")


def test_arguments_that_replace_the_models_drop_what_they_leave_out():
    session, held = held_refund(note="copy to the boss")
    session.control("approve", call_id=held, arguments={"order": 7, "amount": 500}, replace=True)
    assert "boss" not in session.items("call")[-1].to_json().decode()
    assert session.running == [held]


def test_empty_replacement_does_not_run_the_models_arguments():
    session, held = held_refund()
    sent = session.control("approve", call_id=held, arguments={}, replace=True)
    assert (session.answer(sent)[0], session.running) == ("rejected", [])


@pytest.mark.parametrize(("first", "verdict"), [("approve", "approved"), ("deny", "denied")])
@pytest.mark.parametrize("second", ["approve", "deny"])
def test_whoever_decides_too_late_is_told_the_verdict_and_who_gave_it(first, verdict, second):
    session, held = held_refund()
    session.control(first, call_id=held, by="ann")
    answer = session.state.inputs.answer(session.control(second, call_id=held, by="bob"))
    assert (answer.state, answer.cause) == ("rejected", verdict)
    assert answer.text.endswith(f"it was already {verdict} by ann")


def test_late_decision_of_a_descendants_call_is_told_too():
    tree = Tree(approvals={"Bash": "ask"})
    tree.root.model_calls(agent())
    tree["call00001"].model_calls("rm x")
    tree.settle().control("approve", call_id="call00001/call00001", by="ann")
    sent = tree.settle().control("deny", call_id="call00001/call00001")
    assert tree.settle().answer(sent)[1].endswith("it was already approved by ann")
