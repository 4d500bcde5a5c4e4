"""The three routes. A stream makes one assistant message: the reply to one of the user's messages."""

import json
from collections.abc import AsyncIterator, Container, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from starlette.responses import JSONResponse, Response

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.chats.decisions import LateDecisions, card, card_fields
from dawam.frontends.web.chats.ending import calls_for
from dawam.frontends.web.chats.run import Run, whole_log
from dawam.frontends.web.events import event_stream
from dawam.frontends.web.request import ApiRequest
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.session.subagents.protocol import CallStatus

from .chunks import Chunks, ClientMessage
from .inputs import Plan, UIMessage, plan_of, read_chat
from .transcript import REPLY_PREFIX, Part, Transcript, as_value, key_of, message_id, path_of, tool_part

Batches = AsyncIterator[Iterable[dict[str, Any]]]
"""Chunks, in groups that are sent together."""

_FINISH_REASONS = {"answered": "stop", "waiting": "tool-calls"}


async def vercel_ai(request: ApiRequest) -> Response:
    """Send a chat of Vercel's AI SDK, whose id is the session, and stream the reply. A retry repeats nothing."""
    chat = await read_chat(request)
    await request.caller.require_writable(chat.id, may_be_absent=True)
    run, transcript = await _open(request, chat.id)
    plan = await plan_of(chat, run, transcript)
    await run.send(plan.inputs)
    return _response(run, _Reply(run, transcript, plan, chat.messages).stream())


async def vercel_ai_stream(request: ApiRequest) -> Response:
    """Stream the latest reply from its start, even if it is complete by now. A chat with no message gives 204."""
    run, transcript = await _open_visible(request)
    # An input that hooks are reviewing is not in the log yet, and may be the message whose reply is wanted.
    run.unread = {run.state.hooks.input.id} if run.state.hooks.input else set()
    if not (run.unread or _latest(run, transcript)):
        return Response(status_code=204)
    return _response(run, _resumed(run, transcript))


async def vercel_ai_messages(request: ApiRequest) -> Response:
    """The conversation so far as the AI SDK's UI messages, to give to `useChat` after a reload."""
    run, transcript = await _open_visible(request)
    messages: list[dict[str, Any]] = []
    exchanges = list(transcript.exchanges.values())
    for exchange, following in zip_longest(exchanges, exchanges[1:]):
        own_id, reply = exchange.id, ClientMessage()
        parts = transcript.between(exchange.message.seq, following.message.seq if following else None)
        asked = {} if following else _asked(run, transcript, own_id, parts, calls_for(request.caller, run.state))
        list(reply.update({key: part for key, part in parts.items() if key not in asked}, transcript.turns))
        list(reply.end(asked))
        metadata = {"state": "waiting" if asked else run.state.inputs.answer(exchange.awaited).state}
        messages.append({"id": own_id, "role": "user", "parts": transcript.user_parts(exchange.message)})
        if reply.parts:
            messages.append(
                {"id": REPLY_PREFIX + own_id, "role": "assistant", "parts": reply.as_list(), "metadata": metadata}
            )
    return JSONResponse(messages)


async def _open_visible(request: ApiRequest) -> tuple[Run, Transcript]:
    session = request.path_parameter("session")
    await request.caller.require_visible(session, may_be_absent=True)
    return await _open(request, session)


async def _open(request: ApiRequest, session: str) -> tuple[Run, Transcript]:
    items = await whole_log(request, session)
    return Run(request, session, items), Transcript(request.session_path(session), current_branch(items))


def _response(run: Run, batches: Batches) -> Response:
    async def encoded() -> AsyncIterator[bytes]:
        try:
            async for chunks in batches:
                if text := "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks):
                    yield text.encode()
        except (DawamError, RefusalError) as error:
            yield f"data: {json.dumps({'type': 'error', 'errorText': str(run.request.refusal(error))})}\n\n".encode()
        yield b"data: [DONE]\n\n"

    response = event_stream(encoded(), run.closing)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def _latest(run: Run, transcript: Transcript) -> Plan | None:
    queued = [one.input.id for one in run.state.inputs.queued.values() if isinstance(one.input, inbox.ExternalInput)]
    if queued:
        return Plan(message_id(queued[-1]), queued[-1])
    latest = transcript.latest
    return Plan(latest.id, latest.awaited) if latest else None


async def _resumed(run: Run, transcript: Transcript) -> Batches:
    async for items in run.follow([]):
        transcript = await _after(run, transcript, items)
    if plan := _latest(run, transcript):
        async for chunks in _Reply(run, transcript, plan).stream():
            yield chunks


async def _after(run: Run, transcript: Transcript, items: Sequence[log.Item]) -> Transcript:
    """The transcript with the run's new items. A fork may go back to any branch, so the log is then read again."""
    if any(isinstance(item, log.Forked) for item in items):
        so_far = [item for item in await whole_log(run.request, run.session) if item.seq <= run.state.seq]
        return Transcript(run.request.session_path(run.session), current_branch(so_far))
    for item in items:
        transcript.apply(item)
    return transcript


