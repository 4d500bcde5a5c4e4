"""The sweep that finds orphaned work among the records, and ends it.

Work is wanted while all of these hold:

1. Its session's workflow is running, or has only just ended.
2. The session's log has the operation open.
3. If the session is a subagent, the operation that started it is wanted too, and so on up to the root.

An operation that is not wanted is cancelled, and a child that is not wanted is stopped. If a child's own workflow has
died, a new run is started to close its log, and its parent gets a signal to look at it.

Sweeps are cheap. An operation that an activity is awaiting is skipped, since that activity learns of its run's end from
its heartbeats. Any other record is checked once, and the verdict is cached with the ids of the runs that it depends on.
After that, a sweep only asks Temporal which of those runs are still running, and reads a log again when one has ended
or the verdict has expired.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from dawam.activities.background import in_background
from dawam.activities.operations.base import OperationManager
from dawam.session.calls.operations import Assignment
from dawam.session.signals import STOP
from dawam.session.state import State
from dawam.store.blobs.encryption import Keyring
from dawam.store.log.history import History, signal_with_start
from dawam.store.log.reader import Logs, SessionView
from dawam.store.log.segments import child_key
from dawam.store.log.visibility import listed
from dawam.workflows.payloads import LOOK

from .inputs import HiddenInputs
from .records import RecordingManager, Records, Work

SWEEP_SECONDS = 15.0
GRACE_SECONDS = 15.0
"""A session that is resumed this soon after its termination finds its work still running."""
_VERDICT_SECONDS = 3600
_CANCEL_SECONDS = 10
_LAST_SWEEP_SECONDS = 5
_FIRST_SWEEP_SECONDS = 3
_MOST_DESCRIBED = 200
"""Up to this many runs are described one by one. For more, that would cost Temporal more than asking its index."""
_RUNS_A_QUERY = 200

logger = logging.getLogger(__name__)

_Run = tuple[str, str]
"""A session, and the id of one of its runs."""


@dataclass(frozen=True)
class _Verdict:
    """A record needs no action while these runs are running, up to the time `expires`."""

    runs: set[_Run]
    expires: float


@dataclass
class _Sweep:
    """What one sweep has read and decided.

    Records are listed before any log is read, so a state here is never older than a record that is checked against it.
    """

    latest_runs: dict[str, WorkflowExecutionDescription | None] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    to_cancel: list[Assignment] = field(default_factory=list)


def is_running(latest: WorkflowExecutionDescription | None) -> bool:
    """Whether the workflow with this latest run is alive."""
    alive = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW
    return latest is not None and latest.status in alive


async def stop_child(temporal: Client, child: str, queue: str) -> None:
    """If the child's workflow has died, this starts a run that ends its commands and descendants and closes its log."""
    await signal_with_start(temporal, child, queue, STOP, await History(temporal).describe(child))


