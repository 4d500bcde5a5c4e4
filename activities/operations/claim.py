"""An operation's claim on disk: the record that makes it start at most once.

Temporal may run the activity for one operation many times, and in several processes at once. All of them share the
host's disk, so that is where they agree. A process locks the claim file, writes to it, waits until the write is
durable, and only then starts the work. It stores the outcome before it releases the lock. So the next process can tell
what has happened:

    lock          claim file    meaning
    held          any           it is running, or another process is checking it
    free          empty         it has never started, unless it has a tombstone (see tombstones.py)
    free          written       it started, and the process that ran it has finished or died

A written claim with no outcome means that the work may or may not have taken effect. It is reported as `lost`, and runs
again only if it is `retry_safe`.

The lock is flock(2), for two reasons. The kernel frees it when its last holder dies. And it can be passed to another
process, which is how a command's supervisor keeps it after the worker has gone.

An operation that needs no workspace has its real claim and its outcome in the store (store_claims.py). It uses this
claim too: for the lock, for cancels, and in case a restore removes the other. `ID.saved` then stands for its outcome.

Each session has a folder of claims. Beside `ID.claim` there may be `ID.outcome`, `ID.cancel`, which asks whichever
process runs the operation to stop, and the files of a command (see `activities/tools/bash/`).
"""

import asyncio
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from dawam.session.calls.operations import Assignment, Outcome
from dawam.store.blobs.disk import read_if_present, sync, write_atomically
from dawam.store.locks import try_lock

from . import tombstones
from .base import Executor, ToolContext

LOST = (
    "Outcome unknown: the process that ran this call ended without a result. "
    "It may have taken effect in whole, in part or not at all, and it was not run again."
)
NEVER_STARTED = "Cancelled before it started."
NOT_STOPPED = "Cancelled, but it did not stop and may still take effect."
COMMAND_FILES = ("report", "latest", "seen", "early", "tty", "keys", "sandboxed", "read-only")
"""The suffixes of the files that a command may have beside its claim. Cleanup deletes them with it."""


def output_folder(folder: Path) -> Path:
    """Outputs have a folder of their own, so that a sandbox can mount them without exposing the claims."""
    return folder / "output"


def output_path(folder: Path, operation_id: str) -> Path:
    return output_folder(folder) / f"{operation_id}.txt"


class Claim:
    def __init__(self, folder: Path, operation_id: str) -> None:
        self.folder = folder
        self.operation_id = operation_id
        self.cancel_marker = self.path("cancel")
        self.output = output_path(folder, operation_id)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.descriptor = os.open(self.path("claim"), os.O_RDWR | os.O_CREAT, 0o600)

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.operation_id}.{kind}"

    def try_lock(self) -> bool:
        return try_lock(self.descriptor)

    def close(self) -> None:
        # Only close it. LOCK_UN would also release the lock of a process that has inherited it.
        os.close(self.descriptor)

    @property
    def started(self) -> bool:
        return os.fstat(self.descriptor).st_size > 0

    @property
    def has_tombstone(self) -> bool:
        """Whether an earlier claim of this operation was deleted. If so, the operation must never start."""
        return tombstones.exists(self.folder, self.operation_id)

    async def mark_started(self, *, durably: bool = True) -> None:
        """With `durably`, return once the mark would survive a power cut. If this raises, the claim is unchanged."""
        if self.started:
            return
        try:
            os.write(self.descriptor, b"started\n")
            if durably:
                await asyncio.to_thread(sync, self.path("claim"), self.folder, self.folder.parent)
        except BaseException:
            self.unmark_started()
            raise

    def unmark_started(self) -> None:
        """Undo `mark_started`. This is safe only while nothing has run."""
        os.ftruncate(self.descriptor, 0)

    async def stored_outcome(self) -> Outcome | None:
        path = self.path("outcome")
        if not path.exists():
            return None
        return await asyncio.to_thread(_read_outcome, path)

    def store(self, outcome: Outcome) -> None:
        write_atomically(self.path("outcome"), outcome.to_json())


@dataclass(frozen=True, slots=True)
class ClaimedContext(ToolContext):
    """The context of a `DetachedExecutor`."""

    claim: Claim = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class SubjectContext(ToolContext):
    """The context of an operation that acts on another one, as BashOutput reads from a Bash command."""

    folder: Path = field(kw_only=True)
    subject: str = field(kw_only=True)
    """The id of the other operation, whose claim is in `folder`."""


@runtime_checkable
class DetachedExecutor(Executor, Protocol):
    """An executor that does its work in a process that outlives the worker.

    `run` gets a ClaimedContext. The process inherits the claim's lock, and checks the cancel marker itself.
    """

    def recover(self, claim: Claim) -> Outcome:
        """Read the outcome from the files that the process left, once it has released the lock."""

    async def early_outcome(self, assignment: Assignment, claim: Claim) -> Outcome | None:
        """Wait for an outcome with `runs_on`, which answers the call while its work continues.

        Returns None if the operation has only its final outcome. This must not use the claim's lock.
        """


def _read_outcome(path: Path) -> Outcome | None:
    data = read_if_present(path)
    return None if data is None else Outcome.model_validate_json(data)
