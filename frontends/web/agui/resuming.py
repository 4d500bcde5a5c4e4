"""Converts a client's answers to interrupts into controls, and reports an answer that came after someone else's."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ag_ui import core as ag
from pydantic import Field, JsonValue

from dawam.frontends.web.request import checked
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import earlier_decision
from dawam.session.log.items import Controlled, Item
from dawam.session.record import Record
from dawam.session.state import State


class ResumeError(UsageError):
    """An answer that decides nothing, so its interrupt stays open. The protocol reports this in the stream."""


class Verdict(Record):
    """The payload that resolves a held call's interrupt."""

    approved: bool = Field(strict=True)
    edited_args: dict[str, JsonValue] | None = Field(
        None, alias="editedArgs", description="All the arguments that the call is to have. Any other is dropped"
    )
    reason: str | None = None


def decision(entry: ag.ResumeEntry) -> inbox.Approve | inbox.Deny:
    """The status `resolved` says only that the user responded. Nothing but an explicit yes approves."""
    call_id, payload = entry.interrupt_id, entry.payload
    if entry.status == "cancelled":
        return inbox.Deny(call_id=call_id)
    if not isinstance(payload, bool | dict):
        raise ResumeError(f'resume: the payload for {call_id} must be {{"approved": true}} or {{"approved": false}}')
    try:
        verdict = checked(Verdict, {"approved": payload} if isinstance(payload, bool) else payload)
    except UsageError as error:
        raise ResumeError(f"resume: the payload for {call_id}: {error}") from None
    if not verdict.approved:
        return inbox.Deny(call_id=call_id, reason=verdict.reason)
    is_edited = verdict.edited_args is not None
    return inbox.Approve(
        call_id=call_id, arguments=verdict.edited_args, replace=is_edited or None, reason=verdict.reason
    )


def reply(entry: ag.ResumeEntry) -> inbox.Complete:
    call_id, payload = entry.interrupt_id, entry.payload
    if entry.status == "cancelled":
        return inbox.Complete(call_id=call_id, error="The user chose not to answer.")
    if payload is None:
        raise ResumeError(f"resume: the payload for {call_id} must be the answer to its question")
    text = payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)
    return inbox.Complete(call_id=call_id, text=text)


class LateDecisions:
    """Reports those of a run's decisions that differ from the decisions that took effect.

    The report is a message, not an error. After RUN_ERROR a client keeps its interrupts, and would send the same
    answers for ever.
    """

    def __init__(self, run: ag.RunAgentInput, *, names_approver: bool) -> None:
        self._names_approver = names_approver
        self._own: list[inbox.Approve | inbox.Deny] = []
        self._approved: dict[str, dict[str, JsonValue] | None] = {}
        """The arguments of each call's latest approval."""
        for entry in run.resume or ():
            with suppress(ResumeError):
                self._own.append(decision(entry))

    def notices(self, items: Iterable[Item], state: State) -> Iterator[ag.AssistantMessage]:
        """Pass the root session's next items and the state after them. A notice may be repeated, with the same id."""
        for item in items:
            if isinstance(item, Controlled) and isinstance(item.control, inbox.Approve) and not item.refusal:
                self._approved[item.control.call_id] = item.control.arguments
        for own in self._own:
            if not (first := earlier_decision(state, own.call_id)):
                continue
            how = f" by {first.by}" if first.by and self._names_approver else ""
            is_same_verdict = isinstance(own, inbox.Approve) == (first.verdict == "approved")
            if is_same_verdict:
                if isinstance(own, inbox.Deny) or own.arguments == self._approved.get(own.call_id):
                    continue
                how += ", with other arguments"
            text = f"Your answer changed nothing: {own.call_id} was already {first.verdict}{how}."
            yield ag.AssistantMessage(id=f"late-{own.call_id}", content=text)
