"""Reading log items and signals out of Temporal's history, with no worker."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from ..session.items import Item
from ..workflows.mailbox import signal_text
from ..workflows.payloads import Activity, Batch


@dataclass
class Run:
    id: str
    started: float = 0
    items: list[Item] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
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

    def events(self, session: str, run: str, *, wait: bool = False) -> AsyncIterator[HistoryEvent]:
        return self._temporal.get_workflow_handle(session, run_id=run).fetch_history_events(wait_new_event=wait)

    async def read(self, session: str, run_id: str, *, signals: bool = False) -> Run | None:
        """What a run has recorded so far, or None if Temporal has deleted it."""
        run = Run(run_id)
        try:
            async for event in self.events(session, run_id):
                run.items += await self.items(event)
                match event.WhichOneof("attributes"):
                    case "workflow_execution_started_event_attributes":
                        run.started = event.event_time.ToMicroseconds() / 1e6
                    case "workflow_execution_signaled_event_attributes" if signals:
                        signal = event.workflow_execution_signaled_event_attributes
                        if signal.signal_name == "input":
                            assert self._temporal.data_converter.payload_codec
                            payloads = await self._temporal.data_converter.payload_codec.decode(signal.input.payloads)
                            run.signals.append(signal_text(payloads))
                    case "workflow_execution_completed_event_attributes":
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
        batch: Batch = (await self._temporal.data_converter.decode(details["result"].payloads, [Batch]))[0]
        return batch.items
