"""Finding the events of a step, for the hook `on_event`.

An event is recorded with the step that causes it, and a workflow of its own delivers it: see `workflows/events.py`.
Only the root of a tree has events. It lists its descendants' calls too, and it is where an application decides them.
"""

from collections.abc import Callable, Iterator, Sequence

from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.state import State
from dawam.session.status import calls_of

from .asking import session_info
from .protocol import Call, Event, Notification, OutgoingEvent, SessionInfo


def events_of(
    before: State, after: State, items: Sequence[log.Item], session: str, new_id: Callable[[], str]
) -> tuple[OutgoingEvent, ...]:
    if "on_event" not in after.hooks.names:
        return ()
    events = []
    for event, info in (*_answers(before, after, items, session), *_calls(before, after, session)):
        event = event.model_copy(update={"id": new_id()})
        events.append(OutgoingEvent(id=event.id, notification=Notification(event=event, session=info)))
    return tuple(events)


def _calls(before: State, after: State, session: str) -> Iterator[tuple[Event, SessionInfo]]:
    known = {(call.call_id, call.waits_for) for call in calls_of(before)}
    for status in calls_of(after):
        if status.waits_for in ("approval", "question") and (status.call_id, status.waits_for) not in known:
            own = after.calls.open[status.call_id.partition("/")[0]]
            call = Call(call_id=status.call_id, tool=status.tool, arguments=status.arguments or {})
            kind = "held" if status.waits_for == "approval" else "question"
            yield Event(id="", kind=kind, text=status.detail or "", call=call), session_info(after, session, own)


def _answers(
    before: State, after: State, items: Sequence[log.Item], session: str
) -> Iterator[tuple[Event, SessionInfo]]:
    """Most controls have an `answer` item too, which is no news to anyone but their sender."""
    for_model = {*before.inputs.unanswered, *before.inputs.queued}
    for item in items:
        match item:
            case log.Received(id=id) | log.Crashed(id=id) | log.Controlled(id=id, control=inbox.Continue()):
                for_model.add(id)
            case log.Arrived():
                for_model.add(item.input.id)
            case log.Answered() if ids := tuple(one for one in item.inputs if one in for_model):
                event = Event(id="", kind="answer", text=item.text, state=item.state, input_ids=ids)
                yield event, session_info(after, session).model_copy(update={"input_id": ids[-1]})
