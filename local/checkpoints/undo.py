"""Showing what the last task changed, taking it back, and taking that back in turn.

An undo first records what it is about to replace, then writes the files, and last forks the conversation in place. If
it is cut off, the task is still the last one, so running it again completes it, and `redo` reverses it.

A worker needs the snapshots' lock when a command ends. So the lock is not held while commands are ended or a person is
asked, and the plan is made anew after each of those.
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
from dawam.session.log.items import Item, Received
from dawam.session.state import State

from . import attribution, heads, points
from .files import Snapshot, is_folder
from .git import Git
from .restore import Plan, plan, restore, steps_of
from .taking import Snapshots, isolation_of
from .task import Task, task_after
from .timeline import Undone, in_thread


@dataclass(frozen=True)
class Question:
    paths: Sequence[str]
    """Those that changed while a command ran."""
    edited: Collection[str]
    """The paths that hold a logged edit of the agent's."""
    late: Collection[str]
    """The paths that changed after the answer."""


Choose = Callable[[Question], Awaitable[Collection[str]]]
"""Returns the paths that are to stay as they are."""


@dataclass(frozen=True)
class Restored:
    written: list[str]
    deleted: list[str]
    overwritten: list[str]
    """Those of both that had later changes."""
    kept: list[str]
    """Files that still differ from the snapshot, since they are ignored or the task was not the one to change them."""
    failures: Mapping[str, str]
    prompt: str | None = None
    """The first of the inputs that were taken back, or brought back."""
    uncertain: Sequence[str] = ()
    """What was taken back unasked, though it is known only to have changed while a command ran."""
    mixed: Sequence[str] = ()
    """What was taken back, and held both a logged edit of the agent's and a change made while a command ran."""
    kept_mixed: Sequence[str] = ()
    """Such files that the person chose to keep. These are not in `kept`, and nor are the next."""
    kept_late: Sequence[str] = ()
    """What stays since it changed after the answer, while a background command ran, and nobody could be asked."""
    moves: Sequence[str] = ()
    """What has changed in git since the task began, or since the undo."""
    left_sandbox: bool = False
    files_only: bool = False
    copies: Mapping[str, str] = field(default_factory=dict)
    """For a file that had two versions to keep, the path of the second."""


