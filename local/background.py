"""Serving a session in a process of its own, which outlives the one that started it.

The background worker keeps its session open while any front end is attached. After that it closes the session once
that is idle, and ends. To be attached is to hold a shared lock, so a front end that is killed is no longer attached.
"""

import asyncio
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import NoReturn

from dawam.client import sending
from dawam.client.client import Client
from dawam.client.connection import Connection, ServerError, home_of
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.state import Answer
from dawam.store.blobs.room import has_room, wait_for_room
from dawam.store.locks import is_locked, locked
from dawam.store.log.follower import Follower

from .checkpoints.recording import Recorder
from .checkpoints.taking import Snapshots
from .hosting import Hosting, local_file
from .serving import WATCH_INTERVAL, standing_in
from .target import Target
from .workers import SessionWorker

logger = logging.getLogger("dawam")


class BackgroundWorkerError(DawamError):
    """The background worker failed, or was killed."""

    def __init__(self, log: str, *, killed: bool) -> None:
        super().__init__(f"the background worker ended. {log}")
        self.log = log
        self.killed = killed


@contextmanager
def attached(target: Target) -> Iterator[None]:
    """Keep any background worker from closing the session."""
    with locked(local_file(target.connection.config, target.session, "attached"), shared=True):
        yield


async def forget_if_unused(target: Target) -> bool:
    """Drop the hosting record of a session that never began, and say whether that was the case."""
    if (await sending.locate(target.connection, target.session)).exists:
        return False
    local_file(target.connection.config, target.session, "json").unlink(missing_ok=True)
    return True


async def keep_served(target: Target) -> NoReturn:
    """Start a background worker whenever nothing serves the session, if the target allows that.

    This runs until it is cancelled, which leaves the worker running, or until it raises BackgroundWorkerError.
    """
    log = local_file(target.connection.config, target.session, "log")
    home = home_of(target.connection.config)
    while True:
        with suppress(ServerError):
            if target.hosting and not await target.is_served():
                await wait_for_room(home)
                worker = _start(target)
                while (code := worker.poll()) is None:  # noqa: ASYNC110
                    await asyncio.sleep(WATCH_INTERVAL)
                if code and has_room(home):
                    raise BackgroundWorkerError(log.read_text(errors="replace")[-500:].strip(), killed=code < 0)
        await asyncio.sleep(WATCH_INTERVAL)


async def detach(
    target: Target, follower: Follower, message: inbox.ExternalInput | inbox.ControlInput
) -> Answer | None:
    """Send an input, and stay until its settings are accepted, so that a missing key is not found the next morning.

    Returns the input's answer so far, or None if the input waits on a queue that has no worker.
    """
    with attached(target):
        await target.send_first(message)
        if not (target.hosting or await target.is_served()):
            return None
        tasks = [asyncio.create_task(_taken_up(follower, message.id)), asyncio.create_task(keep_served(target))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()


async def serve_until_idle(connection: Connection, hosting: Hosting, queue: str, ending: asyncio.Event) -> None:
    """The background worker's own work. It returns early if another worker serves the session, or `ending` is set."""
    session, has_asked_to_close = hosting.session, False
    snapshots = Snapshots(connection, session, hosting)
    make_worker = partial(SessionWorker, connection, hosting, queue, Recorder(snapshots))
    async with snapshots.watching(), standing_in(connection, session, queue, make_worker) as serving:
        if not serving.is_set():
            # Another process may have held the lock only for a moment, to see whether it was free.
            await asyncio.sleep(WATCH_INTERVAL * 2)
        while serving.is_set() and not ending.is_set():
            try:
                if is_locked(local_file(connection.config, session, "attached")):
                    has_asked_to_close = False
                elif not (found := await sending.locate(connection, session)).is_open or found.queue != queue:
                    break
                elif not has_asked_to_close or (await Client(connection).status(session)).state == "idle":
                    await sending.deliver(connection, session, sending.control(inbox.StopWhenIdle()), queue)
                    has_asked_to_close = True
            except ServerError as error:
                logger.warning("waiting for the server: %s", error)
            await asyncio.sleep(WATCH_INTERVAL)


def _start(target: Target) -> subprocess.Popen[bytes]:
    """The hidden command sets up the process's logs and signals, and calls `serve_until_idle`."""
    with local_file(target.connection.config, target.session, "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "dawam", "background-worker", "--", target.session, target.queue],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


async def _taken_up(follower: Follower, input_id: str) -> Answer:
    await follower.checked(input_id)
    state = follower.state
    # The input that opens a session joins it before the settings are resolved.
    async with aclosing(follower.batches()) as batches:
        while state.busy and state.settings.requested is not None:
            if await anext(batches, None) is None:
                break
    return await follower.answer(input_id)
