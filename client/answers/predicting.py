"""Predicting what a session will do with a control, from its log and its unread inputs. This needs no worker."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dawam.client.connection import Connection
from dawam.session.inputs import inbox
from dawam.session.inputs.dry_run import dry_run
from dawam.session.inputs.state import Answer
from dawam.session.log.items import Controlled
from dawam.session.subagents.messages import relayed_id, to_children
from dawam.store.log.reader import SessionView

IdUse = Literal["free", "retry", "taken"]
"""`retry`: this same control has used the id. `taken`: another input has, so the session would drop this control."""


@dataclass(frozen=True)
class Prediction:
    answer: Answer
    """The predicted answer. Only a rejection is certain."""
    follows_undecided_approval: bool
    answers_question: bool
    """Whether the control is for a call that asks a person a question."""


async def use_of_id(connection: Connection, view: SessionView, message: inbox.ControlInput, *, exact: bool) -> IdUse:
    """Find out what already has the control's id. Unread inputs count only if the view was read `with_pending`.

    Unless `exact`, a control with the same action and call counts as the same control.
    """
    logs = connection.logs
    with connection.explaining():
        if await logs.has_seen(view, message.id):
            items = await logs.read(view)
            earlier = [item.control for item in items if isinstance(item, Controlled) and item.id == message.id]
        elif unread := [one for one in await _unread(connection, view) if one.id == message.id]:
            earlier = [one.payload for one in unread[:1] if isinstance(one, inbox.ControlInput)]
        else:
            return "free"
    fields = None if exact else {"action", "call_id"}
    # A hook may have kept the control's text out of the log.
    forms = [one.model_dump(include=fields) for one in (message.payload, inbox.without_words(message.payload))]
    is_same = any(one.model_dump(include=fields) in forms for one in earlier)
    return "retry" if is_same else "taken"


async def predict(
    connection: Connection, view: SessionView, message: inbox.ControlInput, from_parent: Sequence[inbox.Input] = ()
) -> Prediction:
    """Dry-run the control in the session, and then in each descendant that it would be passed down to.

    The view needs `with_pending`. `from_parent` has the controls that the session's parent is yet to pass down.
    """
    outcome = dry_run(view.state, [*await _unread(connection, view), *from_parent], message, time.time())
    call_id = message.payload.call_id if isinstance(message.payload, inbox.CallControl) else ""
    passed_down = [
        (signal.session, signal.message)
        for signal in to_children(outcome.state)
        if isinstance(signal.message, inbox.ControlInput)
    ]
    for child, relayed in passed_down:
        if relayed.id != relayed_id(message.id):
            continue
        for_child = [control for session, control in passed_down if session == child]
        below = await predict(connection, await connection.view(child, with_pending=True), relayed, for_child)
        if below.answer.state != "rejected":
            return below
        # The child's message uses its own id for the call, so say which child it is from.
        text = f"in {call_id.partition('/')[0]}, {below.answer.text}"
        return replace(below, answer=below.answer.model_copy(update={"text": text}))
    return Prediction(outcome.answer, outcome.follows_undecided_approval, outcome.answers_question)


async def _unread(connection: Connection, view: SessionView) -> list[inbox.Input]:
    with connection.explaining():
        texts = await connection.logs.unread(view)
    return [one for one in map(inbox.read, texts) if isinstance(one, inbox.Input)]
