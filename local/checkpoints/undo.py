"""`diff`, `undo` and `redo`: showing what the last task changed, taking it back, and bringing it back.

An undo first records what it is about to replace, then writes the files, and last forks the conversation in place. If
it is cut off, the task is still the last one, so running the undo again completes it, and `redo` reverses it.

A worker needs the store's lock when a command ends. So an undo releases the lock while it ends commands or asks the
user, and plans again afterwards.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from os.path import lexists
from pathlib import Path
from typing import Any, Self

from dawam.client import building, sending
from dawam.client.answers.waiting import wait_for_step
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.local.actions import control
from dawam.local.hosting import Hosting
from dawam.local.serving import serving_controls
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item, Received, Resulted, as_typed
from dawam.session.state import State

from . import attribution, fork_points, git_state
from .checkpointer import Checkpointer, isolation_of
from .git import Git
from .restore import Plan, histories_between, make_plan, restore
from .snapshot import Snapshot, is_folder
from .store import in_thread
from .task_changes import TaskChanges, changes_after
from .timeline import Checkpoint, UndoRecord


@dataclass(frozen=True)
class Question:
    """Asks the user which uncertain changes are their own work."""

    paths: Sequence[str]
    """The paths that changed while a command ran."""
    edited: Collection[str]
    """The paths that the agent's file tools changed."""
    late: Collection[str]
    """The paths that changed after the answer."""


Choose = Callable[[Question], Awaitable[Collection[str]]]
"""Puts the question to the user, and returns the paths that are to stay as they are."""


@dataclass(frozen=True)
class Restored:
    """The report of an undo or a redo."""

    written: list[str]
    deleted: list[str]
    overwritten: list[str]
    """The written or deleted paths whose later changes were overwritten."""
    kept: list[str]
    """Files that still differ from the snapshot, because they are ignored or someone else changed them."""
    failures: Mapping[str, str]
    """The reason for each path that could not be restored."""
    prompt: str | None = None
    """The first of the inputs that were taken back, or brought back."""
    uncertain: Sequence[str] = ()
    """Paths that were restored without asking, though all that is known is that they changed while a command ran."""
    mixed: Sequence[str] = ()
    """Paths that were restored, and had both a file tool's change and a change made while a command ran."""
    kept_mixed: Sequence[str] = ()
    """Paths with both kinds of change that the user chose to keep. They are not in `kept`."""
    kept_late: Sequence[str] = ()
    """Paths that changed after the answer and stay, because nobody could be asked. They are not in `kept`."""
    moves: Sequence[str] = ()
    """What has changed in git since the task began, or since the undo."""
    left_sandbox: bool = False
    files_only: bool = False
    """A redo left the conversation as it is, because inputs have come since the undo."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """For each file of which both versions were kept, the path of the second version."""


class ConflictError(UsageError):
    """Files that were to be restored have been changed again since. Nothing was touched."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(f"these files were changed again afterwards: {', '.join(paths)}")
        self.paths = paths


class MovedError(UsageError):
    """The files that were to be restored belong to another branch or commit. Nothing was touched."""


@dataclass(frozen=True)
class Diff:
    patch: bytes
    """A file that others changed in between appears more than once."""
    is_partial: bool
    """Earlier tasks were wanted too, but have no checkpoint, or ran in another workspace."""


async def diff(connection: Connection, session: str, *, everything: bool = False) -> Diff:
    """What the last task has changed, or else all tasks that were not undone, even those from before a fork."""
    past = await _LogAndCheckpoints.of(connection, session)
    async with past.locked():
        is_partial = False
        if everything:
            checkpoints = past.store.timeline.checkpoints
            start = next(one for one in checkpoints if one.workspace == checkpoints[-1].workspace)
            is_partial = any(isinstance(item, Resulted) and item.seq <= start.seq for item in past.items)
            task = await past.changes_after(start.seq, start)
        else:
            task = await past.changes_after(fork_points.last_point(past.branch))
        patches = []
        for layer in zip_longest(*task.histories.values()):
            changes = {path: change for path, change in zip(task.histories, layer, strict=True) if change}
            old = {path: one.old for path, one in changes.items()}
            new = {path: one.new for path, one in changes.items()}
            patches.append(await in_thread(task.git.diff, old, new))
        return Diff(b"".join(patches), is_partial)


