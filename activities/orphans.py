"""Ending the commands and subagents that a terminated or deleted workflow has left behind.

Temporal tells nobody of such an end, and a session that waits has no timer by which to look. So whoever starts work
that outlives a workflow leaves a record of it: the host writes a file for each operation, and the parent a key in the
store for each child. Every worker goes through those records, however they came to be there.

Work is wanted while its session's workflow lives, its log has the operation open, and the same holds of the call that
started that session, up to the root. An operation that is not wanted is cancelled, and a child that is not is stopped.
A child whose own workflow has died is resumed to close its log, and its parent is told to look for it.

This costs nothing while there are no records, or while a watch heartbeats, which is how that hears of its run's end.
Otherwise it costs one listing a round. A log is read again only when a run that its verdict rests on has ended.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.record import Record
from dawam.session.signals import STOP
from dawam.session.state import State
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import read_if_present
from dawam.store.blobs.encryption import Keyring, decrypted, encrypted
from dawam.store.log.reader import Logs
from dawam.store.log.segments import CHILDREN, child_key
from dawam.store.signals import signal_with_start
from dawam.workflows.payloads import LOOK

from .background import in_background
from .operations.base import OperationManager

ROUND_SECONDS = 15.0
GRACE_SECONDS = 15.0
"""A session that is resumed this soon after its termination finds its work still going on."""
RUNNING = "running"
"""The folder of a host's records, beside that of its claims."""
_VERDICT_SECONDS = 3600
_CANCEL_SECONDS = 10
_LAST_ROUND_SECONDS = 5
_RUNS_A_LISTING = 200

logger = logging.getLogger(__name__)


class _Work(Record):
    """An operation of a session, with either the order that runs it or the child that it stands for."""

    namespace: str
    """Its id. That another server lacks a workflow does not mean that it was deleted."""
    session: str
    operation: str
    assignment: Assignment | None = None
    child: str | None = None


@dataclass
class _Round:
    """What has been asked already. Records are listed first, so these logs have every operation that those name."""

    runs: dict[str, WorkflowExecutionDescription | None] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    unwanted: list[Assignment] = field(default_factory=list)


def forget_operations(folder: Path, session: str) -> None:
    for path in folder.glob(f"{session_key(session)}-*"):
        path.unlink(missing_ok=True)


def lives(latest: WorkflowExecutionDescription | None) -> bool:
    living = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW
    return latest is not None and latest.status in living


async def stop_child(temporal: Client, child: str, queue: str) -> None:
    """If its workflow has died, one more run ends its commands and descendants, and closes its log."""
    await signal_with_start(temporal, child, queue, STOP)


class _Recording:
    """An operation manager that keeps a file for each operation until it is over."""

    def __init__(self, manager: OperationManager, folder: Path, write: Callable[[str, Assignment], None]) -> None:
        self._manager = manager
        self._folder = folder
        self._write = write
        self.watched: Counter[str] = Counter()

    async def watch(self, assignment: Assignment) -> Outcome:
        name = _file_name(assignment)
        with suppress(OSError):  # On a full disk, it is better run unrecorded than not at all.
            self._write(name, assignment)
        self.watched[name] += 1
        try:
            return self._ended(name, await self._manager.watch(assignment))
        finally:
            self.watched -= Counter([name])

    async def cancel(self, assignment: Assignment) -> Outcome:
        return self._ended(_file_name(assignment), await self._manager.cancel(assignment))

    def _ended(self, name: str, outcome: Outcome) -> Outcome:
        if not outcome.runs_on:
            with suppress(OSError):
                (self._folder / name).unlink()
        return outcome


def _file_name(assignment: Assignment) -> str:
    return f"{session_key(assignment.session)}-{session_key(assignment.operation.id)}"


