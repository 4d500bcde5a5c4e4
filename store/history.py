"""Reading log items and signals out of Temporal's history, with no worker."""

import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.exceptions import FailureError
from temporalio.service import RPCError, RPCStatusCode

from ..session.inbox import SettingsPatch
from ..session.items import Item
from ..workflows.mailbox import read_settings, signal_text
from ..workflows.payloads import SIGNAL, WORKFLOW, Activity, Batch


@dataclass
class Run:
    id: str
    started: float = 0
    events: int = 0
    items: list[Item] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    settings: SettingsPatch = field(default_factory=dict)
    completed: bool = False
    """It closed with every signal in its log."""
    successor: str | None = None


class History:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal

    async def describe(self, session: str) -> WorkflowExecutionDescription | None:
        """The session's latest run, if Temporal still has it."""
        try:
            return await self._temporal.get_workflow_handle(session).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def runs(self, session: str) -> dict[str, float]:
        """When each run began. Temporal's index may lag a moment behind."""
        literal = session.replace("\\", "\\\\").replace("'", "\\'")
        listing = self._temporal.list_workflows(f"WorkflowId = '{literal}'")
        return {run.run_id: run.start_time.timestamp() async for run in listing if run.id == session}

    async def pages(self, session: str, run: str) -> AsyncIterator[Sequence[HistoryEvent]]:
        """A run's events by long polls, as many at a time as there are, until it ends."""
        events = self._temporal.get_workflow_handle(session, run_id=run).fetch_history_events(wait_new_event=True)
        while events.current_page is None or events.next_page_token:
            await events.fetch_next_page()
            yield events.current_page or ()

    async def read(self, session: str, run_id: str, *, signals: bool = False) -> Run | None:
        """What a run has recorded so far, or None if Temporal has deleted it."""
        run = Run(run_id)
        try:
            async for event in self._temporal.get_workflow_handle(session, run_id=run_id).fetch_history_events():
                run.items += await self.items(event)
                run.events = event.event_id
                match event.WhichOneof("attributes"):
                    case "workflow_execution_started_event_attributes":
                        run.started = event.event_time.ToMicroseconds() / 1e6
                        if signals and (given := event.workflow_execution_started_event_attributes.input.payloads):
                            run.settings = read_settings(await self.decode(given[:1], None))
                    case "workflow_execution_signaled_event_attributes" if signals:
                        signal = event.workflow_execution_signaled_event_attributes
                        if signal.signal_name == SIGNAL:
                            assert self._temporal.data_converter.payload_codec
                            payloads = await self._temporal.data_converter.payload_codec.decode(signal.input.payloads)
                            run.signals.append(signal_text(payloads))
                    case (
                        "workflow_execution_completed_event_attributes" | "workflow_execution_canceled_event_attributes"
                    ):
                        run.completed = True
                    case "workflow_execution_continued_as_new_event_attributes":
                        run.successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        return run

    async def items(self, event: HistoryEvent) -> tuple[Item, ...]:
        """The items that one event records."""
        if not event.HasField("marker_recorded_event_attributes"):
            return ()
        details = event.marker_recorded_event_attributes.details
        if "result" not in details or json.loads(details["data"].payloads[0].data)["activity_type"] != Activity.RECORD:
            return ()
        batch: Batch = await self.decode(details["result"].payloads, Batch)
        return batch.items

    async def decode(self, payloads: Sequence[Payload], kind: type | None) -> Any:
        return (await self._temporal.data_converter.decode(payloads, [kind] if kind else None))[0]

    async def message(self, failure: Failure) -> str:
        error = await self._temporal.data_converter.decode_failure(failure)
        return error.message if isinstance(error, FailureError) else str(error)

    async def open_sessions(self) -> dict[str, float]:
        """When the run of each began."""
        listing = self._temporal.list_workflows(f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus = 'Running'")
        return {run.id: run.start_time.timestamp() async for run in listing}

    async def delete(self, session: str) -> bool:
        """Have Temporal delete every run of a session, and say whether it has done so yet."""
        latest = await self.describe(session)
        for run in {*await self.runs(session), *([latest.run_id] if latest else [])}:
            request = DeleteWorkflowExecutionRequest(
                namespace=self._temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=session, run_id=run),
            )
            try:
                await self._temporal.workflow_service.delete_workflow_execution(request, retry=True)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
        return not await self.runs(session) and not await self.describe(session)
