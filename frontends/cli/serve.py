"""`dawam serve`: the HTTP front end, and a worker beside it."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import structlog

from dawam.client.client import Client
from dawam.client.connection import connect, home_of
from dawam.config import flag
from dawam.frontends.web import require_extra
from dawam.session.errors import UsageError
from dawam.store.blobs.room import wait_for_room
from dawam.worker import Worker
from dawam.workers.kind import WorkerKind

from .deciding import require_a_person
from .flags import Flags
from .service import until_signal
from .starting import announced_default_model
from .telemetry.setup import telemetry
from .text import note, out

logger = structlog.get_logger("dawam")


class _Worker(Worker):
    _kind = WorkerKind(without_sandbox="ask")


async def serve(
    host: str, port: int, names: Sequence[str], task_queue: str | None, workspace: Path | None, flags: Flags
) -> None:
    require_extra()
    require_a_person("serve the page, from which calls are approved")
    from dawam.frontends.web.serving import Listener

    if task_queue == "":
        raise UsageError("--task-queue is empty")
    if task_queue and (idle := [*flags.given, *(["workspace"] if workspace else [])]):
        raise UsageError(f"with --task-queue no worker runs here, so give {flag(idle[0])} to that queue's workers")
    config, defaults = flags.config(), flags.worker_defaults()
    await wait_for_room(home_of(config))
    listener = Listener(config, host, port, names)
    if not (task_queue or config.model):
        try:
            config = config.changed(model=announced_default_model())
        except UsageError as error:
            note(f"Sessions must name their own model, since {error}")
    with listener.socket, telemetry(config, metrics=True) as interceptors:
        client = Client(await connect(config, interceptors=interceptors), task_queue)
        ending = until_signal()
        async with AsyncExitStack() as stack:
            if not task_queue:
                await stack.enter_async_context(_Worker(client, workspace=workspace or ".", defaults=defaults))
            if not listener.is_loopback:
                logger.warning("other machines can connect, and the token crosses in the clear. Put TLS in front")
            out(listener.link)
            await listener.serve(client, ending)
