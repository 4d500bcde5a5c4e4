"""Keeps the embedded server up for as long as a process is connected to it.

Nobody operates that server, and it dies of a full disk among other things. So each connection looks every second
whether it lives, and now and then whether it still works. It restarts one that cannot, as soon as the disk has
room. Any number of processes may do so at once: see `embedded.restart`. Meanwhile the connection's requests wait.

A server that `dawam down` has stopped is left so, and requests then fail as they do with any other server.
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
from dawam.store.log.follower import OUTAGE

from . import server as embedded

_LOOK_SECONDS = 1.0
_PROBE_SECONDS = 10.0
_FAILED_PROBES = 3
"""How many in a row make a server stuck. They are counted and not timed, since this process may have been asleep."""
_START_BYTES = 8 * 2**20
"""A start that fails with less room than this is put down to the disk."""
_WRITE = UpdateNamespaceRequest(namespace="default", update_info=UpdateNamespaceInfo(data={"dawam": "embedded"}))
"""A write that changes nothing, since a server whose database is stuck may still answer a health check."""
_READ = DescribeWorkflowExecutionRequest(namespace="default", execution=WorkflowExecution(workflow_id="dawam-watchdog"))
"""After a failed write, the part that holds workflows can be down alone. It is up if it says that there is no such."""


async def start_with_room(folder: Path) -> embedded.Server:
    await wait_for_room(folder)
    while True:
        try:
            return await with_room(folder, lambda: asyncio.to_thread(embedded.start, folder))
        except DawamError:
            if has_room(folder, _START_BYTES):
                raise
            await wait_for_room(folder, _START_BYTES)


def watch_over(folder: Path, server: embedded.Server, client: ServiceClient) -> None:
    """This lasts as long as the client and the event loop do."""
    watchdog = _Watchdog(folder, server, client.workflow_service)
    client.workflow_service = watchdog  # type: ignore[assignment]
    _look_later(weakref.ref(watchdog))


def _look_later(reference: "weakref.ref[_Watchdog]") -> None:
    """By timers, since a connection is never closed, and so nobody would end a lasting task."""

    def look() -> None:
        if watchdog := reference():
            watchdog.looking = asyncio.create_task(watchdog.look())
            watchdog.looking.add_done_callback(again)

    def again(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            _look_later(reference)

    asyncio.get_running_loop().call_later(_LOOK_SECONDS, look)


class _Watchdog:
    """Takes the place of a client's workflow service, and passes each request on to it."""

    def __init__(self, folder: Path, server: embedded.Server, service: Any) -> None:
        self.looking: asyncio.Task[None] | None = None
        self._folder = folder
        self._server = server
        self._service = service
        self._probed_at = self._troubled_at = time.monotonic()
        self._failed_probes = 0
        self._told: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        send = getattr(self._service, name)

        async def send_until_answered(request: Any, retry: bool = False, **options: Any) -> Any:
            while True:
                began = time.monotonic()
                try:
                    return await send(request, retry=retry, **options)
                except RPCError as error:
                    may_repeat = retry and not options.get("timeout") and error.status in OUTAGE
                    if not (may_repeat and await self._was_away_since(began)):
                        raise
                await asyncio.sleep(_LOOK_SECONDS)

        return send_until_answered

    async def look(self) -> None:
        folder = self._folder
        if not embedded.is_wanted(folder):
            return
        if embedded.address(folder) != self._server.address:
            self._tell(f"The embedded Temporal server has moved to {embedded.address(folder)}. Restart this process.")
            return
        if not has_room(folder):
            await wait_for_room(folder)
            self._troubled_at = time.monotonic()
        server = embedded.running(folder)
        if server and server != self._server:
            self._server, self._failed_probes, self._troubled_at = server, 0, time.monotonic()
        if server and not await self._is_stuck():
            return
        try:
            await with_room(folder, lambda: asyncio.to_thread(embedded.restart, folder, stuck=server))
        except (DawamError, OSError) as error:
            await self._failed_to_restart(error)
        else:
            self._told.clear()

    async def _failed_to_restart(self, error: Exception) -> None:
        if not has_room(self._folder, _START_BYTES):
            await wait_for_room(self._folder, _START_BYTES)
            return
        self._tell("Cannot restart the embedded Temporal server for now: %s", error)
        await asyncio.sleep(_PROBE_SECONDS)

    async def _is_stuck(self) -> bool:
        if time.monotonic() - self._probed_at >= _PROBE_SECONDS:
            self._probed_at = time.monotonic()
            self._failed_probes = 0 if await self._works() else self._failed_probes + 1
        return self._failed_probes >= _FAILED_PROBES

    async def _works(self) -> bool:
        timeout = timedelta(seconds=_PROBE_SECONDS)
        try:
            await self._service.update_namespace(_WRITE, timeout=timeout)
            await self._service.describe_workflow_execution(_READ, timeout=timeout)
        except RPCError as error:
            if error.status in OUTAGE and error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                self._troubled_at = time.monotonic()
                return False
        return True

    async def _was_away_since(self, moment: float) -> bool:
        """Whether a request failed for want of a server that will come back."""
        if not embedded.is_wanted(self._folder) or embedded.address(self._folder) != self._server.address:
            return False
        return self._troubled_at > moment or not (has_room(self._folder) and await self._works())

    def _tell(self, text: str, *details: object) -> None:
        if text not in self._told:
            self._told.add(text)
            outages.warning(text, *details)
