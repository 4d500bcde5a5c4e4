"""The seams of running operations: the manager, and the executor of each type."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from ...session.operations import Assignment, Operation, Outcome


@dataclass(frozen=True, slots=True)
class ToolContext:
    """What a tool learns of its call besides the arguments. The model can neither see nor set it."""

    operation_id: str
    """The same on every attempt: use it as an idempotency key."""
    session: str
    workspace: Path
    context: JsonValue
    """The session's `context` setting."""


class Executor(Protocol):
    """Does the work of one type of operation."""

    @property
    def type(self) -> str: ...

    @property
    def versions(self) -> Collection[int]: ...

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        """An exception makes the operation `failed`, and its message goes to the model."""


class OperationManager(Protocol):
    """Runs committed operations. Either method may be called many times for one operation, in any process."""

    async def watch(self, assignment: Assignment) -> Outcome:
        """Start the operation unless it has ever started, and wait for its end. Cancelling this leaves it running."""

    async def cancel(self, assignment: Assignment) -> Outcome:
        """End the operation, or see that it never starts. One that has ended keeps its outcome."""
