"""A dry run says of a control what the session goes on to say."""

from itertools import product

import pytest

from dawam.session.inputs import inbox
from dawam.session.inputs.dry_run import dry_run
from dawam.translators.tools.in_workflow import AskUserTranslator
from support.simulation import call, working

HELD, QUESTION = "call00001", "call00002"
CONTROLS = [
    inbox.Approve(call_id=HELD, by="ann"),
    inbox.Deny(call_id=HELD),
    inbox.Deny(call_id=QUESTION),
    inbox.Complete(call_id=HELD, text="x"),
    inbox.Complete(call_id=QUESTION, text="x"),
    inbox.CancelCall(call_id=HELD),
    inbox.CancelCall(call_id=QUESTION),
    inbox.Interrupt(),
]


def waiting_for_a_person():
    session = working(AskUserTranslator(), policy={"Bash": "ask"})
    session.model_calls("deploy", call("AskUser", question="Which?"))
    return session


def predicted(session, *controls):
    *unread, message = [inbox.ControlInput(id=f"c{n}", payload=control) for n, control in enumerate(controls)]
    return dry_run(session.state, unread, message, session.state.at)


@pytest.mark.parametrize(("unread", "control"), list(product(CONTROLS, CONTROLS[:5])))
def test_control_behind_an_unread_one_gets_the_verdict_that_the_session_gives(unread, control):
    session = waiting_for_a_person()
    before = session.state.model_dump()
    answer = predicted(session, unread, control).answer
    assert session.state.model_dump() == before
    with session.at_once():
        session.control(**unread.model_dump(exclude_none=True))
        sent = session.control(**control.model_dump(exclude_none=True))
    assert (answer.state, answer.text) == session.answer(sent)


def test_approval_with_changed_arguments_is_left_to_a_worker():
    session, changed = waiting_for_a_person(), inbox.Approve(call_id=HELD, arguments={"command": 7})
    assert predicted(session, changed).answer.state == "unknown"
    behind = predicted(session, changed, inbox.Deny(call_id=HELD))
    assert (behind.answer.state, behind.follows_undecided_approval) == ("answered", True)
    assert "already denied" in predicted(session, inbox.Deny(call_id=HELD), changed).answer.text


def test_control_that_is_unread_already_is_not_refused_for_itself_or_for_later_ones():
    own = inbox.ControlInput(id="own", payload=inbox.Approve(call_id=HELD))
    later = inbox.ControlInput(id="later", payload=inbox.Deny(call_id=HELD))
    assert dry_run(waiting_for_a_person().state, [own, later], own, 0).answer.state == "answered"


def test_approval_with_changed_arguments_does_not_follow_itself():
    approval = inbox.Approve(call_id=HELD, arguments={"command": "ls"})
    assert not predicted(waiting_for_a_person(), approval).follows_undecided_approval


def test_question_that_an_unread_approval_releases_is_known_as_one():
    session = working(AskUserTranslator(), policy={"AskUser": "ask"})
    (question,) = session.model_calls(call("AskUser", question="Which?"))
    outcome = predicted(session, inbox.Approve(call_id=question), inbox.Complete(call_id=question, text="x"))
    assert (outcome.answer.state, outcome.answers_question) == ("answered", True)
