"""Finding out which live workers poll a task queue.

Temporal goes on listing a poller for minutes after its process has died. So each worker holds a lock file, and names
that file, its host and its version in the identity under which it polls. For a worker on this machine, the lock then
shows whether it is alive. A worker on another machine counts as alive if it has polled recently.

The code that writes an identity and the code that reads it are both here, so that they agree.
"""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from temporalio.api.deployment.v1 import WorkerDeploymentVersion
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from dawam.config import Config
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.store.blobs.disk import write_atomically
from dawam.store.locks import is_locked, locked
from dawam.workflows.payloads import OWN_QUEUE

from .connection import Connection

_LONG_POLL_SECONDS = 70
_HOST_DIGITS = 6
"""Ten history events of every turn repeat the identity, so it includes only the start of the host's id."""
_IDENTITY = re.compile(
    r"(?P<pid_only>^\d+)?( v(?P<version>\d+))? ?\((?P<host>\w+)/(?P<lock>\w+)(?P<local>, one session)?\)$"
)
"""Earlier releases look for the part in parentheses, so that must stay as it is."""
_UNMARKED_VERSION = 2


def host_id(config: Config) -> str:
    """The id of this host. It identifies the disk that holds the operations' claims, so it is stored on that disk."""
    path = config.folder("operations") / "host-id"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


@contextmanager
def announced(config: Config, queue: str, *, whole_queue: bool) -> Iterator[tuple[str, Path]]:
    """Hold a new worker's lock during the block. Yields the identity under which to poll, and the lock file."""
    lock = config.folder("workers") / uuid.uuid4().hex[:8]
    scope = "" if whole_queue else ", one session"
    process = f"{os.getpid()}@{socket.gethostname()} v{WORKFLOW_VERSION}"
    if not whole_queue and queue.startswith(OWN_QUEUE):
        # This queue has no other session that an earlier release could think served, so the shortest form will do.
        process, scope = f"{os.getpid()} v{WORKFLOW_VERSION}", ""
    try:
        with locked(lock, shared=True):
            yield f"{process}({host_id(config)[:_HOST_DIGITS]}/{lock.name}{scope})", lock
    finally:
        lock.unlink(missing_ok=True)


def lock_of(config: Config, identity: str) -> Path | None:
    """The lock file of the worker with this identity, or None if that is not a worker of this machine."""
    named = _IDENTITY.search(identity)
    if named and host_id(config).startswith(named["host"]):
        return config.folder("workers") / named["lock"]
    return None


@dataclass(frozen=True)
class Poller:
    version: int
    """The `WORKFLOW_VERSION` of the worker's release."""
    is_local: bool


@dataclass(frozen=True)
class QueueInfo:
    workers: list[Poller]
    """Dawam's live workers."""
    current: int | None
    """The only version that gets the queue's tasks, if it has one. See workers/versioning.py."""


def version_of(version: WorkerDeploymentVersion) -> int | None:
    return int(version.build_id) if version.build_id.isdecimal() else None


async def describe_queue(connection: Connection, queue: str, kind: TaskQueueType.ValueType) -> QueueInfo:
    request = DescribeTaskQueueRequest(
        namespace=connection.temporal.namespace, task_queue=TaskQueue(name=queue), task_queue_type=kind
    )
    response = await connection.temporal.workflow_service.describe_task_queue(request, retry=True)
    workers = [
        Poller(int(named["version"] or _UNMARKED_VERSION), is_local=bool(named["local"] or named["pid_only"]))
        for poller in response.pollers
        if (named := _IDENTITY.search(poller.identity)) and _is_alive(connection.config, poller)
    ]
    return QueueInfo(workers, version_of(response.versioning_info.current_deployment_version))


def _is_alive(config: Config, poller: PollerInfo) -> bool:
    if lock := lock_of(config, poller.identity):
        return is_locked(lock)
    return time.time() - poller.last_access_time.ToSeconds() < _LONG_POLL_SECONDS


async def is_polled(connection: Connection, queue: str) -> bool:
    """Whether a live worker takes the workflow tasks of this whole queue. A local or outdated worker does not count."""
    with connection.explaining():
        found = await describe_queue(connection, queue, TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW)
    return any(not worker.is_local and worker.version >= (found.current or 0) for worker in found.workers)
