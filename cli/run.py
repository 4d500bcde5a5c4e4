"""`dawam run`: send a prompt, and follow the session until it is idle."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, aclosing, suppress

from .. import sending
from ..presence import holding
from ..session import inbox
from ..session.errors import DawamError, UnknownSessionError, UsageError
from ..session.items import Answered, Item
from ..session.state import PENDING, Answer, State
from ..store.follower import Follower
from ..store.live import Live, with_live
from .flags import Flags
from .hosting import local_file
from .progress import Progress
from .serving import (
    WATCH_INTERVAL,
    background_log,
    is_served,
    say_it_waits,
    session_worker,
    standing_in,
    start_background_worker,
)
from .target import Target, find_target
from .text import Code, command, note, out, read_text, resuming

_STOP_SECONDS = 15


async def run(flags: Flags, prompt: str | None, input_id: str | None, *, detach: bool, json: bool) -> int:
    if detach and json:
        raise UsageError("--detach prints no items. To see them, use: dawam log ID --json --follow")
    message: inbox.Input
    if prompt is not None:
        message = sending.external(read_text(prompt, inbox.MAX_INPUT_BYTES), input_id)
    elif flags.session or flags.latest:
        message = sending.control(inbox.Continue(), input_id)
    else:
        raise UsageError("give a prompt, or --session ID or --continue to carry one on")
    target = await find_target(flags)
    connection, session = target.connection, target.session
    if prompt is None and not target.tail.exists:
        raise UnknownSessionError(session)
    follower = Follower(connection.logs, session, target.tail)
    progress = Progress(target, follower, json=json)
    with connection.explaining():
        answer = await follower.answer(message.id)
        if answer.state in ("unknown", "pending", "rejected"):
            await target.prepare()
            progress.introduce()
            if not detach:
                answer = await _Run(target, follower, progress, message).see_through()
            elif (answer := await _detach(target, follower, message)).state not in ("failed", "rejected"):
                out(session)
                return Code.ANSWERED
        else:
            progress.introduce()
            note(f"The input {message.id} was delivered before. This is its answer.")
            if json:
                progress.show(
                    [item for item in await target.client.log(session, abandoned=True) if _settles(item, message)]
                )
    return _report(answer, target, progress)


class _Run:
    def __init__(self, target: Target, follower: Follower, progress: Progress, message: inbox.Input) -> None:
        self._target = target
        self._follower = follower
        self._progress = progress
        self._message = message
        self._serving = asyncio.Event()
        self._closing = False
        self._interrupted = asyncio.Event()

    async def see_through(self) -> Answer:
        target, loop = self._target, asyncio.get_running_loop()
        connection, hosting, task = target.connection, target.hosting, asyncio.current_task()
        assert task
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        async with AsyncExitStack() as stack:
            if hosting:
                self._serving = await stack.enter_async_context(
                    standing_in(
                        connection,
                        target.session,
                        target.queue,
                        lambda: session_worker(connection, hosting, target.queue),
                    )
                )
            stack.enter_context(self._progress)
            work = asyncio.create_task(self._work())
            interrupted = asyncio.create_task(self._interrupted.wait())
            try:
                await asyncio.wait([work, interrupted], return_when=asyncio.FIRST_COMPLETED)
            finally:
                interrupted.cancel()
                if work.cancel():
                    await asyncio.wait([work])
            if not work.cancelled():
                return work.result()
            await self._stop()
        note(f"To resume: {resuming(target.session)}")
        raise asyncio.CancelledError

    async def _work(self) -> Answer:
        target, follower = self._target, self._follower
        delivery = asyncio.create_task(target.client._deliver(target.session, self._message, target.settings))
        try:
            # New settings wait for a worker, and meanwhile the person is told so.
            await asyncio.wait([delivery], timeout=2)
            if not delivery.done():
                self._progress.update(Live(waiting_for=f"a worker on the queue {target.queue} to take the settings"))
            await delivery
        finally:
            delivery.cancel()
        logs, interval = target.connection.logs, target.connection.config.stream_interval
        async with aclosing(with_live(follower, logs.history, interval)) as updates:
            async for update in updates:
                if isinstance(update, Live):
                    self._progress.update(update)
                    continue
                self._progress.show(update, self._message.id)
                if await self._is_over(follower.state):
                    break
        answer = await follower.answer(self._message.id)
        if answer.state in ("unknown", "pending"):
            raise DawamError(f"session {target.session!r} closed without answering")
        return answer

    async def _is_over(self, state: State) -> bool:
        """A session that this command serves is followed until it has closed."""
        if self._closing or not state.has_seen(self._message.id):
            return False
        answer = state.answer(self._message.id)
        if answer.state == "pending" or state.stopping == "now" or state.closed:
            return False
        if not state.idle:
            # After a failure or a limit, calls may run on with no input that waits for them.
            return not (state.busy or state.queued or state.turn or state.forking or answer.state == "stopped")
        if self._serving.is_set():
            self._closing = True
            await self._send(inbox.StopWhenIdle())
        return not self._closing

    async def _stop(self) -> None:
        """A session that others serve is left open."""
        target = self._target
        self._progress.say("Stopping. Press Ctrl-C again to leave at once.")
        with suppress(TimeoutError, DawamError):
            async with asyncio.timeout(_STOP_SECONDS):
                if not (await sending.locate(target.connection, target.session)).is_open:
                    return
                sent = await self._send(inbox.Stop() if self._serving.is_set() else inbox.Interrupt())
                if not await is_served(target.connection, target.session, target.queue):
                    return
                async for batch in self._follower.batches():
                    self._progress.show(batch)
                    state = self._follower.state
                    if state.has_seen(sent) and not state.calls and not self._serving.is_set():
                        return

    async def _send(self, control: inbox.Control) -> str:
        target, message = self._target, sending.control(control)
        await sending.deliver(target.connection, target.session, message, target.queue)
        return message.id

    def _interrupt(self) -> None:
        if self._interrupted.is_set():
            self._progress.close()
            note(f"To resume: {resuming(self._target.session)}")
            os._exit(Code.INTERRUPTED)
        self._interrupted.set()


async def _detach(target: Target, follower: Follower, message: inbox.Input) -> Answer:
    """Stay until the settings are accepted, so that a missing key is not found the next morning."""
    connection, session, worker = target.connection, target.session, None
    with holding(local_file(connection.config, session, "attached"), shared=True):
        if not (target.hosting or await is_served(connection, session, target.queue)):
            if target.settings and (await sending.locate(connection, session)).is_open:
                raise UsageError(f"new settings need a worker on the queue {target.queue}. Nothing was sent")
            await target.client._deliver(session, message, target.settings)
            say_it_waits(session, target.queue)
            return PENDING
        taken = asyncio.create_task(_taken_up(target, follower, message))
        try:
            while not taken.done():
                if worker and worker.poll():
                    raise DawamError(f"the background worker ended. {background_log(connection, session)}")
                # A worker that serves the session now may be about to end.
                starting = worker and worker.returncode is None
                if target.hosting and not starting and not await is_served(connection, session, target.queue):
                    worker = start_background_worker(connection, session, target.queue)
                await asyncio.wait([taken], timeout=WATCH_INTERVAL)
        finally:
            taken.cancel()
    if (answer := taken.result()).state not in ("failed", "rejected"):
        note(f"It goes on in the background. To look in: {command('chat', '--session', session)}")
    return answer


async def _taken_up(target: Target, follower: Follower, message: inbox.Input) -> Answer:
    state = follower.state
    await target.client._deliver(target.session, message, target.settings)
    async with aclosing(follower.batches()) as batches:
        while not state.has_seen(message.id) or (state.busy and state.requested is not None):
            if await anext(batches, None) is None:
                break
    return await follower.answer(message.id)


def _settles(item: Item, message: inbox.Input) -> bool:
    return isinstance(item, Answered) and message.id in item.inputs


def _report(answer: Answer, target: Target, progress: Progress) -> int:
    if answer.state == "answered":
        progress.answer(answer.text)
        return Code.ANSWERED
    if answer.state == "rejected":
        raise UsageError(answer.text)
    note(f"dawam: {answer.text}\nTo go on: {resuming(target.session)}")
    return {"limit": Code.LIMIT, "stopped": Code.INTERRUPTED}.get(answer.state, Code.FAILED)