class ConflictError(UsageError):
    """Files that are to be put back have been changed since. Nothing was touched."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(f"these files were changed again afterwards: {', '.join(paths)}")
        self.paths = paths


class MovedError(UsageError):
    """The files that are to be put back belong to another branch or commit. Nothing was touched."""


async def diff(connection: Connection, session: str) -> bytes:
    """A patch of what the last task has changed. A file that others changed in between appears more than once."""
    past = await _Past.of(connection, session)
    async with past.locked():
        task = await past.task_after(points.last_point(past.branch))
        patches = []
        for layer in zip_longest(*task.steps.values()):
            steps = {path: step for path, step in zip(task.steps, layer, strict=True) if step}
            old, new = {path: one.old for path, one in steps.items()}, {path: one.new for path, one in steps.items()}
            patches.append(await in_thread(task.git.diff, old, new))
        return b"".join(patches)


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
    """Take back the last task, or all after `at`. Unless `settings` are given for the fork, the present ones stay."""
    past = await _Past.of(connection, session)
    async with past.locked():
        # What cannot be done is refused before any work is ended for it.
        if at is not None or not past.state.inputs.unanswered:
            point = points.last_point(past.branch) if at is None else at
            points.stretches_after(point, past.branch, past.keeper.timeline.stretches)
    await past.interrupt()
    kept: Collection[str] = ()
    inputs, has_ended_commands, may_ask = None, False, choose is not None
    while True:
        async with past.locked():
            if inputs not in (None, inputs := past.inputs):
                raise UsageError("the conversation has changed meanwhile, so no file was touched")
            point = points.last_point(past.branch) if at is None else at
            task = await past.task_after(point, late=choose is not None)
            edited = attribution.edited(task.steps)
            if not (choose or force):
                # A server's log, which grew before the answer and after it, must not forbid the whole undo.
                kept = task.late - edited
            made = task.plan(kept)
            uncertain = attribution.to_ask_about(task.steps, made.wanted)
            moves = await in_thread(task.moves, made)
            if not force:
                _refuse_if_moved(moves)
                if conflicts := sorted(set(made.conflicts) - set(uncertain if may_ask else ())):
                    raise ConflictError(conflicts)
            lasting = set() if has_ended_commands else past.in_background(point)
            if not (lasting or (may_ask and uncertain)):
                restored = await in_thread(past.take_back, task, made, force)
                fork = partial(control.fork, connection, session, point, worker_settings=worker_settings)
                await fork(settings=settings or {}, keep_settings=settings is None)
                break
        if lasting:
            await past.end_background(lasting)
            has_ended_commands = True
        elif choose:
            kept, may_ask = await choose(Question(uncertain, edited, task.late)), False
    staying = set(task.staying(made))
    kept_mixed, kept_late = staying & edited & set(kept), set() if choose else staying & task.late
    return replace(
        restored,
        prompt=next((text for before, text in points.prompts(past.branch) if before >= point), None),
        kept=sorted(staying - kept_mixed - kept_late),
        uncertain=() if choose else [path for path in uncertain if path not in edited],
        mixed=[path for path in uncertain if path in edited and path not in restored.failures],
        kept_mixed=sorted(kept_mixed),
        kept_late=sorted(kept_late),
        moves=[move.text for move in moves],
        left_sandbox=task.left_sandbox,
    )


async def redo(connection: Connection, session: str, *, force: bool = False) -> Restored:
    """Take back the last undo. If inputs have come since, the conversation stays and only the files come back."""
    past = await _Past.of(connection, session)
    async with past.locked():
        keeper = past.keeper
        undone = [one for one in keeper.timeline.undone if one.changes or not past.has_input_after(one.seq)]
        if not undone:
            raise UsageError("there is nothing to redo")
        if past.state.inputs.unanswered or past.state.calls.open:
            raise UsageError("the session is at work. Let it finish or interrupt it, and then redo")
        last = undone[-1]
        git, files_only = keeper.git(workspace := Path(last.workspace)), past.has_input_after(last.seq)
        made = await in_thread(past.plan_redo, git, last)
        moves = await in_thread(past.moves_since, git, last, made)
        if not force:
            _refuse_if_moved(moves)
        if made.conflicts and not (force or files_only):
            raise ConflictError(made.conflicts)
        copies = _keep_both(workspace, made, overwrite=force)
        restored = await in_thread(_put_back, git, workspace, made, force)
        if not files_only:
            await control.fork(connection, session, last.seq, keep_settings=True)
        keeper.update(undone=tuple(one for one in keeper.timeline.undone if one != last))
    shared = {item.seq for item in past.branch}
    back = [one for one in current_branch(past.items[: last.seq]) if one.seq not in shared]
    prompt = next((one.text for one in back if isinstance(one, Received)), None)
    return replace(restored, prompt=prompt, files_only=files_only, copies=copies, moves=[move.text for move in moves])


class _Past:
    """A session's log beside its snapshots."""

    def __init__(self, connection: Connection, session: str, snapshots: Snapshots) -> None:
        self.keeper = snapshots.keeper
        self.state = State()
        self.items: list[Item] = []
        self.branch: list[Item] = []
        self._connection = connection
        self._session = session
        self._snapshots = snapshots

    @classmethod
    async def of(cls, connection: Connection, session: str) -> Self:
        await sending.require_session(connection, session)
        snapshots = Snapshots(connection, session, await Hosting.recall(connection, session))
        if not snapshots.keeper.timeline.stretches:
            raise UsageError(
                f"this machine has no checkpoints of the session {session}. They are taken by chat, and by run "
                "--checkpoints"
            )
        return cls(connection, session, snapshots)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the snapshots' lock, and read the log as it is now."""
        async with self.keeper.locked():
            view = await self._snapshots.view()
            await self._snapshots.finish(view)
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
        """End the work, so that no command writes behind the undo. An input that still waited gets into the log."""
        connection, session = self._connection, self._session
        is_at_work = self.keeper.timeline.open or self.state.inputs.unanswered or self.state.calls.open
        if is_at_work and (await sending.locate(connection, session)).is_open:
            async with serving_controls(connection, session):
                await Client(connection).interrupt(session)

    def in_background(self, point: int) -> set[str]:
        """The commands that a fork at this point would end too late."""
        return {call_id for call_id, call in self.state.calls.background.items() if call.operations[0].since > point}

    async def end_background(self, lasting: set[str]) -> None:
        connection, session = self._connection, self._session
        if not (found := await sending.locate(connection, session)).is_open:
            return
        view = await self._snapshots.view()

        def have_ended(state: State, _: Sequence[Item] = ()) -> bool:
            return lasting.isdisjoint(state.calls.background)

        async with serving_controls(connection, session):
            for call_id in lasting:
                cancel = building.control(inbox.CancelCall(call_id=call_id))
                await sending.deliver(connection, session, cancel, str(found.queue))
            if not have_ended(view.state):
                await wait_for_step(connection, session, view, have_ended)

    async def task_after(self, point: int, *, late: bool = False) -> Task:
        with self._connection.explaining():
            return await task_after(
                point, self._session, self.items, self.state, self._snapshots, self._connection.logs, late=late
            )

    def take_back(self, task: Task, made: Plan, force: bool) -> Restored:
        earlier = self.keeper.timeline.undone
        self._record(task, made, list(earlier))
        try:
            return _put_back(task.git, task.workspace, made, force)
        finally:
            if made.overtaken:
                # If a second try replaces such a file, `redo` must bring back what that try found.
                self._record(task, made, list(earlier))

    def _record(self, task: Task, made: Plan, undone: list[Undone]) -> None:
        """Keep what `redo` needs, after the earlier undos."""
        wanted = {path: entry for path, entry in made.wanted.items() if path not in made.overtaken}
        replaced = Snapshot({path: entry for path in wanted if (entry := made.present.get(path))})
        written = Snapshot({path: entry for path, entry in wanted.items() if entry}, heads=task.now.heads)
        is_on_branch = undone and any(item.seq == undone[-1].seq for item in self.branch)
        was_cut_off = is_on_branch and not self.has_input_after(undone[-1].seq)
        changes = list(undone.pop().changes if was_cut_off else ())
        with task.git.whole_or_not_at_all():
            if wanted:
                before, after = self.keeper.save(task.git, replaced, written)
                changes.append((before, after))
            last = Undone(seq=self.state.seq, workspace=str(task.workspace), changes=tuple(changes))
            self.keeper.update(undone=(*undone, last))

    def plan_redo(self, git: Git, undone: Undone) -> Plan:
        load = partial(self.keeper.load, git)
        steps = steps_of([(load(before), load(after)) for before, after in undone.changes])
        scope = self._snapshots.scope(undone.workspace, isolation_of(self.state))
        return plan(steps, load(self.keeper.take_only(git, scope, steps.keys())), Snapshot())

    def moves_since(self, git: Git, undone: Undone, made: Plan) -> list[heads.Move]:
        if not (undone.changes and (latest := self.keeper.timeline.latest)):
            return []
        workspace, before = Path(undone.workspace), self.keeper.load(git, undone.changes[-1][1]).heads
        now = heads.read(workspace, self.keeper.load(git, latest).left)
        since = next((item.at for item in self.items if item.seq > undone.seq), self.state.at)
        return heads.moves(workspace, before, now, made.wanted, since)


