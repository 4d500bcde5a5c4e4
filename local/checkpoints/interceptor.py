"""The worker interceptor that takes a snapshot before and after each operation that may write files."""

import logging
import os
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from dawam.activities.heartbeat import heartbeating
from dawam.activities.tools.files.access import named_path
from dawam.session.calls.operations import Outcome
from dawam.workflows.payloads import Activity, OperationRequest

from .call_history import may_write, path_of
from .checkpointer import Checkpointer
from .timeline import Event

logger = logging.getLogger("dawam")


class SnapshotInterceptor(Interceptor):
    """Does nothing in a session without checkpoints. A snapshot that fails never keeps a call from running."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        record = self._record

        class Activities(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                info = activity.info()
                request = input.args[0] if input.args else None
                if info.activity_type != Activity.OPERATE or not isinstance(request, OperationRequest):
                    return await super().execute_activity(input)
                operation = request.assignment.operation
                if not may_write(operation):
                    return await super().execute_activity(input)
                await record(request, Event(snapshot="", started=operation.id, session=info.workflow_id))
                outcome = await super().execute_activity(input)
                if isinstance(outcome, Outcome) and not outcome.runs_on:
                    await record(request, Event(snapshot="", ended=operation.id))
                return outcome

        return Activities(next)

    async def _record(self, request: OperationRequest, event: Event) -> None:
        try:
            with heartbeating():
                await self._checkpointer.record(event, request.sandbox, _file_of(request))
        except Exception as error:
            logger.info("no snapshot was taken at a call: %s", error)


def _file_of(request: OperationRequest) -> Path | None:
    """The real path of the file that a file tool will change, or None for any other operation."""
    path = path_of(request.assignment.operation)
    return Path(os.path.realpath(named_path(path, Path(request.assignment.workspace)))) if path else None
