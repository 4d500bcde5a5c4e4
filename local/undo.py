"""Showing what the last input changed, taking it back, and taking that back in turn.

An undo first records what it is about to replace, then writes the files, and last forks the conversation in place. If
it is cut off, the input is still the last one, so running it again completes it, and `redo` reverses it.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..client import Client
from ..server import sending
from ..server.connection import Connection
from ..session import inbox
from ..session.errors import DawamError, UsageError
from ..session.forks import current_branch
from ..session.items import Item, Received
from ..session.state import State
from ..store.follower import Follower
from . import control
from .hosting import Hosting
from .serving import taking_care
from .snapshots import points
from .snapshots.files import Snapshot, is_folder
from .snapshots.git import Git
from .snapshots.restore import Change, Plan, changed_by, plan, restore
from .snapshots.taking import Snapshots
from .snapshots.timeline import Stretch, Undone, in_thread


@dataclass(frozen=True)
class Restored:
    prompt: str | None
    """The first of the inputs that were taken back, or brought back."""
    written: list[str]
    deleted: list[str]
    overwritten: list[str]
    """Those of both that had later changes."""
    kept: list[str]
    """Files that still differ from the snapshot, since they are ignored or the input was not the one to change them."""
    failures: Mapping[str, str]


class ConflictError(UsageError):
    """Files that are to be put back have been changed since. Nothing was touched."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(f"these files were changed again afterwards: {', '.join(paths)}")
        self.paths = paths


async def diff(connection: Connection, session: str) -> bytes:
    """A patch of what the last input changed, or has changed so far."""
    async with _past(connection, session) as past:
        work = await past.work_after(None)
        steps = changed_by(work.changes)
        old, new = {path: one[0][0] for path, one in steps.items()}, {path: one[-1][1] for path, one in steps.items()}
        return await in_thread(work.git.diff, old, new)


async def undo(
    connection: Connection,
    session: str,
    *,
    at: int | None = None,
    force: bool = False,
    settings: Mapping[str, Any] | None = None,
    worker_settings: Mapping[str, Any] = {},
) -> Restored:
    """Take back the last input, or all after `at`. Unless `settings` are given for the fork, the present ones stay."""
    async with _past(connection, session) as past:
        # What cannot be done is refused before any work is ended for it.
        if at is not None or not past.state.unanswered:
            past.stretches_after(at)
        await past.interrupt()
        point = points.last_point(past.branch) if at is None else at
        work = await past.work_after(point)
        made = await past.plan(work, force=force)
        if await past.end_background(point):
            made = await past.plan(work, force=force, since=made.now)
        await in_thread(past.record, work, made)
        prompt = next((text for before, text in points.prompts(past.branch) if before >= point), None)
        restored = await in_thread(_put_back, work, made, prompt, force)
        chosen = past.state.settings.to_keep if settings is None else settings
        await control.fork(connection, session, point, settings=chosen, worker_settings=worker_settings)
    return restored


async def redo(connection: Connection, session: str, *, force: bool = False) -> Restored:
    """Take back the last undo. That can be done until the next input."""
    async with _past(connection, session) as past:
        keeper = past.keeper
        *earlier, last = keeper.timeline.undone or [None]
        if last is None or any(isinstance(item, Received) and item.seq > last.seq for item in past.branch):
            raise UsageError("there is nothing to redo: no undo has been made since the last input")
        git = keeper.git(Path(last.workspace))
        work = _Work(git, last.workspace, await in_thread(keeper.changes, git, last.changes))
        made = await past.plan(work, force=force)
        # These snapshots hold only what the undo wrote, so they tell nothing of other files.
        made.others = []
        shared = {item.seq for item in past.branch}
        undone = [one for one in current_branch(past.items[: last.seq]) if one.seq not in shared]
        prompt = next((one.text for one in undone if isinstance(one, Received)), None)
        restored = await in_thread(_put_back, work, made, prompt, force)
        await control.fork(connection, session, last.seq, settings=past.state.settings.to_keep)
        keeper.update(undone=tuple(earlier))
    return restored


