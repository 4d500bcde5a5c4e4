"""`Checkpointer`, which takes snapshots at the right moments, and opens and closes checkpoints.

1. The sender calls `before_input`, which takes a snapshot and opens a checkpoint.
2. The worker calls `record` before and after each operation that may write.
3. After the answer, the serving process calls `after_answer`, which closes the checkpoint.

Any of these processes may die, so steps 2 and 3 can be made up for later. If no worker saw a command end, the snapshot
of its end is taken along with the next snapshot, or by `undo`. Such an overdue snapshot treats a file that was written
after the command's end as not yet changed.

One more snapshot is taken after the answer, in the same way, if the others may have missed changes. That is so if a
call ran with no snapshot before it, if a subagent ran, or if a command is still running in the background.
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

from .call_history import work_in
from .fork_points import ended_at
from .git import Git, SnapshotError, SnapshotsUnsupportedError
from .scan import Scope
from .snapshot import Snapshot
from .store import SnapshotStore, in_thread
from .timeline import Checkpoint, Event

_POLL_SECONDS = 0.1
_CLOCK_SKEW_SECONDS = 1
"""A snapshot within this time of a command's end ignores file times, which may come from another machine's clock."""

logger = logging.getLogger("dawam")


class Checkpointer:
    """Takes one session's snapshots. `hosting` is None if this machine does not serve the session."""

    def __init__(
        self,
        connection: Connection,
        session: str,
        hosting: Hosting | None,
        notify: Callable[[str], None] = logger.warning,
    ) -> None:
        self.store = SnapshotStore(connection.config, session)
        self._connection = connection
        self._session = session
        self._hosting = hosting
        self._notify = notify
        self._is_unsupported = False
        self._too_large_in: str | None = None
        """The id of the input during which the workspace became too large. Its later calls skip their snapshots."""
        self._last_scan = 0.0, ""
        """The monotonic time at which the last scan began, and the id of its snapshot."""

    @classmethod
    async def for_sender(cls, connection: Connection, session: str, notify: Callable[[str], None]) -> Self | None:
        """A checkpointer for a process that only sends. None unless the hosting record asks for checkpoints."""
        hosting = await Hosting.recall(connection, session)
        if not (hosting and hosting.checkpoints):
            return None
        queue = (await sending.locate(connection, session)).queue
        is_served_here = queue in (None, sending.own_queue(session)) or not await is_polled(connection, str(queue))
        return cls(connection, session, hosting if is_served_here else None, notify)

    async def before_input(self, message: inbox.Input) -> None:
        """Open a checkpoint, just before the input is sent. A failure is reported to the user, and is not raised."""
        starts_work = isinstance(message, inbox.ExternalInput) or isinstance(message.payload, inbox.Continue)
        if not starts_work or self._is_unsupported:
            return
        try:
            await self._open_checkpoint(message)
        except SnapshotsUnsupportedError as error:
            self._is_unsupported = True
            self._notify(f"No checkpoints, and so no undo: {error}.")
        except (SnapshotError, UsageError) as error:
            self._notify(f"No checkpoint was taken before this input: {error}")
        except OSError as error:
            path = error.filename or self._config.folder()
            self._notify(f"No checkpoint was taken before this input: {path}: {error.strerror or error}")

    @asynccontextmanager
    async def closing_checkpoints(self) -> AsyncIterator[None]:
        """Close the open checkpoint after each answer, whichever process of this machine sent the input."""
        closer = asyncio.create_task(self._close_after_answers())
        try:
            yield
        finally:
            closer.cancel()
            await asyncio.wait([closer])
        await self.after_answer()

    async def view(self) -> SessionView:
        return await self._connection.view(self._session)

    def scope(self, workspace: str, isolation: Isolation | None, earlier: Snapshot | None = None) -> Scope:
        """What to scan: the workspace, without Dawam's own files and the paths that the sandbox protects."""
        config, root = self._config, Path(workspace)
        if not _is_still_there(root):
            raise SnapshotError(f"the workspace {root} is gone, or its path now leads through a link")
        sandboxes = Sandboxes(config, root)
        guarded = set(sandboxes.paths.state)
        if sandbox := sandboxes.open(root, "", sandboxes.confinement(isolation)):
            guarded |= {path for path, mount in sandbox.view.mounts.items() if mount.access != "write"}
        inside = {str(path.relative_to(root)) for path in guarded if root in path.parents}
        return Scope(root, inside, earlier or Snapshot())

    async def record(self, event: Event, isolation: Isolation | None, file: Path | None) -> None:
        """Record an operation's start or end, with a snapshot of its one `file`, or else of the whole workspace."""
        asked = time.monotonic()

        def is_due() -> bool:
            timeline = self.store.timeline
            if event.ended:
                return event.ended in timeline.running
            # If an earlier release opened the checkpoint, the call may have started long ago.
            if not timeline.open or timeline.open.events is None:
                return False
            return event.started not in timeline.started

        def take() -> None:
            if not is_due():
                return
            workspace = self.store.timeline.checkpoints[-1].workspace
            git = self.store.git(Path(workspace))
            self._record_missed_ends(git, isolation)  # This may record the same end as `event`.
            if not is_due():
                return
            if file:
                paths = [str(file.relative_to(workspace))] if Path(workspace) in file.parents else []
                blob = self.store.take_partial(git, self.scope(workspace, isolation), paths, MAX_TEXT_FILE_BYTES)
            else:
                blob = self._scan(git, isolation, not_before=asked)
            self.store.update_last(event.model_copy(update={"snapshot": blob, "is_partial": True if file else None}))

        if is_due() and (input_id := self.store.timeline.checkpoints[-1].input_id) != self._too_large_in:
            async with self.store.locked():
                try:
                    await in_thread(take)
                except SnapshotsUnsupportedError:
                    self._too_large_in = input_id
                    raise

    async def catch_up(self, view: SessionView) -> None:
        """Take any overdue snapshots, and close the open checkpoint if all work is done. The caller holds the lock."""
        store, state = self.store, view.state
        checkpoint = store.timeline.open
        ended, may_have_missed_calls = None, False
        is_busy = state.inputs.unanswered or state.inputs.queued or state.calls.open
        if checkpoint and not is_busy:
            with self._connection.explaining():
                items = await self._connection.logs.read(view, checkpoint.seq)
            ended, work = ended_at(checkpoint, items), work_in(items, checkpoint.seq)
            calls_without_snapshot = work.calls.keys() - store.timeline.started
            may_have_missed_calls = checkpoint.events is None or bool(work.children or calls_without_snapshot)

        def close() -> None:
            *earlier, last = store.timeline.checkpoints
            # Drop the checkpoint of a workspace that is gone, so that the next workspace can have checkpoints.
            if not _is_still_there(Path(last.workspace)):
                if ended:
                    store.update(checkpoints=tuple(earlier))
                return
            git = store.git(Path(last.workspace))
            if ended:
                self._record_missed_ends(git, isolation_of(state), state, ended)
                if may_have_missed_calls or store.timeline.running:
                    blob = self._scan(git, isolation_of(state), until=ended)
                    store.update_last(Event(snapshot=blob, answered=True), after=blob)
                else:
                    store.update_last(after=store.timeline.checkpoints[-1].last_whole)
                store.trim(git)
            self._record_missed_ends(git, isolation_of(state), state)

        if ended or store.timeline.running:
            await in_thread(close)

    def _record_missed_ends(
        self, git: Git, isolation: Isolation | None, state: State | None = None, answered: float | None = None
    ) -> None:
        """Record the end of each operation that ended while no worker was attached to it.

        The evidence is the report file of the operation's supervisor, or else the session's `state`. If `answered` is
        given, only operations that had ended by that time are recorded.
        """
        ends = []
        background_calls = state.calls.background.values() if state else ()
        in_background = {one.id for call in background_calls for one in call.operations}
        for operation, start in self.store.timeline.running.items():
            folder = self._config.folder() / "operations" / session_key(start.session or self._session)
            try:
                # Add a margin for rounding, since the command's last write may have the same time as the report.
                at = (folder / f"{operation}.report").stat().st_mtime + 0.001
                is_overdue = at < time.time() - _CLOCK_SKEW_SECONDS
                if is_overdue or state:
                    ends.append((at, operation))
            except OSError:
                # There is no report, so the operation has ended only if the session no longer runs it.
                if state and not state.calls.open and operation not in in_background:
                    ends.append((answered or time.time(), operation))
        for at, operation in sorted(end for end in ends if not answered or end[0] <= answered):
            until = at if at < time.time() - _CLOCK_SKEW_SECONDS else None
            self.store.update_last(Event(snapshot=self._scan(git, isolation, until=until), ended=operation))

    def _scan(
        self, git: Git, isolation: Isolation | None, *, until: float | None = None, not_before: float = float("inf")
    ) -> str:
        """Take a whole snapshot, and return its id. Files that changed after the time `until` count as unchanged.

        The last scan is reused if it began at or after `not_before`. So calls that start or end together share one
        snapshot.
        """
        checkpoint, (began, blob) = self.store.timeline.checkpoints[-1], self._last_scan
        if began >= not_before and checkpoint.events and checkpoint.events[-1].snapshot == blob:
            return blob
        began = time.monotonic()
        scope = self.scope(checkpoint.workspace, isolation, self.store.load(git, checkpoint.last_whole))
        blob = self.store.take(git, replace(scope, until=until))
        # An overdue snapshot shows the past, so no other call may reuse it.
        self._last_scan = (0.0 if until else began), blob
        return blob

    @property
    def _config(self) -> Config:
        config = self._connection.config
        return config.changed(**self._hosting.settings) if self._hosting else config

    async def _open_checkpoint(self, message: inbox.Input) -> None:
        store, view = self.store, await self.view()
        settings = view.state.settings.after_inputs(inbox.settings_of(message))
        if not self._hosting or settings.operations_queue:
            raise SnapshotsUnsupportedError("this session's commands are left to the workers of a queue")
        with self._connection.explaining():
            answer = await self._connection.logs.answer(view, message.id)
        root = Path(self._hosting.workspace).resolve()
        # Another sender may have confined the session to a part of the worker's workspace.
        part = (root / (settings.workspace or "")).resolve()
        workspace = str(part if part.is_relative_to(root) else root)

        def begin() -> None:
            git = store.git(Path(workspace))
            unfinished = store.timeline.open
            if not store.timeline.checkpoints:
                store.trim_others()
            earlier = None
            if unfinished and unfinished.workspace == workspace:
                earlier = store.load(git, unfinished.last_whole)
            before = store.take(git, self.scope(workspace, isolation_of(view.state), earlier))
            if unfinished:
                store.update_last(after=before if unfinished.workspace == workspace else unfinished.last_whole)
            # An input that is sent again replaces its earlier checkpoint, unless work was recorded there.
            others = [one for one in store.timeline.checkpoints if one.input_id != message.id or one.events]
            checkpoint = Checkpoint(
                input_id=message.id, seq=view.state.seq, workspace=workspace, before=before, events=()
            )
            store.update(checkpoints=(*others, checkpoint))

        async with store.locked():
            await self.catch_up(view)
            latest = store.timeline.open
            has_checkpoint = latest is not None and latest.input_id == message.id
            if answer.state in ("unknown", "rejected") and not has_checkpoint:
                await in_thread(begin)

    async def _close_after_answers(self) -> None:
        given_up = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(DawamError, RPCError, OSError):
                if (checkpoint := self.store.timeline.open) in (None, given_up):
                    continue
                if not (view := await self.after_answer()):
                    given_up = checkpoint
                elif self.store.timeline.open:
                    await self._next_answer(view)

    async def _next_answer(self, view: SessionView) -> None:
        def is_answer(state: State, items: Sequence[Item]) -> bool:
            return not state.inputs.unanswered or any(isinstance(item, Answered | Rejected) for item in items)

        await wait_for_step(self._connection, self._session, view, is_answer)

    async def after_answer(self) -> SessionView | None:
        """Call `catch_up` if a checkpoint is open, and return the view that it used.

        Returns None if none is open, or on a failure, which is only logged. The next input or `undo` tries again, and
        reports it to the user.
        """
        try:
            if not self.store.timeline.open:
                return None
            async with self.store.locked():
                await self.catch_up(view := await self.view())
        except (DawamError, OSError) as error:
            logger.info("no snapshot was taken after the answer: %s", error)
            return None
        return view


def isolation_of(state: State) -> Isolation | None:
    return restrictions.isolation(state.settings.restrictions({}))


def _is_still_there(workspace: Path) -> bool:
    return workspace.is_dir() and workspace.resolve() == workspace
