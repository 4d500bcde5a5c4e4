"""When snapshots are taken: by the sender just before an input, and by the worker on each side of a call.

If no worker saw a command end, its snapshot is taken late, by the next one or by `undo`. A file that was written after
the command's end is then not counted as changed yet. If a call ran with no snapshot before it, one is taken after the
answer in the same way. So is one if a command runs on in the background.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from temporalio.service import RPCError

from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools.files.access import MAX_TEXT_FILE_BYTES
from dawam.client import sending
from dawam.client.answers.waiting import wait_for_step
from dawam.client.connection import Connection
from dawam.client.presence import is_polled
from dawam.config import Config
from dawam.local.hosting import Hosting
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import Answered, Item, Rejected
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import Isolation
from dawam.session.state import State
from dawam.store.blobs.base import session_key
from dawam.store.log.reader import SessionView

from .files import Snapshot
from .git import Git, SnapshotError, UnfitError
from .logged import work_in
from .points import ended_at
from .scan import Scope
from .timeline import Mark, SnapshotStore, Stretch, in_thread

_WATCH_SECONDS = 0.1
_LATE_SECONDS = 1
"""Within this time of a command's end, files' times are not consulted, since their clock may be another machine's."""

logger = logging.getLogger("dawam")


class Snapshots:
    """A session's snapshots, together with its log."""

    def __init__(
        self,
        connection: Connection,
        session: str,
        hosting: Hosting | None,
        notify: Callable[[str], None] = logger.warning,
    ) -> None:
        self.keeper = SnapshotStore(connection.config, session)
        self._connection = connection
        self._session = session
        self._hosting = hosting
        self._notify = notify
        self._is_unfit = False
        self._too_large_in: str | None = None
        """The input during which the workspace outgrew the limits. Its calls need not each find that out again."""
        self._last_scan = 0.0, ""
        """When it began, and its snapshot."""

    @classmethod
    async def as_recorded(cls, connection: Connection, session: str, notify: Callable[[str], None]) -> Self | None:
        """For a sender that does not serve the session. None unless its hosting record asks for snapshots."""
        hosting = await Hosting.recall(connection, session)
        if not (hosting and hosting.checkpoints):
            return None
        queue = (await sending.locate(connection, session)).queue
        is_served_here = queue in (None, sending.own_queue(session)) or not await is_polled(connection, str(queue))
        return cls(connection, session, hosting if is_served_here else None, notify)

    async def before(self, message: inbox.Input) -> None:
        """Call this just before sending. If there can be no snapshot, the person is told, and the input still goes."""
        starts_work = isinstance(message, inbox.ExternalInput) or isinstance(message.payload, inbox.Continue)
        if not starts_work or self._is_unfit:
            return
        try:
            await self._begin(message)
        except UnfitError as error:
            self._is_unfit = True
            self._notify(f"No checkpoints, and so no undo: {error}.")
        except (SnapshotError, UsageError) as error:
            self._notify(f"No checkpoint was taken before this input: {error}")
        except OSError as error:
            path = error.filename or self._config.folder()
            self._notify(f"No checkpoint was taken before this input: {path}: {error.strerror or error}")

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Close the stretch after each answer, whichever process of this machine sent the input."""
        watch = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watch.cancel()
            await asyncio.wait([watch])
        await self.after()

    async def view(self) -> SessionView:
        return await self._connection.view(self._session)

    def scope(self, workspace: str, isolation: Isolation | None, earlier: Snapshot | None = None) -> Scope:
        config, root = self._config, Path(workspace)
        if not _is_still_there(root):
            raise SnapshotError(f"the workspace {root} is no longer a folder of its own")
        sandboxes = Sandboxes(config, root)
        guarded = set(sandboxes.paths.state)
        if sandbox := sandboxes.open(root, "", sandboxes.confinement(isolation)):
            guarded |= {path for path, mount in sandbox.view.mounts.items() if mount.access != "write"}
        inside = {str(path.relative_to(root)) for path in guarded if root in path.parents}
        return Scope(root, inside, earlier or Snapshot())

    async def mark(self, mark: Mark, isolation: Isolation | None, file: Path | None) -> None:
        """Take the snapshot for the start or end of an operation: of its one `file`, or else of the whole workspace."""
        asked = time.monotonic()

        def is_due() -> bool:
            timeline = self.keeper.timeline
            if mark.ended:
                return mark.ended in timeline.running
            # In a stretch of an earlier release, the call may have been running for long.
            return bool(timeline.open and timeline.open.marks is not None) and mark.started not in timeline.started

        def take() -> None:
            if not is_due():
                return
            workspace = self.keeper.timeline.stretches[-1].workspace
            git = self.keeper.git(Path(workspace))
            self._note_ends(git, isolation)  # This may mark the very end that was asked for.
            if not is_due():
                return
            if file:
                paths = [str(file.relative_to(workspace))] if Path(workspace) in file.parents else []
                blob = self.keeper.take_only(git, self.scope(workspace, isolation), paths, MAX_TEXT_FILE_BYTES)
            else:
                blob = self._scan(git, isolation, not_before=asked)
            self.keeper.update_last(mark.model_copy(update={"snapshot": blob, "is_partial": bool(file) or None}))

        if is_due() and (input_id := self.keeper.timeline.stretches[-1].input_id) != self._too_large_in:
            async with self.keeper.locked():
                try:
                    await in_thread(take)
                except UnfitError:
                    self._too_large_in = input_id
                    raise

    async def finish(self, view: SessionView) -> None:
        """Take the snapshots that are overdue, and close the open stretch if all work is done. It needs the lock."""
        keeper, state = self.keeper, view.state
        stretch, ended, is_unwatched = keeper.timeline.open, None, False
        if stretch and not (state.inputs.unanswered or state.inputs.queued or state.calls.open):
            with self._connection.explaining():
                items = await self._connection.logs.read(view, stretch.seq)
            ended, work = ended_at(stretch, items), work_in(items, stretch.seq)
            is_unwatched = stretch.marks is None or bool(work.children or work.calls.keys() - keeper.timeline.started)

        def close() -> None:
            *earlier, last = keeper.timeline.stretches
            # A workspace that is gone must not keep the session from having snapshots of its next one.
            if not _is_still_there(Path(last.workspace)):
                if ended:
                    keeper.update(stretches=tuple(earlier))
                return
            git = keeper.git(Path(last.workspace))
            if ended:
                self._note_ends(git, isolation_of(state), state, ended)
                is_due = is_unwatched or keeper.timeline.running
                blob = self._scan(git, isolation_of(state), until=ended) if is_due else None
                marks = [Mark(snapshot=blob, answered=True)] if blob else []
                keeper.update_last(*marks, after=blob or keeper.timeline.stretches[-1].last_whole)
                keeper.trim(git)
            self._note_ends(git, isolation_of(state), state)

        if ended or keeper.timeline.running:
            await in_thread(close)

    def _note_ends(
        self, git: Git, isolation: Isolation | None, state: State | None = None, answered: float | None = None
    ) -> None:
        """Mark the end of each operation that its supervisor or the state shows to be over, though no worker saw it.

        With the time of an answer, only those that had ended by then.
        """
        ends = []
        lasting = (
            {open_op.id for call in state.calls.background.values() for open_op in call.operations} if state else set()
        )
        for operation, start in self.keeper.timeline.running.items():
            folder = self._config.folder() / "operations" / session_key(start.session or self._session)
            try:
                # The margin makes up for rounding, since the command's last write may bear the same time.
                at = (folder / f"{operation}.report").stat().st_mtime + 0.001
                if at < time.time() - _LATE_SECONDS or state:
                    ends.append((at, operation))
            except OSError:
                if state and not state.calls.open and operation not in lasting:
                    ends.append((answered or time.time(), operation))
        for at, operation in sorted(end for end in ends if not answered or end[0] <= answered):
            until = at if at < time.time() - _LATE_SECONDS else None
            self.keeper.update_last(Mark(snapshot=self._scan(git, isolation, until=until), ended=operation))

    def _scan(
        self, git: Git, isolation: Isolation | None, *, until: float | None = None, not_before: float = float("inf")
    ) -> str:
        """Calls that start or end together share one snapshot, if it was begun after each had asked."""
        stretch, (began, blob) = self.keeper.timeline.stretches[-1], self._last_scan
        if began >= not_before and stretch.marks and stretch.marks[-1].snapshot == blob:
            return blob
        began = time.monotonic()
        scope = self.scope(stretch.workspace, isolation, self.keeper.load(git, stretch.last_whole))
        blob = self.keeper.take(git, replace(scope, until=until))
        self._last_scan = 0.0 if until else began, blob
        return blob

    @property
    def _config(self) -> Config:
        config = self._connection.config
        return config.changed(**self._hosting.settings) if self._hosting else config

    async def _begin(self, message: inbox.Input) -> None:
        keeper, view = self.keeper, await self.view()
        settings = view.state.settings.after_inputs(inbox.settings_of(message))
        if not self._hosting or settings.operations_queue:
            raise UnfitError("this session's commands are left to the workers of a queue")
        with self._connection.explaining():
            answer = await self._connection.logs.answer(view, message.id)
        root = Path(self._hosting.workspace).resolve()
        # Another sender may have confined the session to a part of the worker's workspace.
        part = (root / (settings.workspace or "")).resolve()
        workspace = str(part if part.is_relative_to(root) else root)

        def begin() -> None:
            git, at_work = keeper.git(Path(workspace)), keeper.timeline.open
            if not keeper.timeline.stretches:
                keeper.trim_others()
            goes_on = at_work and at_work.workspace == workspace
            earlier = keeper.load(git, at_work.last_whole) if at_work and goes_on else None
            before = keeper.take(git, self.scope(workspace, isolation_of(view.state), earlier))
            if at_work:
                keeper.update_last(after=before if goes_on else at_work.last_whole)
            others = [one for one in keeper.timeline.stretches if one.input_id != message.id or one.marks]
            stretch = Stretch(input_id=message.id, seq=view.state.seq, workspace=workspace, before=before, marks=())
            keeper.update(stretches=(*others, stretch))

        async with keeper.locked():
            await self.finish(view)
            is_on_its_way = (latest := keeper.timeline.open) and latest.input_id == message.id
            if answer.state in ("unknown", "rejected") and not is_on_its_way:
                await in_thread(begin)

    async def _watch(self) -> None:
        given_up = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(DawamError, RPCError, OSError):
                if (stretch := self.keeper.timeline.open) in (None, given_up):
                    continue
                if not (view := await self.after()):
                    given_up = stretch
                elif self.keeper.timeline.open:
                    await self._next_answer(view)

    async def _next_answer(self, view: SessionView) -> None:
        def is_answer(state: State, items: Sequence[Item]) -> bool:
            return not state.inputs.unanswered or any(isinstance(item, Answered | Rejected) for item in items)

        await wait_for_step(self._connection, self._session, view, is_answer)

    async def after(self) -> SessionView | None:
        """If this fails, the next input or `undo` tries again, and tells the person."""
        try:
            if not self.keeper.timeline.open:
                return None
            async with self.keeper.locked():
                await self.finish(view := await self.view())
        except (DawamError, OSError) as error:
            logger.info("no snapshot was taken after the answer: %s", error)
            return None
        return view


def isolation_of(state: State) -> Isolation | None:
    return restrictions.isolation(state.settings.restrictions({}))


def _is_still_there(workspace: Path) -> bool:
    return workspace.is_dir() and workspace.resolve() == workspace
