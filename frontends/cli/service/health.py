"""`/healthz` and `/readyz`, for an orchestrator's probes.

An orchestrator restarts a process that is not healthy, and a restart mends no outage of Temporal. So health only shows
that the event loop answers. Readiness decides whether a process gets traffic and whether a rollout goes on, so it also
asks Temporal and the store. It ignores the live channel, since sessions go on without that.

Anyone may probe. So all probes share one check of each service, and a reply names only the part that is not ready. The
cause goes to the log.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from datetime import timedelta
from functools import partial
from http import HTTPStatus

import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from dawam.client.connection import Connection
from dawam.frontends.listening import listen, url_of
from dawam.session.errors import UsageError
from dawam.worker import Worker

logger = structlog.get_logger("dawam")

_FRESH_SECONDS = 2
"""How long the result of a check is given to later probes."""
_ANSWER_SECONDS = 2
"""A service that takes longer than this counts as down."""
_REQUEST_SECONDS = 5
_SETTING = "--health-address or DAWAM_HEALTH_ADDRESS"


class Health:
    """The state of one process. It is not ready until `started` is called, nor once `ending` is set."""

    def __init__(self) -> None:
        self._checks: list[_SharedCheck] = []
        self._worker: Worker | None = None
        self._ending: asyncio.Event | None = None

    def started(self, connection: Connection, worker: Worker | None, ending: asyncio.Event) -> None:
        self._worker, self._ending = worker, ending
        self._checks = [
            _SharedCheck("Temporal", partial(_ask_temporal, connection)),
            # No such key exists. That the store says so shows that it is up and accepts our credentials.
            _SharedCheck("the store", partial(connection.store.get, "readyz")),
        ]

    async def reply(self, method: str, path: str) -> tuple[HTTPStatus, str] | None:
        """The status and text for a probe, or None if the path is not a probe's."""
        if path not in ("/healthz", "/readyz"):
            return None
        if method not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, "use GET\n"
        if path == "/readyz" and (problem := await self._problem()):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {problem}\n"
        return HTTPStatus.OK, "ok\n"

    async def _problem(self) -> str | None:
        if self._ending is None:
            return "starting"
        if self._ending.is_set():
            return "stopping"
        if self._worker and not self._worker.is_ready:
            return "the worker does not poll"
        problems = await asyncio.gather(*(check.problem() for check in self._checks))
        return ", and ".join(filter(None, problems)) or None


class _SharedCheck:
    """Asks a service only when probed, and never while the last request is unanswered or its result is fresh."""

    def __init__(self, name: str, ask: Callable[[], Awaitable[object]]) -> None:
        self._name = name
        self._ask = ask
        self._asking: asyncio.Task[str | None] | None = None
        self._deadline = self._stale_at = 0.0
        self._was_up = True

    async def problem(self) -> str | None:
        if self._asking is None or (self._asking.done() and time.monotonic() >= self._stale_at):
            self._asking = asyncio.create_task(self._error())
            self._deadline = time.monotonic() + _ANSWER_SECONDS
        asking = self._asking
        await asyncio.wait([asking], timeout=max(0, self._deadline - time.monotonic()))
        error = asking.result() if asking.done() else f"no answer within {_ANSWER_SECONDS} s"
        if error and self._was_up:
            logger.warning(f"not ready: {self._name} does not answer", error=error)
        self._was_up = not error
        return f"{self._name} does not answer" if error else None

    async def _error(self) -> str | None:
        try:
            await self._ask()
        except Exception as error:
            return str(error) or type(error).__name__
        finally:
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        return None


async def _ask_temporal(connection: Connection) -> None:
    request = DescribeNamespaceRequest(namespace=connection.temporal.namespace)
    try:
        await connection.temporal.workflow_service.describe_namespace(
            request, retry=False, timeout=timedelta(seconds=_ANSWER_SECONDS)
        )
    except RPCError as error:
        # A rate limit is an answer too. Otherwise a busy hour would take every process out of service at once.
        if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
            raise


@asynccontextmanager
async def serving_probes(address: str | None, health: Health) -> AsyncIterator[str | None]:
    """Answer probes at `HOST:PORT`, if one is given, and yield the URL.

    This reads the request's first line itself, so that a worker needs no web server installed.
    """
    if not address:
        yield None
        return
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not parts or int(parts[3]) > 65535:
        raise UsageError(f"{_SETTING}: {address[:80]!r} is not HOST:PORT, such as 0.0.0.0:8401 or [::1]:8401")
    listening = listen(parts[1] or parts[2], int(parts[3]), f"Choose another {_SETTING}")
    answering: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # If asyncio made the task, Python 3.11 would log a traceback for each one that is cancelled at exit.
        answering.add(task := asyncio.create_task(_answer(health, reader, writer)))
        task.add_done_callback(answering.discard)

    with closing(await asyncio.start_server(accept, sock=listening)):
        yield url_of(listening)


async def _answer(health: Health, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        async with asyncio.timeout(_REQUEST_SECONDS):
            head = await reader.readuntil(b"\r\n\r\n")
        method, _, rest = head.decode("latin-1").partition(" ")
        path = rest.partition(" ")[0].partition("?")[0]
        status, text = await health.reply(method, path) or (HTTPStatus.NOT_FOUND, "use /healthz or /readyz\n")
        lines = [
            f"HTTP/1.1 {status.value} {status.phrase}",
            "Content-Type: text/plain",
            f"Content-Length: {len(text)}",
            "Cache-Control: no-store",
            "Connection: close",
            "",
            "" if method == "HEAD" else text,
        ]
        writer.write("\r\n".join(lines).encode())
