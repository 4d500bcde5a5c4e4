"""Sending work to the host that holds the workspace, which may or may not be this worker's. Each host has a queue.

`session/calls/dispatch.py` decides the actions for an operation, and this file carries them out.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType
from temporalio.workflow import ActivityCancellationType as Cancellation

from dawam.session.calls.dispatch import SHORT_WAIT, Action, Dispatch, Locate, Try
from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.commands import Failure, HostAway, HostStatus, Operate, Preview
from dawam.session.files import Placed
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.subagents.protocol import Diff

from .display import label
from .payloads import (
    HANDOVER,
    INLINE_BYTES,
    WORKER_DIED,
    Activity,
    InspectWorkspace,
    LocateHost,
    OperationRequest,
    PlaceRequest,
    host_queue,
)
from .scheduling import cause_of, is_unreadable, run_activity

_BYTES_PER_TASK = 2**20
_ONCE = RetryPolicy(maximum_attempts=1)
_SUMMARIES = {Activity.PREVIEW: "make a diff", Activity.PLACE: "place uploads"}


class Hosts:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._remote: set[str] = set()
        """The hosts that this worker has turned out not to be on. Tries for those go straight to their own queues."""
        self._gate = asyncio.Lock()
        self._task = self._task_bytes = 0
        self.awaited: list[str] = []
        """The queues on which no worker has answered yet."""

    async def inspect(self, inspection: InspectWorkspace) -> WorkspaceInfo | Failure:
        """Inspect the workspace. Ask the session's own host first, so that a session stays with its files."""
        queue = inspection.queue or workflow.info().task_queue
        ask = partial(self._await, queue, Activity.INSPECT, result_type=WorkspaceInfo | Failure | HostStatus)
        found: WorkspaceInfo | Failure | HostStatus | None = None
        if inspection.host and not inspection.host_is_away:
            try:
                found = await ask(inspection, host=inspection.host, timeout=SHORT_WAIT, retry_policy=_ONCE)
            except ActivityError as error:
                inspection = inspection.model_copy(update={"host_is_away": not is_unreadable(error) or None})
        found = found or await ask(inspection)
        while isinstance(found, HostStatus):  # The other host cannot answer for it, so wait for the session's host.
            try:
                wait = max(self._timeout - found.unseen, min(SHORT_WAIT, self._timeout))
                found = await ask(inspection, host=inspection.host, timeout=wait)
            except ActivityError:
                found = await ask(inspection.model_copy(update={"host": None}))
        assert found
        return found

    async def preview(self, request: OperationRequest, queue: str | None) -> Diff:
        shared = queue or workflow.info().task_queue
        diff: Diff = await self._await(shared, Activity.PREVIEW, request, Diff, request.host, self._timeout)
        return diff

    async def place(self, request: PlaceRequest, queue: str | None) -> Placed:
        """The turn does not wait for an absent host. Whichever host runs the next operation fetches the files then."""
        ask = partial(self._await, queue or workflow.info().task_queue, Activity.PLACE, request, Placed)
        try:
            placed: Placed = await ask(request.host, SHORT_WAIT, retry_policy=_ONCE)
        except ActivityError:
            placed = cast(Placed, await ask())
        return placed

    async def operate(
        self, command: Operate, request: Callable[[Try], OperationRequest], *, fresh: bool
    ) -> Outcome | HostAway:
        """Run or cancel an operation. `fresh` means that no earlier run can have sent it to its host."""
        operation = command.open_operation
        assert operation.host
        shared = operation.queue or workflow.info().task_queue
        dispatch = Dispatch(
            operation.host,
            self._timeout,
            cancel=command.cancel,
            fresh=fresh,
            remote=operation.queue is not None or operation.host in self._remote,
            moves=operation.moves,
            can_move=operation.operation.claim == "store",
        )
        summary = label(f"cancel {command.summary}" if command.cancel else command.summary)
        action: Action = dispatch.first()
        while True:
            match action:
                case Try():
                    if action.delay:
                        await workflow.sleep(action.delay, summary="retry the operation manager")
                    await self._pace(_size(command))
                    action = await self._try(dispatch, action, request(action), shared, summary)
                case Locate():
                    action = await self._locate(dispatch, action, operation.host, shared)
                case _:
                    return action

    async def _try(
        self, dispatch: Dispatch, action: Try, request: OperationRequest, shared: str, summary: str
    ) -> Action:
        try:
            outcome: Outcome | HostStatus | None = await run_activity(
                Activity.OPERATE,
                request,
                Outcome | HostStatus | None,
                summary,
                task_queue=host_queue(shared, request.host) if action.direct else None,
                schedule_to_start_timeout=timedelta(seconds=action.timeout),
                retry_policy=_ONCE,
                # A try that was left in an absent host's queue would start its operation after the cancel.
                cancellation_type=Cancellation.TRY_CANCEL if action.direct else Cancellation.ABANDON,
            )
        except ActivityError as error:
            match error.cause:
                case TimeoutError(type=TimeoutType.SCHEDULE_TO_START):
                    return dispatch.not_taken()
                case ApplicationError(type=kind) if kind == HANDOVER:
                    return dispatch.handed_over()
                # Earlier releases counted this as an error of the manager.
                case ApplicationError() if is_unreadable(error) and workflow.patched("wait for a newer worker"):
                    return dispatch.worker_too_old()
                case ApplicationError(type=kind) if kind != WORKER_DIED:
                    return dispatch.manager_failed(cause_of(error))
                case _:
                    return dispatch.worker_died()
        if isinstance(outcome, Outcome):
            return dispatch.ended(outcome)
        self._remote.add(request.host)
        return dispatch.reached_another_host(outcome)

    async def _locate(self, dispatch: Dispatch, action: Locate, host: str, shared: str) -> Action:
        request, asked = LocateHost(host=host, was_missed=action.was_missed), host if action.direct else None
        try:
            status: HostStatus | str = await self._await(
                shared, Activity.LOCATE, request, HostStatus | str, asked, action.timeout
            )
        except ActivityError as error:
            if isinstance(error.cause, TimeoutError):
                return dispatch.not_taken()
            raise
        if isinstance(status, str):  # Earlier releases asked only after the whole wait, and got only a host's id.
            status = HostStatus(answered_by=status, unseen=self._timeout)
        return dispatch.located(status)

    async def _await(
        self,
        queue: str,
        name: str,
        argument: object,
        result_type: Any,
        host: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """Run an activity on the queue, or on one of its hosts. `timeout` is the time for a worker to take it."""
        self.awaited.append(queue)
        try:
            return await run_activity(
                name,
                argument,
                result_type,
                _SUMMARIES.get(name, "find the workspace"),
                task_queue=host_queue(queue, host) if host else queue,
                schedule_to_start_timeout=timedelta(seconds=timeout) if timeout else None,
                **options,
            )
        finally:
            self.awaited.remove(queue)

    async def _pace(self, size: int) -> None:
        """Keep each workflow task's commands well under Temporal's 4 MB. A timer ends the task."""
        async with self._gate:
            if self._task_bytes > _BYTES_PER_TASK and self._task == workflow.info().get_current_history_length():
                await workflow.sleep(0.001, summary="pace large calls")
            task = workflow.info().get_current_history_length()
            if task != self._task:
                self._task, self._task_bytes = task, 0
            self._task_bytes += min(size, INLINE_BYTES)


def _size(command: Operate) -> int:
    """Roughly the bytes of an operation request. Replay depends on this, so it counts only what is recorded."""
    host = command.open_operation.host
    assert host
    request = OperationRequest(assignment=assignment_of(command), host=host, cancel=command.cancel or None)
    return len(request.to_json())


def assignment_of(command: Operate | Preview) -> Assignment:
    open_operation, session = command.open_operation, workflow.info().workflow_id
    return Assignment(
        operation=open_operation.operation,
        session=session,
        workspace=open_operation.workspace,
        context=open_operation.context,
    )
