"""`dawam doctor`: check each part that a session needs, and say how to fix any that fails."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest

from dawam.activities.configure import NO_MODEL
from dawam.activities.credentials import Credentials
from dawam.activities.llm import prices
from dawam.activities.llm.providers import Providers
from dawam.activities.sandbox.factory import Sandboxes
from dawam.client.connection import home_of, live_backend, open_store
from dawam.client.presence import is_polled, lock_of
from dawam.config import Config, config_file
from dawam.embedded import server
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.text import ExitCode, command, out
from dawam.session.context.sizes import DEFAULT_CONTEXT_WINDOW
from dawam.session.errors import DawamError
from dawam.store.blobs.room import has_room
from dawam.store.live.channel import SHORTEST_LIFE, ChannelError, Read, Write
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

_SHORT_RETENTION_DAYS = 7


async def doctor(task_queue: str | None) -> int:
    async def settings() -> str:
        config = Config.load()
        _require_room(home_of(config))
        absent = "" if config_file().is_file() else " (absent)"
        return f"state in {config.folder()}; {config_file()}{absent}"

    async def worker() -> str:
        queue = task_queue or DEFAULT_TASK_QUEUE
        if await is_polled(await connect_quietly(), queue):
            return f"one serves the queue {queue}"
        advice = f"none serves the queue {queue}. Start one with: {command('worker', '--task-queue', queue)}"
        if task_queue:
            raise DawamError(advice)
        return f"`run` and `chat` bring their own\nFor other clients, {advice}"

    if not await _check("settings", settings):
        return ExitCode.FAILED
    has_server = await _check("server", _server)
    results = [
        has_server and await _check("worker", worker),  # Only the server knows of workers.
        await _check("store", _store),
        await _check("live", lambda: _live(task_queue or DEFAULT_TASK_QUEUE, has_server=has_server)),
        await _check("model", _model),
        await _check("sandbox", _sandbox),
        await _check("variables", _variables),
    ]
    return ExitCode.OK if all(results) else ExitCode.FAILED


async def _check(part: str, check: Callable[[], Awaitable[str]]) -> bool:
    try:
        passed, text = True, await check()
    except DawamError as error:
        passed, text = False, str(error)
    out(f"{'ok' if passed else 'FAIL':<6}{part:<10}{text}".replace("\n", "\n" + " " * 16))
    return passed


def _require_room(path: Path) -> None:
    """Other commands wait until a full disk has room. `doctor` reports it instead."""
    if not has_room(path.expanduser().absolute()):
        raise DawamError(f"the disk that holds {path} is full. Make room on it")


async def _server() -> str:
    connection = await connect_quietly()
    namespace = connection.temporal.namespace
    with connection.explaining():
        found = await connection.temporal.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=namespace)
        )
    days = found.config.workflow_execution_retention_ttl.ToSeconds() / 86400
    text = f"{connection.address}, namespace {namespace}" + (f", UI at {connection.ui}" if connection.ui else "")
    if connection.is_open_to_all:
        text += f"\n{server.warning(connection.config.folder('server'))}"
    if days < _SHORT_RETENTION_DAYS:
        text += f"\nRetention is {days:g} days: resume a terminated session within that time, or raise it"
    return text


async def _store() -> str:
    config = Config.load()
    store, keyring = open_store(config)
    where = config.store or config.folder("store")
    key, data = f"doctor/{secrets.token_hex(8)}", secrets.token_bytes(16)
    path = str(where).removeprefix("file://")
    is_on_disk = "://" not in path
    if is_on_disk:
        _require_room(Path(path))
    try:
        await store.put(key, data)
        returned = await store.get(key)
        await store.delete(key)
    except OSError as error:
        raise DawamError(f"cannot write to {where}: {error.strerror}. Check DAWAM_STORE") from None
    if returned != data:
        raise DawamError(f"{where} did not give back what was written. Check DAWAM_STORE")
    return f"{where} can be written and read{', encrypted' if keyring else ''}"


async def _live(queue: str, *, has_server: bool) -> str:
    backend = live_backend(Config.load())
    key, data = f"doctor.{secrets.token_hex(8)}", secrets.token_bytes(16)
    advice = f"Check {'DAWAM_HOME' if backend.is_local else 'DAWAM_LIVE'}"
    try:
        _, found = await asyncio.to_thread(backend.exchange, [Write(key, 0, data, SHORTEST_LIFE)], [Read(key, 0)])
        await asyncio.to_thread(backend.exchange, [Write(key, 0, b"", 0)], [])
    except ChannelError as error:
        raise DawamError(f"{error}. {advice}") from None
    if list(found) != [data]:
        raise DawamError(f"{backend.name} did not give back what was written. {advice}")
    if not backend.is_local:
        return f"{backend.name} answers. Every worker and watcher needs this same DAWAM_LIVE"
    if has_server and (worker := await _worker_elsewhere(queue)):
        return (
            f"{backend.name} serves this home alone, and the worker {worker} has another machine or home\n"
            "Its live text cannot be watched here. Set DAWAM_LIVE to the same Valkey or Redis there and here"
        )
    return f"{backend.name} serves this home alone. A fleet sets DAWAM_LIVE"


async def _worker_elsewhere(queue: str) -> str | None:
    """The identity of a worker of another home that has lately polled the queue."""
    connection = await connect_quietly()
    request = DescribeTaskQueueRequest(
        namespace=connection.temporal.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with connection.explaining():
        response = await connection.temporal.workflow_service.describe_task_queue(request, retry=True)
    return next((one.identity for one in response.pollers if not lock_of(connection.config, one.identity)), None)


async def _model() -> str:
    config = Config.load()
    if not config.model:
        raise DawamError(NO_MODEL)
    Providers().resolve(config.model)
    text = f"{config.model} has an address and any key that it needs. No request was sent"
    if not (config.context_window or prices.context_window(config.model)):
        text += f"\nIts context window is unknown, so {DEFAULT_CONTEXT_WINDOW:,} is assumed. Set DAWAM_CONTEXT_WINDOW"
    return text


async def _variables() -> str:
    config = Config.load()
    credentials = Credentials(config.pass_env, config.encryption_keys)
    withheld = f"withheld from commands: {', '.join(credentials.withheld()) or 'none'}"
    return "\n".join([withheld, *credentials.warnings()])


async def _sandbox() -> str:
    config = Config.load()
    sandboxes = Sandboxes(config, Path.cwd())
    if config.sandbox is False:
        return "off by your settings, so commands run with your rights"
    if problem := sandboxes.problem(sandboxes.paths.root):
        if config.sandbox:
            raise DawamError(f"unavailable here: {problem}")
        return f"unavailable here, so `chat` asks before each command, and an unattended `run` stops\nCause: {problem}"
    way_out = "No command may leave it" if config.sandbox else "A command leaves it only if you agree"
    text = f"on, and it works. {way_out}"
    if not sandboxes.support.shares_loopback:
        text += "\nOnly bubblewrap may make namespaces here, so one command cannot reach another's server"
    return text