def _asked(
    run: Run, transcript: Transcript, message: str, own: Container[str], calls: Iterable[CallStatus]
) -> dict[str, Part]:
    """The parts that ask the caller about these calls, in the reply to `message`, whose own calls are `own`.

    A call of a subagent or of an earlier reply gets a part here too, since the SDK acts only on the last message. Such
    a part has an id of its own, because the SDK gives an answer to the first part that has the id.
    """
    asked = {}
    for call in calls:
        key = call.call_id if call.call_id in own else f"{call.call_id}@{message}"
        arguments = {"question": call.detail} if call.waits_for == "question" else call.arguments or {}
        part = tool_part(
            call.tool, key, transcript.parts.get(call.call_id, {}).get("input") or as_value(json.dumps(arguments))
        )
        approval = {"id": f"{key}@{run.state.seq}", "requestReason": card(call), "descriptor": card_fields(call) or {}}
        if call.waits_for == "approval":
            asked[key] = part | {"state": "approval-requested", "approval": approval}
        else:
            asked[key] = part | {"providerExecuted": False}
    return asked


class _Reply:
    def __init__(self, run: Run, transcript: Transcript, plan: Plan, theirs: Sequence[UIMessage] = ()) -> None:
        """`theirs` are the messages of the request. They decide only what this client need not be sent again."""
        self._run = run
        self._transcript = transcript
        self._plan = plan
        self._client = ClientMessage(_parts(plan.continued) if plan.continued else ())
        self._from_elsewhere = {key: part for key, part in self._client.parts.items() if "@" in key}
        others = [one for one in theirs if plan.continued and one is not plan.continued]
        self._in_other_messages = {key_of(part) for message in others for part in _parts(message)}
        self._late = LateDecisions(plan.decisions, names_approver=run.request.caller.access.details)

    async def stream(self) -> Batches:
        run, plan = self._run, self._plan
        yield [{"type": "start", "messageId": REPLY_PREFIX + plan.message}]
        yield [*(_transient("warning", text) for text in plan.warnings), *self._update()]
        # An answer to a call may let an earlier message's work go on.
        earlier = run.state.inputs.unanswered if plan.continued or not plan.inputs else []
        async for items in run.follow([*earlier, plan.awaited]):
            self._transcript = await _after(run, self._transcript, items)
            self._transcript.live(run.reader.live)
            yield self._update()
        yield self._end()

    def _update(self) -> Chunks:
        run, transcript = self._run, self._transcript
        if (live := run.reader.new_live_fields()) is not None:
            yield _transient("live", live)
        # Until then, the log still has the reply that a fork will abandon, or the call that the client has answered.
        controls = [one.id for one in run.sent if isinstance(one.payload, inbox.CallControl | inbox.ForkAt)]
        if run.unread or any(run.state.inputs.answer(input_id).state == "pending" for input_id in controls):
            return
        for _, text in self._late.notices((), run.state):
            yield _transient("warning", text)
        # The client may answer only once the stream has ended, so the calls that wait for it are kept until then.
        waiting = {call.call_id for call in calls_for(run.request.caller, run.state)}
        # A hook may yet hold the calls that it is reviewing.
        waiting |= {call_id for call_id, call in run.state.calls.open.items() if call.unreviewed}
        parts = {key: self._outcome(key, part) for key, part in self._from_elsewhere.items()}
        wanted = {key: part for key, part in (self._parts() | parts).items() if path_of(key) not in waiting}
        yield from self._client.update(wanted, transcript.turns)

    def _parts(self) -> dict[str, Part]:
        exchange = self._transcript.exchanges.get(self._plan.message)
        parts = self._transcript.reply(exchange) if exchange else {}
        return {key: part for key, part in parts.items() if key not in self._in_other_messages}

    def _outcome(self, key: str, theirs: Part) -> Part:
        """What became of a call from elsewhere that the client was asked about."""
        if part := self._transcript.parts.get(path_of(key)):
            return part | {"toolCallId": key}
        # A subagent's results are not in this log.
        part = tool_part(theirs["type"].removeprefix("tool-"), key, theirs.get("input"))
        if decision := self._run.state.calls.decisions.get(path_of(key)):
            part["approval"] = {"id": key, "approved": decision.verdict == "approved"}
            if decision.verdict == "denied":
                return part | {"state": "output-denied"}
        if theirs.get("state") == "output-error":
            return part | {"state": "output-error", "errorText": theirs.get("errorText", "")}
        return part | {"state": "output-available", "output": theirs.get("output", "The subagent has gone on.")}

    def _end(self) -> Chunks:
        ending, plan = self._run.ending, self._plan
        # A part that the client still has is in an earlier step, so its call is asked as one from elsewhere.
        own = self._parts().keys() - self._client.parts.keys()
        asked = _asked(self._run, self._transcript, plan.message, own, ending.calls)
        yield from self._client.end(asked)
        state = "waiting" if asked and not ending.is_error else ending.answer.state
        yield {"type": "message-metadata", "messageMetadata": {"state": state}}
        if plan.refusal or ending.is_error:
            yield {"type": "error", "errorText": plan.refusal or ending.answer.text}
        else:
            yield {"type": "finish", "finishReason": _FINISH_REASONS.get(state, "other")}


def _parts(message: UIMessage) -> list[Part]:
    return [part.model_dump(by_alias=True, exclude_unset=True) for part in message.parts]


def _transient(name: str, data: object) -> dict[str, Any]:
    return {"type": f"data-{name}", "data": data, "transient": True}
