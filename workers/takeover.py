"""Taking over at once from a worker of this machine that has died.

Temporal notices a death only when heartbeats stay away, which takes `worker_timeout`. But each worker holds a lock, and
writes in that file which sessions it has worked on. So any other worker here that finds such a file unlocked can fail
the dead one's activities, and they are tried again as they would be after the timeout. If anything goes wrong with
that, the timeout still comes.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from dawam.client.connection import Connection
from dawam.client.presence import lock_of
from dawam.session.text import digest
from dawam.store.locks import is_locked
from dawam.workflows.payloads import WORKER_DIED

_MOST_NOTED = 5000
_INTERVAL = 1.0


class ActivityTracker(Interceptor):
    """Writes down the session of each activity, local ones too, since those come before any that a task starts."""

    def __init__(self, connection: Connection, lock: Path) -> None:
        self._heading = _heading(connection)
        self._lock = lock
        self._noted: set[str] = set()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _NotedActivity(next, self._note)

    def _note(self, session: str) -> None:
        if session in self._noted:
            return
        if len(self._noted) == _MOST_NOTED:
            self._noted.clear()
        with suppress(OSError), self._lock.open("a" if self._noted else "w") as file:
            file.write(f"{'' if self._noted else self._heading} {session.encode().hex()}")
        self._noted.add(session)


class _NotedActivity(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, note: Callable[[str], None]) -> None:
        super().__init__(next)
        self._note = note

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        self._note(activity.info().workflow_id or "")
        return await super().execute_activity(input)


async def take_over_from_dead_workers(connection: Connection) -> None:
    """Runs until it is cancelled."""
    folder = connection.config.folder("workers")
    while True:
        with suppress(OSError, ValueError, RPCError):
            for lock in list(folder.iterdir()):
                # A new worker's file is empty until it holds the lock.
                if lock.stat().st_size and not is_locked(lock):
                    heading, *sessions = lock.read_text().split()
                    if heading == _heading(connection):
                        for session in reversed(sessions):
                            await _take_over(connection, bytes.fromhex(session).decode(), lock)
                        lock.unlink(missing_ok=True)
        await asyncio.sleep(_INTERVAL)


def _heading(connection: Connection) -> str:
    """Tells the notes for other servers and namespaces apart. One server's host may go by several names."""
    return digest(f"{connection.address.rpartition(':')[2]} {connection.temporal.namespace}")


async def _take_over(connection: Connection, session: str, lock: Path) -> None:
    latest = await connection.logs.history.describe(session)
    if latest is None or latest.close_time:
        return
    # Or its next task would first wait for the dead worker, which had the workflow in its cache.
    unstick = ResetStickyTaskQueueRequest(
        namespace=connection.temporal.namespace, execution=WorkflowExecution(workflow_id=session)
    )
    await connection.temporal.workflow_service.reset_sticky_task_queue(unstick)
    for pending in latest.raw_description.pending_activities:
        is_started = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        if is_started and lock_of(connection.config, pending.last_worker_identity) == lock:
            handle = connection.temporal.get_async_activity_handle(
                workflow_id=session, run_id=latest.run_id, activity_id=pending.activity_id
            )
            with suppress(RPCError):  # It may have timed out meanwhile.
                await handle.fail(ApplicationError("its worker died", type=WORKER_DIED))
