"""The provider-neutral request and reply, which every LLM adapter converts from and to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import JsonValue

from dawam.session.files import StoredFile
from dawam.session.record import Record

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ToolDefinition(Record):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema of type object."""
    route: tuple[str, str] | None = None
    """For a tool of an MCP server: the server, and the tool's name there. Never sent to the model."""
    version: int | None = None
    """The version that a function tool declares, if that is not 1. Never sent to the model."""
    client: Literal[True] | None = None
    """The tool comes from the setting `client_tools`. Never sent to the model."""
    read_only: Literal[True] | None = None
    """The tool's author says that it changes nothing, so a plan lets it run. Never sent to the model."""


class Image(Record):
    """An image in the blob store, ready for any provider."""

    blob: str
    media_type: str
    size: int
    """In bytes, before base64."""
    name: str


class ToolCall(Record):
    name: str
    arguments: str
    """In a reply, the text that the model wrote. In a request, always a JSON object."""
    id: str = ""
    """Dawam's own id, given when the reply is recorded. Providers sometimes repeat or omit theirs."""


class Usage(Record):
    input_tokens: int = 0
    """Cached tokens included."""
    output_tokens: int = 0
    """Reasoning included."""
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None


class Reply(Record):
    """One completed response."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Literal["end", "length", "refusal"] = "end"
    """Unless it is `end`, the calls are not run."""
    usage: Usage | None = None
    replay: JsonValue = None
    """What the adapter needs back in later requests, such as signed reasoning. No other code reads it."""
    model: str | None = None
    """The model that answered, if the provider names it. Only traces use it."""
    cost: float | None = None
    """In US dollars, if the price is known. Dawam fills it in for the hook `around_request`."""


@dataclass(frozen=True, slots=True)
class UserMessage:
    text: str
    images: Sequence[Image] = ()
    documents: Sequence[StoredFile] = ()
    """PDFs for the model to read."""


@dataclass(frozen=True, slots=True)
class AssistantMessage:
    """Has text or calls. One ToolMessage for each call follows at once, in the calls' order."""

    text: str
    calls: Sequence[ToolCall] = ()
    replay: JsonValue = None
    """The reply's `replay`, if the model now asked is the one that made it."""
    rebased: bool = False
    """What precedes this message has changed since it was written, which invalidates signed reasoning."""


@dataclass(frozen=True, slots=True)
class ToolMessage:
    call_id: str
    text: str
    images: Sequence[Image] = ()
    is_error: bool = False

    @property
    def documents(self) -> Sequence[StoredFile]:
        """A file that a tool returns is for the user, and does not go to the provider."""
        return ()


Message = UserMessage | AssistantMessage | ToolMessage


@dataclass(frozen=True, slots=True)
class Request:
    """Starts with a UserMessage, never ends with an AssistantMessage, and has no blank user or tool text."""

    model: str
    """The provider's own name for it, without our `PROVIDER:` prefix."""
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolDefinition] = ()
    effort: Effort | None = None
    max_output_tokens: int | None = None
    output_schema: Mapping[str, Any] | None = None
    """The system prompt asks for it already. An adapter may also have the provider enforce it."""
    cache_key: str = ""
    provider: str = ""
    """The `PROVIDER` of the model's name."""
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The key and the headers that the hook `around_request` gave to `send`."""
    images: Mapping[str, bytes] = field(default_factory=dict)
    """The bytes of each image and document in `messages`, by its `blob`."""
