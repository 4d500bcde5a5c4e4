"""Anthropic's Messages protocol."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

from pydantic_core import from_json

from dawam.session.context.messages import (
    AssistantMessage,
    Effort,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)

from .base import ProviderError
from .call_ids import with_provider_ids
from .wire import (
    Json,
    Layout,
    Reader,
    Stop,
    arrange,
    call_name,
    count,
    definition,
    encoded,
    ids_in_layout,
    join,
    present,
    string,
)

_CALL_ID = r"[A-Za-z0-9_-]{1,64}"
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 24_576}
_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "tool_use": "end",
    "stop_sequence": "end",
    "max_tokens": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


@dataclass(frozen=True)
class Models:
    """The limits of a group of models."""

    pattern: str
    """A regular expression that is searched for in a model's name."""
    max_tokens: int
    """The most tokens that these models can write. The protocol requires a limit in every request."""
    thinks_on_budget: bool = False
    """These models predate adaptive thinking, and take a budget of thinking tokens."""


@dataclass(frozen=True)
class Messages:
    path: ClassVar[str] = "/v1/messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2026-10-21"}

    models: Sequence[Models]
    """The first group that matches applies. The last must match any name."""

    def reader(self) -> Reader:
        return _Reader()

    def body(self, request: Request) -> Json:
        model = next(models for models in self.models if re.search(models.pattern, request.model))
        limit = request.max_output_tokens or model.max_tokens
        tools = [definition(tool, "input_schema") for tool in request.tools]
        system = [_text(request.system)] if request.system.strip() else []
        messages = _messages(request)
        thinking = _thinking(model, request.effort, limit)
        if thinking and model.thinks_on_budget and not _began_with_thinking(turn := _open_turn(messages)):
            # Such a model refuses to begin thinking in the middle of a turn, so turn it off until the turn ends.
            thinking = {}
            for message in turn:
                message["content"] = [block for block in message["content"] if block["type"] not in _THINKING_BLOCKS]
        # The cache is searched only 20 blocks back from a marker, and one turn can add more,
        # so the end of the previous request is marked as well as the end of this one.
        ends = [message["content"] for message in messages[-3:] if message["role"] == "user"]
        for blocks in filter(None, [system or tools, *ends]):
            blocks[-1]["cache_control"] = {"type": "ephemeral"}
        return present(
            model=request.model,
            stream=True,
            max_tokens=limit,
            **thinking,
            tools=tools,
            system=system,
            messages=messages,
        )


def _thinking(model: Models, effort: Effort | None, limit: int) -> Json:
    if effort is None:
        return {}
    if model.thinks_on_budget:
        budget = min(_BUDGETS.get(effort, 0), limit * 3 // 4)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget >= _BUDGETS["minimal"] else {}
    if effort == "none":  # The newest models refuse to have thinking disabled.
        return {"output_config": {"effort": "low"}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low" if effort == "minimal" else effort}}


def _open_turn(messages: list[Json]) -> list[Json]:
    """The assistant's messages since it last replied without calls. Anthropic counts them as one turn."""
    replies = [message for message in reversed(messages) if message["role"] == "assistant"]
    return [*takewhile(lambda reply: any(block["type"] == "tool_use" for block in reply["content"]), replies)][::-1]


def _began_with_thinking(turn: list[Json]) -> bool:
    """A turn that has not begun counts as having begun with thinking."""
    return not turn or turn[0]["content"][0]["type"] in _THINKING_BLOCKS


def _messages(request: Request) -> list[Json]:
    messages: list[Json] = []
    for message in with_provider_ids(request.messages, _CALL_ID, ids_in_layout):
        match message:
            case UserMessage():
                role, blocks = "user", _content(message, request)
            case ToolMessage():
                result = {"type": "tool_result", "tool_use_id": message.call_id, "content": _content(message, request)}
                role, blocks = "user", [result | present(is_error=message.is_error)]
            case AssistantMessage():
                # Thinking is bound to the prompt before it, and refused once that has changed.
                arranged = arrange(message, None if message.rebased else message.replay)
                role, blocks = "assistant", [_assistant_block(value) for value, _ in arranged]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return messages


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _content(message: UserMessage | ToolMessage, request: Request) -> list[Json]:
    blocks = [_text(message.text)]
    for image in message.images:
        source = {"type": "base64", "media_type": image.media_type, "data": encoded(image, request)}
        blocks.append({"type": "image", "source": source})
    for document in message.documents:
        source = {"type": "base64", "media_type": document.media_type, "data": encoded(document, request)}
        blocks.append({"type": "document", "source": source, "title": document.name})
    return blocks


def _assistant_block(value: Json | str | ToolCall) -> Json:
    match value:
        case ToolCall():
            try:
                arguments = from_json(value.arguments)
            except ValueError:  # Nested too deeply to be written out again.
                arguments = {}
            return {"type": "tool_use", "id": value.id, "name": call_name(value), "input": arguments}
        case str():
            return _text(value)
        case _:
            return value


class _Block:
    def __init__(self, start: Json) -> None:
        self.start = start
        self.pieces = {name: [string(start.get(name))] for name in _DELTAS.values()}

    def __getitem__(self, name: str) -> str:
        return join(self.pieces[name])


class _Reader(Reader):
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._block_at: dict[int, _Block] = {}
        self._usage: dict[str, int] = {}
        self._stop = ""

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                block = self._block_at[event["index"]] = _Block(event["content_block"])
                self._blocks.append(block)
                return block["text"]
            case "content_block_delta" if name := _DELTAS.get(event["delta"]["type"]):
                piece = string(event["delta"][name])
                self._block_at[event["index"]].pieces[name].append(piece)
                return piece if name == "text" else ""
            case "message_delta":
                self._stop = string(event["delta"].get("stop_reason")) or self._stop
                self._count(event.get("usage"))
            case "message_stop":
                self.ended = True
        return ""

    def _count(self, usage: dict[str, Any] | None) -> None:
        """Later counts are running totals, and may leave out what has not changed."""
        self._usage |= {name: value for name, value in (usage or {}).items() if count(value) is not None}

    def reply(self) -> Reply | None:
        if not (self.ended and self._stop):
            return None
        if self._stop == "model_context_window_exceeded":
            raise ProviderError("the response filled the model's context window", "overflow")
        if self._stop not in _STOPS:
            raise ProviderError(f"the provider gave up on the response: {self._stop}", "transient", cause="content")
        layout = Layout()
        for block in self._blocks:
            match block.start["type"]:
                case "text":
                    layout.add_text(block["text"])
                case "tool_use":
                    whole = json.dumps(block.start.get("input") or {})
                    fragments = block.pieces["partial_json"] if block["partial_json"] else [whole]
                    layout.add_call(block.start.get("id"), string(block.start["name"]), fragments)
                case "thinking" if block["signature"]:
                    layout.add_reasoning(block.start | {"thinking": block["thinking"], "signature": block["signature"]})
                case "redacted_thinking":
                    layout.add_reasoning(block.start)
        if self._stop == "tool_use" and not (layout.calls or layout.text):
            return None
        return layout.reply(_STOPS[self._stop], self._counted())

    def _counted(self) -> Usage | None:
        if "input_tokens" not in self._usage:
            return None
        read, written = self._usage.get("cache_read_input_tokens"), self._usage.get("cache_creation_input_tokens")
        return Usage(
            input_tokens=self._usage["input_tokens"] + (read or 0) + (written or 0),
            output_tokens=self._usage.get("output_tokens", 0),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
