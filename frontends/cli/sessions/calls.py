"""The commands that answer a call: `approve`, `deny` and `complete`."""

from typing import Any

from dawam.client import building
from dawam.client.connection import Connection
from dawam.frontends.cli.arguments.message import message_text
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.starting import note_no_worker
from dawam.frontends.cli.text import note
from dawam.local.actions.calls import CallAnswer, answer_call, require_a_person
from dawam.local.approval_card import always_rules
from dawam.local.kept_rules import NOT_KEPT, KeptRules
from dawam.local.target import Choices, find_target
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.status import Status
from dawam.session.subagents.protocol import CallStatus
from dawam.session.text import parse_arguments


async def approve(
    session: str,
    call_id: str,
    arguments: str | None,
    *,
    always: bool,
    keep: bool,
    reason: str | None,
    by: str | None,
    input_id: str | None,
) -> None:
    if (always or keep) and arguments is not None:
        raise UsageError(f"{'--keep' if keep else '--always'} cannot go with --arguments")
    changes = None if arguments is None else _changes(arguments)
    approval = building.checked(
        inbox.Approve, call_id=call_id, arguments=changes, reason=reason, by=by, always=always or keep or None
    )
    await _answer(session, approval, input_id, f"{call_id} is approved.", keep=keep)


async def deny(session: str, call_id: str, *, reason: str | None, by: str | None, input_id: str | None) -> None:
    denial = building.checked(inbox.Deny, call_id=call_id, reason=reason, by=by)
    await _answer(session, denial, input_id, f"{call_id} is denied.")


async def complete(session: str, call_id: str, text: str, input_id: str | None, *, error: bool) -> None:
    outcome = {"error" if error else "text": message_text(text, stdin=False)}
    result = building.checked(inbox.Complete, call_id=call_id, **outcome)
    await _answer(session, result, input_id, f"{call_id} has its {'error' if error else 'result'}.")


def _changes(arguments: str) -> dict[str, Any]:
    # An unset shell variable must not approve the call as the model wrote it.
    if not arguments.strip():
        raise UsageError("--arguments is empty")
    try:
        return parse_arguments(arguments)
    except ValueError as error:
        raise UsageError(f"""--arguments must be a JSON object, as in '{{"amount": 120}}': {error}""") from None


async def _to_keep(connection: Connection, session: str, call_id: str) -> tuple[KeptRules, CallStatus] | None:
    """Where to keep the rules of a call's "always", and that call. None if it is not held. Raises UsageError."""
    target = await find_target(connection, Choices(session))
    if not target.kept_rules:
        raise UsageError(f"{NOT_KEPT}. The call is still held: use --always")
    call = next((one for one in Status.of(target.view.state).pending_approvals if one.call_id == call_id), None)
    return (target.kept_rules, call) if call else None


async def _answer(session: str, control: CallAnswer, input_id: str | None, success: str, *, keep: bool = False) -> None:
    # An unset shell variable must not quietly make a retry unsafe.
    if input_id == "":
        raise UsageError("--input-id is empty")
    if not isinstance(control, inbox.Complete):
        require_a_person("approve or deny a call")
    connection = await connect_quietly()
    to_keep = await _to_keep(connection, session, control.call_id) if keep else None
    if queue := await answer_call(connection, session, control, input_id, note):
        note_no_worker(session, queue)
    else:
        note(success)
    if to_keep:
        kept_rules, call = to_keep
        kept_rules.add(call.always or ())
        note(f"Kept for {kept_rules.workspace}: {always_rules(call)}")
