"""Keeps workers of an older release away from a queue that this release serves, so that an upgrade can be rolling.

An older worker cannot read what a newer one writes, and enforces no new restriction. Temporal's worker deployments keep
it away: once a version is a deployment's current one, only workers that poll as that version get the queue's tasks.
Each queue has a deployment of its own, and the version is `WORKFLOW_VERSION`. Every workflow moves to the current
version with its next task. If no worker of that version is up, tasks wait, and use no attempt.

A namespace allows only 100 deployments, and they add to every history. So a queue gets one only when it needs one:

1. A worker looks at its queue before it first polls, and then now and then, since an old pod can start after a new one.
2. If an older worker polls there, or an older version is current, it polls as its own version and makes that current.
3. It never makes a lower version current. If a higher one is, this worker is the old one, and gets no tasks.
4. A local worker serves one session, so it must not take the queue from those that serve the rest. It changes nothing,
   and polls as the current version unless that is higher than its own.

A worker that has begun to poll in one way goes on doing so, since stopping would cancel the activities that it runs.

A host's own queue has no version, so an old host can finish its operations. There, and for the moment before an old
worker is seen, the guard is that it fails to decode new work. failed_runs.py mends the one case that gets past that.
"""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from temporalio.api.deployment.v1 import WorkerDeploymentVersion as VersionMessage
from temporalio.api.enums.v1 import RoutingConfigUpdateState, TaskQueueType
from temporalio.api.workflowservice.v1 import (
    DescribeWorkerDeploymentRequest,
    DescribeWorkerDeploymentVersionRequest,
    SetWorkerDeploymentCurrentVersionRequest,
)
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import WorkerDeploymentConfig

from dawam.activities.background import in_background
from dawam.client.presence import describe_queue, version_of
from dawam.session.errors import DawamError
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.session.text import digest

from .failed_runs import resume_failed_runs
from .setup import Setup

_LOOK_SECONDS = 5.0
_IDLE_LOOK_SECONDS = 55.0
"""How much longer a worker waits that has begun no work since it last looked."""
_PROMOTE_SECONDS = 20.0
_RESUME_SECONDS = 30.0
"""For how long after taking the queue we look for failed runs, since Temporal lists them late."""
_REFUSALS = (RPCStatusCode.UNIMPLEMENTED, RPCStatusCode.PERMISSION_DENIED)

logger = logging.getLogger("dawam")


def deployment_name(queue: str) -> str:
    """Temporal allows fewer characters in this name than in a queue's."""
    is_plain = re.fullmatch(r"[\w-]{1,40}", queue, re.ASCII)
    return f"dawam-{queue if is_plain else digest(queue)}"


class QueueVersioning:
    def __init__(
        self, setup: Setup, start: Callable[[WorkerDeploymentConfig | None], None], has_worked: asyncio.Event
    ) -> None:
        """`start` starts a Temporal worker on the shared queue. `has_worked` is set whenever an activity begins."""
        self._has_worked = has_worked
        self._setup = setup
        self._start = start
        self._service = setup.connection.temporal.workflow_service
        self._namespace = setup.connection.temporal.namespace
        self._name = deployment_name(setup.queue)
        self._polled_as: set[int | None] = set()
        self._warned: set[str] = set()
        self._resume_until = 0.0

    @asynccontextmanager
    async def polling(self) -> AsyncIterator[None]:
        """Begin to poll as the queue requires, and keep to that during the block."""
        await self._look()
        async with in_background(self._keep_looking()):
            yield

    async def _keep_looking(self) -> None:
        resumed: set[str] = set()
        while True:
            if time.monotonic() < self._resume_until:
                with suppress(RPCError, DawamError):
                    await resume_failed_runs(self._setup.connection, self._setup.queue, resumed)
            await asyncio.sleep(_LOOK_SECONDS)
            if time.monotonic() >= self._resume_until:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_LOOK_SECONDS):
                        await self._has_worked.wait()
            self._has_worked.clear()
            await self._look()

    async def _look(self) -> None:
        setup = self._setup
        try:
            # Workers of every role poll for activities.
            queue = await describe_queue(setup.connection, setup.queue, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY)
        except (RPCError, OSError):
            self._has_worked.set()  # Look again soon, since the way in which it polls may bring it no work.
            if not self._polled_as:
                self._poll_as(None)
            return
        oldest = queue.current or min((worker.version for worker in queue.workers), default=WORKFLOW_VERSION)
        if oldest < WORKFLOW_VERSION and not setup.kind.is_local:
            await self._take_queue()
            return
        self._poll_as(queue.current and min(queue.current, WORKFLOW_VERSION))
        if oldest > WORKFLOW_VERSION and queue.current:
            self._warn("a newer release has taken the queue %s, so this worker gets no new work. Upgrade it")

    async def _take_queue(self) -> None:
        cause, pause = "no answer", 0.05
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROMOTE_SECONDS):
                while True:
                    try:
                        if await self._promote():
                            logger.info("older workers get no more work from the queue %s", self._setup.queue)
                            self._resume_until = time.monotonic() + _RESUME_SECONDS
                            return
                    except RPCError as error:
                        cause = error.message
                        if error.status in _REFUSALS:
                            break
                    await asyncio.sleep(pause := pause * 1.3)
        self._poll_as(None)
        self._warn(
            "workers of an older release poll the queue %s, and can fail the sessions that this one has served. Stop "
            "them now. Temporal did not give this worker a deployment to keep them away (a namespace allows 100): %s",
            cause,
        )

    async def _promote(self) -> bool:
        """Take the next step to make our version current. Returns whether it, or a higher one, is in effect."""
        request = DescribeWorkerDeploymentRequest(namespace=self._namespace, deployment_name=self._name)
        try:
            deployment = await self._service.describe_worker_deployment(request)
        except RPCError as error:
            # The first poll creates the deployment. A server that has no deployments would fail the worker for it.
            if error.status == RPCStatusCode.NOT_FOUND:
                self._poll_as(WORKFLOW_VERSION)
            raise
        self._poll_as(WORKFLOW_VERSION)
        info = deployment.worker_deployment_info
        if (version_of(info.routing_config.current_deployment_version) or 0) >= WORKFLOW_VERSION:
            return info.routing_config_update_state != RoutingConfigUpdateState.ROUTING_CONFIG_UPDATE_STATE_IN_PROGRESS

        # Workflow tasks and activities must change over together, and each joins the version with its first poll.
        ours = VersionMessage(deployment_name=self._name, build_id=str(WORKFLOW_VERSION))
        joined = await self._service.describe_worker_deployment_version(
            DescribeWorkerDeploymentVersionRequest(namespace=self._namespace, deployment_version=ours)
        )
        if len(joined.worker_deployment_version_info.task_queue_infos) < (1 if self._setup.role == "operations" else 2):
            return False
        # The token makes this fail if another worker has set a version meanwhile, which may be a higher one.
        await self._service.set_worker_deployment_current_version(
            SetWorkerDeploymentCurrentVersionRequest(
                namespace=self._namespace,
                deployment_name=self._name,
                build_id=ours.build_id,
                conflict_token=deployment.conflict_token,
                identity="dawam",
            )
        )
        return False

    def _poll_as(self, version: int | None) -> None:
        if version in self._polled_as:
            return
        self._polled_as.add(version)
        named = WorkerDeploymentVersion(self._name, str(version))
        self._start(WorkerDeploymentConfig(named, True, VersioningBehavior.AUTO_UPGRADE) if version else None)

    def _warn(self, message: str, *details: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self._setup.queue, *details)