class Orphans:
    def __init__(self, temporal: Client, logs: Logs, folder: Path, keyring: Keyring | None) -> None:
        self._temporal = temporal
        self._logs = logs
        self._store = logs.segments.store
        self._folder = folder
        self._keyring = keyring
        self._namespace = ""
        self._manager: _Recording | None = None
        self._own: set[str] = set()
        """The records that this worker has written."""
        self._copies = folder / CHILDREN
        """Of the keys that this machine's workers have written, since a store that is restored may lack them."""
        self._told: dict[str, object] = {}
        """For each dead child, the end of which its parent has been told."""
        self._verdicts: dict[str, tuple[set[str], float]] = {}
        """For each record that needs nothing done: the runs that this rests on, and when to judge it anyway."""

    # Leaving records

    def recording(self, manager: OperationManager) -> OperationManager:
        """For a host: the manager to use in place of its own."""
        self._manager = _Recording(manager, self._folder, self._note_operation)
        return self._manager

    def _note_operation(self, name: str, assignment: Assignment) -> None:
        session, operation = assignment.session, assignment.operation.id
        work = _Work(namespace=self._namespace, session=session, operation=operation, assignment=assignment)
        (self._folder / name).write_bytes(encrypted(work.to_json(), self._keyring))
        self._own.add(name)

    async def note_child(self, session: str, operation: str, child: str) -> None:
        work = _Work(namespace=self._namespace, session=session, operation=operation, child=child)
        await self._store.put(child_key(child), work.to_json())
        self._own.add(child_key(child))
        with suppress(OSError):
            self._copies.mkdir(exist_ok=True)
            (self._folder / child_key(child)).write_bytes(work.to_json())
        self._verdicts.pop(child_key(child), None)

    # Going through them

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        request = DescribeNamespaceRequest(namespace=self._temporal.namespace)
        described = await self._temporal.workflow_service.describe_namespace(request, retry=True)
        self._namespace = described.namespace_info.id

        async def make_rounds() -> None:
            while True:
                await asyncio.sleep(ROUND_SECONDS)
                await _try(self._make_round(is_last=False))

        try:
            async with in_background(make_rounds()):
                yield
        finally:
            # The worker of `run` or `stop` leaves as soon as its session has ended, and no other may ever come.
            await _try(asyncio.wait_for(self._make_round(is_last=True), _LAST_ROUND_SECONDS))

    async def _make_round(self, *, is_last: bool) -> None:
        manager, asked = self._manager, _Round()
        files = [path.name for path in self._folder.glob("*-*")] if manager else []
        names = [*files, *await self._restore_lost_keys(await self._store.keys(CHILDREN))]
        self._own.intersection_update(names)
        self._told = {child: end for child, end in self._told.items() if child_key(child) in names}
        names = [name for name in names if not (manager and name in manager.watched)]
        verdicts = {name: one for name in names if (one := self._verdicts.get(name)) and one[1] > time.time()}
        # Temporal's index lags, so the last round does not trust it.
        running = set() if is_last else await self._running({run for runs, _ in verdicts.values() for run in runs})
        self._verdicts = {name: one for name, one in verdicts.items() if one[0] <= running}
        for name in [name for name in names if name not in self._verdicts]:
            await _try(self._judge(name, 0 if is_last and name in self._own else GRACE_SECONDS, asked))
        if manager:
            await asyncio.wait_for(
                asyncio.gather(*(_try(manager.cancel(one)) for one in asked.unwanted)), _CANCEL_SECONDS
            )

    async def _judge(self, name: str, grace: float, asked: _Round) -> None:
        if name.startswith(f"{CHILDREN}/"):
            data = await self._store.get(name)
        else:
            data = decrypted(read_if_present(self._folder / name), self._keyring, name)
        if not data:
            return
        work, runs = _Work.model_validate_json(data), set[str]()
        if work.namespace != self._namespace and not await self._latest(work.session, asked):
            is_settled = True
        elif work.child:
            is_settled = await self._judge_child(work, work.child, grace, asked, runs)
        else:
            assert work.assignment
            is_settled = await self._is_wanted(work.session, work.operation, grace, asked, runs)
            asked.unwanted += [] if is_settled else [work.assignment]
        if is_settled:
            self._verdicts[name] = runs, time.time() + _VERDICT_SECONDS

    async def _is_wanted(self, session: str, operation: str, grace: float, asked: _Round, runs: set[str]) -> bool:
        """Adds to `runs` those that the answer rests on."""
        latest = await self._latest(session, asked)
        if latest is None:
            return False
        if not lives(latest) and latest.close_time and time.time() - latest.close_time.timestamp() >= grace:
            return False
        runs.add(latest.run_id)
        if session not in asked.states:
            asked.states[session] = (await self._logs.view(session)).state
        state = asked.states[session]
        if operation not in state.calls.operation_ids:
            return False
        parent = state.tree.parent if state.tree.answers_to_parent else None
        return parent is None or await self._is_wanted(parent.session, parent.operation, grace, asked, runs)

    async def _judge_child(self, work: _Work, child: str, grace: float, asked: _Round, runs: set[str]) -> bool:
        """Do what the child needs, and say whether nothing more is needed for as long as `runs` go on."""
        latest = await self._latest(child, asked)
        is_wanted = await self._is_wanted(work.session, work.operation, grace, asked, runs)
        runs.update([latest.run_id] if latest else [])
        if is_wanted and latest and lives(latest) and latest.parent_id == work.session:
            return True
        view = await self._logs.view(child)
        now = await self._logs.history.describe(child)
        if (now and now.run_id) != (latest and latest.run_id):
            return False
        parent, state = await self._latest(work.session, asked), view.state
        tie = state.tree.parent or (view.head.parent if view.head else None)
        # A child that has lost the beginning of its log no longer knows its parent, and would never report.
        is_adrift = not tie and any(item.kind == "note" and item.cause == "gap" for item in await self._logs.read(view))
        if is_wanted and lives(latest) and not is_adrift:
            return bool(tie)
        is_opening = not tie and latest is not None and latest.parent_id == work.session
        is_ours = is_adrift or is_opening or (tie is not None and tie.operation == work.operation)
        # A workflow that has failed by itself would only fail again.
        has_failed = latest is not None and latest.status == WorkflowExecutionStatus.FAILED
        queue = state.task_queue or next((run.task_queue for run in (latest, parent) if run), "")
        if is_open := bool(is_ours and queue and not (state.tree.has_returned or state.closed or has_failed)):
            await stop_child(self._temporal, child, queue)
        if is_wanted and lives(parent) and (end := (work.operation, latest and latest.run_id)) != self._told.get(child):
            await self._temporal.get_workflow_handle(work.session).signal(LOOK, child)
            self._told[child] = end
        if not (is_open or is_wanted):
            (self._folder / child_key(child)).unlink(missing_ok=True)
            await self._store.delete(child_key(child))
        elif latest and lives(latest):
            runs.intersection_update([latest.run_id])
            return True
        return False

    async def _restore_lost_keys(self, keys: list[str]) -> list[str]:
        """A child deletes its key as it closes. Unless its workflow completed, a restore may have taken the key."""
        for key in {f"{CHILDREN}/{path.name}" for path in self._copies.glob("*")} - set(keys):
            data = read_if_present(self._folder / key)
            if not data or (work := _Work.model_validate_json(data)).namespace != self._namespace:
                continue
            latest = await self._logs.history.describe(work.child or "")
            if latest and latest.status == WorkflowExecutionStatus.COMPLETED:
                (self._folder / key).unlink(missing_ok=True)
            else:
                await self._store.put(key, work.to_json())
                keys = [*keys, key]
        return keys

    async def _running(self, runs: set[str]) -> set[str]:
        ids, found = [f"'{run}'" for run in runs], set()
        for start in range(0, len(ids), _RUNS_A_LISTING):
            query = f"ExecutionStatus = 'Running' AND RunId IN ({', '.join(ids[start : start + _RUNS_A_LISTING])})"
            found |= {run.run_id async for run in self._temporal.list_workflows(query)}
        return found

    async def _latest(self, session: str, asked: _Round) -> WorkflowExecutionDescription | None:
        if session not in asked.runs:
            asked.runs[session] = await self._logs.history.describe(session)
        return asked.runs[session]


async def _try(chore: Awaitable[object]) -> None:
    """What fails is left for a later round, and does not keep the rest from being done."""
    try:
        await chore
    except Exception as error:
        logger.info("cannot look for orphaned work for now: %s", error)