class Orphans:
    def __init__(self, temporal: Client, logs: Logs, folder: Path, keyring: Keyring | None) -> None:
        self._temporal = temporal
        self._logs = logs
        self._records = Records(logs, folder, keyring)
        self._manager: RecordingManager | None = None
        self._verdicts: dict[str, _Verdict] = {}
        self._reported: dict[str, tuple[str, str | None]] = {}
        """For each dead child, the operation and the run about which its parent has been signalled."""

    def recording(self, manager: OperationManager) -> OperationManager:
        """Wrap the manager of a worker that runs operations. Without this, sweeps cover only children."""
        self._manager = RecordingManager(manager, self._records)
        return self._manager

    async def record_child(self, session: str, operation: str, child: str) -> None:
        await self._records.add_child(session, operation, child)
        self._verdicts.pop(child_key(child), None)

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Sweep at intervals during the block, and once more at its end."""
        request = DescribeNamespaceRequest(namespace=self._temporal.namespace)
        described = await self._temporal.workflow_service.describe_namespace(request, retry=True)
        self._records.namespace = described.namespace_info.id

        async def keep_sweeping() -> None:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                await _best_effort(self._sweep(is_last=False))

        inputs, has_swept_inputs = HiddenInputs(self._temporal, self._logs), asyncio.Event()

        async def keep_sweeping_inputs() -> None:
            while True:
                await _best_effort(inputs.sweep())
                has_swept_inputs.set()
                await asyncio.sleep(SWEEP_SECONDS)

        try:
            async with in_background(keep_sweeping()), in_background(keep_sweeping_inputs()):
                # After a time with no worker, this one listing spares each session that waits a listing of its own.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FIRST_SWEEP_SECONDS):
                        await has_swept_inputs.wait()
                yield
        finally:
            # The worker of `run` or `stop` exits as soon as its session has ended, and no other worker may ever start.
            await _best_effort(asyncio.wait_for(self._sweep(is_last=True), _LAST_SWEEP_SECONDS))

    async def _sweep(self, *, is_last: bool) -> None:
        manager, sweep = self._manager, _Sweep()
        names = self._records.operation_names() if manager else []
        names += await self._records.child_names()
        self._records.own.intersection_update(names)
        self._reported = {child: end for child, end in self._reported.items() if child_key(child) in names}
        if manager:
            names = [name for name in names if name not in manager.attached]
        await self._drop_stale_verdicts(names, is_last=is_last)
        for name in [name for name in names if name not in self._verdicts]:
            grace = 0 if is_last and name in self._records.own else GRACE_SECONDS
            await _best_effort(self._check_record(name, grace, sweep))
        if manager:
            # Not `wait_for`, which can swallow a cancellation in Python 3.11. The worker would then never stop.
            async with asyncio.timeout(_CANCEL_SECONDS):
                await asyncio.gather(*(_best_effort(manager.cancel(assignment)) for assignment in sweep.to_cancel))

    async def _drop_stale_verdicts(self, names: list[str], *, is_last: bool) -> None:
        verdicts = {
            name: verdict for name in names if (verdict := self._verdicts.get(name)) and verdict.expires > time.time()
        }
        runs = {run for verdict in verdicts.values() for run in verdict.runs}
        # Temporal's index lags, so the last sweep does not risk an answer from it.
        running = set() if is_last else await self._still_running(runs)
        self._verdicts = {name: verdict for name, verdict in verdicts.items() if verdict.runs <= running}

    async def _check_record(self, name: str, grace: float, sweep: _Sweep) -> None:
        work = await self._records.read(name)
        if work is None:
            return
        runs: set[_Run] = set()
        if work.namespace != self._records.namespace and not await self._latest(work.session, sweep):
            is_settled = True  # The work belongs to another server or namespace.
        elif work.child:
            is_settled = await self._check_child(work, work.child, grace, sweep, runs)
        else:
            assert work.assignment
            is_settled = await self._is_wanted(work.session, work.operation, grace, sweep, runs)
            if not is_settled:
                sweep.to_cancel.append(work.assignment)
        if is_settled:
            self._verdicts[name] = _Verdict(runs, time.time() + _VERDICT_SECONDS)

    async def _is_wanted(self, session: str, operation: str, grace: float, sweep: _Sweep, runs: set[_Run]) -> bool:
        """Apply the three conditions above. The runs that the answer depends on are added to `runs`."""
        latest = await self._latest(session, sweep)
        if latest is None:
            return False
        if not is_running(latest) and latest.close_time and time.time() - latest.close_time.timestamp() >= grace:
            return False
        runs.add((session, latest.run_id))
        if session not in sweep.states:
            sweep.states[session] = (await self._logs.view(session)).state
        state = sweep.states[session]
        if operation not in state.calls.operation_ids:
            return False
        parent = state.tree.parent if state.tree.answers_to_parent else None
        return parent is None or await self._is_wanted(parent.session, parent.operation, grace, sweep, runs)

    async def _check_child(self, work: Work, child: str, grace: float, sweep: _Sweep, runs: set[_Run]) -> bool:
        """Stop or report the child if necessary. Return whether it needs nothing more while `runs` are running."""
        latest = await self._latest(child, sweep)
        is_wanted = await self._is_wanted(work.session, work.operation, grace, sweep, runs)
        if latest:
            runs.add((child, latest.run_id))
        is_temporal_child = latest is not None and latest.parent_id == work.session
        if is_wanted and is_running(latest) and is_temporal_child:
            return True

        view = await self._logs.view(child)
        if _run_id(await self._logs.history.describe(child)) != _run_id(latest):
            return False  # A new run began while the log was being read. The next sweep will look again.
        parent_run, state = await self._latest(work.session, sweep), view.state
        logged_parent = state.tree.parent or (view.head.parent if view.head else None)
        # A child that has lost the beginning of its log no longer knows its parent, and would never report to it.
        has_lost_parent = not logged_parent and await self._has_gap(view)
        if is_wanted and is_running(latest) and not has_lost_parent:
            return bool(logged_parent)

        # The child is unwanted, dead or unable to report. Stop it, unless another session now has its id.
        if logged_parent:
            is_same_child = logged_parent.operation == work.operation
        else:
            is_same_child = has_lost_parent or is_temporal_child
        # A workflow that has failed by itself would only fail again.
        has_failed = latest is not None and latest.status == WorkflowExecutionStatus.FAILED
        is_finished = state.tree.has_returned or state.closed or has_failed
        queue = state.task_queue or next((run.task_queue for run in (latest, parent_run) if run), "")
        # A stop would bring a child that was removed back.
        must_stop = is_same_child and view.exists and bool(queue) and not is_finished
        if must_stop:
            await stop_child(self._temporal, child, queue)
        if is_wanted and is_running(parent_run):
            await self._report_to_parent(work, child, _run_id(latest))

        if not (must_stop or is_wanted):
            await self._records.remove_child(child)
        elif latest and is_running(latest):
            # Nothing more can be done until this run of the child has ended.
            runs.intersection_update([(child, latest.run_id)])
            return True
        return False

    async def _has_gap(self, view: SessionView) -> bool:
        return any(item.kind == "note" and item.cause == "gap" for item in await self._logs.read(view))

    async def _report_to_parent(self, work: Work, child: str, run: str | None) -> None:
        """Signal the parent to look at the child, once for each of the child's runs."""
        if self._reported.get(child) != (work.operation, run):
            await self._temporal.get_workflow_handle(work.session).signal(LOOK, child)
            self._reported[child] = (work.operation, run)

    async def _still_running(self, runs: set[_Run]) -> set[_Run]:
        if len(runs) <= _MOST_DESCRIBED:
            latest = [await self._logs.history.describe(session) for session in {session for session, _ in runs}]
            return {(run.id, run.run_id) for run in latest if run and not run.close_time}
        ids, found = [f"'{run}'" for _, run in runs], set()
        for start in range(0, len(ids), _RUNS_A_QUERY):
            query = f"ExecutionStatus = 'Running' AND RunId IN ({', '.join(ids[start : start + _RUNS_A_QUERY])})"
            found |= {(run.id, run.run_id) async for run in listed(self._temporal, query)}
        return found

    async def _latest(self, session: str, sweep: _Sweep) -> WorkflowExecutionDescription | None:
        if session not in sweep.latest_runs:
            sweep.latest_runs[session] = await self._logs.history.describe(session)
        return sweep.latest_runs[session]


def _run_id(run: WorkflowExecutionDescription | None) -> str | None:
    return run.run_id if run else None


async def _best_effort(step: Awaitable[object]) -> None:
    """A step that fails is left for a later sweep, and does not keep the other steps from running."""
    try:
        await step
    except Exception as error:
        logger.info("cannot look for orphaned work for now: %s", error)
