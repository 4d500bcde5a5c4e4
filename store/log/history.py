"""A session's runs in Temporal: reading their histories, and signalling and listing them.

A history holds two things that a reader needs. The log's items are in the markers of the Record local activity, one
batch for each step. The inputs are in the signal events and accepted Updates, whether or not the workflow has read
them. Each batch may carry a cursor, which says how many inputs the steps have taken, so the rest are still pending.
`History.read` collects all this into a `Run` from the raw events, so it needs neither a replay nor a worker.

Histories are not always whole. Temporal may have deleted a run, the store may have lost a large payload, or an operator
may have reset the workflow. This module reports those facts, and `reader.py` decides what they mean for the log.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import PendingWorkflowTaskState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent, WorkflowExecutionStartedEventAttributes
from temporalio.api.update.v1 import Request
from temporalio.api.workflow.v1 import PendingWorkflowTaskInfo
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.client import WorkflowExecution as ListedRun
from temporalio.exceptions import FailureError
from temporalio.service import RPCError, RPCStatusCode

from dawam.session.inputs import inbox
from dawam.session.log.items import Item
from dawam.session.record import Record
from dawam.session.settings.fields import SettingsPatch
from dawam.session.signals import ReplySignal
from dawam.store.blobs.codec import MissingPayloadError
from dawam.workflows.payloads import SIGNAL, WORKFLOW, Activity, Batch, Update, signal_text
from dawam.workflows.scheduling import task_timeout

from .visibility import listed, listed_runs

_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
_REPLACED_BY = re.compile(rb"terminated by new runID: ([0-9a-f-]+)")
"""This text in the details of a termination is Temporal's only link from a run to the one that replaced it."""
_PREVIOUS = "dawam_previous_run"
_SIGNAL_EVENTS = (
    "signal_external_workflow_execution_initiated_event_attributes",
    "external_workflow_execution_signaled_event_attributes",
    "signal_external_workflow_execution_failed_event_attributes",
)


class PreviousRun(Record):
    """The session's latest run, as the sender who started a new one saw it. `id` is None if there was none."""

    id: str | None = None
    started: float = 0


def memo_after(latest: WorkflowExecutionDescription | None) -> dict[str, object]:
    """The memo that links a new run to the one before it. Temporal does that only for a run that continues as new."""
    previous = PreviousRun(id=latest.run_id, started=latest.start_time.timestamp()) if latest else PreviousRun()
    return {_PREVIOUS: previous}


async def signal_with_start(
    temporal: Client,
    session: str,
    queue: str,
    signal: inbox.Input | inbox.StoredInput,
    latest: WorkflowExecutionDescription | None,
) -> None:
    """Send an input to a session, whether or not its workflow is open.

    `queue` and `latest`, which is the session's latest run, are used only to start a new run.
    """
    await temporal.start_workflow(
        WORKFLOW,
        id=session,
        task_queue=queue,
        task_timeout=task_timeout(queue),
        memo=memo_after(latest),
        start_signal=SIGNAL,
        start_signal_args=[signal],
    )


@dataclass(frozen=True)
class Reset:
    """The point to which an operator reset the workflow. `run` is the new run that the reset made."""

    run: str
    seq: int | None
    """The seq of the last item before the reset point, or None if the run had recorded none by then."""
    began: float
    """The start time of the original run, which the reset copied."""


@dataclass
class UnconfirmedReply:
    """A reply that a step has recorded, but whose delivery or failure is not in the history."""

    run: str
    number: int
    signal: ReplySignal
    sent_at: int | None = None
    """When the run sent the reply, in nanoseconds, or None if it did not get that far."""


@dataclass
class Run:
    """What was read from the history of one run."""

    id: str
    started: float = 0
    events: int = 0
    items: list[Item] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    """The inputs that came as signals or as accepted Updates, in the order in which the workflow got them."""
    last_input: float = 0
    """When the latest of them came."""
    cursor: int | None = None
    """How many of the signals the steps have read, if a step recorded that. See `PendingInputs.cursor_after`."""
    settings: SettingsPatch = field(default_factory=dict)
    completed: bool = False
    """Whether the run completed or was cancelled. Either way, all its signals are in the log."""
    is_halted: bool = False
    """Whether the run was terminated, failed or timed out."""
    predecessor: str | None = None
    """The run that continued as this one."""
    previous: PreviousRun | None = None
    """For a run with no predecessor: what came before it. This is unknown if a plain Temporal client started it."""
    successor: str | None = None
    reset: Reset | None = None
    """Set if a reset made this run. `items` then has only what came before the reset, and `signals` what came after.

    The run may record one more step before it notices the reset. That step is based on an old state, and is ignored.
    """
    damage: MissingPayloadError | None = None
    signals_before_damage: int = 0
    """How many of the signals came before a step that cannot be read. That step may have taken them."""
    replies: list[UnconfirmedReply] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return not (self.completed or self.is_halted or self.successor)


