"""The local operation manager, which runs operations on this host, each at most once.

The activity that awaits an operation is short-lived: each rollover cancels it, and its retry may land in another
process. So the activity does not run the operation. It only attaches to a background task, of which the manager keeps
one for each operation. That task does the following:

1. It waits until it holds the claim's lock, or another process has stored an outcome. See claim.py.
2. If the operation has started before, here or on another host, it recovers the outcome, or reports it as lost.
3. Otherwise it marks the claim as started, and runs the executor.
4. It stores the outcome, and then releases the lock.

A cancel takes the same path, after it has created the claim's cancel marker. So an operation that is cancelled before
it starts gets an outcome too, and can never start later.
"""

import asyncio
import inspect
import logging
import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, nullcontext, suppress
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
from dawam.session.errors import BlobError, DawamError, VersionError
from dawam.session.text import clean_json, one_line
from dawam.store.blobs.base import session_key
from dawam.store.blobs.room import is_full, wait_for_room, with_room

from .base import ErrorHook, Executor, ToolContext, ToolError, Uploads
from .claim import LOST, NEVER_STARTED, NOT_STOPPED, Claim, ClaimedContext, DetachedExecutor, SubjectContext
from .sanitizing import fit_for_history, log_bug
from .store_claims import StoreClaims

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
"""How long a cancelled executor has to stop."""
_ROOM_SECONDS = 2.0
_SAVE_SECONDS = 5
_NO_LONGER_KEPT = "Outcome unknown: this call has ended, and its host no longer keeps the result. It was not run again."
_FILE_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _OperationTask:
    """The background task that settles one operation in this process."""

    task: asyncio.Task[Outcome]
    claim: Claim
    cancel_requested: asyncio.Future[None]
    """Set by a cancel in this process, so that the task need not wait for its next poll of the cancel marker."""


