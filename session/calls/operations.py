"""Operations, which are serializable and versioned descriptions of work, and their outcomes."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, JsonValue

from dawam.session.context.messages import Image
from dawam.session.files import StoredFile
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.record import Record
from dawam.session.settings.configuration import Isolation

from .files_read import FilesRead, FileUse
from .instructions import WantedInstructions

FinalState = Literal["completed", "failed", "cancelled", "lost"]
OperationState = Literal["pending", "running"] | FinalState
ResultCause = Literal["not-run", "cancelled", "lost", "limit", "failed"]
"""Why a call's result is an error. `limit` means that its subagent reached a limit."""

CANCEL = "cancel"
WAIT = "dawam/wait"
AGENT = "dawam/agent"
OWN_TYPES = (CANCEL, WAIT, AGENT)
"""The types of operation that the coordinator carries out itself."""
BASH = "bash"
READ = "dawam/read"
EDIT = "dawam/edit"
WRITE = "dawam/write"
FUNCTION = "function/"
"""The prefix of the type of a function tool's operation."""

WITH_BASH = ("BashOutput", "BashInput")
"""The tools that a session gets along with Bash, if its worker has them."""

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
    """A digest of the schema that let the input have unknown fields.

    Under another schema, they may be renamed parameters.
    """
    in_order: Literal[True] | None = None
    """The work is quick, and later work may depend on it.

    So whatever is sent to the host after it waits for its end.
    """
    file: str | None = None
    """The file that it changes. Changes to one file run in the order of their response, however they are approved."""
    about: str | None = None
    """The call whose running command it reads or types into."""
    unsandboxed: Literal[True] | None = None
    """It asks to run outside the sandbox."""
    read_only: Literal[True] | None = None
    """Its tool is declared to change nothing, so it may run during a plan."""


class Operation(Work):
    """A piece of work for a tool call, with the id by which it is started at most once."""

    id: str
    claim: Literal["host", "store"] | None = None
    """Where the record that it has started is kept. With `store`, any host may run it.

    Earlier releases leave this out, and their claims are on the host. They also refuse an operation that has it.
    """


class Wait(Record):
    """What an operation waits for, with no activity running.

    A `result` control can end any wait but that for an agent.
    """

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
    files: tuple[StoredFile, ...] | None = None
    """The files that it hands to the user."""
    wait: Wait | None = None
    """The host's part is over, and the real outcome is still to come."""
    runs_on: Literal[True] | None = None
    """This is the call's result, but its command goes on in the background."""
    cause: Literal["not-run", "limit"] | None = None
    """A more exact cause than `state` gives."""
    file: FileUse | None = None


WITHHELD = Outcome(
    state="cancelled", cause="not-run", error="Not run: the rules for this tool were tightened before it started."
)
"""The outcome of an operation that was sent to its host, but that the host was then told not to start."""


def cause_of(outcomes: Sequence[Outcome]) -> ResultCause:
    """The cause to record for a result that is an error."""
    for outcome in outcomes:
        if outcome.cause:
            return outcome.cause
        if outcome.state == "cancelled" or outcome.state == "lost":
            return outcome.state
    return "failed"


def file_of(outcomes: Sequence[Outcome]) -> FileUse | None:
    """The file that a call read or changed, if any."""
    return next((outcome.file for outcome in outcomes if outcome.file), None)


class Result(Record):
    """The result of a call, as the model sees it."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] | None = None
    files: tuple[StoredFile, ...] | None = None


class Confinement(Record):
    """Whether one operation runs in its session's sandbox."""

    isolation: Isolation | Literal["none"]
    is_strict: bool = False
    """No call of the session may leave the sandbox."""
    is_read_only: bool = False
    """The session is in a plan, so the operation may write only to the session's own /tmp and home."""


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
    """The call has had its result, so the activity now awaits the end of its command."""
    subject: str | None = None
    """The id of the operation whose running command this one reads or types into."""
    root: str | None = None
    """For a subagent: the session at the top of its tree, whose sandbox it shares."""
    files: FilesRead | None = None
    """For a change to a file: what the model had read when it made the call."""
    instructions: WantedInstructions | None = None
    """For a file tool: the instruction files of subfolders to send with its result."""
    headers_for: SessionInfo | None = None
    """For an MCP call of a session that has the hook `mcp_headers`: what that hook is told."""
    hides_output: Literal[True] | None = None
    """The hook `after_call` may replace the result, so watchers are not shown the output as it comes."""
    uploads: str | None = None
    """The key of the blob that lists the session's uploads, if it has any."""
    confinement: Confinement | None = None
    upload_paths: dict[str, str] | None = None
    """The host fills these two in. The second has its own copy of each upload, by name and by workspace path."""


def without_restart(assignment: Assignment) -> Assignment:
    """A copy that makes the manager report a lost outcome as lost, even if the operation is safe to retry."""
    return assignment.model_copy(update={"operation": assignment.operation.model_copy(update={"retry_safe": False})})
