"""The interfaces for running operations: the operation manager, the executor of one type, and the tool's context."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol

from pydantic import JsonValue
from typing_extensions import TypeVar

from dawam.session.calls.files_read import FilesRead
from dawam.session.calls.instructions import WantedInstructions
from dawam.session.calls.operations import Assignment, Confinement, Operation, Outcome
from dawam.session.hooks.protocol import SessionInfo
from dawam.translators.base import ToolError as ToolError

ContextT = TypeVar("ContextT", default=JsonValue)


class _UnknownUploadError(ToolError, KeyError):
    """A KeyError, so that `in` and `get` work. If the tool does not catch it, the model is told what there is."""

    def __str__(self) -> str:
        return str(self.args[0])


class Uploads(Mapping[str, Path]):
    """A session's uploads by name, as files on this machine. The path that the model was told works as a key too."""

    def __init__(self, paths: Mapping[str, str] | None = None) -> None:
        self._paths = paths or {}

    def __getitem__(self, name: str) -> Path:
        if path := self._paths.get(name) or self._paths.get(f"uploads/{name}"):
            return Path(path)
        raise _UnknownUploadError(f"No file {name!r} was uploaded. There are: {', '.join(self) or 'none'}")

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._paths if "/" not in name)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, slots=True)
class ToolContext(Generic[ContextT]):
    """What a tool is told about its call, besides the arguments. The model can neither see nor set it.

    Annotate a function's parameter as `ToolContext[Tenant]` to have `context` validated as that type.
    """

    operation_id: str
    """The same on every attempt: use it as an idempotency key."""
    session: str
    workspace: Path
    context: ContextT
    """The session's `context` setting."""
    call_id: str = field(default="", compare=False)
    """The id by which `Client.complete` and the other controls refer to the call."""
    input_id: str = field(default="", compare=False)
    """The latest input that the model had seen when it made the call."""
    uploads: Mapping[str, Path] = field(default_factory=Uploads, kw_only=True, compare=False)
    """For a function tool: the files that were sent to this session, by name. Of two with one name, the later."""
    confined: bool = field(default=False, kw_only=True, compare=False)
    """The session has no shell, so the built-in tools read only its workspace."""
    root: str | None = field(default=None, kw_only=True, compare=False)
    """For a subagent: the root session of its tree, whose sandbox it shares."""
    confinement: Confinement | None = field(default=None, kw_only=True, compare=False)
    """Whether the built-in tools use the sandbox for this call."""
    files: FilesRead | None = field(default=None, kw_only=True, compare=False)
    """For the built-in tools that change a file: what the model had read when it made the call."""
    instructions: WantedInstructions | None = field(default=None, kw_only=True, compare=False)
    """For the built-in file tools: the instruction files of subfolders to send with the result."""
    headers_for: SessionInfo | None = field(default=None, kw_only=True, compare=False)
    """For a call to an MCP server: what the hook `mcp_headers` is told, if the session has that hook."""


ErrorHook = Callable[[BaseException, ToolContext], Awaitable[str | None] | str | None]
"""Called with a tool's unexpected exception. Text that it returns goes to the model in place of the type's name."""


class Executor(Protocol):
    """Does the work of one type of operation."""

    @property
    def type(self) -> str: ...

    @property
    def versions(self) -> Collection[int]: ...

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        """An exception makes the operation `failed`. The model gets a ToolError's message, or else the type."""


class OperationManager(Protocol):
    """Runs recorded operations. Either method may be called many times for one operation, in any process."""

    async def watch(self, assignment: Assignment) -> Outcome:
        """Start the operation unless it has ever started, and wait for its end. Cancelling this leaves it running."""

    async def cancel(self, assignment: Assignment) -> Outcome:
        """End the operation, or make sure that it never starts. One that has already ended keeps its outcome."""
