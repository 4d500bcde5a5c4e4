"""Finds what is new in a request. It repeats the whole chat, and the model is given none of that history.

Only two things are read: the last message if it is the user's, and the user's answers to calls that still wait.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic.alias_generators import to_camel

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.chats import attachments
from dawam.frontends.web.chats.attachments import Attachment, LeftOut
from dawam.frontends.web.chats.body import DROPPED, read_body
from dawam.frontends.web.chats.run import Run, as_input
from dawam.frontends.web.request import ApiRequest, checked
from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import as_typed
from dawam.session.status import calls_of
from dawam.session.text import digest

from .transcript import REPLY_PREFIX, Exchange, Transcript, asked_at, message_id, path_of, version_id

UPLOAD_SCHEME = "dawam:"
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class _Wire(BaseModel):
    """Other fields are ignored, since an app may add its own and the SDK adds new ones."""

    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)


class UIApproval(_Wire):
    id: str
    approved: bool | None = Field(None, strict=True)
    reason: str | None = None


class UIPart(_Wire):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    input: JsonValue = None
    output: JsonValue = None
    error_text: str = ""
    approval: UIApproval | None = None
    provider_executed: bool | None = None
    provider_metadata: JsonValue = None


class UIMessage(_Wire):
    id: str
    role: str
    parts: list[UIPart]


class ChatRequest(_Wire):
    id: str = Field(description="The session")
    messages: list[UIMessage] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: list[dict[str, JsonValue]] = Field([], description="The tools that the client runs, as in `client_tools`")


async def read_chat(request: ApiRequest) -> ChatRequest:
    return checked(ChatRequest, await read_body(request, "parts", _readable))


def _readable(part: Any, marker: str) -> Any:
    match part:
        case {"type": "file", "url": str(url)} if marker in url:
            return part | {"url": ""}
    return part


@dataclass
class Plan:
    """What to send for a request, and which reply to stream."""

    message: str
    """The client's id for the user's message whose reply that is."""
    awaited: str
    inputs: list[inbox.Input] = field(default_factory=list)
    continued: UIMessage | None = None
    """The client's copy of the reply, if it adds to that. Otherwise the client starts with an empty message."""
    decisions: list[inbox.Approve | inbox.Deny] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    """An error to end the stream with. The client has already removed the reply, so it first gets that back."""


async def plan_of(chat: ChatRequest, run: Run, transcript: Transcript) -> Plan:
    last = chat.messages[-1]
    named = next((one for one in chat.messages if one.id == chat.message_id), last)
    if named.role == "assistant" and chat.trigger == "submit-message":
        exchange = transcript.exchanges.get(named.id.removeprefix(REPLY_PREFIX))
        if exchange is None:
            raise UsageError(f"the session has no reply {named.id[:80]!r}. Load its messages again, or send a new one")
        return _with_answers(Plan(exchange.id, exchange.awaited, continued=named), named, run, transcript)
    if last.role != "user":
        raise UsageError("messages: the last one must be the user's, or a reply whose calls the user has answered")

    exchange = transcript.exchanges.get(last.id)
    if exchange and chat.trigger == "regenerate-message":
        return _regenerate(chat, run, transcript, exchange)
    versions = [input_id for input_id in run.state.inputs.answers if message_id(input_id) == last.id]
    files = [part.url for part in last.parts if part.type == "file"]
    as_retry = version_id(last.id, max(len(versions) - 1, 0), files)
    plan = Plan(last.id, exchange.awaited if exchange else (versions or [as_retry])[-1])
    may_be_edit = chat.message_id == last.id
    if may_be_edit and not exchange:
        await _require_not_pending(run, plan.awaited)
    was_abandoned = chat.trigger == "regenerate-message" and run.state.inputs.answer(plan.awaited).state != "pending"
    if versions and not (may_be_edit or was_abandoned):
        return plan

    parts = [_user_part(part) for part in last.parts]
    payload, warnings = await attachments.content(run.request, run.session, parts)
    message = as_input(version_id(last.id, len(versions), files), payload, chat.tools)
    assert isinstance(message, inbox.ExternalInput)
    if exchange and (as_retry, message.text) == (exchange.message.id, as_typed(exchange.message)):
        return plan
    plan = Plan(last.id, message.id, [message], warnings=warnings)
    if exchange:
        plan.inputs.insert(0, _fork(run, exchange.message.seq - 1))
    elif len(chat.messages) > 1:
        # The user may have answered a call and then written, with no request in between.
        _with_answers(plan, chat.messages[-2], run, transcript)
    return plan


