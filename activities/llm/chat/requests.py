"""Building requests in the Chat Completions protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dawam.activities.llm.call_ids import with_provider_ids
from dawam.activities.llm.wire import Json, call_name, data_url, definition, openai_file, present
from dawam.session.context.messages import AssistantMessage, Image, Request, ToolCall, ToolMessage, UserMessage

from .reader import ChatReader

_CALL_ID = r"[A-Za-z0-9_.:-]{1,128}"
"""This is wider than OpenAI's rule, since a server accepts its own ids, such as Kimi's `functions.Bash:0`."""
_OTHER_LIMIT_FIELD = {"max_completion_tokens": "max_tokens", "max_tokens": "max_completion_tokens"}


@dataclass(frozen=True)
class Chat:
    """The protocol as one server speaks it. The fields describe how that server differs from OpenAI's."""

    path: ClassVar[str] = "/chat/completions"
    headers: ClassVar[Mapping[str, str]] = {}

    limit_field: str = "max_completion_tokens"
    nested_effort: bool = False
    """The server reads `reasoning.effort`, not `reasoning_effort`."""
    marks_cache_for: tuple[str, ...] = ()
    """Name prefixes of the models that cache a prompt only when asked to."""
    missing_reasoning: Mapping[str, str] = field(default_factory=dict)
    """By name prefix, the `reasoning_content` that a model requires on a message that has none."""
    unsigned_detail: Mapping[str, Json] = field(default_factory=dict)
    """By name prefix, the entry of `reasoning_details` that a model requires for calls that it did not sign."""
    unsigned_call: Json | None = None
    """The `extra_content` that the server requires on a message's first call, if it did not sign that call."""
    counts_reasoning_apart: bool = False
    """The server counts reasoning tokens only in `total_tokens`."""
    cuts_prompts: bool = False
    """The server truncates a prompt that is too long, and reports no error."""
    refused: frozenset[str] = frozenset()
    """Fields that the server does not know. They are left out, but the output limit is sent under its other name."""

    def reader(self) -> ChatReader:
        return ChatReader(self.counts_reasoning_apart)

    def body(self, request: Request) -> Json:
        effort = request.effort
        limit_field = _OTHER_LIMIT_FIELD[self.limit_field] if self.limit_field in self.refused else self.limit_field
        body = present(
            model=request.model,
            stream=True,
            stream_options={"include_usage": True},
            **{limit_field: request.max_output_tokens},
            **({"reasoning": present(effort=effort)} if self.nested_effort else {"reasoning_effort": effort}),
            cache_control={"type": "ephemeral"} if request.model.startswith(self.marks_cache_for) else None,
            tools=[{"type": "function", "function": definition(tool)} for tool in request.tools],
            messages=self._messages(request),
        )
        for name in self.refused - {limit_field}:
            for part in _parts(body):
                part.pop(name, None)
        return body

    def _messages(self, request: Request) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": request.system}] if request.system.strip() else []
        # Tool messages hold only text and must be adjacent, so their images go in a user message after the last one.
        images: list[Json] = []
        unanswered = 0
        for message in with_provider_ids(request.messages, _CALL_ID, lambda replay: replay.get("ids", [])):
            match message:
                case UserMessage(text, (), ()):
                    messages.append({"role": "user", "content": text})
                case UserMessage(text, shown, documents):
                    parts: list[Json] = [{"type": "text", "text": text}, *(_image(image, request) for image in shown)]
                    parts += [{"type": "file", "file": openai_file(one, request)} for one in documents]
                    messages.append({"role": "user", "content": parts})
                case AssistantMessage():
                    messages.append(self._assistant(message, request.model))
                    unanswered = len(message.calls)
                case ToolMessage(call_id, text, shown):
                    messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
                    unanswered -= 1
                    if shown:
                        images.append({"type": "text", "text": f"From the result of {call_id}:"})
                        images += [_image(image, request) for image in shown]
                    if images and not unanswered:
                        messages.append({"role": "user", "content": images})
                        images = []
        return messages

    def _assistant(self, message: AssistantMessage, model: str) -> Json:
        replay: Any = message.replay or {}
        text = replay.get("thought", "") + message.text
        wire: Json = {"role": "assistant", "content": text if text.strip() else ""}
        if (reasoning := replay.get("reasoning_content") or _for_model(self.missing_reasoning, model)) is not None:
            wire["reasoning_content"] = reasoning
        details = [part for part in replay.get("reasoning_details", ()) if _still_valid(part, message)]
        is_signed = any(part.get("data") or part.get("signature") for part in details)
        if message.calls and not is_signed and (placeholder := _for_model(self.unsigned_detail, model)):
            details.append(placeholder)
        details = [_naming_its_call(part, replay.get("ids", []), message.calls) for part in details]
        calls: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call_name(call), "arguments": call.arguments}}
            for call in message.calls
        ]
        for call, extra in zip(calls, replay.get("extra_content") or [self.unsigned_call], strict=False):
            if extra:
                call["extra_content"] = extra
        return wire | present(reasoning=replay.get("reasoning"), reasoning_details=details, tool_calls=calls)


def fields_of(body: Json) -> set[str]:
    return {name for part in _parts(body) for name in part}


def _parts(body: Json) -> list[Json]:
    """The request, its messages and their calls."""
    messages = body.get("messages", [])
    return [body, *messages, *(call for message in messages for call in message.get("tool_calls", ()))]


def _for_model(values: Mapping[str, Any], model: str) -> Any:
    return next((value for beginning, value in values.items() if model.startswith(beginning)), None)


def _naming_its_call(detail: Json, provider_ids: list[str], calls: Sequence[ToolCall]) -> Json:
    """A signature may name a call, and must do so by the id that the call has in this request."""
    for provider_id, call in zip(provider_ids, calls, strict=False):
        if provider_id and detail.get("id") == provider_id:
            return detail | {"id": call.id}
    # Gemini signs the first call, whose id may be missing, or not stored by an earlier release.
    signs_first_call = detail.get("type") == "reasoning.encrypted" and str(detail.get("format")).startswith("google")
    return detail | {"id": calls[0].id} if calls and signs_first_call else detail


def _image(image: Image, request: Request) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image, request)}}


def _still_valid(detail: Json, message: AssistantMessage) -> bool:
    """Anthropic's rules for thinking apply behind a gateway too."""
    if not str(detail.get("format")).startswith("anthropic"):
        return True
    return not message.rebased and bool(detail.get("signature") or detail.get("data"))
