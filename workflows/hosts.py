"""Getting work to the one host that may do it, be that this worker or a remote sandbox.

A claim is kept on a host's disk, so only that host can tell whether an operation has started. The log names the host
before anything starts, and each host polls a queue of its own.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType
from temporalio.workflow import ActivityCancellationType as Cancellation

from ..session.events import Failure, HostAway
from ..session.operations import Outcome
from ..session.settings import Site
from .payloads import HANDOVER, INLINE_BYTES, Activity, Order, Survey, host_queue
from .scheduling import cause_of, run_activity

_LAST_CALL = timedelta(seconds=5)
_MAX_ERRORS = 5
_TASK_BYTES = 2**20


class Hosts:
    def __init__(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        self._remote: set[str] = set()
        self._gate = asyncio.Lock()
        self._task = self._task_bytes = 0
        self.awaited: list[str] = []
        """The queues on which no worker has answered yet."""

    async def survey(self, survey: Survey) -> Site | Failure:
        """Ask the session's host while it is there, so that a session stays with its files."""
        queue = survey.queue or workflow.info().task_queue
        site: Site | Failure | None = None
        if survey.host:
            with suppress(ActivityError):
                site = await self._await(queue, Activity.SURVEY, survey, Site | Failure, survey.host)
        return site or await self._await(queue, Activity.SURVEY, survey, Site | Failure)

    async def operate(self, order: Order, queue: str | None, summary: str, *, fresh: bool) -> Outcome | HostAway:
        """Watch or cancel an operation. `fresh` says that no earlier run can have sent it to its host."""
        shared = queue or workflow.info().task_queue
        # On the session's own queue the server can hand the task straight back to this worker, which is most often
        # the host. One that is not says so, and touches nothing.
        direct = queue is not None or order.host in self._remote
        successor: str | None = None
        errors = 0
        while True:
            await self._pace(order)
            try:
                outcome: Outcome | None = await run_activity(
                    Activity.OPERATE,
                    order,
                    Outcome | None,
                    summary,
                    task_queue=host_queue(shared, order.host) if direct else None,
                    schedule_to_start_timeout=self._patience(order, successor),
                    retry_policy=RetryPolicy(maximum_attempts=1),
                    # Left in an absent host's queue, a watch would start its operation after the cancel.
                    cancellation_type=Cancellation.TRY_CANCEL if direct else Cancellation.ABANDON,
                )
                if outcome:
                    return outcome
                self._remote.add(order.host)
            except ActivityError as error:
                cause = error.cause
                if not (isinstance(cause, TimeoutError) and cause.type == TimeoutType.SCHEDULE_TO_START):
                    fresh, successor = False, None
                elif direct and successor:
                    return HostAway(successor, may_have_started=not fresh)
                elif direct and order.cancel:
                    successor = order.host
                elif direct:
                    # Every worker may be down, the host's among them. Judge the host only once some worker is up.
                    found = await self._await(shared, Activity.LOCATE, None, str)
                    successor = None if found == order.host else found
                if isinstance(cause, ApplicationError) and cause.type != HANDOVER:
                    if (errors := errors + 1) == _MAX_ERRORS:
                        return Outcome(state="lost", error=f"Outcome unknown: {cause_of(error)}")
                    await workflow.sleep(errors, summary="retry the operation manager")
            direct = True

    def _patience(self, order: Order, successor: str | None) -> timedelta:
        if order.cancel:
            return _LAST_CALL
        return min(_LAST_CALL, self._timeout) if successor else self._timeout

    async def _await(self, queue: str, name: str, argument: object, result_type: Any, host: str | None = None) -> Any:
        self.awaited.append(queue)
        try:
            return await run_activity(
                name,
                argument,
                result_type,
                "find the workspace",
                task_queue=host_queue(queue, host) if host else queue,
                schedule_to_start_timeout=self._timeout if host else None,
            )
        finally:
            self.awaited.remove(queue)

    async def _pace(self, order: Order) -> None:
        """Keep each workflow task's commands well under Temporal's 4 MB. A timer ends the task."""
        async with self._gate:
            if self._task_bytes > _TASK_BYTES and self._task == workflow.info().get_current_history_length():
                await workflow.sleep(0.001, summary="pace large calls")
            task = workflow.info().get_current_history_length()
            if task != self._task:
                self._task, self._task_bytes = task, 0
            self._task_bytes += min(len(order.to_json()), INLINE_BYTES)
