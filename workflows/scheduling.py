"""The timeouts and retry policies under which activities run."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError

from .payloads import OWN_QUEUE
from .resets import halt_if_reset

UNLIMITED = timedelta(days=3650)
_RETRY = RetryPolicy(
    initial_interval=timedelta(seconds=0.2), backoff_coefficient=1.5, maximum_interval=timedelta(seconds=5)
)


def task_timeout(queue: str) -> timedelta:
    """The timeout of a workflow task, which is how long a worker's death can hold up the session.

    It is longer on a shared queue. A worker of many sessions can be slow under load, and each timeout then adds a
    replay to that load.
    """
    return timedelta(seconds=4 if queue.startswith(OWN_QUEUE) else 10)


async def run_activity(name: str, argument: object, result_type: Any, summary: str, **options: Any) -> Any:
    """Run an activity, retrying until a worker completes it. `SessionInterceptor` adds the heartbeat timeout."""
    await halt_if_reset()
    options.setdefault("retry_policy", _RETRY)
    try:
        return await workflow.execute_activity(
            name,
            argument,
            result_type=result_type,
            summary=summary,
            start_to_close_timeout=UNLIMITED,
            **options,
        )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise asyncio.CancelledError from None
        raise


async def run_local(name: str, argument: object, result_type: Any, summary: str | None) -> Any:
    """Run a local activity: its result is recorded as a marker, in the workflow task that asked for it."""
    await halt_if_reset()
    return await workflow.execute_local_activity(
        name,
        argument,
        result_type=result_type,
        summary=summary,
        start_to_close_timeout=timedelta(minutes=2),
        retry_policy=_RETRY,
    )


def cause_of(error: ActivityError) -> str:
    return error.cause.message if isinstance(error.cause, ApplicationError) else str(error.cause or error)


def is_unreadable(error: ActivityError) -> bool:
    """Whether the worker refused the activity's argument as it decoded it, as one does that is too old."""
    refusal = error.cause.cause if isinstance(error.cause, ApplicationError) else None
    return isinstance(refusal, ApplicationError) and refusal.type in ("ValidationError", "VersionError")
