"""Erasure: finding every session that has some labels, and removing each with `removing.py`.

`find` will not do here, since Temporal's index forgets a session after retention, and knows no labels until a worker
has published them. So this reads every head in the store, and lists every run in Temporal, because a session that no
worker has opened has no head. A sealed head with no later run has the labels itself. Otherwise Temporal is asked too.

A session counts if it has the labels now, or will have them once a worker has read what was sent to it.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import timedelta

from temporalio.client import WorkflowExecution, WorkflowExecutionDescription, WorkflowExecutionStatus

from dawam.session.errors import DawamError, StoreUnavailableError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import Configured, Forked, Item, Opened
from dawam.session.record import Record
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.state import State
from dawam.session.summary import Summary
from dawam.store.blobs.base import STORE_ID_KEY, delete_half_written
from dawam.store.log import removal, saved_replies, settings_and_spend, workflow_runs
from dawam.store.log.segments import Head
from dawam.store.log.visibility import listed
from dawam.workflows.payloads import STORE_MEMO
from dawam.workflows.visibility import SUMMARY

from . import building, removing, schedules
from .connection import Connection, ServerError
from .each import for_each

_AT_ONCE = 8
_PROBE = "DawamIndexProbe"
_INDEX_SECONDS = 60
_POLL_SECONDS = 0.2
_LAG_SECONDS = 1
"""Each of Temporal's shards feeds the index by itself, so one may be this far behind the probe's."""


class Erasure(Record):
    """What `Client.erase` has deleted, and what is left."""

    public = True

    sessions: tuple[str, ...]
    """The sessions that were deleted, subagents included."""
    hosts: tuple[str, ...]
    """The hosts that have not deleted their part yet. Each does so once a worker runs on it."""
    forks: tuple[str, ...]
    """The forks that have other labels, and so were kept, but that hold content of a session with these."""
    problems: tuple[str, ...]
    """Each session that could not be read or deleted, with the reason."""

    @property
    def is_complete(self) -> bool:
        return not (self.hosts or self.forks or self.problems)


async def erase(connection: Connection, labels: Mapping[str, str]) -> Erasure:
    if not (isinstance(labels, Mapping) and labels):
        raise UsageError('labels: give at least one, such as {"customer": "ann"}. No labels would match every session')
    building.checked(Settings, labels=dict(labels))
    with connection.explaining():
        return await _Eraser(connection, dict(labels)).run()


class _Eraser:
    def __init__(self, connection: Connection, labels: dict[str, str]) -> None:
        self._connection = connection
        self._logs = connection.logs
        self._labels = labels
        self._heads: dict[str, Head] = {}
        self._seen_runs: set[str] = set()
        self._erased: set[str] = set()
        self._finished: set[str] = set()
        """Those that an earlier removal had begun to delete."""
        self._hosts: set[str] = set()
        self._problems: dict[str, str] = {}
        """By session, or by their own text if they are about no known session."""

    async def run(self) -> Erasure:
        await self._wait_for_index()
        indexed_at = time.monotonic()
        await self._finish_other_removals()
        async for head in self._logs.segments.heads():
            if isinstance(head, DawamError):
                self._note(head)
            elif not head.is_empty:
                self._heads[head.session] = head
        await self._remove([*await self._matching(self._heads), *await self._only_scheduled()])
        await asyncio.sleep(indexed_at + _LAG_SECONDS - time.monotonic())
        await self._remove(await self._matching(()))
        await self._finish_other_removals()  # One that began meanwhile may have hidden a session from this search.

        forks = await self._each(
            [one for one, head in self._heads.items() if head.run_start.state.lineage and one not in self._erased],
            self._holds_content,
        )
        await saved_replies.delete_if(self._connection.store, lambda saved: self._matches(saved.labels))
        await removing.tidy(self._connection)
        hosts = self._hosts | await removing.hosts_with(self._connection, self._labels)
        await delete_half_written(self._connection.store)
        problems = [text for about, text in self._problems.items() if about not in self._erased]
        return Erasure(
            sessions=tuple(sorted(self._erased | self._finished)),
            hosts=tuple(sorted(hosts)),
            forks=tuple(sorted(forks)),
            problems=tuple(sorted(problems)),
        )

    # Finding

    async def _wait_for_index(self) -> None:
        """Start a workflow that no worker runs, and wait until Temporal lists it. Earlier runs are then listed too."""
        temporal, name = self._connection.temporal, f"dawam-probe-{uuid.uuid4().hex}"
        life = timedelta(seconds=_INDEX_SECONDS)
        probe = await temporal.start_workflow(_PROBE, id=name, task_queue=_PROBE, execution_timeout=life)
        deadline = time.monotonic() + _INDEX_SECONDS
        while not [run async for run in listed(temporal, f"WorkflowId = '{name}'", among=f"WorkflowType = '{_PROBE}'")]:
            if time.monotonic() > deadline:
                self._note(DawamError("Temporal's index is over a minute behind, so new sessions may have been missed"))
                break
            await asyncio.sleep(_POLL_SECONDS)
        await workflow_runs.delete(self._logs.history, name, probe.result_run_id or "")

    async def _matching(self, sessions: Iterable[str]) -> list[str]:
        """Which have the labels, among these sessions and those with a run that has not been looked at."""
        changed = set()
        async for run in listed(self._connection.temporal, "ExecutionStatus != 'ContinuedAsNew'"):
            if run.run_id not in self._seen_runs and not _is_covered(run, self._heads.get(run.id)):
                changed.add(run.id)
            self._seen_runs.add(run.run_id)

        async def has_labels(session: str) -> bool:
            head = self._heads.get(session)
            if head and head.sealed and not head.run_start.pending and session not in changed:
                return self._will_match(head.run_start.state, [])
            return await self._has_labels(session, head)

        return await self._each(changed.union(sessions), has_labels)

    async def _has_labels(self, session: str, head: Head | None) -> bool:
        latest = await self._logs.history.describe(session)
        summary: Summary | None = await latest.memo_value(SUMMARY, None, type_hint=Summary) if latest else None
        is_published = summary is not None and self._matches(summary.labels)
        if latest and not head and await self._is_in_another_store(latest):
            if is_published:
                raise DawamError("its log is in another store. Erase it with that DAWAM_STORE or DAWAM_HOME")
            return False
        if latest and summary and summary.state == "idle" and _has_read_all(latest):
            return is_published
        try:
            view = await self._logs.view(session, with_pending=True)
            unread = [inbox.read(text) for text in await self._logs.unread(view)]
        except StoreUnavailableError:
            raise
        except DawamError:
            if is_published or (head and self._will_match(head.run_start.state, [])):
                return True  # A damaged session can still be removed.
            raise
        opening = view.head.run_start.opening if view.head else None
        saved, _ = await settings_and_spend.read(self._connection.store, session) if view.gap else ({}, None)
        patches = [opening.settings if opening else {}, saved, view.settings, *map(_settings_in, unread)]
        return view.exists and self._will_match(view.state, patches)

    async def _is_in_another_store(self, latest: WorkflowExecutionDescription) -> bool:
        theirs: str | None = await latest.memo_value(STORE_MEMO, None, type_hint=str)
        return theirs is not None and theirs.encode() != await self._connection.store.get(STORE_ID_KEY)

    async def _only_scheduled(self) -> list[str]:
        """The sessions that a schedule will start with the labels."""
        found, errors = await schedules.list_all(self._connection)
        for error in errors:
            self._note(error)
        labelled = [one.session for one in found if self._matches(one.settings.labels or {})]
        return [session for session in labelled if not (await self._logs.view(session)).exists]

    async def _holds_content(self, fork: str) -> bool:
        """A fork's log begins with its parent's, so this works long after the parent has gone."""
        items = await self._logs.read(await self._logs.view(fork))
        forks = [item for item in items if isinstance(item, Forked) and item.parent]
        inherited = [item for item in items if forks and item.seq < forks[-1].seq]
        is_of_erased = any(item.parent in self._erased or item.parent in self._finished for item in forks)
        return is_of_erased or any(map(self._gives_labels, inherited))

    def _gives_labels(self, item: Item) -> bool:
        if isinstance(item, Configured) and item.configuration:
            return self._matches(item.configuration.session_settings.labels or {})
        return isinstance(item, Opened) and self._will_match(State(), [item.settings])

    def _will_match(self, state: State, unread: Iterable[SettingsPatch]) -> bool:
        settings = state.settings
        return self._matches(settings.labels()) or self._matches(settings.after_inputs(*unread).labels or {})

    def _matches(self, labels: Mapping[str, str]) -> bool:
        return self._labels.items() <= labels.items()

    # Removing

    async def _finish_other_removals(self) -> None:
        """Their sessions are not removed afresh, since another customer may have taken one of the ids by now."""

        async def finish(session: str) -> bool:
            plans = await removal.unfinished(self._logs, session)
            self._hosts.update(await removing.finish(self._connection, plans))
            self._finished.update(one.session for one in plans)
            return True

        under_way = await removal.under_way(self._logs)
        await self._parents_first([one.session for one in under_way if self._matches(one.labels)], finish)

    async def _remove(self, sessions: Iterable[str]) -> None:
        async def remove(session: str) -> bool:
            if session not in self._erased or await removing.is_open(self._connection, session):
                tree, hosts = await removing.remove_tree(self._connection, session, self._labels, force=True)
                self._erased.update(tree)
                self._hosts |= hosts
            return True

        await self._parents_first(sessions, remove)

    async def _parents_first(self, sessions: Iterable[str], act: Callable[[str], Awaitable[bool]]) -> None:
        """A subagent goes with its parent. Its id has more slashes, so its turn comes later, if it is still there."""
        sessions = set(sessions)
        for depth in sorted({session.count("/") for session in sessions}):
            await self._each([session for session in sessions if session.count("/") == depth], act)

    async def _each(self, sessions: Iterable[str], act: Callable[[str], Awaitable[bool]]) -> list[str]:
        """Act on a few sessions at a time, and return those that give True. One that fails holds up no other."""
        chosen = []

        async def try_one(session: str) -> None:
            try:
                if await act(session):
                    chosen.append(session)
            except (DawamError, PermissionError) as error:
                self._note(error, session)

        await for_each(sessions, try_one, _AT_ONCE)
        return chosen

    def _note(self, error: Exception, session: str | None = None) -> None:
        if isinstance(error, ServerError | StoreUnavailableError):
            raise error
        self._problems[session or str(error)] = f"{session}: {error}" if session else str(error)


def _is_covered(run: WorkflowExecution, head: Head | None) -> bool:
    """Whether the head knows all that this run does."""
    if head is None:
        return False
    if run.run_id == head.run:
        return run.status in (WorkflowExecutionStatus.COMPLETED, WorkflowExecutionStatus.CANCELED)
    return run.start_time.timestamp() < head.started


def _has_read_all(latest: WorkflowExecutionDescription) -> bool:
    """Whether the run is open, and no input waits for a worker. The summary in its memo is then up to date."""
    details = latest.raw_description
    return not (latest.close_time or details.HasField("pending_workflow_task") or details.pending_activities)


def _settings_in(incoming: inbox.Incoming) -> SettingsPatch:
    if isinstance(incoming, inbox.ControlInput) and isinstance(incoming.payload, inbox.ChangeSettings):
        return incoming.payload.settings
    return inbox.settings_of(incoming)
