"""Lets a busy worker's polls run dry before it stops.

Temporal's SDK stops by cancelling its polls. A task that the server is handing over at that moment is lost, and its
session waits out a timeout: 10 s for a workflow task, and the worker timeout for an activity. The chance grows with the
rate of tasks, and a worker of a hundred sessions would lose about one at each stop.

So the worker first makes no new polls on the queue that it shares, while it still serves those that are open. On a busy
queue, tasks soon use those up. It then takes its sessions off its sticky queue, so that their next tasks go to other
workers. Only then does it stop. The SDK asks for a slot before each poll, which is the only way to hold polls back.

A worker that is not busy leaves its sticky queue too. While it finishes its activities, Temporal would go on putting
tasks there, and each would wait 5 s for a poll.
"""

import asyncio
import math
import time
from contextlib import suppress

from cachetools import LRUCache
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

CACHED_SESSIONS = 600
"""How many workflows a worker caches, and so how many can be on its sticky queue."""
_BUSY_SESSIONS = 5
"""A worker that has lately served fewer sessions than this cancels its polls at once."""
_LATELY_SECONDS = 60
_DRY_SECONDS = 1.0
_LEAVE_SECONDS = 2.0
_TASK_SECONDS = 0.3
"""About how long a workflow task may go on after its step."""


async def leave_sticky_queue(temporal: Client, session: str) -> None:
    """Let any worker have the session's next workflow task, and not only the one that has it in its cache."""
    execution = WorkflowExecution(workflow_id=session)
    request = ResetStickyTaskQueueRequest(namespace=temporal.namespace, execution=execution)
    await temporal.workflow_service.reset_sticky_task_queue(request)


class Drain:
    def __init__(self, temporal: Client) -> None:
        self.has_begun = False
        self._temporal = temporal
        self._steps = LRUCache[str, float](CACHED_SESSIONS)
        """When each session last took a step here."""
        self._left_at = -math.inf
        """The sessions whose last step came before this are off the sticky queue."""
        self._leaving: asyncio.Task[None] | None = None

    def note_step(self, session: str) -> None:
        self._steps[session] = time.monotonic()

    async def begin(self) -> None:
        """Return once the polls can be cancelled."""
        lately = time.monotonic() - _LATELY_SECONDS
        if sum(step > lately for step in self._steps.values()) >= _BUSY_SESSIONS:
            self.has_begun = True
            await asyncio.sleep(_DRY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._leave()
        self._leaving = asyncio.create_task(self._leave())

    def end(self) -> None:
        if self._leaving:
            self._leaving.cancel()

    async def _leave(self) -> None:
        """A session is back on the sticky queue whenever a task of it ends here, so go on until none does."""
        while sessions := [session for session, step in self._steps.items() if step > self._left_at]:
            began = time.monotonic()
            requests = (leave_sticky_queue(self._temporal, session) for session in sessions)
            await asyncio.gather(*requests, asyncio.sleep(_TASK_SECONDS / 2), return_exceptions=True)
            self._left_at = began - _TASK_SECONDS


class Slots(CustomSlotSupplier):
    """A number of slots, or any number. Once the drain has begun, only a poll of the sticky queue gets one."""

    def __init__(self, drain: Drain, limit: int | None = None) -> None:
        self._drain = drain
        self._free = asyncio.Semaphore(limit) if limit else None
        self._loop = asyncio.get_running_loop()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        if self._drain.has_begun and not ctx.is_sticky:
            await asyncio.Event().wait()
        if self._free:
            await self._free.acquire()
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """The SDK asks this for an eager activity, from any thread."""
        return None if self._drain.has_begun or self._free else SlotPermit()

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        if self._free:
            with suppress(RuntimeError):  # The program has ended, and closed its loop.
                self._loop.call_soon_threadsafe(self._free.release)
