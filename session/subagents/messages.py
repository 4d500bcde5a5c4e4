"""Builds the messages that a session sends to its parent and its children. `protocol.py` defines them.

Each message follows from the state alone. The step loop sends one only if it differs from the last of its kind that the
run has sent. A new run therefore sends them all again, which makes up for any that a terminated run lost.
"""

from dawam.session.budget import spending
from dawam.session.calls.operations import Outcome
from dawam.session.inputs import inbox
from dawam.session.inputs.interim import is_at_rest
from dawam.session.log.items import UNSAVED, Controlled
from dawam.session.settings import restrictions
from dawam.session.settings.fields import SettingsPatch
from dawam.session.signals import STOP, TreeSignal
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.text import digest

from .protocol import FROM_PARENT, Bulletin, ChildLimits

_MOST_LISTED = 200
"""The most calls, and the most verdicts, in one bulletin."""


def relayed_id(input_id: str) -> str:
    """The id under which a control is passed down to a child."""
    return FROM_PARENT + digest(input_id)


def to_children(state: State) -> list[TreeSignal]:
    outgoing = []
    reserved = spending.by_call(state.budget.reserved)
    for call_id, call in state.calls.open.items():
        child, operation = call.child, call.waiting_operation
        if not (child and child.session and child.granted and operation and state.task_queue):
            continue
        messages: list[inbox.ControlInput | inbox.StoredInput | ChildLimits] = []
        # The limits go first, so that a tighter rule reaches the child before any approval that was sent after it.
        if child.grants or call_id in reserved or state.tree.changed_at > child.granted:
            bounds = _handed_down(state.settings.restrictions(call.overrides, accepted_only=True))
            tentative = _handed_down(state.settings.restrictions(call.overrides))
            child_limits = ChildLimits(
                operation=operation.id,
                bounds=bounds,
                tentative=None if tentative == bounds else tentative,
                task_queue=state.task_queue,
                grants=child.grants,
                reserved=tuple(name.partition("/")[2] for name in reserved.get(call_id, ())) or None,
            )
            messages.append(child_limits)
        messages += _relayed_controls(state, call_id)
        if call.cancelling:
            messages.append(STOP)
        outgoing += [TreeSignal(session=child.session, message=message) for message in messages]
    return outgoing


def _relayed_controls(state: State, call_id: str) -> list[inbox.ControlInput | inbox.StoredInput]:
    """The open controls that name a call below this one, each with the path that the child knows the call by."""
    relayed: list[inbox.ControlInput | inbox.StoredInput] = []
    for one in state.inputs.open_controls.values():
        if isinstance(one.control, inbox.CallControl) and one.control.call_id.startswith(f"{call_id}/"):
            _, below = for_child(one)
            blob = None if one.blob == UNSAVED else one.blob
            relayed.append(inbox.StoredInput(id=below.id, payload=blob) if blob else below)
    return relayed


def for_child(item: Controlled) -> tuple[str, inbox.ControlInput]:
    """The call whose child a control is passed down to, and the input that the child gets."""
    assert isinstance(item.control, inbox.CallControl)
    call_id, _, below = item.control.call_id.partition("/")
    control = item.control.model_copy(update={"call_id": below})
    return call_id, inbox.ControlInput(id=relayed_id(item.id), payload=control)


def _handed_down(holding: restrictions.Restrictions) -> SettingsPatch:
    return {
        name: value for name, value in holding.items() if name in (*restrictions.RIGHTS, "max_depth", *spending.BUDGETS)
    }


def to_parent(state: State) -> list[TreeSignal]:
    assert state.tree.parent
    bulletin = bulletin_of(state)
    has_anything = bulletin.turns or bulletin.requests or bulletin.verdicts or bulletin.outcome
    return [TreeSignal(session=state.tree.parent.session, message=bulletin)] if has_anything else []


def bulletin_of(state: State) -> Bulletin:
    assert state.tree.parent
    verdicts = [
        (input_id, answer.text if answer.state == "rejected" else "")
        for input_id, answer in state.inputs.answers.items()
        if input_id.startswith(FROM_PARENT) and answer.state != "pending"
    ]
    calls = [one for one in calls_of(state) if one.waits_for]
    if len(calls) > _MOST_LISTED:
        # List first the calls that someone can act on. The rest show once these have ended.
        calls.sort(key=lambda one: (one.waits_for != "slot", one.waits_for not in ("approval", "question")))
    return Bulletin(
        seq=state.seq,
        call_id=state.tree.parent.call_id,
        operation=state.tree.parent.operation,
        session=state.tree.parent.child,
        spent=state.budget.spent,
        turns=state.turns.count - bool(state.turns.current) + state.tree.descendants_turns,
        doing=state.tree.doing,
        calls=tuple(calls[:_MOST_LISTED]) or None,
        rests=is_at_rest(state) or None,
        requests=spending.for_parent(state) or None,
        verdicts=dict(verdicts[-_MOST_LISTED:]) or None,
        outcome=_outcome(state) if state.tree.has_returned else None,
    )


def _outcome(state: State) -> Outcome:
    """The outcome of the parent's `Agent` call, from the child's answer to its task."""
    answer = state.tree.task_answer
    if answer and answer.state == "answered":
        return Outcome(output=answer.text, files=state.files.for_parent or None)
    why = f" ({answer.state}): {answer.text}" if answer else "."
    error = f"The agent gave no answer{why}\nIts work so far may have taken effect."
    return Outcome(state="failed", error=error, cause="limit" if answer and answer.state == "limit" else None)
