"""The items of the session log. This is a stored format: see docs/versions.md before changing it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue

from .inbox import Control, Delivery, SettingsPatch
from .messages import Image, ToolCall, Usage
from .operations import Operation, OperationState, Outcome
from .record import VERSION, Record, check_version
from .settings import Configuration

AnswerState = Literal["unknown", "pending", "answered", "failed", "limit", "stopped", "rejected"]
CompactionCause = Literal["usage", "control", "overflow"]
StopReason = Literal["stop", "stop-when-idle"]


class _Item(Record):
    v: int = VERSION
    seq: int = 0
    """Counts from 1, and is never reused."""
    at: FiniteFloat = 0
    """Seconds since the Unix epoch."""


class Opened(_Item):
    """The session began or was resumed."""

    kind: Literal["opened"] = "opened"
    task_queue: str
    settings: SettingsPatch


class Configured(_Item):
    """Settings were resolved. `configuration` is left out if that changed nothing."""

    kind: Literal["settings"] = "settings"
    configuration: Configuration | None = None
    host: str
    warnings: tuple[str, ...] | None = None


class Received(_Item):
    """An external input."""

    kind: Literal["input"] = "input"
    id: str
    text: str
    delivery: Delivery | None = None


class Dequeued(_Item):
    """An input that waited for the session to be idle joins the conversation."""

    kind: Literal["dequeued"] = "dequeued"
    id: str
    text: str


class Controlled(_Item):
    kind: Literal["control"] = "control"
    id: str
    control: Control
    refusal: str | None = None
    """Why it had no effect."""


class Crashed(_Item):
    """A host reported a failure."""

    kind: Literal["crash"] = "crash"
    id: str
    reason: str


class Rejected(_Item):
    """A malformed input. Its id stays free."""

    kind: Literal["rejected"] = "rejected"
    id: str | None = None
    reason: str


class Note(_Item):
    """The coordinator's own word to the model."""

    kind: Literal["note"] = "note"
    cause: Literal["heartbeat", "correction", "gap"]
    text: str


class Turn(_Item):
    """A request began. It is made from the items before this one."""

    kind: Literal["turn"] = "turn"
    number: int
    compaction: CompactionCause | None = None


class Report(Record):
    """What the context builder left out of one request."""

    compacted_through: int | None = None
    """Items up to this seq were sent as a summary."""
    omitted_through: int | None = None
    """Items up to this seq were left out, since summarizing failed."""
    truncated: tuple[int, ...] | None = None
    """The seqs of items whose middle was cut."""
    omitted_images: tuple[str, ...] | None = None


class Responded(_Item):
    kind: Literal["response"] = "response"
    model: str
    text: str | None = None
    calls: tuple[ToolCall, ...] | None = None
    stop: Literal["length", "refusal"] | None = None
    replay: JsonValue = None
    usage: Usage | None = None
    cost: float | None = None
    """In US dollars; None if unknown."""
    tokens: int
    """The size of request and response, reported or else estimated."""
    report: Report | None = None


class Instruction(Record):
    seq: int
    text: str


class Compacted(_Item):
    """From here on, requests hold this item in place of those before `keep_from`."""

    kind: Literal["compaction"] = "compaction"
    keep_from: int
    summary: str | None = None
    failure: str | None = None
    """Why there is no summary of the newest items dropped."""
    instructions: tuple[Instruction, ...]
    """The dropped inputs of the current task, verbatim."""
    open_calls: tuple[str, ...]
    limit: int | None = None
    """The characters kept of each earlier message other than an input."""
    input_limit: int | None = None
    configuration: Configuration
    """A copy, so that no reader need look further back than `keep_from`."""
    usage: Usage | None = None
    cost: float | None = None
    tokens: int
    """The estimated size of what is left."""


class Aborted(_Item):
    """A turn ended without a response."""

    kind: Literal["aborted"] = "aborted"
    cause: Literal["error", "overflow", "interrupt"]
    message: str | None = None


class Translated(_Item):
    """A tool call's status: an error, or its operations."""

    kind: Literal["call"] = "call"
    call_id: str
    tool: str
    error: str | None = None
    operations: tuple[Operation, ...] | None = None
    held: Literal[True] | None = None
    """The operations are pending until the call is approved. Otherwise they are running."""


class OperationChanged(_Item):
    kind: Literal["operation"] = "operation"
    call_id: str
    id: str
    state: OperationState
    host: str | None = None
    """The host of this and later operations, if it has changed."""
    outcome: Outcome | None = None
    """Kept only while the call waits for other operations. After that, the result tells it."""


class Cancelling(_Item):
    kind: Literal["cancelling"] = "cancelling"
    call_id: str


class Resulted(_Item):
    """The one result of a call, as the model is told it."""

    kind: Literal["result"] = "result"
    call_id: str
    tool: str
    text: str
    is_error: Literal[True] | None = None
    images: tuple[Image, ...] | None = None


class Answered(_Item):
    kind: Literal["answer"] = "answer"
    inputs: tuple[str, ...]
    state: AnswerState
    text: str


class ForkPoint(Record):
    """What a fork takes over from the state that the session had at `seq`."""

    seq: int
    configuration: Configuration | None = None
    requested: SettingsPatch
    unfinished: bool
    reply: str
    tokens: int


class Forked(_Item):
    """The items between the point and this one are an abandoned branch."""

    kind: Literal["fork"] = "fork"
    point: ForkPoint
    parent: str | None = None
    """The session that this one left, unless the fork is in place."""
    open_calls: dict[str, str] | None = None
    """The tool of each call that had no result at the point. Their results follow."""


class Closed(_Item):
    kind: Literal["closed"] = "closed"
    reason: StopReason


def _check_version(data: Any) -> Any:
    return check_version(data, "a log item")


Item = Annotated[
    Opened
    | Configured
    | Received
    | Dequeued
    | Controlled
    | Crashed
    | Rejected
    | Note
    | Turn
    | Responded
    | Compacted
    | Aborted
    | Translated
    | OperationChanged
    | Cancelling
    | Resulted
    | Answered
    | Forked
    | Closed,
    Field(discriminator="kind"),
    BeforeValidator(_check_version),
]


def input_id(item: Item) -> str | None:
    """The id that this item uses up, if it records an input."""
    return item.id if isinstance(item, Received | Controlled | Crashed) else None
