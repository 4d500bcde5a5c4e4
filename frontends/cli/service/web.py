"""`dawam serve`: the HTTP front end, and a worker beside it."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import structlog

from dawam.client.client import Client
from dawam.client.connection import connect, keyring_of, wait_for_room_in_home
from dawam.config import flag
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.starting import announced_default_model
from dawam.frontends.cli.telemetry.setup import telemetry
from dawam.frontends.cli.text import note, out
from dawam.frontends.web import require_extra
from dawam.local.actions.calls import require_a_person
from dawam.session.errors import UsageError
from dawam.store.blobs.remote_codec import RemoteCodec
from dawam.worker import Worker
from dawam.workers.kind import WorkerKind
from dawam.workers.signals import stop_request

from .health import Health

logger = structlog.get_logger("dawam")


class _Worker(Worker):
    """Where no sandbox is available, it asks about each command, since a user is at the page to answer."""

    _kind = WorkerKind(without_sandbox="ask")


async def serve(
    host: str,
    port: int,
    names: Sequence[str],
    task_queue: str | None,
    workspace: Path | None,
    flags: Flags,
    *,
    codec: bool,
) -> None:
    require_extra()
    require_a_person("serve the page, from which calls are approved")
    from dawam.frontends.web.serving import Listener

    if task_queue == "":
        raise UsageError("--task-queue is empty")
    worker_flags = list(flags.given)
    if workspace:
        worker_flags.append("workspace")
    if task_queue and worker_flags:
        name = flag(worker_flags[0])
        raise UsageError(f"with --task-queue no worker runs here, so give {name} to that queue's workers")
    config, defaults = flags.config(), flags.worker_defaults()
    await wait_for_room_in_home(config)
    listener = Listener(config, host, port, names, codec=codec)
    if not (task_queue or config.model):
        try:
            config = config.changed(model=announced_default_model())
        except UsageError as error:
            note(f"Sessions must name their own model, since {error}")
    with listener.socket, telemetry(config, metrics=True) as interceptors:
        connection = await connect(config, interceptors=interceptors)
        client = Client(connection, task_queue)
        if codec:
            remote = RemoteCodec(connection.store, keyring_of(config))
            listener.add_codec(remote, connection.temporal.namespace, connection.ui)
            if not connection.ui:
                logger.warning("no browser may call the codec server. Set DAWAM_UI_URL to the Temporal UI's address")
        if not listener.is_loopback:
            logger.warning("other machines can connect, and the token is sent unencrypted. Put TLS in front")
        worker = None if task_queue else _Worker(client, workspace=workspace or ".", defaults=defaults)
        health, drained = Health(), asyncio.Event()
        with stop_request(is_command=True) as ending:
            # HTTP outlasts the worker, so that watchers see its last turns end, and probes see that it is stopping.
            http = asyncio.create_task(listener.serve(client, drained, health.reply))
            http.add_done_callback(lambda _: ending.set())
            try:
                async with worker or nullcontext():
                    health.started(connection, worker, ending)
                    out(f"{listener.link}\nCodec server: {listener.codec_endpoint}" if codec else listener.link)
                    await ending.wait()
            finally:
                drained.set()
                await http