class LocalManager:
    def __init__(
        self,
        folder: Path,
        executors: Iterable[Executor],
        credentials: Credentials,
        on_outcome: Callable[[str], None] = lambda _: None,
        on_error: ErrorHook | None = None,
        store_claims: StoreClaims | None = None,
    ) -> None:
        """`on_outcome` is called with the session of each operation that ends."""
        self._on_outcome = on_outcome
        self._on_error = on_error
        self._store_claims = store_claims
        self._folder = folder.absolute()
        self._executors = {executor.type: executor for executor in executors}
        self._detached = {name: one for name, one in self._executors.items() if isinstance(one, DetachedExecutor)}
        self._credentials = credentials
        self._spans = Spans(credentials)
        self._tasks: dict[tuple[str, str], _OperationTask] = {}
        self._closed = False

    def outlives_worker(self, operation: Operation) -> bool:
        return operation.type in self._detached

    async def has_started(self, assignment: Assignment) -> bool:
        if not _FILE_NAME.fullmatch(assignment.operation.id):
            return False
        with closing(self._claim(assignment)) as claim:
            if claim.started or claim.has_tombstone:
                return True
        store_claims = self._store_claims_of(assignment)
        return store_claims is not None and await store_claims.is_taken(assignment)

    def output_buffer(self, assignment: Assignment) -> OutputBuffer:
        return OutputBuffer(self._folder / session_key(assignment.session), assignment.operation.id)

    async def watch(self, assignment: Assignment) -> Outcome:
        return await self._attach(assignment, cancel=False)

    async def cancel(self, assignment: Assignment) -> Outcome:
        return await self._attach(assignment, cancel=True)

    async def aclose(self) -> None:
        """Abandon everything, as if the process had died: commands keep running, and work in this process is lost."""
        self._closed = True
        tasks = [running.task for running in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _attach(self, assignment: Assignment, cancel: bool) -> Outcome:
        if not _FILE_NAME.fullmatch(assignment.operation.id):
            name = one_line(assignment.operation.id)
            return Outcome(state="failed", error=f"operation id {name!r} is not 1 to 128 letters, digits, - and _")
        if not self._closed:
            running = self._task_for(assignment)
            if cancel:
                running.claim.cancel_marker.touch(0o600)
                if not running.cancel_requested.done():
                    running.cancel_requested.set_result(None)
            elif not assignment.in_background and (early := await self._early_outcome(assignment, running)):
                return early
            while not running.task.done():
                await asyncio.wait([running.task], timeout=_ROOM_SECONDS)
                if not running.task.done():
                    # A supervisor cannot report that it is waiting for disk space, so check for a full disk here.
                    await wait_for_room(self._folder)
            if not running.task.cancelled():
                self._on_outcome(assignment.session)
                return running.task.result()
        raise DawamError("this worker is shutting down. The next one on its disk takes the operation over")

    async def _early_outcome(self, assignment: Assignment, running: _OperationTask) -> Outcome | None:
        """The first result of a command that continues in the background. None if there is only the final outcome."""
        if not (detached := self._detached.get(assignment.operation.type)):
            return None
        early = asyncio.ensure_future(detached.early_outcome(assignment, running.claim))
        try:
            await asyncio.wait([early, running.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            early.cancel()
        outcome = early.result() if early.done() else None
        return fit_for_history(outcome, self._credentials) if outcome else None

    def _claim(self, assignment: Assignment) -> Claim:
        return Claim(self._folder / session_key(assignment.session), assignment.operation.id)

    def _store_claims_of(self, assignment: Assignment) -> StoreClaims | None:
        """None if the operation's claim is on this host."""
        if assignment.operation.claim != "store":
            return None
        assert self._store_claims
        return self._store_claims

    def _task_for(self, assignment: Assignment) -> _OperationTask:
        key = assignment.session, assignment.operation.id
        if key not in self._tasks:
            claim = self._claim(assignment)
            cancel_requested = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._outcome(assignment, claim, cancel_requested))
            self._tasks[key] = _OperationTask(task, claim, cancel_requested)
            task.add_done_callback(lambda _: self._tasks.pop(key).claim.close())
        return self._tasks[key]

    async def _outcome(self, assignment: Assignment, claim: Claim, cancel_requested: asyncio.Future[None]) -> Outcome:
        """The span covers this task and not an activity, so that a rollover neither ends it nor adds another."""
        if stored := await claim.stored_outcome():
            return stored
        return await self._spans.execute_tool(
            assignment, partial(self._lock_and_run, assignment, claim, cancel_requested)
        )

    async def _lock_and_run(
        self, assignment: Assignment, claim: Claim, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        while True:
            # Try the lock first, since its holder stores the outcome before it releases the lock.
            locked = claim.try_lock()
            if stored := await claim.stored_outcome():
                return stored
            if locked:
                break
            await asyncio.sleep(_POLL_SECONDS)
        store_claims = self._store_claims_of(assignment)
        # An error in taking the claim is raised, and is no outcome: another host may have run the operation.
        earlier = await store_claims.take(assignment, claim.cancel_marker.exists) if store_claims else None
        if earlier and not _may_restart(assignment.operation, earlier, claim):
            return earlier
        try:
            async with store_claims.renewing(assignment) if store_claims else nullcontext():
                outcome = await self._recover_or_start(assignment, claim, cancel_requested)
        except Exception as error:
            outcome = _failure(error)
        keeping = asyncio.ensure_future(self._keep(outcome, assignment, claim))
        try:
            outcome, is_full_disk = await asyncio.shield(keeping)
        except asyncio.CancelledError:
            return (await keeping)[0]  # Shutting down must not drop an outcome that is already here.
        if is_full_disk:
            # The Temporal server may be on the same full disk, and then only this process knows the outcome.
            with suppress(asyncio.CancelledError, OSError):
                await with_room(self._folder, partial(asyncio.to_thread, claim.store, outcome))
        return outcome

    async def _recover_or_start(
        self, assignment: Assignment, claim: Claim, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        """The caller holds the claim's lock, and has found no stored outcome."""
        operation = assignment.operation
        detached = self._detached.get(operation.type)
        if claim.started:
            if detached:
                outcome = await asyncio.to_thread(detached.recover, claim)
            else:
                outcome = Outcome(state="lost", error=LOST)
            if not _may_restart(operation, outcome, claim):
                return outcome
        if claim.has_tombstone:
            return Outcome(state="lost", error=_NO_LONGER_KEPT)
        executor = self._executor(operation)
        await wait_for_room(self._folder)
        await with_room(self._folder, partial(claim.mark_started, durably=operation.claim != "store"))
        if claim.cancel_marker.exists():
            return Outcome(state="cancelled", error=NEVER_STARTED)
        common = operation.id, assignment.session, Path(assignment.workspace), assignment.context
        sandbox: dict[str, Any] = {"root": assignment.root, "confinement": assignment.confinement}
        if detached:
            return await detached.run(operation, ClaimedContext(*common, claim=claim, **sandbox))
        call = assignment.call_id or "", assignment.input_id or ""
        context = ToolContext(
            *common,
            *call,
            uploads=Uploads(assignment.upload_paths),
            confined=bool(assignment.confined),
            files=assignment.files,
            instructions=assignment.instructions,
            headers_for=assignment.headers_for,
            **sandbox,
        )
        if assignment.subject:
            context = SubjectContext(*common, *call, folder=claim.folder, subject=assignment.subject, **sandbox)
        return await _run_in_process(self._execute(executor, operation, context), claim, cancel_requested)

    async def _execute(self, executor: Executor, operation: Operation, context: ToolContext) -> Outcome:
        """Run the executor, and turn whatever it raises into a failed outcome."""
        # SystemExit is caught too, since it would stop the event loop if it escaped from a task.
        try:
            return await executor.run(operation, context)
        except (Exception, SystemExit, BaseExceptionGroup, asyncio.CancelledError) as error:
            # Unless this task is being cancelled, the error came from something that the tool awaited, and is a bug.
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(cause := _unwrapped(error), ToolError):
                return _failure(cause)
            log_bug(self._credentials, operation.type, error, context.session)
            if self._on_error and (message := await self._call_hook(self._on_error, cause, context)):
                has_run = isinstance(cause, UnusableResultError)  # The model must still learn that the tool ran.
                return Outcome(state="failed", error=f"{cause} {message}" if has_run else message)
            is_ours = isinstance(cause, DawamError) and _is_built_in(executor)
            is_safe_to_show = is_ours or isinstance(cause, UnusableResultError)
            return Outcome(state="failed", error=str(cause) if is_safe_to_show else type(cause).__name__)

    async def _call_hook(self, hook: ErrorHook, error: BaseException, context: ToolContext) -> str | None:
        try:
            message = hook(error, context)
            if inspect.isawaitable(message):
                message = await message
        except (Exception, SystemExit) as hook_error:
            log_bug(self._credentials, "on_tool_error", hook_error, context.session)
            return "The tool failed. It may have taken effect."
        return message if isinstance(message, str) else None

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

    async def _keep(self, outcome: Outcome, assignment: Assignment, claim: Claim) -> tuple[Outcome, bool]:
        """Return the outcome as history gets it, and whether a full disk kept it from being stored."""
        if store_claims := self._store_claims_of(assignment):
            outcome = await asyncio.to_thread(self._fit, outcome)
            # If the store is unavailable, this disk keeps the outcome. TimeoutError is an OSError.
            with suppress(BlobError, OSError):
                async with asyncio.timeout(_SAVE_SECONDS):
                    await store_claims.save(assignment, outcome)
                claim.path("saved").touch(0o600)
                return outcome, False
        return await asyncio.to_thread(self._store, outcome, claim)

    def _fit(self, outcome: Outcome) -> Outcome:
        try:
            return fit_for_history(outcome, self._credentials)
        except Exception as error:
            return Outcome(state="failed", error=f"It ran, but gave no valid outcome ({type(error).__name__}).")

    def _store(self, outcome: Outcome, claim: Claim) -> tuple[Outcome, bool]:
        outcome = self._fit(outcome)
        try:
            claim.store(outcome)
        except OSError as error:
            if is_full(error):
                return outcome, True
            # Return the outcome anyway. That serves the model better than reporting it as lost.
            logger.warning("cannot store the outcome of operation %s: %s", claim.operation_id, error)
        return outcome, False


def _may_restart(operation: Operation, earlier: Outcome, claim: Claim) -> bool:
    return earlier.state == "lost" and operation.retry_safe and not claim.cancel_marker.exists()


async def _run_in_process(
    execution: Coroutine[Any, Any, Outcome], claim: Claim, cancel_requested: asyncio.Future[None]
) -> Outcome:
    """Run an executor in a task of this process, until it ends or any process cancels the operation."""
    task = asyncio.create_task(execution)
    events: list[asyncio.Future[Any]] = [task, cancel_requested]
    try:
        while not (task.done() or cancel_requested.done() or claim.cancel_marker.exists()):
            await asyncio.wait(events, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if interrupted := task.cancel():
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
    if not task.done():
        return Outcome(state="cancelled", error=NOT_STOPPED)
    if not task.cancelled():
        return task.result()
    if interrupted:
        return Outcome(state="cancelled", error="Cancelled while it ran. It may have taken effect.")
    return _failure(asyncio.CancelledError())


def _is_built_in(executor: Executor) -> bool:
    """Whether the executor runs only Dawam's code, so that its errors cannot quote the application's secrets."""
    return type(executor).__module__.startswith("dawam.activities.") and not isinstance(executor, FunctionExecutor)


def _unwrapped(error: BaseException) -> BaseException:
    """The exception inside any groups that hold only that one."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _failure(error: BaseException) -> Outcome:
    error = _unwrapped(error)
    if isinstance(error, DawamError | ToolError) and str(error):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Outcome(state="failed", error=clean_json(message))
