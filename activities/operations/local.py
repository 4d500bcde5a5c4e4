"""The local operation manager.

Watchers come and go: each rollover cancels them, and a retry may land in another process. So an operation is a
background task of the manager under a claim on disk (see claim.py), and a watcher only attaches to it.
"""

import asyncio
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...session.errors import DawamError, VersionError
from ...session.operations import Assignment, Operation, Outcome
from ...session.text import clean_json, one_line, shorten
from ...store.blobs import session_key
from ..credentials import Credentials
from .base import Executor, ToolContext
from .claim import LOST, NEVER_STARTED, Claim, ClaimedContext, DetachedExecutor

MAX_OUTPUT_BYTES = 8_000_000
MAX_ERROR_CHARACTERS = 1_000_000
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
_FILE_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Job:
    task: asyncio.Task[Outcome]
    claim: Claim
    woken: asyncio.Future[None]
    """Spares a cancel from this process the wait for the next poll."""


class LocalManager:
    def __init__(self, folder: Path, executors: Iterable[Executor], credentials: Credentials) -> None:
        self._folder = folder.absolute()
        self._executors = {executor.type: executor for executor in executors}
        self._detached = {name: one for name, one in self._executors.items() if isinstance(one, DetachedExecutor)}
        self._credentials = credentials
        self._jobs: dict[tuple[str, str], _Job] = {}
        self._closed = False

    def outlives_worker(self, operation: Operation) -> bool:
        return operation.type in self._detached

    async def watch(self, assignment: Assignment) -> Outcome:
        return await self._attach(assignment, cancel=False)

    async def cancel(self, assignment: Assignment) -> Outcome:
        return await self._attach(assignment, cancel=True)

    async def aclose(self) -> None:
        """Let go of everything, as death would: commands run on, and work in this process is lost."""
        self._closed = True
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _attach(self, assignment: Assignment, cancel: bool) -> Outcome:
        if not _FILE_NAME.fullmatch(assignment.operation.id):
            name = one_line(assignment.operation.id)
            return Outcome(state="failed", error=f"operation id {name!r} is not 1 to 128 letters, digits, - and _")
        if not self._closed:
            job = self._job(assignment)
            if cancel:
                job.claim.cancel_marker.touch(0o600)
                if not job.woken.done():
                    job.woken.set_result(None)
            await asyncio.wait([job.task])
            if not job.task.cancelled():
                return job.task.result()
        raise DawamError("this worker is shutting down. The next one on its disk takes the operation over")

    def _job(self, assignment: Assignment) -> _Job:
        key = assignment.session, assignment.operation.id
        if key not in self._jobs:
            claim = Claim(self._folder / session_key(assignment.session), assignment.operation.id)
            woken = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._settle(assignment, claim, woken))
            self._jobs[key] = _Job(task, claim, woken)
            task.add_done_callback(lambda _: self._jobs.pop(key).claim.close())
        return self._jobs[key]

    async def _settle(self, assignment: Assignment, claim: Claim, woken: asyncio.Future[None]) -> Outcome:
        while True:
            # In this order, since the holder stores the outcome and then lets go.
            locked = claim.try_lock()
            if stored := await claim.stored():
                return stored
            if locked:
                break
            await asyncio.sleep(_POLL_SECONDS)
        try:
            outcome = await self._decide(assignment, claim, woken)
        except Exception as error:
            outcome = _failure(error)
        keeping = asyncio.get_running_loop().run_in_executor(None, self._keep, outcome, claim)
        try:
            return await asyncio.shield(keeping)
        except asyncio.CancelledError:
            return await keeping  # Shutting down must not drop an outcome that is already here.

    async def _decide(self, assignment: Assignment, claim: Claim, woken: asyncio.Future[None]) -> Outcome:
        operation = assignment.operation
        detached = self._detached.get(operation.type)
        if claim.started:
            outcome = detached.recover(claim) if detached else Outcome(state="lost", error=LOST)
            if outcome.state != "lost" or not operation.retry_safe or claim.cancel_marker.exists():
                return outcome
        executor = self._executor(operation)
        await claim.mark_started()
        if claim.cancel_marker.exists():
            return Outcome(state="cancelled", error=NEVER_STARTED)
        facts = operation.id, assignment.session, Path(assignment.workspace), assignment.context
        if detached:
            return await detached.run(operation, ClaimedContext(*facts, claim))
        return await _run_here(executor, operation, ToolContext(*facts), claim, woken)

    def _executor(self, operation: Operation) -> Executor:
        executor = self._executors.get(operation.type)
        if executor is None:
            known = "; ".join(f"{name} {sorted(one.versions)}" for name, one in sorted(self._executors.items()))
            raise DawamError(
                f"this worker has no executor for operation {operation.type!r}, version {operation.version}; "
                f"supported: {known or 'none'}. Give the worker the tool that this operation belongs to"
            )
        if operation.version not in executor.versions:
            raise VersionError(f"operation {operation.type!r}", operation.version, executor.versions)
        return executor

    def _keep(self, outcome: Outcome, claim: Claim) -> Outcome:
        try:
            outcome = fit_for_history(outcome, self._credentials)
        except Exception as error:
            outcome = Outcome(state="failed", error=f"It ran, but gave no valid outcome ({type(error).__name__}).")
        try:
            claim.store(outcome)
        except OSError as error:
            # On a full disk, the model is better served by the outcome than by hearing that it is lost.
            logger.warning("cannot store the outcome of operation %s: %s", claim.operation_id, error)
        return outcome


async def _run_here(
    executor: Executor, operation: Operation, context: ToolContext, claim: Claim, woken: asyncio.Future[None]
) -> Outcome:
    """Run in a task of this process, until it ends or any process cancels it."""

    async def run() -> Outcome:
        # A SystemExit that left a task would stop the event loop.
        try:
            return await executor.run(operation, context)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            return _failure(error)

    task = asyncio.create_task(run())
    events: list[asyncio.Future[Any]] = [task, woken]
    try:
        while not (task.done() or woken.done() or claim.cancel_marker.exists()):
            await asyncio.wait(events, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if interrupted := task.cancel():
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
    if not task.done():
        return Outcome(state="cancelled", error="Cancelled, but it did not stop and may still take effect.")
    if not task.cancelled():
        return task.result()
    if interrupted:
        return Outcome(state="cancelled", error="Cancelled while it ran. It may have taken effect.")
    return _failure(asyncio.CancelledError())


def _failure(error: BaseException) -> Outcome:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    message = str(error) if isinstance(error, DawamError) else f"{type(error).__name__}: {error}".removesuffix(": ")
    return Outcome(state="failed", error=clean_json(message))


def fit_for_history(outcome: Outcome, credentials: Credentials) -> Outcome:
    """Valid text, no credentials and a bounded size."""
    output, error = credentials.redact(clean_json([outcome.output, outcome.error]))
    encoded = json.dumps(output, ensure_ascii=False)
    if (size := len(encoded.encode())) > MAX_OUTPUT_BYTES:
        # A character takes at most six bytes of JSON.
        kept = shorten(output if isinstance(output, str) else encoded, MAX_OUTPUT_BYTES // 8)
        output = f"[The output was cut: it is {size} bytes of JSON, and the limit is {MAX_OUTPUT_BYTES}]\n{kept}"
    fit = outcome.model_copy(update={"output": output, "error": error and shorten(error, MAX_ERROR_CHARACTERS)})
    # The first watcher gets exactly what later ones will read from disk.
    return Outcome.model_validate_json(fit.to_json())
