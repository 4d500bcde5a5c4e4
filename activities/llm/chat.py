"""Requests in the Chat Completions protocol, which many servers speak, each in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ...session.messages import AssistantMessage, Image, Request, ToolMessage, UserMessage
from .chat_reader import ChatReader
from .wire import Json, call_name, data_url, definition, present


@dataclass(frozen=True)
class Chat:
    """The fields are a server's deviations from OpenAI's."""

    path: ClassVar[str] = "/chat/completions"
    headers: ClassVar[Mapping[str, str]] = {}

    limit_field: str = "max_completion_tokens"
    nested_effort: bool = False
    """It reads `reasoning.effort`, not `reasoning_effort`."""
    marks_cache_for: tuple[str, ...] = ()
    """Beginnings of the names of models that cache only when asked."""
    needs_reasoning_content: bool = False
    """It refuses an assistant message without that field, even one that another model wrote."""
    unsigned_call: Json | None = None
    """The `extra_content` that it wants on a first call that it did not sign."""
    counts_reasoning_apart: bool = False
    """Reasoning is in `total_tokens` only."""

    def reader(self) -> ChatReader:
        return ChatReader(self.counts_reasoning_apart)

    def body(self, request: Request) -> Json:
        effort = request.effort
        return present(
            model=request.model,
            stream=True,
            stream_options={"include_usage": True},
            **{self.limit_field: request.max_output_tokens},
            **({"reasoning": present(effort=effort)} if self.nested_effort else {"reasoning_effort": effort}),
            cache_control=request.model.startswith(self.marks_cache_for) and {"type": "ephemeral"},
            tools=[{"type": "function", "function": definition(tool)} for tool in request.tools],
            messages=self._messages(request),
        )

    def _messages(self, request: Request) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": request.system}] if request.system.strip() else []
        # A tool message holds only text, and nothing may come between two, so their images follow the last.
        images: list[Json] = []
        unanswered = 0
        for message in request.messages:
            match message:
                case UserMessage(text, ()):
                    messages.append({"role": "user", "content": text})
                case UserMessage(text, shown):
                    parts = [{"type": "text", "text": text}, *(_image(image, request) for image in shown)]
                    messages.append({"role": "user", "content": parts})
                case AssistantMessage():
                    messages.append(self._assistant(message))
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

    def _assistant(self, message: AssistantMessage) -> Json:
        replay: Any = message.replay or {}
        wire: Json = {"role": "assistant", "content": message.text if message.text.strip() else ""}
        if replay.get("reasoning_content") or self.needs_reasoning_content:
            wire["reasoning_content"] = replay.get("reasoning_content", "")
        details = [part for part in replay.get("reasoning_details", ()) if _still_valid(part, message)]
        calls: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call_name(call), "arguments": call.arguments}}
            for call in message.calls
        ]
        for call, extra in zip(calls, replay.get("extra_content") or [self.unsigned_call], strict=False):
            if extra:
                call["extra_content"] = extra
        return wire | present(reasoning_details=details, tool_calls=calls)


def _image(image: Image, request: Request) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image, request)}}


def _still_valid(detail: Json, message: AssistantMessage) -> bool:
    """Anthropic's rules for thinking hold behind a gateway too."""
    if not str(detail.get("format")).startswith("anthropic"):
        return True
    return not message.rebased and bool(detail.get("signature") or detail.get("data"))
