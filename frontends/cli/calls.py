"""The commands that answer a call: `approve`, `deny` and `complete`.

Nobody may be serving the session, so what it would refuse is found out here, from its log and its unread mail.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from dawam.client import sending
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.local.serving import is_served
from dawam.session.calls.state import Decision
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import agent_has_ended, already_decided, earlier_decision, why_no_result
from dawam.session.inputs.state import Answer
from dawam.session.log.items import Controlled, used_ids
from dawam.session.text import parse_arguments
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

from .connecting import connected
from .deciding import require_a_person
from .piped import message_text
from .starting import say_it_waits
from .text import note

_PATIENCE = 5


_Way = list[tuple[str, SessionView]]


async def approve(
    session: str,
    call_id: str,
    arguments: str | None,
    *,
    always: bool,
    reason: str | None,
    by: str | None,
    input_id: str | None,
) -> None:
    if always and arguments is not None:
        raise UsageError("--always cannot go with --arguments")
    changes = None if arguments is None else _changes(arguments)
    approval = sending.checked(
        inbox.Approve, call_id=call_id, arguments=changes, reason=reason, by=by, always=always or None
    )
    await _answer(session, approval, input_id, f"{call_id} is approved.")


async def deny(session: str, call_id: str, *, reason: str | None, by: str | None, input_id: str | None) -> None:
    denial = sending.checked(inbox.Deny, call_id=call_id, reason=reason, by=by)
    await _answer(session, denial, input_id, f"{call_id} is denied.")


async def complete(session: str, call_id: str, text: str, input_id: str | None, *, error: bool) -> None:
    outcome = {"error" if error else "text": message_text(text, stdin=False)}
    result = sending.checked(inbox.Complete, call_id=call_id, **outcome)
    await _answer(session, result, input_id, f"{call_id} has its {'error' if error else 'result'}.")


def _changes(arguments: str) -> dict[str, Any]:
    # An unset shell variable must not approve the call as the model wrote it.
    if not arguments.strip():
        raise UsageError("--arguments is empty")
    try:
        return parse_arguments(arguments)
    except ValueError as error:
        raise UsageError(f"""--arguments must be a JSON object, as in '{{"amount": 120}}': {error}""") from None


async def _answer(
    session: str, control: inbox.Approve | inbox.Deny | inbox.Complete, input_id: str | None, success: str
) -> None:
    # An unset shell variable must not quietly make a retry unsafe.
    if input_id == "":
        raise UsageError("--input-id is empty")
    if not isinstance(control, inbox.Complete):
        require_a_person("approve or deny a call")
    message, connection = sending.control(control, input_id), await connected()
    await sending.require_session(connection, session)
    way = await _way_to(connection, session, control.call_id)
    view = way[0][1]
    is_in_log = bool(input_id) and await _was_taken(connection, view, message)
    if is_in_log and view.state.inputs.answer(message.id).state != "pending":
        # The verdict needs no worker, and a second delivery would start a run of a session that has closed.
        _tell(await Client(connection).wait(session, message.id), success)
        return
    is_retry = is_in_log or message in await _on_their_way(connection, view)
    if not is_retry:
        if isinstance(control, inbox.Complete):
            await _check_result(connection, control.call_id, way)
        else:
            await _check_decision(connection, session, control, way)
    queue = await sending.deliver(connection, session, message, DEFAULT_TASK_QUEUE)
    if await is_served(connection, session, queue):
        with suppress(TimeoutError):
            _tell(await asyncio.wait_for(Client(connection).wait(session, message.id), _PATIENCE), success)
            return
    if not isinstance(control, inbox.Complete):
        # Another's decision may have slipped in since the check.
        await _check_unread(connection, control, await _way_to(connection, session, control.call_id))
    say_it_waits(session, queue)


def _tell(verdict: Answer, success: str) -> None:
    if verdict.state != "answered":
        raise UsageError(verdict.text)
    note(success)


async def _way_to(connection: Connection, session: str, path: str) -> _Way:
    """Each session from this one down toward the call, as far as agents are at work, with its name for the call."""
    with connection.explaining():
        view = await connection.logs.view(session, with_pending=True)
    first, _, below = path.partition("/")
    call = view.state.calls.open.get(first)
    if below and call and call.child and call.child.session and not (call.cancelling or call.ended):
        return [(path, view), *await _way_to(connection, call.child.session, below)]
    return [(path, view)]


async def _on_their_way(connection: Connection, view: SessionView) -> list[inbox.Input]:
    """The inputs that a session has yet to read, and the controls that it has passed down to a child."""
    passed_down = [
        inbox.ControlInput(id=one.id, payload=one.control) for one in view.state.inputs.open_controls.values()
    ]
    with connection.explaining():
        unread = map(inbox.read, await connection.logs.unread(view))
    return [*passed_down, *(entry for entry in unread if isinstance(entry, inbox.Input))]


async def _was_taken(connection: Connection, view: SessionView, message: inbox.ControlInput) -> bool:
    """Whether the log has this very control. The session would drop it if another input had used its id."""
    with connection.explaining():
        items = await connection.logs.read(view)
    if any(isinstance(one, Controlled) and (one.id, one.control) == (message.id, message.payload) for one in items):
        return True
    others = [entry.id for entry in await _on_their_way(connection, view) if entry != message]
    if message.id in others or message.id in used_ids(items) or view.state.inputs.has_seen(message.id):
        raise UsageError(f"another input has used the id {message.id!r}, so this one changes nothing")
    return False


async def _check_result(connection: Connection, call_id: str, way: _Way) -> None:
    path, view = way[-1]
    inside = f"in {call_id.removesuffix(path).rstrip('/')}, " if path != call_id else ""
    if refusal := agent_has_ended(path) if "/" in path else why_no_result(view.state, path):
        raise UsageError(inside + refusal)
    open_op = view.state.calls.open[path].waiting_operation
    if open_op and open_op.wait and open_op.wait.on == "question":
        require_a_person("answer a question")
    if open_op and open_op.until is not None and open_op.until <= time.time():
        raise UsageError(f"the call {call_id!r} has run out of time, so this result changes nothing")
    if any(isinstance(earlier, inbox.Complete) for earlier in await _sent_to_call(connection, way)):
        raise UsageError(f"the call {call_id!r} has a result already, so this one changes nothing")


async def _check_decision(
    connection: Connection, session: str, decision: inbox.Approve | inbox.Deny, way: _Way
) -> None:
    call_id = decision.call_id
    held = {call.call_id: call for call in (await Client(connection).status(session)).pending_approvals}
    if call_id not in held:
        # A session above the call's own knows only of the decisions that were sent through it.
        if earlier := next(filter(None, (earlier_decision(view.state, path) for path, view in way)), None):
            raise UsageError(already_decided(call_id, earlier))
        raise UsageError(f"no call {call_id!r} awaits approval. Those that do: {', '.join(held) or 'none'}")
    if isinstance(decision, inbox.Approve) and decision.always and not held[call_id].always:
        raise UsageError(f"no rule of this session's can always allow {call_id!r}. Approve it without --always")
    if await _check_unread(connection, decision, way):
        note("An approval with changed arguments came first. This counts only if those arguments are refused.")


async def _check_unread(connection: Connection, decision: inbox.Approve | inbox.Deny, way: _Way) -> bool:
    """Refuse a decision that an unread one precedes. Returns whether one precedes it that a worker may yet refuse."""
    follows_changes = False
    for earlier in await _sent_to_call(connection, way):
        if not isinstance(earlier, inbox.Approve | inbox.Deny):
            continue
        if earlier.model_copy(update={"call_id": decision.call_id}) == decision:
            break
        # Only a worker has the tool that can check changed arguments.
        if isinstance(earlier, inbox.Approve) and earlier.changes_arguments:
            follows_changes = True
            continue
        first = Decision(verdict="approved" if isinstance(earlier, inbox.Approve) else "denied", by=earlier.by)
        raise UsageError(already_decided(decision.call_id, first))
    return follows_changes


async def _sent_to_call(connection: Connection, way: _Way) -> list[inbox.CallControl]:
    """The controls for the call that are on their way to it, through any session above it. The nearest come first."""
    return [
        entry.payload
        for path, view in reversed(way)
        for entry in await _on_their_way(connection, view)
        if isinstance(entry.payload, inbox.CallControl) and entry.payload.call_id == path
    ]
