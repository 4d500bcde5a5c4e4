"""Reading log items and signals out of Temporal's history, with no worker."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.enums.v1 import PendingWorkflowTaskState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.update.v1 import Request
from temporalio.api.workflow.v1 import PendingWorkflowTaskInfo
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.client import WorkflowExecution as ListedRun
from temporalio.exceptions import FailureError
from temporalio.service import RPCError, RPCStatusCode

from dawam.session.inputs.inbox import read_settings
from dawam.session.log.items import Item
from dawam.session.settings.fields import SettingsPatch
from dawam.session.signals import ReplySignal
from dawam.store.blobs.codec import MissingPayloadError
from dawam.workflows.payloads import SIGNAL, WATCH, WORKFLOW, Activity, Batch, Update, signal_text

_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
_REPLACED_BY = re.compile(rb"terminated by new runID: ([0-9a-f-]+)")
"""Temporal's words in the details of a termination, which are the only link from a run to the one that replaced it."""
_SIGNAL_EVENTS = (
    "signal_external_workflow_execution_initiated_event_attributes",
    "external_workflow_execution_signaled_event_attributes",
    "signal_external_workflow_execution_failed_event_attributes",
)


async def listed_runs(temporal: Client, session: str, condition: str) -> AsyncGenerator[ListedRun, None]:
    """The runs of one session that meet a condition of a visibility query.

    Each of Temporal's databases reads quotes and backslashes in its own way, and SQLite finds nothing for `"` or `\\`
    however they are escaped. So the query has only the part of the id before them, and the rest is compared here.
    """
    plain = re.split(r"""['"\\]""", session)[0]
    if plain == session:
        condition += f" AND WorkflowId = '{session}'"
    else:
        condition += f" AND WorkflowType = '{WORKFLOW}'"
        if plain:
            condition += f" AND WorkflowId STARTS_WITH '{plain}'"
    async for run in temporal.list_workflows(condition):
        if run.id == session:
            yield run


@dataclass(frozen=True)
class Reset:
    run: str
    seq: int | None
    """Of the last item before the workflow task that the reset went back to, if the run had recorded any."""
    began: float
    """When the run began of which this one is a copy."""


@dataclass
class UnconfirmedReply:
    """A reply that a step has recorded, and of which history does not say that it arrived or failed."""

    run: str
    number: int
    signal: ReplySignal
    sent_at: int | None = None
    """In nanoseconds, if the run got as far as sending it."""


@dataclass
class Run:
    id: str
    started: float = 0
    events: int = 0
    items: list[Item] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    """With the inputs of accepted Updates, in the order in which the workflow got them."""
    cursor: int | None = None
    """How many of the signals its steps have read, if it says: see `PendingInputs.cursor_after`."""
    settings: SettingsPatch = field(default_factory=dict)
    completed: bool = False
    """It closed with every signal in its log."""
    predecessor: str | None = None
    successor: str | None = None
    reset: Reset | None = None
    """A reset made this run. Its signals are then only those that came afterwards, and its steps those from before.

    It may record one more step before it notices the reset. That rests on an old state, and is never acted on.
    """
    damage: MissingPayloadError | None = None
    doubtful: int = 0
    """How many of the signals came before a step that cannot be read, which may have taken them."""
    replies: list[UnconfirmedReply] = field(default_factory=list)


def _follow_replies(run: Run, event: HistoryEvent) -> None:
    """A run signals each workflow in the order of its steps, so an event is about the first reply to that one."""
    kind = event.WhichOneof("attributes")
    if not run.replies or kind not in _SIGNAL_EVENTS:
        return
    target = getattr(event, kind).workflow_execution.workflow_id
    if reply := next((one for one in run.replies if one.signal.to.workflow_id == target), None):
        if kind == _SIGNAL_EVENTS[0]:
            reply.sent_at = event.event_time.ToNanoseconds()
        else:
            run.replies.remove(reply)


