"""Anthropic's Messages protocol."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic_core import from_json

from ...session.messages import AssistantMessage, Effort, Reply, Request, ToolCall, ToolMessage, Usage, UserMessage
from .base import ProviderError
from .wire import Json, Layout, Reader, Stop, arrange, call_name, count, definition, encoded, join, present, string

_MAX_TOKENS = 32_000
"""The protocol demands a limit. Every model since Claude 4 allows this one."""
_BEFORE_ADAPTIVE_THINKING = re.compile(r"claude-(3|[a-z]+-4(-[015])?(-\d{8})?$)")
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


class Messages:
    path: ClassVar[str] = "/v1/messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2026-10-21"}

    def reader(self) -> Reader:
        return _Reader()

    def body(self, request: Request) -> Json:
        limit = request.max_output_tokens or _MAX_TOKENS
        tools = [definition(tool, "input_schema") for tool in request.tools]
        system = [_text(request.system)] if request.system.strip() else []
        messages = _messages(request)
        # The cache is searched only 20 blocks back from a marker, and one turn can add more,
        # so the end of the previous request is marked as well as the end of this one.
        ends = [message["content"] for message in messages[-3:] if message["role"] == "user"]
        for blocks in filter(None, [system or tools, *ends]):
            blocks[-1]["cache_control"] = {"type": "ephemeral"}
        return present(
            model=request.model,
            stream=True,
            max_tokens=limit,
            **_thinking(request.model, request.effort, limit),
            tools=tools,
            system=system,
            messages=messages,
        )


def _thinking(model: str, effort: Effort | None, limit: int) -> Json:
    if effort is None:
        return {}
    if _BEFORE_ADAPTIVE_THINKING.match(model):
        budget = min(_BUDGETS.get(effort, 0), limit * 3 // 4)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget >= _BUDGETS["minimal"] else {}
    if effort == "none":  # The newest models refuse to have thinking disabled.
        return {"output_config": {"effort": "low"}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low" if effort == "minimal" else effort}}


def _messages(request: Request) -> list[Json]:
    messages: list[Json] = []
    for message in request.messages:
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
            raise ProviderError(f"the provider gave up on the response: {self._stop}", "transient")
        layout = Layout()
        for block in self._blocks:
            match block.start["type"]:
                case "text":
                    layout.add_text(block["text"])
                case "tool_use":
                    arguments = block["partial_json"] or json.dumps(block.start.get("input") or {})
                    layout.add_call(string(block.start["name"]), arguments)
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
