"""Workers as processes: `dawam worker`, and the background worker of one session."""

import asyncio
import signal
from pathlib import Path
from typing import Any

import structlog

from .. import sending
from ..client import Client
from ..config import Config
from ..connection import ServerError, connect
from ..presence import is_held
from ..session import inbox
from ..session.errors import UnknownSessionError
from ..session.settings import Settings
from ..worker import Role, Worker
from ..workflows.payloads import DEFAULT_TASK_QUEUE
from .hosting import Hosting, local_file
from .serving import WATCH_INTERVAL, session_worker, standing_in
from .telemetry import telemetry

logger = structlog.get_logger("dawam")


async def serve_queue(
    task_queue: str | None, workspace: Path, role: Role, operations_queue: str | None, **settings: Any
) -> None:
    config = Config.load(**settings)
    queue = task_queue or (f"{DEFAULT_TASK_QUEUE}-operations" if role == "operations" else DEFAULT_TASK_QUEUE)
    with telemetry(config, metrics=True) as interceptors:
        connection = await connect(config, interceptors=interceptors)
        defaults = sending.checked(Settings, operations_queue=operations_queue)
        worker = Worker(Client(connection, queue), workspace=workspace, role=role, defaults=defaults)
        ending = _ending()
        async with worker:
            where = {"server": connection.address, "ui": connection.ui, "workspace": str(workspace.resolve())}
            logger.info("serving", queue=queue, role=role, **where)
            if role != "operations" and not config.model:
                logger.warning("no default model: sessions must name theirs. Set DAWAM_MODEL or pass --model")
            await ending.wait()
            logger.info("handing over")
        logger.info("stopped")


async def serve_session(session: str, queue: str) -> None:
    """Serve while a terminal is attached, and then until the session is idle."""
    if not (hosting := Hosting.load(Config.load(), session)):
        raise UnknownSessionError(session)
    config = Config.load(**hosting.settings)
    with telemetry(config, metrics=False) as interceptors:
        connection = await connect(config, interceptors=interceptors)
        ending, asked = _ending(), False
        async with standing_in(
            connection, session, queue, lambda: session_worker(connection, hosting, queue)
        ) as serving:
            await asyncio.sleep(0 if serving.is_set() else WATCH_INTERVAL * 2)
            while serving.is_set() and not ending.is_set():
                try:
                    if is_held(local_file(config, session, "attached")):
                        asked = False
                    elif not (found := await sending.locate(connection, session)).is_open or found.queue != queue:
                        break
                    elif not asked or (await Client(connection).status(session)).state == "idle":
                        await sending.deliver(connection, session, sending.control(inbox.StopWhenIdle()), queue)
                        asked = True
                except ServerError as error:
                    logger.warning("waiting for the server", error=str(error))
                await asyncio.sleep(WATCH_INTERVAL)


def _ending() -> asyncio.Event:
    """Set by the first SIGTERM or Ctrl-C. The second ends the process at once."""
    ending, loop = asyncio.Event(), asyncio.get_running_loop()

    def end() -> None:
        ending.set()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, end)
    return ending
