"""What a test's script sees of a request, and what it may answer."""

import json
import threading
import time
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Msg:
    """One user text block, assistant message or tool result, whatever the protocol."""

    role: str
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is (id, name, arguments)."""
    call_id: str | None = None
    images: int = 0
    reasoning: bool = False
    """Signed reasoning came back with it."""
    documents: tuple = ()
    """Each PDF's name and bytes."""


@dataclass(eq=False)
class Seen:
    """An accepted request. Its parts are shared with other requests: don't change them."""

    protocol: str
    """chat, responses or messages."""
    body: dict = field(repr=False)
    system: str = field(repr=False)
    tools: list
    messages: list = field(repr=False)
    tokens: int
    headers: Any = field(default=None, repr=False)
    """Names match in any case."""
    port: int = 0
    """The client's, which tells connections apart."""
    time: float = field(default_factory=time.monotonic)
    closed: threading.Event = field(default_factory=threading.Event, repr=False)

    @property
    def model(self):
        return self.body["model"]

    @property
    def results(self):
        return {message.call_id: message.text for message in self.messages if message.role == "tool"}

    @property
    def user_texts(self):
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def text(self):
        return "\n".join(message.text for message in self.messages)

    @property
    def new(self):
        start = len(self.messages)
        while start and self.messages[start - 1].role != "assistant":
            start -= 1
        return self.messages[start:]

    @property
    def turn(self):
        return sum(message.role == "assistant" for message in self.messages)


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)
    """A string goes out as it is, so it may be broken JSON."""
    id: str | None = None

    @property
    def raw(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


def bash(command, **more):
    return Call("Bash", {"command": command, **more})


@dataclass
class Say:
    """A streamed reply."""

    text: str = ""
    calls: list = field(default_factory=list)
    _: KW_ONLY
    finish: str | None = None
    """`length` or `refusal`, put in the protocol's words. Anything else goes out as it is."""
    reasoning: bool = False
    pieces: list | None = None
    """The text's deltas."""
    delay: float = 0
    """Seconds before each piece."""
    usage: Any = None
    """(input, output) tokens, a Usage, or a dict of Usage's fields."""
    cut: bool = False
    """Drop the connection before the reply's end."""
    stall: bool = False
    """Send the pieces, or no byte at all, then wait for the client to hang up."""
    error: "Fail | None" = None
    """End the stream with this error instead."""

    def __post_init__(self):
        if self.pieces is None:
            self.pieces = [self.text] if self.text else []
        self.pieces = list(self.pieces)
        self.text = "".join(self.pieces)


@dataclass
class Fail:
    """An error, in the protocol's form."""

    status: int
    message: str
    _: KW_ONLY
    headers: dict | None = None
    code: str | None = None


@dataclass
class Raw:
    """A response given byte for byte. A list is sent as one chunk for each element."""

    body: bytes | str | list
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict | None = None
    then_repeat: str | None = None
    """Never end: send this every 20 ms until the client hangs up."""
