"""Makes the Temporal workers that poll for a Dawam worker, and runs them together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio.worker import (
    FixedSizeSlotSupplier,
    Interceptor,
    UnsandboxedWorkflowRunner,
    WorkerDeploymentConfig,
    WorkerTuner,
)
from temporalio.worker import Worker as TemporalWorker

from dawam.session.errors import UsageError

from .draining import CACHED_SESSIONS, Drain, Slots
from .setup import Setup

# An activity holds its slot for as long as its command runs, and a turn must never have to wait for a slot.
_ACTIVITY_SLOTS = 100_000
_LOCAL_ACTIVITY_SLOTS = 100
# A workflow task's timeout starts when a worker takes it, so under load further tasks had better wait on the server.
_TASK_SLOTS = 16


def temporal_worker(
    setup: Setup,
    identity: str,
    interceptors: Sequence[Interceptor],
    queue: str,
    activities: Sequence[Callable[..., Any]],
    workflows: Sequence[type] = (),
    deployment: WorkerDeploymentConfig | None = None,
    drain: Drain | None = None,
    activity_slots: int | None = None,
) -> TemporalWorker:
    return TemporalWorker(
        setup.connection.temporal,
        task_queue=queue,
        identity=identity,
        # By default Temporal would compute the id by hashing every loaded module.
        build_id=None if deployment else "dawam",
        deployment_config=deployment,
        workflows=workflows,
        activities=activities,
        # Temporal's sandbox would import Dawam anew for each session. Tests run and replay the workflow in it.
        workflow_runner=UnsandboxedWorkflowRunner(),
        interceptors=interceptors,
        max_cached_workflows=CACHED_SESSIONS,
        tuner=_tuner(None if setup.kind.is_local else drain, activity_slots),
        # A workflow task that waits longer than this goes to any worker, which must then replay the whole history.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1 if setup.kind.is_local else 5),
        # Dawam spaces its own heartbeats, and the few that ask about a cancel must not be held back.
        max_heartbeat_throttle_interval=timedelta(seconds=0.05),
        graceful_shutdown_timeout=timedelta(seconds=setup.config.shutdown_timeout),
    )


def _tuner(drain: Drain | None, activity_slots: int | None) -> WorkerTuner:
    return WorkerTuner.create_composite(
        workflow_supplier=Slots(drain, _TASK_SLOTS) if drain else FixedSizeSlotSupplier(_TASK_SLOTS),
        activity_supplier=Slots(drain, activity_slots)
        if drain
        else FixedSizeSlotSupplier(activity_slots or _ACTIVITY_SLOTS),
        local_activity_supplier=FixedSizeSlotSupplier(_LOCAL_ACTIVITY_SLOTS),
        nexus_supplier=FixedSizeSlotSupplier(1),
    )


@asynccontextmanager
async def running() -> AsyncIterator[Callable[[TemporalWorker], None]]:
    """Yield a function that starts a worker. After the block, all are shut down at once.

    If one fails, the block ends with its error.
    """
    owner = asyncio.current_task()
    assert owner
    tasks: dict[asyncio.Task[None], TemporalWorker] = {}

    def interrupt(_: object) -> None:
        owner.cancel()

    def start(worker: TemporalWorker) -> None:
        task = asyncio.create_task(worker.run())
        task.add_done_callback(interrupt)
        tasks[task] = worker

    try:
        yield start
    finally:
        for task in tasks:
            task.remove_done_callback(interrupt)
        stopping = [asyncio.create_task(worker.shutdown()) for worker in tasks.values()]
        results = await asyncio.gather(*tasks, return_exceptions=True)
        for task in stopping:
            task.cancel()
        if failures := [result for result in results if isinstance(result, Exception)]:
            raise UsageError(f"the worker cannot go on: {failures[0]}") from failures[0]
