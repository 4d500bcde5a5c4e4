"""Keeps the embedded server up for as long as any process is connected to it.

The server has no operator, and it can die, for example of a full disk. So each connection has a watchdog, which checks
every second that the server is alive, and every ten seconds that it still serves requests. If not, the watchdog
restarts it as soon as the disk has room. Any number of processes may try that at once: see `restart` in server.py.

The watchdog also stands between the client and its workflow service, so that a request waits out the restart instead of
failing. A server that `dawam down` has stopped is not restarted, and requests then fail as with any other server.
"""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.namespace.v1 import UpdateNamespaceInfo
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest, UpdateNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from dawam.session.errors import DawamError
from dawam.store.blobs.room import has_room, outages, wait_for_room, with_room
from dawam.store.log.outages import OUTAGE

from .server import Server, address, is_wanted, restart, running, start

_CHECK_SECONDS = 1.0
_PROBE_SECONDS = 10.0
_FAILED_PROBES = 3
"""A server is stuck after this many in a row. They are counted and not timed, since this process may have slept."""
_START_BYTES = 8 * 2**20
"""If a start fails with less room than this, the full disk is assumed to be the cause."""
_WRITE = UpdateNamespaceRequest(namespace="default", update_info=UpdateNamespaceInfo(data={"dawam": "embedded"}))
"""A write that changes nothing, since a server whose database is stuck may still answer a health check."""
_READ = DescribeWorkflowExecutionRequest(namespace="default", execution=WorkflowExecution(workflow_id="dawam-watchdog"))
"""After a failed write, only the service that holds workflows may be down. It is up if it answers "not found"."""


async def start_with_room(folder: Path) -> Server:
    """Start the server. If the disk is full, wait for room."""
    await wait_for_room(folder)
    while True:
        try:
            return await with_room(folder, lambda: asyncio.to_thread(start, folder))
        except DawamError:
            if has_room(folder, _START_BYTES):
                raise
            await wait_for_room(folder, _START_BYTES)


def start_watchdog(folder: Path, server: Server, client: ServiceClient) -> None:
    """Give the client a watchdog, which lasts as long as the client and the event loop do."""
    watchdog = _Watchdog(folder, server, client.workflow_service)
    client.workflow_service = watchdog  # type: ignore[assignment]
    _check_later(weakref.ref(watchdog))


def _check_later(reference: "weakref.ref[_Watchdog]") -> None:
    """Use a chain of timers. A connection is never closed, so nothing would ever cancel a task that loops."""

    def check() -> None:
        if watchdog := reference():
            watchdog.checking = asyncio.create_task(watchdog.check())
            watchdog.checking.add_done_callback(again)

    def again(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            _check_later(reference)

    asyncio.get_running_loop().call_later(_CHECK_SECONDS, check)


class _Watchdog:
    """Replaces a client's workflow service. It passes each request on, and repeats one that an outage has failed."""

    def __init__(self, folder: Path, server: Server, service: Any) -> None:
        self.checking: asyncio.Task[None] | None = None
        self._folder = folder
        self._server = server
        self._service = service
        self._probed_at = self._last_outage = time.monotonic()
        self._failed_probes = 0
        self._warned: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        send = getattr(self._service, name)

        async def send_until_answered(request: Any, retry: bool = False, **options: Any) -> Any:
            while True:
                began = time.monotonic()
                try:
                    return await send(request, retry=retry, **options)
                except RPCError as error:
                    may_repeat = retry and not options.get("timeout") and error.status in OUTAGE
                    if not (may_repeat and await self._had_outage_since(began)):
                        raise
                await asyncio.sleep(_CHECK_SECONDS)

        return send_until_answered

    async def check(self) -> None:
        folder = self._folder
        if not is_wanted(folder):
            return
        if address(folder) != self._server.address:
            self._warn_once(f"The embedded Temporal server has moved to {address(folder)}. Restart this process.")
            return
        if not has_room(folder):
            await wait_for_room(folder)
            self._last_outage = time.monotonic()
        server = running(folder)
        if server and server != self._server:
            self._server, self._failed_probes, self._last_outage = server, 0, time.monotonic()
        if server and not await self._is_stuck():
            return
        try:
            await with_room(folder, lambda: asyncio.to_thread(restart, folder, stuck=server))
        except (DawamError, OSError) as error:
            await self._failed_to_restart(error)
        else:
            self._warned.clear()

    async def _failed_to_restart(self, error: Exception) -> None:
        if not has_room(self._folder, _START_BYTES):
            await wait_for_room(self._folder, _START_BYTES)
            return
        self._warn_once("Cannot restart the embedded Temporal server for now: %s", error)
        await asyncio.sleep(_PROBE_SECONDS)

    async def _is_stuck(self) -> bool:
        if time.monotonic() - self._probed_at >= _PROBE_SECONDS:
            self._probed_at = time.monotonic()
            self._failed_probes = 0 if await self._serves_requests() else self._failed_probes + 1
        return self._failed_probes >= _FAILED_PROBES

    async def _serves_requests(self) -> bool:
        timeout = timedelta(seconds=_PROBE_SECONDS)
        try:
            await self._service.update_namespace(_WRITE, timeout=timeout)
            await self._service.describe_workflow_execution(_READ, timeout=timeout)
        except RPCError as error:
            if error.status in OUTAGE and error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                self._last_outage = time.monotonic()
                return False
        return True

    async def _had_outage_since(self, moment: float) -> bool:
        """Whether the server has been down since that moment, and is expected to come back at the same address."""
        if not is_wanted(self._folder) or address(self._folder) != self._server.address:
            return False
        return self._last_outage > moment or not (has_room(self._folder) and await self._serves_requests())

    def _warn_once(self, text: str, *details: object) -> None:
        if text not in self._warned:
            self._warned.add(text)
            outages.warning(text, *details)
