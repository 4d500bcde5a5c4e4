"""Turning an exported log into a copy that has no link to the original's tree or callers."""

from collections.abc import Sequence
from functools import reduce

from dawam.session.calls import background
from dawam.session.calls.state import OpenCall
from dawam.session.inputs import inbox
from dawam.session.settings import restrictions
from dawam.session.state import State
from dawam.session.subagents.protocol import FROM_PARENT, CallStatus, ChildLimits, child_id

from . import items as log
from .draft import Draft
from .forks import own_items
from .items import Item

_WAS_OPEN = (
    "Outcome unknown: the session was exported while this call was open. It was not run again, but it may have taken "
    "effect."
)
_WAS_WAITING = "The session was exported while this call waited. No result will come to this copy."


def renamed(items: Sequence[Item], session: str, parent: str | None, root: str) -> list[Item]:
    """The log under a new id, parent and root. Items that it took over in a fork still name the originals."""
    own = own_items(items)
    return [*items[: len(items) - len(own)], *(_renamed(item, session, parent, root) for item in own)]


def _renamed(item: Item, session: str, parent: str | None, root: str) -> Item:
    match item:
        case log.Spawned():
            return item.model_copy(update={"session": child_id(session, item.call_id)})
        case log.Heard(bulletin=bulletin):
            child = child_id(session, bulletin.call_id)
            calls = bulletin.calls and tuple(_renamed_call(call, child) for call in bulletin.calls)
            return item.model_copy(update={"bulletin": bulletin.model_copy(update={"session": child, "calls": calls})})
        case log.Bound(parent=link) if link:
            names = {"session": parent, "child": session, "root": None if root == parent else root}
            return item.model_copy(update={"parent": link.model_copy(update=names) if parent else None})
    return item


def _renamed_call(call: CallStatus, session: str) -> CallStatus:
    *above, call_id = call.call_id.split("/")
    owner = reduce(child_id, above, session)
    return call.model_copy(update={"session": call.session and owner, "child": call.child and child_id(owner, call_id)})


def detach(draft: Draft, pending: Sequence[str], operation: str | None) -> list[str]:
    """End the work that was under way, and return the pending inputs that the copy keeps.

    For a child, `operation` is the id of the operation that started it.
    """
    state = draft.state
    kept = _sort_pending(draft, pending, operation)
    # The request is made again once the settings are resolved here.
    draft.abort_turn()
    for call_id, call in list(state.calls.open.items()):
        draft.add(log.Resulted(call_id=call_id, tool=call.tool, text=_result_of(call), is_error=True, cause="lost"))
    background.end_missing(draft, state.calls.background, "it stayed with the session that was exported")
    for owed in state.inputs.replies_owed:
        draft.add(log.Replied(id=owed.id, to=owed.to, owed=True, failure="an imported copy sends no reply"))
    if state.tree.answers_to_parent:
        # The parent's call has just been ended too, so close the child. It then reports to nobody.
        draft.abandon_inputs("the session was exported before this was answered")
        draft.add(log.Closed(reason="stop"))
    return [*kept, *_back_in_the_sandbox(draft.state)]


def _sort_pending(draft: Draft, pending: Sequence[str], operation: str | None) -> list[str]:
    """Apply the parent's unread bounds, drop its controls and malformed signals, and return the other inputs."""
    kept = []
    for text in pending:
        incoming = inbox.read(text)
        if isinstance(incoming, ChildLimits):
            present = draft.state.settings.bounds
            bounds = present | restrictions.both(present, incoming.bounds)
            if incoming.operation == operation and bounds != present:
                draft.add(log.Bound(bounds=bounds))
        elif isinstance(incoming, inbox.Malformed) or (operation and incoming.id.startswith(FROM_PARENT)):
            continue
        elif incoming.reply_to:
            kept.append(incoming.model_copy(update={"reply_to": None}).to_json().decode())
        else:
            kept.append(text)
    return kept


def _back_in_the_sandbox(state: State) -> list[str]:
    """A control that drops the rules which let commands leave the sandbox. They were given for another machine."""
    allow = state.settings.restrictions({}).get("allow") or ()
    inside = [rule for rule in allow if restrictions.parse_rule(rule)[0] != restrictions.UNSANDBOXED]
    if len(inside) == len(allow):
        return []
    change = inbox.ControlInput(id=f"import-{state.seq}", payload=inbox.ChangeSettings(settings={"allow": inside}))
    return [change.to_json().decode()]


def _result_of(call: OpenCall) -> str:
    return _WAS_WAITING if call.waits and not call.child else _WAS_OPEN