def _refuse_if_moved(moves: Sequence[heads.Move]) -> None:
    if forbidding := [move.text for move in moves if move.forbids_undo]:
        raise MovedError(", and ".join(forbidding))


def _keep_both(workspace: Path, made: Plan, *, overwrite: bool) -> dict[str, str]:
    """Change a redo's plan so that a file that has changed since the undo loses neither of its versions."""
    copies = {}
    for path in made.conflicts:
        other = made.present.get(path) if overwrite else made.wanted.pop(path)
        if not overwrite and other and path not in made.present:
            made.wanted[path] = other
        elif other and not is_folder(other):
            names = (f"{path}.{'later' if overwrite else 'undone'}{number or ''}" for number in count())
            copies[path] = next(name for name in names if not lexists(workspace / name) and name not in made.wanted)
            made.wanted[copies[path]] = other
        elif not overwrite:
            made.kept.append(path)
    if not overwrite:
        made.conflicts = []
    return copies


def _put_back(git: Git, workspace: Path, made: Plan, force: bool) -> Restored:
    with git.reading() as read:
        failures = restore(workspace, made, read)
    if failures and not force:
        causes = "".join(f"\n  {path}: {why}" for path, why in list(failures.items())[:20])
        raise DawamError(
            "not all files could be put back, so the conversation is as it was. Mend this and try again, or add "
            f"--force to go on without them:{causes}"
        )
    done = {path: entry for path, entry in made.wanted.items() if path not in failures}
    return Restored(
        written=[path for path, entry in done.items() if entry and not is_folder(entry)],
        deleted=[path for path, entry in done.items() if not entry and not is_folder(made.present[path])],
        overwritten=made.conflicts,
        kept=made.kept,
        failures=failures,
    )
