"""When snapshots are taken: by the sender just before an input, and by whoever serves the session once it is answered.

If nobody was there at the answer, the second is taken late, by the next input or by `undo`. Either way, a file that was
written after the answer is not counted as the input's.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from temporalio.service import RPCError

from ...activities.sandbox.sandboxes import Sandboxes
from ...config import Config
from ...server import sending
from ...server.connection import Connection
from ...server.presence import is_polled
from ...session import inbox, restrictions
from ...session.errors import DawamError, UsageError
from ...session.items import Answered, Rejected, Resulted
from ...session.state import State
from ...store.follower import Follower
from ...store.logs import Tail
from ..hosting import Hosting
from .files import Snapshot
from .git import Git, SnapshotError, UnfitError
from .points import ended_at
from .scan import Scope
from .timeline import Keeper, Stretch, in_thread

_WATCH_SECONDS = 0.1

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
        self.keeper = Keeper(connection.config, session)
        self._connection = connection
        self._session = session
        self._hosting = hosting
        self._notify = notify
        self._is_unfit = False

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
        except (SnapshotError, UsageError, OSError) as error:
            self._notify(f"No checkpoint was taken before this input: {error}")

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Take the snapshot after each answer, whichever process of this machine sent the input."""
        watch = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watch.cancel()
            await asyncio.wait([watch])
        await self.after()

    async def tail(self) -> Tail:
        with self._connection.explaining():
            return await self._connection.logs.tail(self._session)

    def scope(self, workspace: str, state: State, earlier: Snapshot | None = None) -> Scope:
        config, root = self._config, Path(workspace)
        if not _is_still_there(root):
            raise SnapshotError(f"the workspace {root} is no longer a folder of its own")
        sandboxes = Sandboxes(config, root)
        guarded = set(sandboxes.paths.state)
        if sandbox := sandboxes.open(
            root, "", sandboxes.confinement(restrictions.isolation(state.settings.restrictions({})))
        ):
            guarded |= {path for path, mount in sandbox.view.mounts.items() if mount.access != "write"}
        inside = {str(path.relative_to(root)) for path in guarded if root in path.parents}
        return Scope(root, inside, earlier or Snapshot())

    async def finish(self, tail: Tail) -> None:
        """Close the open stretch, if its input has been answered. The caller holds the lock."""
        if (stretch := self.keeper.timeline.open) and not _is_cancelling(tail.state):
            with self._connection.explaining():
                items = await self._connection.logs.read(tail, stretch.seq)
            if ended := ended_at(stretch, items):
                # Without a call, the input has changed nothing, and the workspace need not be read.
                if not (tail.state.calls or any(isinstance(item, Resulted) for item in items)):
                    stretch = stretch.model_copy(update={"after": stretch.before})
                await in_thread(self._close, stretch, tail.state, ended)

    def so_far(self, git: Git, stretch: Stretch, state: State, until: float | None = None) -> str:
        """The snapshot after a stretch, which for an open one is taken now."""
        if stretch.after:
            return stretch.after
        scope = self.scope(stretch.workspace, state, self.keeper.load(git, stretch.before))
        return self.keeper.take(git, replace(scope, until=until))

    @property
    def _config(self) -> Config:
        config = self._connection.config
        return config.changed(**self._hosting.settings) if self._hosting else config

    async def _begin(self, message: inbox.Input) -> None:
        keeper, tail = self.keeper, await self.tail()
        settings = tail.state.settings.after_inputs(inbox.settings_of(message))
        if not self._hosting or settings.operations_queue:
            raise UnfitError("this session's commands are left to the workers of a queue")
        with self._connection.explaining():
            answer = await Follower(self._connection.logs, self._session, tail).answer(message.id)
        root = Path(self._hosting.workspace).resolve()
        # Another sender may have confined the session to a part of the worker's workspace.
        part = (root / (settings.workspace or "")).resolve()
        workspace = str(part if part.is_relative_to(root) else root)

        def begin() -> None:
            git = keeper.git(Path(workspace))
            if still_at_work := keeper.timeline.open:
                self._close(still_at_work, tail.state, None)
            if not keeper.timeline.stretches:
                keeper.trim_others()
            before = keeper.take(git, self.scope(workspace, tail.state))
            others = [one for one in keeper.timeline.stretches if one.input_id != message.id]
            stretch = Stretch(input_id=message.id, seq=tail.state.seq, workspace=workspace, before=before)
            keeper.update(stretches=(*others, stretch), undone=())

        async with keeper.locked():
            await self.finish(tail)
            is_on_its_way = (latest := keeper.timeline.open) and latest.input_id == message.id
            if answer.state in ("unknown", "rejected") and not is_on_its_way:
                await in_thread(begin)

    def _close(self, stretch: Stretch, state: State, ended: float | None) -> None:
        keeper, git = self.keeper, self.keeper.git(Path(stretch.workspace))
        # A workspace that is gone must not keep the session from having snapshots of its next one.
        if not _is_still_there(Path(stretch.workspace)):
            keeper.update(stretches=keeper.timeline.stretches[:-1])
            return
        blob = self.so_far(git, stretch, state, ended)
        keeper.update(stretches=(*keeper.timeline.stretches[:-1], stretch.model_copy(update={"after": blob})))
        keeper.trim(git)

    async def _watch(self) -> None:
        given_up = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(DawamError, RPCError, OSError):
                if (stretch := self.keeper.timeline.open) in (None, given_up):
                    continue
                if not (tail := await self.after()):
                    given_up = stretch
                elif self.keeper.timeline.open == stretch:
                    await self._next_answer(tail)

    async def _next_answer(self, tail: Tail) -> None:
        follower = Follower(self._connection.logs, self._session, tail)
        async with aclosing(follower.batches()) as batches:
            async for batch in batches:
                if not follower.state.unanswered or any(isinstance(item, Answered | Rejected) for item in batch):
                    return

    async def after(self) -> Tail | None:
        """If this fails, the next input or `undo` tries again, and tells the person."""
        try:
            if not self.keeper.timeline.open:
                return None
            async with self.keeper.locked():
                await self.finish(tail := await self.tail())
        except (DawamError, OSError) as error:
            logger.info("no snapshot was taken after the answer: %s", error)
            return None
        return tail


def _is_cancelling(state: State) -> bool:
    return any(call.cancelling and not call.ended for call in state.calls.values())


def _is_still_there(workspace: Path) -> bool:
    return workspace.is_dir() and workspace.resolve() == workspace
