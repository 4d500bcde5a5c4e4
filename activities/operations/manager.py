"""The local operation manager.

Watchers come and go: each rollover cancels them, and a retry may land in another process. So an operation is a
background task of the manager under a claim on disk (see claim.py), and a watcher only attaches to it.
"""

import asyncio
import inspect
import logging
import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dawam.activities.credentials import Credentials
from dawam.activities.spans import Spans
from dawam.activities.tools.bash.output_buffer import OutputBuffer
from dawam.activities.tools.function.executor import FunctionExecutor
from dawam.activities.tools.function.return_values import UnusableResultError
from dawam.session.calls.operations import Assignment, Operation, Outcome
from dawam.session.errors import DawamError, VersionError
from dawam.session.text import clean_json, one_line
from dawam.store.blobs.base import session_key
from dawam.store.blobs.room import is_full, wait_for_room, with_room

from .base import ErrorHook, Executor, ToolContext, ToolError
from .claim import LOST, NEVER_STARTED, Claim, ClaimedContext, DetachedExecutor, SubjectContext
from .sanitizing import fit_for_history, log_bug

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
_ROOM_SECONDS = 2.0
_SPENT = "Outcome unknown: this call has ended, and its host no longer keeps the result. It was not run again."
_FILE_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Job:
    task: asyncio.Task[Outcome]
    claim: Claim
    woken: asyncio.Future[None]
    """Spares a cancel from this process the wait for the next poll."""


