"""Commands that serve one session themselves, when nothing else does."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from .. import sending
from ..client import Client
from ..connection import Connection, ServerError
from ..presence import holding, is_held, is_polled
from ..worker import Worker
from .hosting import Hosting, local_file
from .one_session import OneSession
from .text import command, note, resuming

WATCH_INTERVAL = 0.5


def session_worker(connection: Connection, hosting: Hosting, queue: str) -> Worker:
    if hosting.settings.get("tools") and hosting.folder not in sys.path:
        sys.path.append(hosting.folder)
    worker = Worker(Client(connection, queue), workspace=hosting.workspace)
    worker._filters.append(OneSession(hosting.session, paused=False))
    return worker


def caretaker(connection: Connection, session: str, queue: str) -> Worker:
    """A worker that takes controls and cancels calls, but starts nothing: it has not the session's keys or sandbox."""
    bare = connection.config.model_copy(update={"tools": (), "expose": None, "mcp_config": None, "sandbox": False})
    worker = Worker(Client(replace(connection, config=bare), queue), workspace="/")
    worker._filters.append(OneSession(session, paused=True))
    return worker


async def is_served(connection: Connection, session: str, queue: str) -> bool:
    return is_held(local_file(connection.config, session, "lock")) or await is_polled(connection, queue)


@asynccontextmanager
async def standing_in(
    connection: Connection, session: str, queue: str, make_worker: Callable[[], Worker]
) -> AsyncIterator[asyncio.Event]:
    """Serve the session from the moment that nothing else does. The event is set from then on."""
    serving, tried = asyncio.Event(), asyncio.Event()

    async def stand_by() -> None:
        while True:
            with suppress(ServerError):
                if not await is_polled(connection, queue):
                    with holding(local_file(connection.config, session, "lock")) as held:
                        if held:
                            async with make_worker():
                                serving.set()
                                tried.set()
                                await asyncio.Event().wait()
            tried.set()
            await asyncio.sleep(WATCH_INTERVAL)

    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(stand_by())
            await tried.wait()
            yield serving
            task.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


def start_background_worker(connection: Connection, session: str, queue: str) -> subprocess.Popen[bytes]:
    """It outlives this process and its terminal, and ends once it has closed the session."""
    with local_file(connection.config, session, "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "dawam", "serve", "--", session, queue],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def background_log(connection: Connection, session: str) -> str:
    """The last that the session's background worker wrote."""
    return local_file(connection.config, session, "log").read_text(errors="replace")[-500:].strip()


def say_it_waits(session: str, queue: str) -> None:
    worker = "" if queue == sending.own_queue(session) else f", or {command('worker', '--task-queue', queue)}"
    note(f"No worker serves this session, so the input waits. To resume: {resuming(session)}{worker}")
