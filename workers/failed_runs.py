"""Resumes the sessions that an older worker failed, in the moment before it was kept off the queue.

Any client can resume a closed session, with nothing that an older worker would refuse. That worker then cannot read the
session's head, and fails the run. The run's history keeps the input, but only a next run would take it up.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from dawam.client import sending
from dawam.client.connection import Connection
from dawam.session.errors import BlobError, VersionError
from dawam.store.log.history import memo_after
from dawam.store.log.visibility import listed
from dawam.workflows.payloads import WORKFLOW
from dawam.workflows.scheduling import task_timeout

_RECENT = timedelta(minutes=5)


async def resume_failed_runs(connection: Connection, queue: str, resumed: set[str]) -> None:
    """Start a new run for each session of the queue that has just failed, and is not yet in `resumed`.

    A session that failed for another reason only fails once more.
    """
    since = (datetime.now(UTC) - _RECENT).isoformat()
    query = f"ExecutionStatus = 'Failed' AND CloseTime > '{since}'"
    async for run in listed(connection.temporal, query):
        # The parent of a failed subagent has been told that it gives no answer.
        if run.task_queue != queue or run.parent_id or run.id in resumed:
            continue
        with suppress(BlobError, VersionError):  # A damaged session must not hold up the others.
            if await _resume(connection, run.id, queue):
                resumed.add(run.id)


async def _resume(connection: Connection, session: str, queue: str) -> bool:
    latest = await sending.latest_run(connection, session)
    has_failed = latest is not None and latest.status == WorkflowExecutionStatus.FAILED
    if not (has_failed and (await sending.locate(connection, session)).exists):
        return False
    with suppress(WorkflowAlreadyStartedError):
        await connection.temporal.start_workflow(
            WORKFLOW, id=session, task_queue=queue, task_timeout=task_timeout(queue), memo=memo_after(latest)
        )
    return True
