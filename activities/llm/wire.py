"""What the three wire protocols share: their interface, and helpers for building requests and reading replies.

A reply may hold things that only its provider understands, such as signed reasoning and the provider's call ids. They
are stored in the reply's `replay` field, and sent back with it in later requests to the same model.
"""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from dawam.session.context.messages import AssistantMessage, Image, Reply, Request, ToolCall, ToolDefinition, Usage
from dawam.session.files import StoredFile
from dawam.session.text import clean_json

from .call_ids import storable_id
from .chat.thought import split_thought

Json = dict[str, Any]
Stop = Literal["end", "length", "refusal"]

_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NO_ARGUMENTS_YET = re.compile(r'\A(\s*(\{\s*\}|null|""))+|(?<=\})\s*\{\}\s*\Z')


class Reader(ABC):
    """Builds a reply from the events of one stream. It may raise any exception for a malformed event."""

    ended = False
    """Whether the protocol's last event has come."""
    model: str | None = None
    """The model's name, from the first event that has one."""

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Process an event, and return the text that it adds."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """Return the reply, or None if the events so far are not a complete response."""

    def done(self) -> None:
        """Process the `[DONE]` that ends some streams."""
        self.ended = True


class Wire(Protocol):
    """A wire protocol. It builds request bodies and reads events, and does no I/O."""

    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]]

    def body(self, request: Request) -> Json:
        """Build the body. The conversation comes last, so that each request extends the previous one's bytes."""

    def reader(self) -> Reader: ...


def definition(tool: ToolDefinition, schema_field: str = "parameters") -> Json:
    return {"name": tool.name, "description": tool.description, schema_field: tool.parameters}


def encoded(shown: Image | StoredFile, request: Request) -> str:
    return base64.b64encode(request.images[shown.blob]).decode()


def data_url(shown: Image | StoredFile, request: Request) -> str:
    return f"data:{shown.media_type};base64,{encoded(shown, request)}"


def openai_file(document: StoredFile, request: Request) -> Json:
    """OpenAI goes by the name's ending, whatever the media type says."""
    name = document.name if document.name.endswith(".pdf") else f"{document.name}.pdf"
    return {"filename": name, "file_data": data_url(document, request)}


def call_name(call: ToolCall) -> str:
    """A valid tool name. A model can make a call under a name that its provider refuses in a later request."""
    return _NOT_IN_NAME.sub("_", call.name[:64]) or "_"


def present(**fields: Any) -> Json:
    """The fields that have a value. Providers refuse empty lists and text where they accept an absent field."""
    return {name: value for name, value in fields.items() if value}


def string(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("expected text")


def join(pieces: Iterable[str]) -> str:
    """Join the pieces, and repair any surrogate pair that was split between two of them."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def join_arguments(fragments: Sequence[str]) -> str:
    """Assemble a call's arguments from their streamed fragments.

    Besides real fragments, a server may send a placeholder such as `{}`, or repeat everything that it has sent so far.
    So several readings are tried. If none is a JSON object, the text is kept as it is, and the model gets an error.
    """
    pieces = [fragment for fragment in fragments if fragment]
    joined = join(pieces)
    without_placeholders = _NO_ARGUMENTS_YET.sub("", joined)
    readings = [joined, without_placeholders]
    if len(pieces) > 1:
        *earlier, last = pieces
        if last.startswith(earlier[-1]) or last == _NO_ARGUMENTS_YET.sub("", join(earlier)):
            readings.append(last)
    return next(filter(is_object, readings), joined if without_placeholders.strip() else "{}")


def count(value: Any) -> int | None:
    """The value if it is a plausible count of tokens, and otherwise None."""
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
    """Drop a `replay` that has characters which cannot be stored. Cleaning it would break its signatures."""
    return replay if replay and clean_json(replay) == replay else None


@dataclass
class Layout:
    """The order of a reply's reasoning, text and calls, which the Responses and Messages protocols keep as `replay`.

    A part is {"reasoning": item}, {"text": length} or {"call": position}, so that nothing is stored twice.
    The last two may have `fields` for their item, and a call has the provider's `id`. A part {"thought": text} holds
    reasoning that was cut from the start of the reply's text. The lengths include it.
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
    """A message's reasoning, text and calls in their original order, each with its fields.

    If the layout is missing or no longer fits the message, the reasoning is left out.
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
    while arranged and isinstance(arranged[-1][0], dict):  # Both protocols refuse a message that ends in reasoning.
        arranged.pop()
    return arranged