async def undo(
    connection: Connection,
    session: str,
    *,
    at: int | None = None,
    force: bool = False,
    choose: Choose | None = None,
    settings: Mapping[str, Any] | None = None,
    worker_settings: Mapping[str, Any] = {},
) -> Restored:
    """Take back the last task, or everything after the item `at`.

    `choose` asks the user about uncertain changes. Unless `settings` are given for the fork, the current settings stay.
    """
    past = await _LogAndCheckpoints.of(connection, session)
    async with past.locked():
        # Refuse an impossible undo before interrupting any work for it.
        if at is not None or not past.state.inputs.unanswered:
            point = fork_points.last_point(past.branch) if at is None else at
            fork_points.checkpoints_after(point, past.branch, past.store.timeline.checkpoints)
    await past.interrupt()
    kept: Collection[str] = ()
    inputs: list[str] | None = None
    has_ended_commands = False
    may_ask = choose is not None
    while True:
        async with past.locked():
            if inputs is not None and inputs != past.inputs:
                raise UsageError("the conversation changed during the undo, so no file was touched. Check it and retry")
            inputs = past.inputs
            point = fork_points.last_point(past.branch) if at is None else at
            task = await past.changes_after(point, late=choose is not None)
            edited = attribution.edited(task.histories)
            if not (choose or force):
                # Keep late changes. Otherwise a server's log file, which grew both before and after the answer, would
                # be a conflict and block the whole undo.
                kept = task.late - edited
            plan = task.make_plan(kept)
            uncertain = attribution.to_ask_about(task.histories, plan.wanted)
            to_ask = uncertain if may_ask else []
            moves = await in_thread(task.moves, plan)
            if not force:
                _refuse_if_moved(moves)
                if conflicts := sorted(set(plan.conflicts) - set(to_ask)):
                    raise ConflictError(conflicts)
            background_calls = set() if has_ended_commands else past.in_background(point)
            if not (background_calls or to_ask):
                restored = await in_thread(past.take_back, task, plan, force)
                fork = partial(control.fork, connection, session, point, worker_settings=worker_settings)
                await fork(settings=settings or {}, keep_settings=settings is None)
                break
        if background_calls:
            await past.end_background(background_calls)
            has_ended_commands = True
        elif choose:
            kept = await choose(Question(uncertain, edited, task.late))
            may_ask = False
    staying = set(task.staying(plan))
    kept_mixed = staying & edited & set(kept)
    kept_late = set() if choose else staying & task.late
    return replace(
        restored,
        prompt=next((text for before, text in fork_points.prompts(past.branch) if before >= point), None),
        kept=sorted(staying - kept_mixed - kept_late),
        uncertain=() if choose else [path for path in uncertain if path not in edited],
        mixed=[path for path in uncertain if path in edited and path not in restored.failures],
        kept_mixed=sorted(kept_mixed),
        kept_late=sorted(kept_late),
        moves=[move.text for move in moves],
        left_sandbox=task.left_sandbox,
    )


async def redo(connection: Connection, session: str, *, force: bool = False) -> Restored:
    """Reverse the last undo. If inputs have come since, the conversation stays and only the files come back."""
    past = await _LogAndCheckpoints.of(connection, session)
    async with past.locked():
        store = past.store
        undos = [one for one in store.timeline.undos if one.changes or not past.has_input_after(one.seq)]
        if not undos:
            raise UsageError("there is nothing to redo")
        if past.state.inputs.unanswered or past.state.calls.open:
            raise UsageError("the session is busy. Let it finish or interrupt it, and then redo")
        last = undos[-1]
        workspace = Path(last.workspace)
        git = store.git(workspace)
        files_only = past.has_input_after(last.seq)
        plan = await in_thread(past.plan_redo, git, last)
        moves = await in_thread(past.moves_since, git, last, plan)
        if not force:
            _refuse_if_moved(moves)
        if plan.conflicts and not (force or files_only):
            raise ConflictError(plan.conflicts)
        copies = _keep_both(workspace, plan, overwrite=force)
        restored = await in_thread(_write_files, git, workspace, plan, force)
        if not files_only:
            await control.fork(connection, session, last.seq, keep_settings=True)
        store.update(undos=tuple(one for one in store.timeline.undos if one != last))
    shared = {item.seq for item in past.branch}
    back = [one for one in current_branch(past.items[: last.seq]) if one.seq not in shared]
    prompt = next((as_typed(one) for one in back if isinstance(one, Received)), None)
    return replace(restored, prompt=prompt, files_only=files_only, copies=copies, moves=[move.text for move in moves])


