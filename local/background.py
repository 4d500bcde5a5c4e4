"""Serving a session in a background process, which outlives the front end that started it.

The background worker keeps its session open while any front end is attached. After that it closes the session once the
session is idle, and exits. An attached front end holds a shared file lock, so one that is killed stops counting at
once.
"""

import asyncio
import logging
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

from temporalio.service import RPCError

from dawam.client import building, sending
from dawam.client.client import Client
from dawam.client.connection import Connection, ServerError, home_of
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.store.blobs.room import has_room, wait_for_room
from dawam.store.locks import is_locked
from dawam.workflows.payloads import EVENT

from .checkpoints.checkpointer import Checkpointer
from .checkpoints.interceptor import SnapshotInterceptor
from .hosting import Hosting, local_file
from .serving import POLL_SECONDS, serving_locally
from .target import Target
from .workers import SessionWorker

_EVENT_SECONDS = 10

logger = logging.getLogger("dawam")


class BackgroundWorkerError(DawamError):
    """The background worker failed, or was killed."""

    def __init__(self, log: str, *, killed: bool) -> None:
        super().__init__(f"the background worker ended. {log}")
        self.log = log
        self.killed = killed


@asynccontextmanager
async def serving_with_checkpoints(
    connection: Connection, hosting: Hosting, queue: str
) -> AsyncIterator[asyncio.Event]:
    """Serve the session in this process whenever nothing else does. The event is set once this process serves it."""
    checkpointer = Checkpointer(connection, hosting.session, hosting)
    make_worker = partial(SessionWorker, connection, hosting, queue, SnapshotInterceptor(checkpointer))
    async with (
        checkpointer.closing_checkpoints(),
        serving_locally(connection, hosting.session, queue, make_worker) as serving,
    ):
        yield serving
        if serving.is_set() and (hosting.settings.get("hooks") or connection.config.hooks):
            await _until_events_are_delivered(connection, hosting.session)


async def _until_events_are_delivered(connection: Connection, session: str) -> None:
    """An event for the hook `on_event` has a workflow that outlives its session, and only this worker may serve it."""
    temporal = connection.temporal
    try:
        async with asyncio.timeout(_EVENT_SECONDS):
            async for event in temporal.get_workflow_handle(session).fetch_history_events():
                child = event.start_child_workflow_execution_initiated_event_attributes
                if child.workflow_type.name == EVENT:
                    await _until_closed(connection, child.workflow_id)
    except TimeoutError:
        logger.warning("the hook on_event has not taken every event. It gets the rest when the session is next served")
    except RPCError as error:
        logger.warning("cannot tell whether the hook on_event has taken every event: %s", error)


async def _until_closed(connection: Connection, workflow_id: str) -> None:
    while not ((run := await connection.logs.history.describe(workflow_id)) and run.close_time):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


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
                    await asyncio.sleep(POLL_SECONDS)
                if code and has_room(home):
                    raise BackgroundWorkerError(log.read_text(errors="replace")[-500:].strip(), killed=code < 0)
        await asyncio.sleep(POLL_SECONDS)


async def serve_until_idle(connection: Connection, hosting: Hosting, queue: str, ending: asyncio.Event) -> None:
    """The background worker's main loop. Returns early if another worker serves the session, or `ending` is set."""
    session = hosting.session
    has_asked_to_close = False
    async with serving_with_checkpoints(connection, hosting, queue) as serving:
        if not serving.is_set():
            # Another process may have held the lock only for a moment, to see whether it was free.
            await asyncio.sleep(POLL_SECONDS * 2)
        while serving.is_set() and not ending.is_set():
            try:
                if is_locked(local_file(connection.config, session, "attached")):
                    has_asked_to_close = False
                elif not (found := await sending.locate(connection, session)).is_open or found.queue != queue:
                    break
                elif not has_asked_to_close or (await Client(connection).status(session)).state == "idle":
                    await sending.deliver(connection, session, building.control(inbox.StopWhenIdle()), queue)
                    has_asked_to_close = True
            except ServerError as error:
                logger.warning("waiting for the server: %s", error)
            await asyncio.sleep(POLL_SECONDS)


def _start(target: Target) -> subprocess.Popen[bytes]:
    """Run the hidden command `background-worker`, which sets up logs and signals and calls `serve_until_idle`."""
    with local_file(target.connection.config, target.session, "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "dawam", "background-worker", "--", target.session, target.queue],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
