"""An operation's record on disk, which every process on that disk agrees on.

    lock          claim file    meaning
    held          any           it is running, or another process is looking
    free          empty         it has never started
    free          written       it started, and whatever ran it has ended or died

The lock is flock(2): the kernel frees it when its last holder dies, and a child process can inherit it. A claim that
is no longer needed is deleted, and a ledger then says that its operation is spent: see claims.py.
"""

import asyncio
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from dawam.session.calls.operations import Assignment, Outcome
from dawam.store.blobs.disk import read_if_present, sync, write_atomically
from dawam.store.locks import try_lock

from .base import Executor, ToolContext

LOST = (
    "Outcome unknown: the process that ran this call ended without a result. "
    "It may have taken effect in whole, in part or not at all, and it was not run again."
)
NEVER_STARTED = "Cancelled before it started."
LEDGER = "spent"


def ledger_entry(folder: Path, operation_id: str) -> bytes:
    return hashlib.sha256(f"{folder.name}/{operation_id}".encode()).digest()[:8]


def output_folder(folder: Path) -> Path:
    """A folder of its own, which a sandbox can show without the claims."""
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
        # LOCK_UN would also take the lock from a child that has inherited it.
        os.close(self.descriptor)

    @property
    def started(self) -> bool:
        return os.fstat(self.descriptor).st_size > 0

    @property
    def spent(self) -> bool:
        """Whether an earlier claim of this operation was deleted, so that it must never start."""
        entry = ledger_entry(self.folder, self.operation_id)
        return any(entry in (read_if_present(folder / LEDGER) or b"") for folder in (self.folder, self.folder.parent))

    async def mark_started(self) -> None:
        """Returns once a power cut cannot undo it. If it raises, the operation is as it was."""
        if self.started:
            return
        try:
            os.write(self.descriptor, b"started\n")
            await asyncio.to_thread(sync, self.path("claim"), self.folder, self.folder.parent)
        except BaseException:
            self.unmark_started()
            raise

    def unmark_started(self) -> None:
        """For a holder that gives up before anything has run."""
        os.ftruncate(self.descriptor, 0)

    async def stored(self) -> Outcome | None:
        path = self.path("outcome")
        if not path.exists():
            return None
        return await asyncio.to_thread(_read_outcome, path)

    def store(self, outcome: Outcome) -> None:
        write_atomically(self.path("outcome"), outcome.to_json())


@dataclass(frozen=True, slots=True)
class ClaimedContext(ToolContext):
    claim: Claim = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class SubjectContext(ToolContext):
    """For an operation that is about another, whose claim is in this folder."""

    folder: Path = field(kw_only=True)
    subject: str = field(kw_only=True)


@runtime_checkable
class DetachedExecutor(Executor, Protocol):
    """Works in a process that outlives the worker.

    `run` gets a ClaimedContext. The process inherits the claim's lock, and obeys its cancel marker by itself.
    """

    def recover(self, claim: Claim) -> Outcome:
        """The outcome, from the files of a process that has let go of the lock."""

    async def early_outcome(self, assignment: Assignment, claim: Claim) -> Outcome | None:
        """Wait for an outcome with `runs_on`. None says that there is only the last one. It must not use the lock."""


def _read_outcome(path: Path) -> Outcome | None:
    data = read_if_present(path)
    return None if data is None else Outcome.model_validate_json(data)
