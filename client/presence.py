"""Finding out whether a live worker polls a task queue.

Temporal goes on listing a poller for minutes after its process has died. So each worker holds a lock file, and names
that file and its host in the identity under which it polls. For a worker on this machine, the lock then shows whether
it is alive. A worker on another machine counts as alive if it has polled recently.

The code that writes an identity and the code that reads it are both here, so that they agree.
"""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from dawam.config import Config
from dawam.store.blobs.disk import write_atomically
from dawam.store.locks import is_locked, locked

from .connection import Connection

_LONG_POLL_SECONDS = 70
_HOST_DIGITS = 6
"""Ten history events of every turn repeat the identity, so it includes only the start of the host's id."""
_IDENTITY = re.compile(r"\((?P<host>\w+)/(?P<lock>\w+)(?P<local>, one session)?\)$")


def host_id(config: Config) -> str:
    """The id of this host. It identifies the disk that holds the operations' claims, so it is stored on that disk."""
    path = config.folder("operations") / "host-id"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


@contextmanager
def announced(config: Config, *, whole_queue: bool) -> Iterator[tuple[str, Path]]:
    """Hold a new worker's lock during the block. Yields the identity under which to poll, and the lock file."""
    lock = config.folder("workers") / uuid.uuid4().hex[:8]
    scope = "" if whole_queue else ", one session"
    try:
        with locked(lock, shared=True):
            yield f"{os.getpid()}@{socket.gethostname()} ({host_id(config)[:_HOST_DIGITS]}/{lock.name}{scope})", lock
    finally:
        lock.unlink(missing_ok=True)


def lock_of(config: Config, identity: str) -> Path | None:
    """The lock file of the worker with this identity, or None if that is not a worker of this machine."""
    named = _IDENTITY.search(identity)
    if named and host_id(config).startswith(named["host"]):
        return config.folder("workers") / named["lock"]
    return None


async def is_polled(connection: Connection, queue: str) -> bool:
    """Whether a live worker takes the workflow tasks of this whole queue. A local worker does not count."""
    request = DescribeTaskQueueRequest(
        namespace=connection.temporal.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with connection.explaining():
        response = await connection.temporal.workflow_service.describe_task_queue(request, retry=True)
    for poller in response.pollers:
        named = _IDENTITY.search(poller.identity)
        if named and named["local"]:
            continue
        if lock := lock_of(connection.config, poller.identity):
            if is_locked(lock):
                return True
        elif time.time() - poller.last_access_time.ToSeconds() < _LONG_POLL_SECONDS:
            return True
    return False
