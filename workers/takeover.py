"""Takes over at once from a worker of this machine that has died.

Temporal notices a dead worker only when its heartbeats have been missing for `worker_timeout`. On one machine we can
know sooner, because each worker holds a lock file (client/presence.py), and the kernel frees the lock when it dies:

1. Each worker writes in its lock file which sessions it has run activities for.
2. A worker that stops in good order deletes the file. So a file that has text and is not locked was left by a dead one.
3. Every worker looks for such files once a second. It fails the activities that the dead worker had started, and
   Temporal retries them just as it would have after the timeout.

This only saves time. If any step fails, the timeout still comes, so errors here are ignored.

A file's first word stands for the server and namespace. Each further word is a session's id, in hexadecimal.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from dawam.client.connection import Connection
from dawam.client.presence import lock_of
from dawam.session.text import digest
from dawam.store.locks import is_locked
from dawam.workflows.payloads import WORKER_DIED

from .draining import leave_sticky_queue

_MAX_TRACKED_SESSIONS = 5000
_SCAN_SECONDS = 1.0


class ActivityTracker(Interceptor):
    """Writes the session of each activity in the worker's lock file.

    Local activities count too. They run first in a workflow task, so the session is on file before any other starts.
    """

    def __init__(self, connection: Connection, lock: Path, on_step: Callable[[str], None]) -> None:
        self._on_step = on_step
        self._server_key = _server_key(connection)
        self._lock = lock
        self._tracked: set[str] = set()
        self.has_worked = asyncio.Event()
        """Is set whenever an activity begins."""

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _TrackedActivity(next, self._track)

    def _track(self, session: str) -> None:
        self.has_worked.set()
        if activity.info().is_local:
            self._on_step(session)
        if session in self._tracked:
            return
        if len(self._tracked) == _MAX_TRACKED_SESSIONS:
            self._tracked.clear()
        with suppress(OSError):
            if not self._tracked:
                self._lock.write_text(self._server_key)
            with self._lock.open("a") as file:
                file.write(f" {session.encode().hex()}")
        self._tracked.add(session)


class _TrackedActivity(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, track: Callable[[str], None]) -> None:
        super().__init__(next)
        self._track = track

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        self._track(activity.info().workflow_id or "")
        return await super().execute_activity(input)


async def take_over_from_dead_workers(connection: Connection) -> None:
    """Look for the lock files of dead workers, until cancelled."""
    folder = connection.config.folder("workers")
    while True:
        with suppress(OSError, ValueError, RPCError):
            for lock in list(folder.iterdir()):
                # A new worker's file is unlocked for a moment, but it is still empty then.
                if lock.stat().st_size and not is_locked(lock):
                    server_key, *sessions = lock.read_text().split()
                    if server_key == _server_key(connection):
                        for session in reversed(sessions):
                            await _take_over(connection, bytes.fromhex(session).decode(), lock)
                        lock.unlink(missing_ok=True)
        await asyncio.sleep(_SCAN_SECONDS)


def _server_key(connection: Connection) -> str:
    """Stands for the server's port and the namespace. The host name is left out, since a server may have several."""
    return digest(f"{connection.address.rpartition(':')[2]} {connection.temporal.namespace}")


async def _take_over(connection: Connection, session: str, lock: Path) -> None:
    latest = await connection.logs.history.describe(session)
    if latest is None or latest.close_time:
        return
    # Otherwise the next workflow task would first wait for the dead worker, which had the workflow in its cache.
    await leave_sticky_queue(connection.temporal, session)
    for pending in latest.raw_description.pending_activities:
        is_started = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        if is_started and lock_of(connection.config, pending.last_worker_identity) == lock:
            handle = connection.temporal.get_async_activity_handle(
                workflow_id=session, run_id=latest.run_id, activity_id=pending.activity_id
            )
            with suppress(RPCError):  # It may have timed out meanwhile.
                await handle.fail(ApplicationError("its worker died", type=WORKER_DIED))
