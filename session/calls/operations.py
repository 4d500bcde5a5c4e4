"""Operations: serializable, versioned descriptions of work, and what comes of them."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, JsonValue

from dawam.session.context.messages import Image
from dawam.session.record import Record
from dawam.session.settings.configuration import Isolation

from .files_read import FilesRead, FileUse

FinalState = Literal["completed", "failed", "cancelled", "lost"]
OperationState = Literal["pending", "running"] | FinalState
ResultCause = Literal["not-run", "cancelled", "lost", "limit", "failed"]
"""Why a call's result is an error. With `limit`, its agent reached one."""

CANCEL = "cancel"
WAIT = "dawam/wait"
AGENT = "dawam/agent"
"""The types of operation that the coordinator carries out itself."""
BASH = "bash"
FUNCTION = "function/"
"""How the type of a function tool's operation begins."""

WITH_BASH = ("BashOutput", "BashInput")
"""The tools that naming Bash brings along, on a worker that has them."""

LONGEST_WAIT = 1e9


class Work(Record):
    """What a translator asks for. Recording it under an id makes it an operation."""

    type: str
    """Names the executor."""
    version: int = 1
    input: JsonValue = None
    retry_safe: bool = False
    """Whether it may start again when its outcome is lost."""
    schema_digest: str | None = None
    """Of the schema that let unknown fields of the input pass. Under another schema, they may be renamed ones."""
    in_order: Literal[True] | None = None
    """It is quick, and later work may depend on it. So whatever is sent to the host after it waits for its end."""
    file: str | None = None
    """What it changes. Changes to one file keep the order of their response, in whatever order they are approved."""
    about: str | None = None
    """The call whose running command it reads or types into."""
    unsandboxed: Literal[True] | None = None
    """It asks to run outside the sandbox."""


class Operation(Work):
    id: str


class Wait(Record):
    """What an operation waits for, with no activity. All but an agent can be ended by a `result` control."""

    on: Literal["result", "question", "timer", "agent", "client"]
    what: str = ""
    """The question, or else a few words for the model and for people."""
    seconds: float | None = Field(None, ge=0, le=LONGEST_WAIT)


class Outcome(Record):
    """How an operation ended."""

    state: FinalState = "completed"
    output: JsonValue = None
    error: str | None = None
    """Why it did not complete."""
    images: tuple[Image, ...] | None = None
    wait: Wait | None = None
    """The host's part is over, and the real outcome is still to come."""
    runs_on: Literal[True] | None = None
    """This is the call's result, but its command goes on in the background."""
    cause: Literal["not-run", "limit"] | None = None
    """Says more than `state` does."""
    file: FileUse | None = None


WITHHELD = Outcome(
    state="cancelled", cause="not-run", error="Not run: the rules for this tool were tightened before it started."
)
"""The outcome of an operation that was sent to its host, but that the host was then told not to start."""


def cause_of(outcomes: Sequence[Outcome]) -> ResultCause:
    """For a result that is an error."""
    for outcome in outcomes:
        if outcome.cause:
            return outcome.cause
        if outcome.state == "cancelled" or outcome.state == "lost":
            return outcome.state
    return "failed"


class Result(Record):
    """What the model is told of a call."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] | None = None


class Confinement(Record):
    """Whether one operation runs in its session's sandbox."""

    isolation: Isolation | Literal["none"]
    is_strict: bool = False
    """No call of the session may leave the sandbox."""


class Assignment(Record):
    """An operation, with what its manager needs to know of the session."""

    operation: Operation
    session: str
    workspace: str
    context: JsonValue = None
    confined: Literal[True] | None = None
    """The session has no shell, so the built-in tools read only its workspace."""
    call_id: str | None = None
    input_id: str | None = None
    in_background: Literal[True] | None = None
    """The call has had its result, so this watch is for the command's end."""
    subject: str | None = None
    """The operation of the call that this one is `about`."""
    root: str | None = None
    """For a subagent: the session at the top of its tree, whose sandbox it shares."""
    files: FilesRead | None = None
    """For a change to a file: what the model had read when it made the call."""
    confinement: Confinement | None = None
    """The host fills this in."""


def without_restart(assignment: Assignment) -> Assignment:
    """A manager that is given this reports the operation as lost, where it might have started it again."""
    return assignment.model_copy(update={"operation": assignment.operation.model_copy(update={"retry_safe": False})})