async def _require_not_pending(run: Run, input_id: str) -> None:
    with suppress(UnknownSessionError):
        if (await run.request.caller.client.answer(run.session, input_id)).state == "pending":
            raise RefusalError(409, "the session has not read this message yet. Edit it once its reply has begun")


def _regenerate(chat: ChatRequest, run: Run, transcript: Transcript, exchange: Exchange) -> Plan:
    """Apps call `regenerate()` both for another reply and to retry after an error, even one of the network alone.

    The two requests are the same. So calls that have been made are abandoned only if the request names its message.
    """
    plan = Plan(exchange.id, exchange.awaited)
    state, is_latest = run.state.inputs.answer(exchange.awaited).state, exchange is transcript.latest
    if state == "pending":
        return plan
    has_calls = any("toolCallId" in part for part in transcript.reply(exchange).values())
    may_fork = {"fork", "continue"} <= set(run.request.caller.access.grants)
    if may_fork and (chat.message_id or (is_latest and not has_calls)):
        plan.inputs.append(_fork(run, exchange.message.seq))
    elif state == "answered" or not is_latest:
        needs = "regenerate({ messageId })" if may_fork else "the grants fork and continue"
        plan.refusal = f"This message already has its reply, which is shown again. A new reply needs {needs}."
        return plan
    plan.awaited = f"vercel-continue-{run.state.seq}"
    plan.inputs.append(as_input(plan.awaited, inbox.Continue(), chat.tools))
    return plan


def _fork(run: Run, at: int) -> inbox.Input:
    return as_input(f"vercel-fork-{run.state.seq}-{at}", inbox.ForkAt(at=at, keep_settings=True))


def _user_part(part: UIPart) -> attachments.Part:
    if part.type == "text":
        return part.text
    if part.type != "file":
        return LeftOut(part.type, "only text and files are read")
    if part.url.startswith(UPLOAD_SCHEME):
        return Attachment("file", part.filename, part.media_type, ref=part.url.removeprefix(UPLOAD_SCHEME))
    head, _, data = part.url.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        kind = "image" if part.media_type in _IMAGE_TYPES else "file"
        return Attachment(kind, part.filename, part.media_type, data=data)
    return LeftOut("file", attachments.NOT_FETCHED if part.url else DROPPED)


def _with_answers(plan: Plan, reply: UIMessage, run: Run, transcript: Transcript) -> Plan:
    """Put the controls for the answers that a reply holds ahead of the plan's other inputs."""
    waits_for = {call.call_id: call.waits_for for call in calls_of(run.state)}
    controls: dict[str, inbox.CallControl] = {}
    for part in reply.parts:
        call_id = path_of(part.tool_call_id)
        if part.state == "approval-responded" and part.approval and part.approval.approved is not None:
            decide = inbox.Approve if part.approval.approved else inbox.Deny
            plan.decisions.append(decision := decide(call_id=call_id, reason=part.approval.reason))
            # A call can be held again after it was approved. What the client has from before that is no new decision.
            is_new = asked_at(part.approval.id) >= transcript.decided.get(call_id, 0)
            if is_new and waits_for.get(call_id) == "approval":
                controls[call_id] = decision
        elif part.state in ("output-available", "output-error") and waits_for.get(call_id) in ("question", "client"):
            controls[call_id] = _result(call_id, part)
    plan.inputs[:0] = [
        as_input(f"vercel-{run.state.seq}-{digest(control.model_dump_json())}", control)
        for control in controls.values()
    ]
    return plan


def _result(call_id: str, part: UIPart) -> inbox.Complete:
    if part.state == "output-error":
        return inbox.Complete(call_id=call_id, error=part.error_text)
    output = "" if part.output is None else part.output
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    return inbox.Complete(call_id=call_id, text=text)