class _LogAndCheckpoints:
    """A session's log together with its checkpoints. `locked` refreshes `state`, `items` and `branch`."""

    def __init__(self, connection: Connection, session: str, checkpointer: Checkpointer) -> None:
        self.store = checkpointer.store
        self.state = State()
        self.items: list[Item] = []
        self.branch: list[Item] = []
        self._connection = connection
        self._session = session
        self._checkpointer = checkpointer

    @classmethod
    async def of(cls, connection: Connection, session: str) -> Self:
        await sending.require_session(connection, session)
        checkpointer = Checkpointer(connection, session, await Hosting.recall(connection, session))
        if not checkpointer.store.timeline.checkpoints:
            raise UsageError(
                f"this machine has no checkpoints of the session {session}. They are taken by chat, and by run "
                "--checkpoints"
            )
        return cls(connection, session, checkpointer)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the store's lock, take any overdue snapshots, and read the log as it is now."""
        async with self.store.locked():
            view = await self._checkpointer.view()
            await self._checkpointer.catch_up(view)
            with self._connection.explaining():
                self.items = await self._connection.logs.read(view)
            self.state, self.branch = view.state, current_branch(self.items)
            yield

    @property
    def inputs(self) -> list[str]:
        return [item.id for item in self.branch if isinstance(item, Received)]

    def has_input_after(self, seq: int) -> bool:
        return any(isinstance(item, Received) and item.seq > seq for item in self.items)

    async def interrupt(self) -> None:
        """End the work, so that no command writes after the undo. This also brings any pending input into the log."""
        connection, session = self._connection, self._session
        is_busy = self.store.timeline.open or self.state.inputs.unanswered or self.state.calls.open
        if is_busy and (await sending.locate(connection, session)).is_open:
            async with serving_controls(connection, session):
                await Client(connection).interrupt(session)

    def in_background(self, point: int) -> set[str]:
        """The background calls that began after this point. The fork would end them, but only after the restore."""
        return {call_id for call_id, call in self.state.calls.background.items() if call.operations[0].since > point}

    async def end_background(self, background_calls: set[str]) -> None:
        connection, session = self._connection, self._session
        if not (found := await sending.locate(connection, session)).is_open:
            return
        view = await self._checkpointer.view()

        def have_ended(state: State, _: Sequence[Item] = ()) -> bool:
            return background_calls.isdisjoint(state.calls.background)

        async with serving_controls(connection, session):
            for call_id in background_calls:
                cancel = building.control(inbox.CancelCall(call_id=call_id))
                await sending.deliver(connection, session, cancel, str(found.queue))
            if not have_ended(view.state):
                await wait_for_step(connection, session, view, have_ended)

    async def changes_after(self, point: int, start: Checkpoint | None = None, *, late: bool = False) -> TaskChanges:
        start = start or fork_points.checkpoints_after(point, self.branch, self.store.timeline.checkpoints)[0]
        with self._connection.explaining():
            return await changes_after(
                point,
                start,
                self._session,
                self.items,
                self.state,
                self._checkpointer,
                self._connection.logs,
                late=late,
            )

    def take_back(self, task: TaskChanges, plan: Plan, force: bool) -> Restored:
        earlier = self.store.timeline.undos
        self._record(task, plan, list(earlier))
        try:
            return _write_files(task.git, task.workspace, plan, force)
        finally:
            if plan.skipped:
                # Record again without the skipped files. If a retry replaces one, `redo` must bring back what the retry
                # found.
                self._record(task, plan, list(earlier))

    def _record(self, task: TaskChanges, plan: Plan, undos: list[UndoRecord]) -> None:
        """Store what `redo` needs, after the earlier undos. An earlier attempt that was cut off is merged in."""
        wanted = {path: entry for path, entry in plan.wanted.items() if path not in plan.skipped}
        replaced = Snapshot({path: entry for path in wanted if (entry := plan.present.get(path))})
        written = Snapshot({path: entry for path, entry in wanted.items() if entry}, git_states=task.now.git_states)
        is_on_branch = undos and any(item.seq == undos[-1].seq for item in self.branch)
        was_cut_off = is_on_branch and not self.has_input_after(undos[-1].seq)
        changes = list(undos.pop().changes if was_cut_off else ())
        with task.git.all_or_nothing():
            if wanted:
                before, after = self.store.save(task.git, replaced, written)
                changes.append((before, after))
            last = UndoRecord(seq=self.state.seq, workspace=str(task.workspace), changes=tuple(changes))
            self.store.update(undos=(*undos, last))

    def plan_redo(self, git: Git, record: UndoRecord) -> Plan:
        load = partial(self.store.load, git)
        histories = histories_between([(load(before), load(after)) for before, after in record.changes])
        scope = self._checkpointer.scope(record.workspace, isolation_of(self.state))
        return make_plan(histories, load(self.store.take_partial(git, scope, histories.keys())), Snapshot())

    def moves_since(self, git: Git, record: UndoRecord, plan: Plan) -> list[git_state.Move]:
        if not (record.changes and (latest := self.store.timeline.latest)):
            return []
        workspace, before = Path(record.workspace), self.store.load(git, record.changes[-1][1]).git_states
        now = git_state.read(workspace, self.store.load(git, latest).excluded)
        since = next((item.at for item in self.items if item.seq > record.seq), self.state.at)
        return git_state.moves(workspace, before, now, plan.wanted, since)


