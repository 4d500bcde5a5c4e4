"""Whether some live process serves a queue.

Temporal lists a dead poller for minutes. So each worker holds a lock that its identity names, and the kernel says
whether a worker of this machine lives. One elsewhere is taken to live while it keeps polling.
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
"""An identity is in ten events of every turn, so it holds only the start of its host's id."""
_IDENTITY = re.compile(r"\((\w+)/(\w+)(, one session)?\)$")


def host_id(config: Config) -> str:
    """Names the disk that holds the operations' claims, and so lives on it."""
    path = config.folder("operations") / "host-id"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


@contextmanager
def announced(config: Config, *, whole_queue: bool) -> Iterator[tuple[str, Path]]:
    """The identity under which a worker polls, and its lock."""
    lock = config.folder("workers") / uuid.uuid4().hex[:8]
    scope = "" if whole_queue else ", one session"
    try:
        with locked(lock, shared=True):
            yield f"{os.getpid()}@{socket.gethostname()} ({host_id(config)[:_HOST_DIGITS]}/{lock.name}{scope})", lock
    finally:
        lock.unlink(missing_ok=True)


def lock_of(config: Config, identity: str) -> Path | None:
    """The lock of the worker with this identity, if it is one of this machine's."""
    named = _IDENTITY.search(identity)
    return config.folder("workers") / named[2] if named and host_id(config).startswith(named[1]) else None


async def is_polled(connection: Connection, queue: str) -> bool:
    """Whether a worker takes the workflow tasks of any session on this queue."""
    request = DescribeTaskQueueRequest(
        namespace=connection.temporal.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with connection.explaining():
        response = await connection.temporal.workflow_service.describe_task_queue(request, retry=True)
    for poller in response.pollers:
        named = _IDENTITY.search(poller.identity)
        if named and named[3]:
            continue
        if lock := lock_of(connection.config, poller.identity):
            if is_locked(lock):
                return True
        elif time.time() - poller.last_access_time.ToSeconds() < _LONG_POLL_SECONDS:
            return True
    return False
