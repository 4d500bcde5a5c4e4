"""What the three protocols share: the shape of one, and the parts of requests and replies that are alike."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from dawam.session.context.messages import AssistantMessage, Image, Reply, Request, ToolCall, ToolDefinition, Usage
from dawam.session.text import clean_json

from .call_ids import storable_id
from .chat.thought import split_thought

Json = dict[str, Any]
Stop = Literal["end", "length", "refusal"]

_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NO_ARGUMENTS_YET = re.compile(r'\A(\s*(\{\s*\}|null|""))+|(?<=\})\s*\{\}\s*\Z')


class Reader(ABC):
    """Makes a reply of one stream's events. It may raise anything at a malformed event."""

    ended = False
    """The protocol's last event has come."""
    model: str | None = None
    """The first that an event names."""

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take an event, and give the text that it adds."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """None if the events so far make no whole response."""

    def done(self) -> None:
        """Take the `[DONE]` that ends some streams."""
        self.ended = True


class Wire(Protocol):
    """A protocol, without I/O."""

    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]]

    def body(self, request: Request) -> Json:
        """The conversation comes last, so that a request's bytes begin with those of the one before."""

    def reader(self) -> Reader: ...


def definition(tool: ToolDefinition, schema_field: str = "parameters") -> Json:
    return {"name": tool.name, "description": tool.description, schema_field: tool.parameters}


def encoded(image: Image, request: Request) -> str:
    return base64.b64encode(request.images[image.blob]).decode()


def data_url(image: Image, request: Request) -> str:
    return f"data:{image.media_type};base64,{encoded(image, request)}"


def call_name(call: ToolCall) -> str:
    """A model can call a name that its provider refuses to be sent."""
    return _NOT_IN_NAME.sub("_", call.name[:64]) or "_"


def present(**fields: Any) -> Json:
    """The fields that have a value. Providers refuse empty lists and text where they accept an absent field."""
    return {name: value for name, value in fields.items() if value}


def string(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("expected text")


def join(pieces: Iterable[str]) -> str:
    """Also mends a surrogate pair that was split between two pieces."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def join_arguments(fragments: Sequence[str]) -> str:
    """A call's arguments. What no reading makes an object of stays as it is, so that the model hears of it.

    Besides the pieces, a server may send a stand-in such as `{}`, or send all that it has so far once more.
    """
    pieces = [fragment for fragment in fragments if fragment]
    joined = join(pieces)
    readings = [joined, _NO_ARGUMENTS_YET.sub("", joined)]
    if len(pieces) > 1:
        *earlier, last = pieces
        if last.startswith(earlier[-1]) or last == _NO_ARGUMENTS_YET.sub("", join(earlier)):
            readings.append(last)
    return next(filter(is_object, readings), joined if readings[1].strip() else "{}")


def count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def openai_usage(usage: Json | None, read: str, written: str) -> Usage | None:
    """Chat Completions and Responses differ only in their names for the two counts."""
    if not usage or (input_tokens := count(usage.get(read))) is None:
        return None
    details = usage.get(f"{read}_details") or {}
    return Usage(
        input_tokens=input_tokens,
        output_tokens=count(usage.get(written)) or 0,
        cache_read_tokens=count(details.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))),
        cache_write_tokens=count(details.get("cache_write_tokens")),
    )


def sendable(replay: Any) -> Any:
    """Cleaning signed reasoning would break its signature, so reasoning that needs it is dropped."""
    return replay if replay and clean_json(replay) == replay else None


@dataclass
class Layout:
    """The order of a reply's reasoning, text and calls, which is its `replay` in Responses and Messages.

    A part is {"reasoning": item}, {"text": length} or {"call": position}, so that nothing is stored twice.
    The last two may have `fields` for their item, and a call has the provider's `id`. A part {"thought": text} is
    what the reply's text began with, and counts in the lengths.
    """

    parts: list[Json] = field(default_factory=list)
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add_reasoning(self, item: Json) -> None:
        self.parts.append({"reasoning": item})

    def add_text(self, text: str, **fields: str) -> None:
        if text:
            self.parts.append({"text": len(text), **present(fields=present(**fields))})
            self.text += text

    def add_call(self, call_id: Any, name: str, fragments: Sequence[str], **fields: str) -> None:
        self.parts.append({"call": len(self.calls), **present(id=storable_id(call_id), fields=present(**fields))})
        self.calls.append(ToolCall(name=name, arguments=join_arguments(fragments)))

    def reply(self, stop: Stop, usage: Usage | None) -> Reply:
        thought, text = split_thought(self.text)
        parts = [{"thought": thought}, *self.parts] if thought else self.parts
        needed = any(part.keys() - {"text", "call"} for part in parts)
        replay = sendable(parts) if needed else None
        return Reply(text=text, calls=tuple(self.calls), stop=stop, usage=usage, replay=replay)


def ids_in_layout(layout: Any) -> list[str]:
    return [part.get("id", "") for part in layout if "call" in part]


def arrange(message: AssistantMessage, layout: Any) -> list[tuple[Json | str | ToolCall, Json]]:
    """A message's reasoning, text and calls in their first order, each with its fields.

    Without a layout that still fits the message, there is no reasoning.
    """
    texts = sum("text" in part for part in layout or ())
    calls = sum("call" in part for part in layout or ())
    if not layout or calls != len(message.calls) or (message.text.strip() and not texts):
        plain: list[str | ToolCall] = [message.text, *message.calls] if message.text.strip() else [*message.calls]
        return [(value, {}) for value in plain]

    arranged: list[tuple[Json | str | ToolCall, Json]] = []
    rest = message.text
    for part in layout:
        if "thought" in part:
            rest = part["thought"] + rest
        elif "reasoning" in part:
            arranged.append((part["reasoning"], {}))
        elif "call" in part:
            arranged.append((message.calls[part["call"]], part.get("fields", {})))
        else:
            texts -= 1
            end = part["text"] if texts else len(rest)  # Redaction may have changed the length.
            text, rest = rest[:end], rest[end:]
            if text.strip():
                arranged.append((text, part.get("fields", {})))
    while arranged and isinstance(arranged[-1][0], dict):  # Both protocols refuse reasoning that leads to nothing.
        arranged.pop()
    return arranged
