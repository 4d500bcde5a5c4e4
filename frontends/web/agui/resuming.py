"""Converts a client's answers to interrupts into controls."""

import json
from collections.abc import Iterator
from contextlib import suppress

from ag_ui import core as ag
from pydantic import Field, JsonValue

from dawam.frontends.web.request import checked
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.record import Record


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


def decisions(run: ag.RunAgentInput) -> Iterator[inbox.Approve | inbox.Deny]:
    """Those of a run's answers that can be read as decisions, whether or not their calls are still held."""
    for entry in run.resume or ():
        with suppress(ResumeError):
            yield decision(entry)
