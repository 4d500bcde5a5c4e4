"""`max_requests`: limits a worker's requests to the model, and lets Temporal share them out by fairness key.

Temporal orders tasks by fairness key only while they lie in a queue's backlog. So a request that must wait has to wait
on the server, and not in a worker:

1. A worker with a limit schedules each Ask activity on a second queue, which has nothing else. Tool calls therefore
   neither wait behind requests nor count as requests. An eager activity would skip the backlog, so Ask is never one.
2. It polls that queue with as many slots as its limit. The SDK reserves a slot before each poll, so the worker fetches
   no task that it cannot start. A request that waits to be retried, as after a 429, is on the server, with no slot.
3. Ask can still come by the shared queue, from a worker that has no limit. It then waits here, in order of arrival.

Replay compares neither an activity's queue nor its priority, so nothing is recorded, and any deploy may add or remove
the limit. After a removal, requests may still lie on the second queue. So a worker with a limit leaves a marker in the
store, and a worker that finds the marker polls that queue too. Without a marker, Temporal sees nothing of all this.

Like a host's queue, the second queue has no version: see versioning.py.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from temporalio import activity, workflow
from temporalio.common import Priority
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from dawam.activities.heartbeat import handover, heartbeating
from dawam.activities.llm.attempt import earlier_counts
from dawam.session.errors import StoreUnavailableError, UsageError
from dawam.session.text import digest
from dawam.workflows.payloads import Activity

from .setup import Setup

_LOOK_SECONDS = 10


class Requests(Interceptor):
    def __init__(self, setup: Setup, limit: int | None) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"max_requests is a whole number from 1 up, not {limit!r}")
        self.limit = limit or setup.config.max_requests
        self.queue = f"{setup.queue}@requests"
        self._setup = setup
        self._marker = f"request-queues/{digest(setup.queue)}"
        # A local worker serves one session tree, and so has nothing to share out.
        self._shares_out = bool(self.limit) and not setup.kind.is_local
        self._free = asyncio.Semaphore(self.limit) if self.limit else None

    async def poll_if_used(self, poll: Callable[[], None]) -> None:
        """Call `poll` once requests may be on the second queue."""
        store = self._setup.connection.store
        if self._shares_out:
            poll()
        while True:
            with suppress(StoreUnavailableError, OSError):
                if self._shares_out:
                    await store.put(self._marker, self._setup.queue.encode())
                    return
                if await store.get(self._marker) is not None:
                    poll()
                    return
            await asyncio.sleep(_LOOK_SECONDS)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor] | None:
        queue = self.queue

        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
                if input.activity == Activity.ASK:
                    settings = workflow.instance().step_loop.state.configuration.settings
                    input.task_queue, input.disable_eager_execution = queue, True
                    input.priority = Priority(fairness_key=settings.fairness_key)
                return super().start_activity(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

        return Inbound if self._shares_out else None

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Limited(next, self._free) if self._free else next


class _Limited(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, free: asyncio.Semaphore) -> None:
        super().__init__(next)
        self._free = free

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if activity.info().activity_type != Activity.ASK:
            return await super().execute_activity(input)
        if self._free.locked():
            await self._wait()
        else:
            await self._free.acquire()
        try:
            return await super().execute_activity(input)
        finally:
            self._free.release()

    async def _wait(self) -> None:
        """Acquire the semaphore, or hand the request over if the worker stops first. Neither counts as an attempt."""
        counts = await earlier_counts()
        acquiring = asyncio.create_task(self._free.acquire())
        shutdown = asyncio.create_task(activity.wait_for_worker_shutdown())
        try:
            with heartbeating(details=lambda: counts) as beat:
                await asyncio.wait([acquiring, shutdown], return_when=asyncio.FIRST_COMPLETED)
                if activity.is_worker_shutdown():
                    beat()
                    raise handover()
        except BaseException:
            if not acquiring.cancel():
                self._free.release()
            raise
        finally:
            shutdown.cancel()