class History:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal
        self.looks = asyncio.Semaphore(4)
        """Looks for live text take turns. Hundreds at once would fill the server's queue, ahead of sessions' work."""

    async def describe(self, session: str) -> WorkflowExecutionDescription | None:
        """The session's latest run, if Temporal still has it."""
        try:
            return await self._temporal.get_workflow_handle(session).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def wait_for_buffered_signals(self, session: str) -> None:
        """Wait until history shows every signal that Temporal has accepted so far.

        While a worker has a workflow task, Temporal keeps new signals out of history. They appear when that task ends.
        If its worker has died, that is at the task's timeout.
        """
        first = await self._started_task(session)
        while first and await self._started_task(session) == first:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _started_task(self, session: str) -> PendingWorkflowTaskInfo | None:
        latest = await self.describe(session)
        if latest is None or latest.close_time:
            return None
        task = latest.raw_description.pending_workflow_task
        return task if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED else None

    async def watch(self, session: str) -> None:
        """Ask for the live text of the request in flight. If no worker hears this, there is none to be had."""
        with suppress(RPCError, WorkflowQueryFailedError):
            await self._temporal.get_workflow_handle(session).query(WATCH)

    async def runs(self, session: str, since: float = 0) -> dict[str, float]:
        """When each run began, leaving out those from well before `since`. Temporal's index may lag a moment behind."""
        earliest = datetime.fromtimestamp(max(int(since) - 1, 0), UTC).isoformat()
        listing = listed_runs(self._temporal, session, f"StartTime >= '{earliest}'")
        return {run.run_id: run.start_time.timestamp() async for run in listing}

    async def pages(self, session: str, run: str) -> AsyncIterator[Sequence[HistoryEvent]]:
        """A run's events by long polls, as many at a time as there are, until it ends."""
        events = self._temporal.get_workflow_handle(session, run_id=run).fetch_history_events(wait_new_event=True)
        while events.current_page is None or events.next_page_token:
            await events.fetch_next_page()
            yield events.current_page or ()

    async def read(self, session: str, run_id: str, *, signals: bool = False) -> Run | None:
        """What a run has recorded so far, or None if Temporal has deleted it."""
        run = Run(run_id)
        reapplied: dict[str, Request] = {}
        is_copy = False
        try:
            async for event in self._temporal.get_workflow_handle(session, run_id=run_id).fetch_history_events():
                if not run.reset:
                    await self._read_step(run, event)
                _follow_replies(run, event)
                run.events = event.event_id
                match event.WhichOneof("attributes"):
                    case "workflow_execution_started_event_attributes":
                        run.started = event.event_time.ToMicroseconds() / 1e6
                        start = event.workflow_execution_started_event_attributes
                        run.predecessor = start.continued_execution_run_id or None
                        if signals and start.input.payloads:
                            run.settings = await self._settings(start.input.payloads[0])
                    case "workflow_task_failed_event_attributes":
                        if event.workflow_task_failed_event_attributes.cause == _RESET:
                            began = run.reset.began if run.reset else run.started
                            reset = Reset(run_id, run.items[-1].seq if run.items else None, began)
                            now = event.event_time.ToMicroseconds() / 1e6
                            run, is_copy = Run(run_id, now, event.event_id, run.items, reset=reset), True
                    case "workflow_task_scheduled_event_attributes" if is_copy:
                        # Signals that the reset has applied again come before this. Their own runs have them too.
                        run.signals, is_copy = [], False
                    case "workflow_execution_signaled_event_attributes" if signals:
                        signal = event.workflow_execution_signaled_event_attributes
                        if signal.signal_name == SIGNAL:
                            run.signals.append(await self._text(signal.input.payloads))
                    case "workflow_execution_update_admitted_event_attributes":
                        # After a reset, Temporal records an Update's request here and not with its acceptance.
                        request = event.workflow_execution_update_admitted_event_attributes.request
                        reapplied[request.meta.update_id] = request
                    case "workflow_execution_update_accepted_event_attributes" if signals:
                        accepted = event.workflow_execution_update_accepted_event_attributes
                        update = reapplied.get(accepted.protocol_instance_id, accepted.accepted_request).input
                        if update.name == Update.ASK:
                            run.signals.append(await self._text(update.args.payloads))
                    case (
                        "workflow_execution_completed_event_attributes" | "workflow_execution_canceled_event_attributes"
                    ):
                        run.completed = True
                    case "workflow_execution_continued_as_new_event_attributes":
                        run.successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                    case "workflow_execution_terminated_event_attributes":
                        details = event.workflow_execution_terminated_event_attributes.details
                        if replaced := _REPLACED_BY.search(details.SerializeToString()):
                            run.successor = replaced[1].decode()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        return run

    async def _read_step(self, run: Run, event: HistoryEvent) -> None:
        try:
            batch = await self._batch(event)
        except MissingPayloadError as error:
            run.damage, run.doubtful = error, len(run.signals)
            return
        if batch:
            run.items += batch.items
            run.cursor = run.cursor if batch.cursor is None else batch.cursor
            for number, signal in enumerate(batch.outgoing or (), event.event_id << 32):
                if isinstance(signal, ReplySignal):
                    run.replies.append(UnconfirmedReply(run.id, number, signal))

    async def _settings(self, payload: Payload) -> SettingsPatch:
        try:
            return read_settings(await self.decode([payload], None))
        except MissingPayloadError as error:
            return read_settings(str(error))  # They may have been restrictions, so they count as wrong.

    async def _text(self, payloads: Sequence[Payload]) -> str:
        assert self._temporal.data_converter.payload_codec
        try:
            return signal_text(await self._temporal.data_converter.payload_codec.decode(payloads))
        except MissingPayloadError as error:
            return json.dumps(str(error))

    async def items(self, event: HistoryEvent) -> tuple[Item, ...]:
        """The items that one event records, unless the store has lost them."""
        with suppress(MissingPayloadError):
            if batch := await self._batch(event):
                return batch.items
        return ()

    async def _batch(self, event: HistoryEvent) -> Batch | None:
        if not event.HasField("marker_recorded_event_attributes"):
            return None
        details = event.marker_recorded_event_attributes.details
        if "result" not in details or json.loads(details["data"].payloads[0].data)["activity_type"] != Activity.RECORD:
            return None
        batch: Batch = await self.decode(details["result"].payloads, Batch)
        return batch

    async def decode(self, payloads: Sequence[Payload], kind: type | None) -> Any:
        return (await self._temporal.data_converter.decode(payloads, [kind] if kind else None))[0]

    async def message(self, failure: Failure) -> str:
        error = await self._temporal.data_converter.decode_failure(failure)
        return error.message if isinstance(error, FailureError) else str(error)

    async def open_sessions(self) -> list[ListedRun]:
        listing = self._temporal.list_workflows(f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus = 'Running'")
        return [run async for run in listing]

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
        return not await self.has_runs(session)

    async def has_runs(self, session: str) -> bool:
        return bool(await self.describe(session) or await self.runs(session))