class LocalManager:
    def __init__(
        self,
        folder: Path,
        executors: Iterable[Executor],
        credentials: Credentials,
        on_outcome: Callable[[str], None] = lambda _: None,
        on_error: ErrorHook | None = None,
    ) -> None:
        """`on_outcome` is told the session of each operation that ends."""
        self._on_outcome = on_outcome
        self._on_error = on_error
        self._folder = folder.absolute()
        self._executors = {executor.type: executor for executor in executors}
        self._detached = {name: one for name, one in self._executors.items() if isinstance(one, DetachedExecutor)}
        self._credentials = credentials
        self._spans = Spans(credentials)
        self._jobs: dict[tuple[str, str], _Job] = {}
        self._closed = False

    def outlives_worker(self, operation: Operation) -> bool:
        return operation.type in self._detached

    def has_started(self, assignment: Assignment) -> bool:
        if not _FILE_NAME.fullmatch(assignment.operation.id):
            return False
        with closing(self._claim(assignment)) as claim:
            return claim.started or claim.spent

    def output_buffer(self, assignment: Assignment) -> OutputBuffer:
        return OutputBuffer(self._folder / session_key(assignment.session), assignment.operation.id)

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
            elif not assignment.in_background and (early := await self._early_outcome(assignment, job)):
                return early
            while not job.task.done():
                await asyncio.wait([job.task], timeout=_ROOM_SECONDS)
                if not job.task.done():
                    await wait_for_room(self._folder)  # A supervisor that waits for room can tell nobody.
            if not job.task.cancelled():
                self._on_outcome(assignment.session)
                return job.task.result()
        raise DawamError("this worker is shutting down. The next one on its disk takes the operation over")

    async def _early_outcome(self, assignment: Assignment, job: _Job) -> Outcome | None:
        if not (detached := self._detached.get(assignment.operation.type)):
            return None
        early = asyncio.ensure_future(detached.early_outcome(assignment, job.claim))
        try:
            await asyncio.wait([early, job.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            early.cancel()
        outcome = early.result() if early.done() else None
        return outcome and fit_for_history(outcome, self._credentials)

    def _claim(self, assignment: Assignment) -> Claim:
        return Claim(self._folder / session_key(assignment.session), assignment.operation.id)

    def _job(self, assignment: Assignment) -> _Job:
        key = assignment.session, assignment.operation.id
        if key not in self._jobs:
            claim = self._claim(assignment)
            woken = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._attend(assignment, claim, woken))
            self._jobs[key] = _Job(task, claim, woken)
            task.add_done_callback(lambda _: self._jobs.pop(key).claim.close())
        return self._jobs[key]

    async def _attend(self, assignment: Assignment, claim: Claim, woken: asyncio.Future[None]) -> Outcome:
        """The span is the job's and not a watcher's, so that a rollover neither ends it nor adds another."""
        if stored := await claim.stored():
            return stored
        return await self._spans.execute_tool(assignment, partial(self._settle, assignment, claim, woken))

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
            outcome, is_full_disk = await asyncio.shield(keeping)
        except asyncio.CancelledError:
            return (await keeping)[0]  # Shutting down must not drop an outcome that is already here.
        if is_full_disk:
            # The server may share the disk, and then this process alone knows the outcome.
            with suppress(asyncio.CancelledError, OSError):
                await with_room(self._folder, partial(asyncio.to_thread, claim.store, outcome))
        return outcome

    async def _decide(self, assignment: Assignment, claim: Claim, woken: asyncio.Future[None]) -> Outcome:
        operation = assignment.operation
        detached = self._detached.get(operation.type)
        if claim.started:
            lost = Outcome(state="lost", error=LOST)
            outcome = await asyncio.to_thread(detached.recover, claim) if detached else lost
            if outcome.state != "lost" or not operation.retry_safe or claim.cancel_marker.exists():
                return outcome
        if claim.spent:
            return Outcome(state="lost", error=_SPENT)
        executor = self._executor(operation)
        await wait_for_room(self._folder)
        await with_room(self._folder, claim.mark_started)
        if claim.cancel_marker.exists():
            return Outcome(state="cancelled", error=NEVER_STARTED)
        facts = operation.id, assignment.session, Path(assignment.workspace), assignment.context
        sandbox: dict[str, Any] = {"root": assignment.root, "confinement": assignment.confinement}
        if detached:
            return await detached.run(operation, ClaimedContext(*facts, claim=claim, **sandbox))
        call = assignment.call_id or "", assignment.input_id or ""
        context = ToolContext(*facts, *call, confined=bool(assignment.confined), files=assignment.files, **sandbox)
        if assignment.subject:
            context = SubjectContext(*facts, *call, folder=claim.folder, subject=assignment.subject, **sandbox)
        return await _run_here(self._execute(executor, operation, context), claim, woken)

    async def _execute(self, executor: Executor, operation: Operation, context: ToolContext) -> Outcome:
        # A SystemExit that left a task would stop the event loop.
        try:
            return await executor.run(operation, context)
        except (Exception, SystemExit, BaseExceptionGroup, asyncio.CancelledError) as error:
            # A tool can also get this error from something that it awaits, and then it is a bug like any other.
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(cause := _alone(error), ToolError):
                return _failure(cause)
            log_bug(self._credentials, operation.type, error, context.session)
            if self._on_error and (told := await self._tell_hook(self._on_error, cause, context)):
                has_run = isinstance(cause, UnusableResultError)  # The hook's words must not hide that.
                return Outcome(state="failed", error=f"{cause} {told}" if has_run else told)
            is_ours = isinstance(cause, DawamError) and _is_built_in(executor)
            speaks = is_ours or isinstance(cause, UnusableResultError)
            return Outcome(state="failed", error=str(cause) if speaks else type(cause).__name__)

    async def _tell_hook(self, hook: ErrorHook, error: BaseException, context: ToolContext) -> str | None:
        try:
            told = hook(error, context)
            told = await told if inspect.isawaitable(told) else told
        except (Exception, SystemExit) as its_own:
            log_bug(self._credentials, "on_tool_error", its_own, context.session)
            return "The tool failed. It may have taken effect."
        return told if isinstance(told, str) else None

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

    def _keep(self, outcome: Outcome, claim: Claim) -> tuple[Outcome, bool]:
        """The outcome as history gets it, and whether a full disk kept it from being stored."""
        try:
            outcome = fit_for_history(outcome, self._credentials)
        except Exception as error:
            outcome = Outcome(state="failed", error=f"It ran, but gave no valid outcome ({type(error).__name__}).")
        try:
            claim.store(outcome)
        except OSError as error:
            if is_full(error):
                return outcome, True
            # The model is better served by the outcome than by hearing that it is lost.
            logger.warning("cannot store the outcome of operation %s: %s", claim.operation_id, error)
        return outcome, False


async def _run_here(work: Coroutine[Any, Any, Outcome], claim: Claim, woken: asyncio.Future[None]) -> Outcome:
    """Run in a task of this process, until it ends or any process cancels it."""
    task = asyncio.create_task(work)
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


def _is_built_in(executor: Executor) -> bool:
    """Whether it runs no code of the application's."""
    return type(executor).__module__.startswith("dawam.activities.") and not isinstance(executor, FunctionExecutor)


def _alone(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _failure(error: BaseException) -> Outcome:
    error = _alone(error)
    is_meant = isinstance(error, DawamError | ToolError) and str(error)
    message = str(error) if is_meant else f"{type(error).__name__}: {error}".removesuffix(": ")
    return Outcome(state="failed", error=clean_json(message))
