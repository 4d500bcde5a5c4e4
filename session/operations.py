"""Operations: serializable, versioned descriptions of work, and what comes of them."""

from typing import Literal

from pydantic import JsonValue

from .messages import Image
from .record import Record

FinalState = Literal["completed", "failed", "cancelled", "lost"]
OperationState = Literal["pending", "running"] | FinalState

CANCEL = "cancel"
"""The one type of operation that the coordinator carries out itself."""


class Work(Record):
    """What a translator asks for. Recording it under an id makes it an operation."""

    type: str
    """Names the executor."""
    version: int = 1
    input: JsonValue = None
    retry_safe: bool = False
    """Whether it may start again when its outcome is lost."""


class Operation(Work):
    id: str


class Outcome(Record):
    """How an operation ended."""

    state: FinalState = "completed"
    output: JsonValue = None
    error: str | None = None
    """Why it did not complete."""
    images: tuple[Image, ...] | None = None


class Result(Record):
    """What the model is told of a call."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] | None = None


class Assignment(Record):
    """An operation, with what its manager needs to know of the session."""

    operation: Operation
    session: str
    workspace: str
    context: JsonValue = None
