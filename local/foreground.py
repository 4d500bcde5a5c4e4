"""Serving a session in this process, for as long as one input takes."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

from dawam.client import sending
from dawam.session.inputs import inbox
from dawam.session.log.items import Item, Rejected
from dawam.store.live import Live, with_live
from dawam.store.log.follower import Follower

from .checkpoints.recording import Recorder
from .checkpoints.taking import Snapshots
from .serving import standing_in
from .target import Target
from .workers import SessionWorker


class Foreground:
    """A session that this process serves is closed at the end. One that others serve is left open."""

    def __init__(self, target: Target, follower: Follower) -> None:
        self._target = target
        self._follower = follower
        self._serving = asyncio.Event()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve the session whenever nothing else does, if the target allows that."""
        target = self._target
        if not target.hosting:
            yield
            return
        snapshots = Snapshots(target.connection, target.session, target.hosting)
        make_worker = partial(SessionWorker, target.connection, target.hosting, target.queue, Recorder(snapshots))
        async with (
            snapshots.watching(),
            standing_in(target.connection, target.session, target.queue, make_worker) as self._serving,
        ):
            yield

    async def follow(self, input_id: str) -> AsyncGenerator[Sequence[Item] | Live, None]:
        """What happens until the input is answered and the session has nothing left to do."""
        connection, follower, closing = self._target.connection, self._follower, False
        async with aclosing(with_live(follower, connection.logs.history, connection.config.stream_interval)) as updates:
            async for update in updates:
                yield update
                if isinstance(update, Live) or closing:
                    continue
                is_rejected = any(isinstance(item, Rejected) and item.id == input_id for item in update)
                if not (is_rejected or self._is_done(input_id)):
                    continue
                if not (follower.state.idle and self._serving.is_set()):
                    return
                # The updates end once the session has closed.
                closing = True
                await self._target.send(sending.control(inbox.StopWhenIdle()))

    async def cancel(self) -> AsyncGenerator[Sequence[Item], None]:
        """Cancel the request and the calls, and give what happens until they have ended."""
        target, follower = self._target, self._follower
        if not (await sending.locate(target.connection, target.session)).is_open:
            return
        message = sending.control(inbox.Stop() if self._serving.is_set() else inbox.Interrupt())
        await target.send(message)
        if not await target.is_served():
            return
        async with aclosing(follower.batches()) as batches:
            async for batch in batches:
                yield batch
                is_interrupted = follower.state.inputs.has_seen(message.id) and not follower.state.calls.open
                if is_interrupted and not self._serving.is_set():
                    return

    def _is_done(self, input_id: str) -> bool:
        state = self._follower.state
        if not state.inputs.has_seen(input_id):
            return False
        answer = state.inputs.answer(input_id)
        if answer.state == "pending" or state.stopping == "now" or state.closed:
            return False
        # After a failure or a limit, calls may run on though no input waits for them. They are not waited for.
        more_is_coming = (
            state.inputs.unanswered
            or state.inputs.queued
            or state.turns.current
            or state.forking
            or answer.state == "stopped"
        )
        return state.idle or not more_is_coming