def _refuse_if_moved(moves: Sequence[git_state.Move]) -> None:
    if forbidding := [move.text for move in moves if move.forbids_undo]:
        raise MovedError(", and ".join(forbidding))


def _keep_both(workspace: Path, plan: Plan, *, overwrite: bool) -> dict[str, str]:
    """Change a redo's plan so that a file that has changed since the undo loses neither of its versions.

    The file stays, and the undone version goes to `NAME.undone`. With `overwrite`, the undone version replaces the
    file, and the later version goes to `NAME.later`. Returns the path of each such copy.
    """
    copies = {}
    for path in plan.conflicts:
        # The version that does not get the path.
        other = plan.present.get(path) if overwrite else plan.wanted.pop(path)
        if not overwrite and other and path not in plan.present:
            plan.wanted[path] = other
        elif other and not is_folder(other):
            suffix = "later" if overwrite else "undone"
            names = (f"{path}.{suffix}{number or ''}" for number in count())
            copies[path] = next(name for name in names if not lexists(workspace / name) and name not in plan.wanted)
            plan.wanted[copies[path]] = other
        elif not overwrite:
            plan.kept.append(path)
    if not overwrite:
        plan.conflicts = []
    return copies


def _write_files(git: Git, workspace: Path, plan: Plan, force: bool) -> Restored:
    with git.reading() as read:
        failures = restore(workspace, plan, read)
    if failures and not force:
        causes = "".join(f"\n  {path}: {why}" for path, why in list(failures.items())[:20])
        raise DawamError(
            "not all files could be put back, so the conversation is as it was. Fix this and try again, or add "
            f"--force to go on without them:{causes}"
        )
    done = {path: entry for path, entry in plan.wanted.items() if path not in failures}
    return Restored(
        written=[path for path, entry in done.items() if entry and not is_folder(entry)],
        deleted=[path for path, entry in done.items() if not entry and not is_folder(plan.present[path])],
        overwritten=plan.conflicts,
        kept=plan.kept,
        failures=failures,
    )
