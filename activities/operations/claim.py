"""An operation's record on disk, which every process on that disk agrees on.

    lock          claim file    meaning
    held          any           it is running, or another process is looking
    free          empty         it has never started
    free          written       it started, and whatever ran it has ended or died

The lock is flock(2): the kernel frees it when its last holder dies, and a child process can inherit it.
"""

import asyncio
import fcntl
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from ...session.operations import Outcome
from ...store.blobs import write_atomically
from .base import Executor, ToolContext

LOST = (
    "Outcome unknown: the process that ran this call ended without a result. "
    "It may have taken effect in whole, in part or not at all, and it was not run again."
)
NEVER_STARTED = "Cancelled before it started."


class Claim:
    def __init__(self, folder: Path, operation_id: str) -> None:
        self.folder = folder
        self.operation_id = operation_id
        self.cancel_marker = self.path("cancel")
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.descriptor = os.open(self.path("claim"), os.O_RDWR | os.O_CREAT, 0o600)

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.operation_id}.{kind}"

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        # LOCK_UN would also take the lock from a child that has inherited it.
        os.close(self.descriptor)

    @property
    def started(self) -> bool:
        return os.fstat(self.descriptor).st_size > 0

    async def mark_started(self) -> None:
        """Returns once a power cut cannot undo it. If it raises, the operation is as it was."""
        if self.started:
            return
        try:
            os.write(self.descriptor, b"started\n")
            await asyncio.to_thread(_sync, self.path("claim"), self.folder, self.folder.parent)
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
        return await asyncio.to_thread(lambda: Outcome.model_validate_json(path.read_bytes()))

    def store(self, outcome: Outcome) -> None:
        write_atomically(self.path("outcome"), outcome.to_json())


@dataclass(frozen=True, slots=True)
class ClaimedContext(ToolContext):
    claim: Claim


@runtime_checkable
class DetachedExecutor(Executor, Protocol):
    """Works in a process that outlives the worker.

    `run` gets a ClaimedContext. The process inherits the claim's lock, and obeys its cancel marker by itself.
    """

    def recover(self, claim: Claim) -> Outcome:
        """The outcome, from the files of a process that has let go of the lock."""


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