@dataclass(frozen=True)
class _Work:
    """What is to be shown or reversed."""

    git: Git
    workspace: str
    changes: Sequence[Change]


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

    async def read(self) -> None:
        tail = await self._snapshots.tail()
        await self._snapshots.finish(tail)
        with self._connection.explaining():
            self.items = await self._connection.logs.read(tail)
        self.state, self.branch = tail.state, current_branch(self.items)

    async def interrupt(self) -> None:
        """End the work, so that no command writes behind the undo. An input that still waited gets into the log."""
        connection, session = self._connection, self._session
        if (self.keeper.timeline.open or self.state.unanswered) and (await sending.locate(connection, session)).is_open:
            async with taking_care(connection, session):
                await Client(connection).interrupt(session)
            await self.read()

    async def end_background(self, point: int) -> bool:
        """End the background commands that a fork at this point would end too late. Returns whether there were any."""
        connection, session = self._connection, self._session
        lasting = {call_id for call_id, call in self.state.background.items() if call.jobs[0].since > point}
        if not (lasting and (found := await sending.locate(connection, session)).is_open):
            return False
        follower = Follower(connection.logs, session, await self._snapshots.tail())
        async with taking_care(connection, session), aclosing(follower.batches()) as batches:
            for call_id in lasting:
                cancel = sending.control(inbox.CancelCall(call_id=call_id))
                await sending.deliver(connection, session, cancel, str(found.queue))
            while lasting & follower.state.background.keys() and await anext(batches, None) is not None:
                pass
        await self.read()
        return True

    def stretches_after(self, point: int | None) -> list[Stretch]:
        """None stands for the point before the last input."""
        point = points.last_point(self.branch) if point is None else point
        return points.stretches_after(point, self.branch, self.keeper.timeline.stretches)

    async def work_after(self, point: int | None) -> _Work:
        stretches = self.stretches_after(point)
        git = self.keeper.git(Path(workspace := stretches[0].workspace))
        pairs = ((one.before, self._snapshots.so_far(git, one, self.state)) for one in stretches)
        return _Work(git, workspace, await in_thread(self.keeper.changes, git, pairs))

    async def plan(self, work: _Work, *, force: bool, since: Snapshot | None = None) -> Plan:
        """What has changed `since` counts as part of the work."""
        saved = {path: entry for before, _ in work.changes for path, entry in before.entries.items()}
        left = {path: mark for path, mark in work.changes[0][0].left.items() if path not in saved}
        scope = await in_thread(self._snapshots.scope, work.workspace, self.state, Snapshot(saved, left))
        now = self.keeper.load(work.git, await in_thread(self.keeper.take, work.git, scope))
        made = plan([*work.changes, (since, now)] if since else work.changes, now)
        if made.conflicts and not force:
            raise ConflictError(made.conflicts)
        return made

    def record(self, work: _Work, made: Plan) -> None:
        """Keep what `redo` needs."""
        replaced = Snapshot({path: entry for path in made.wanted if (entry := made.now.entries.get(path))})
        written = Snapshot({path: entry for path, entry in made.wanted.items() if entry})
        before, after = self.keeper.save(work.git, replaced, written)
        undone = list(self.keeper.timeline.undone)
        was_cut_off = undone and any(item.seq == undone[-1].seq for item in self.branch)
        changes = (*(undone.pop().changes if was_cut_off else ()), (before, after))
        self.keeper.update(undone=(*undone, Undone(seq=self.state.seq, workspace=work.workspace, changes=changes)))


@asynccontextmanager
async def _past(connection: Connection, session: str) -> AsyncIterator[_Past]:
    """It holds the snapshots' lock."""
    await sending.require_session(connection, session)
    snapshots = Snapshots(connection, session, await Hosting.recall(connection, session))
    if not snapshots.keeper.timeline.stretches:
        raise UsageError(
            f"this machine has no checkpoints of the session {session}. They are taken by chat, and by run "
            "--checkpoints"
        )
    async with snapshots.keeper.locked():
        past = _Past(connection, session, snapshots)
        await past.read()
        yield past


def _put_back(work: _Work, made: Plan, prompt: str | None, force: bool) -> Restored:
    with work.git.reading() as read:
        failures = restore(Path(work.workspace), made, read)
    if failures and not force:
        causes = "".join(f"\n  {path}: {why}" for path, why in list(failures.items())[:20])
        raise DawamError(
            "not all files could be put back, so the conversation is as it was. Mend this and try again, or add "
            f"--force to go on without them:{causes}"
        )
    done = {path: entry for path, entry in made.wanted.items() if path not in failures}
    ignored = {
        path
        for before, after in work.changes
        for path, mark in before.left.items()
        if after.left.get(path) != mark and not Path(work.workspace, path).is_dir()
    }
    return Restored(
        prompt,
        written=[path for path, entry in done.items() if entry and not is_folder(entry)],
        deleted=[path for path, entry in done.items() if not entry and not is_folder(made.now.entries[path])],
        overwritten=made.conflicts,
        kept=sorted({*made.kept, *made.others, *ignored}),
        failures=failures,
    )