def _track_replies(run: Run, event: HistoryEvent) -> None:
    """Update the run's unconfirmed replies from an event about an outgoing signal.

    A run signals each workflow in the order of its steps, so the event is about the oldest reply to its target.
    """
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
        self.temporal = temporal
        self.next_look_at = 0.0
        """When a watcher may next ask what its session waits for, by the monotonic clock."""

    async def describe(self, session: str) -> WorkflowExecutionDescription | None:
        """The session's latest run, if Temporal still has it."""
        try:
            return await self.temporal.get_workflow_handle(session).describe()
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

    async def runs(self, session: str, since: float = 0) -> dict[str, float]:
        """The start time of each run that began at about `since` or later. Temporal's index may lag a moment behind."""
        earliest = datetime.fromtimestamp(max(int(since) - 1, 0), UTC).isoformat()
        runs = await listed_runs(self.temporal, session, f"StartTime >= '{earliest}'")
        return {run.run_id: run.start_time.timestamp() for run in runs}

    async def pages(self, session: str, run: str) -> AsyncIterator[Sequence[HistoryEvent]]:
        """Yield a run's events in pages, by long polls, until the run ends."""
        events = self.temporal.get_workflow_handle(session, run_id=run).fetch_history_events(wait_new_event=True)
        while events.current_page is None or events.next_page_token:
            await events.fetch_next_page()
            yield events.current_page or ()

    async def read(self, session: str, run_id: str, *, signals: bool = False) -> Run | None:
        """Read what a run has recorded so far, or return None if Temporal has deleted it.

        The run's inputs and the settings that it was started with are decoded only with `signals`.
        """
        run = Run(run_id)
        reapplied: dict[str, Request] = {}
        is_copy = False
        try:
            async for event in self.temporal.get_workflow_handle(session, run_id=run_id).fetch_history_events():
                if not run.reset:
                    await self._read_step(run, event)
                _track_replies(run, event)
                run.events = event.event_id
                match event.WhichOneof("attributes"):
                    case "workflow_execution_started_event_attributes":
                        run.started = event.event_time.ToMicroseconds() / 1e6
                        start = event.workflow_execution_started_event_attributes
                        run.predecessor = start.continued_execution_run_id or None
                        run.previous = None if run.predecessor else await self._previous(start)
                        if signals and start.input.payloads:
                            run.settings = await self._settings(start.input.payloads[0])
                    case "workflow_task_failed_event_attributes":
                        if event.workflow_task_failed_event_attributes.cause == _RESET:
                            began = run.reset.began if run.reset else run.started
                            reset = Reset(run_id, run.items[-1].seq if run.items else None, began)
                            now = event.event_time.ToMicroseconds() / 1e6
                            run, is_copy = Run(run_id, now, event.event_id, run.items, reset=reset), True
                    case "workflow_task_scheduled_event_attributes" if is_copy:
                        # The signals so far were reapplied by the reset. Drop them, since the original runs have them.
                        run.signals, is_copy = [], False
                    case "workflow_execution_signaled_event_attributes" if signals:
                        signal = event.workflow_execution_signaled_event_attributes
                        if signal.signal_name == SIGNAL:
                            run.signals.append(await self._text(signal.input.payloads))
                            run.last_input = event.event_time.ToMicroseconds() / 1e6
                    case "workflow_execution_update_admitted_event_attributes":
                        # After a reset, Temporal records an Update's request here and not with its acceptance.
                        request = event.workflow_execution_update_admitted_event_attributes.request
                        reapplied[request.meta.update_id] = request
                    case "workflow_execution_update_accepted_event_attributes" if signals:
                        accepted = event.workflow_execution_update_accepted_event_attributes
                        update = reapplied.get(accepted.protocol_instance_id, accepted.accepted_request).input
                        if update.name == Update.ASK:
                            run.signals.append(await self._text(update.args.payloads))
                            run.last_input = event.event_time.ToMicroseconds() / 1e6
                    case (
                        "workflow_execution_completed_event_attributes" | "workflow_execution_canceled_event_attributes"
                    ):
                        run.completed = True
                    case "workflow_execution_continued_as_new_event_attributes":
                        run.successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                    case "workflow_execution_failed_event_attributes" | "workflow_execution_timed_out_event_attributes":
                        run.is_halted = True
                    case "workflow_execution_terminated_event_attributes":
                        run.is_halted = True
                        details = event.workflow_execution_terminated_event_attributes.details
                        if replaced := _REPLACED_BY.search(details.SerializeToString()):
                            run.successor = replaced[1].decode()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        return run

    async def _previous(self, start: WorkflowExecutionStartedEventAttributes) -> PreviousRun | None:
        is_subagent = start.HasField("parent_workflow_execution") and len(start.input.payloads) >= 3
        if is_subagent:
            return PreviousRun()  # Its parent starts it only if Temporal has no run of that id.
        if _PREVIOUS in start.memo.fields:
            with suppress(ValidationError):
                return PreviousRun.model_validate(await self.decode([start.memo.fields[_PREVIOUS]], None))
        return None

    async def _read_step(self, run: Run, event: HistoryEvent) -> None:
        try:
            batch = await self._batch(event)
        except MissingPayloadError as error:
            run.damage, run.signals_before_damage = error, len(run.signals)
            return
        if batch:
            run.items += batch.items
            if batch.cursor is not None:
                run.cursor = batch.cursor
            for number, signal in enumerate(batch.outgoing or (), event.event_id << 32):
                if isinstance(signal, ReplySignal):
                    run.replies.append(UnconfirmedReply(run.id, number, signal))

    async def _settings(self, payload: Payload) -> SettingsPatch:
        try:
            return inbox.read_settings(await self.decode([payload], None))
        except MissingPayloadError as error:
            # The lost settings may have been restrictions, so treat them as invalid and not as empty.
            return inbox.read_settings(str(error))

    async def _text(self, payloads: Sequence[Payload]) -> str:
        assert self.temporal.data_converter.payload_codec
        try:
            return signal_text(await self.temporal.data_converter.payload_codec.decode(payloads))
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
        return (await self.temporal.data_converter.decode(payloads, [kind] if kind else None))[0]

    async def message(self, failure: Failure) -> str:
        error = await self.temporal.data_converter.decode_failure(failure)
        return error.message if isinstance(error, FailureError) else str(error)

    async def open_sessions(self) -> list[ListedRun]:
        return [run async for run in listed(self.temporal, "ExecutionStatus = 'Running'")]
