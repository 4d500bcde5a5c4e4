"""Has a local worker take a snapshot before each call that may write, and another once it has ended."""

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

from .logged import may_write, path_of
from .taking import Snapshots
from .timeline import Mark

logger = logging.getLogger("dawam")


class Recorder(Interceptor):
    """It does nothing in a session without checkpoints. A snapshot that fails never keeps a call from running."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        mark = self._mark

        class Activities(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                info, order = activity.info(), input.args[0] if input.args else None
                is_operation = info.activity_type == Activity.OPERATE and isinstance(order, OperationRequest)
                if not (is_operation and order and may_write(operation := order.assignment.operation)):
                    return await super().execute_activity(input)
                await mark(order, Mark(snapshot="", started=operation.id, session=info.workflow_id))
                outcome = await super().execute_activity(input)
                if isinstance(outcome, Outcome) and not outcome.runs_on:
                    await mark(order, Mark(snapshot="", ended=operation.id))
                return outcome

        return Activities(next)

    async def _mark(self, order: OperationRequest, mark: Mark) -> None:
        try:
            with heartbeating():
                await self._snapshots.mark(mark, order.sandbox, _file_of(order))
        except Exception as error:
            logger.info("no snapshot was taken at a call: %s", error)


def _file_of(order: OperationRequest) -> Path | None:
    path = path_of(order.assignment.operation)
    return Path(os.path.realpath(named_path(path, Path(order.assignment.workspace)))) if path else None
