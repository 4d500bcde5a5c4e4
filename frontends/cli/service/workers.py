"""Workers as processes: `dawam worker`, and the background worker of one session."""

from pathlib import Path

import structlog

from dawam.activities.credentials import Credentials
from dawam.client.client import Client
from dawam.client.connection import connect, wait_for_room_in_home
from dawam.config import Config
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.telemetry.setup import telemetry
from dawam.local.actions.calls import require_a_person
from dawam.local.background import serve_until_idle
from dawam.local.hosting import Hosting
from dawam.session.errors import UnknownSessionError
from dawam.worker import Role, Worker
from dawam.workers.signals import stop_request as stop_request
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

from .health import Health, serving_probes

logger = structlog.get_logger("dawam")


async def serve_queue(task_queue: str | None, workspace: Path, role: Role, flags: Flags) -> None:
    if flags.rules():
        require_a_person("replace the rules of a queue's sessions")
    config, defaults = flags.config(), flags.worker_defaults()
    default_queue = f"{DEFAULT_TASK_QUEUE}-operations" if role == "operations" else DEFAULT_TASK_QUEUE
    queue = task_queue or default_queue
    health = Health()
    with telemetry(config, metrics=True) as interceptors:
        async with serving_probes(config.health_address, health) as url:
            await wait_for_room_in_home(config)
            connection = await connect(config, interceptors=interceptors)
            worker = Worker(Client(connection, queue), workspace=workspace, role=role, defaults=defaults)
            where = {"server": connection.address, "ui": connection.ui, "workspace": str(workspace.resolve())}
            withheld = [] if role == "sessions" else Credentials(config.pass_env, config.encryption_keys).withheld()
            with stop_request(is_command=True) as ending:
                async with worker:
                    health.started(connection, worker, ending)
                    logger.info("serving", queue=queue, role=role, **where, health=url, withheld_from_commands=withheld)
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
        with stop_request(is_command=True) as ending:
            await serve_until_idle(connection, hosting, queue, ending)
