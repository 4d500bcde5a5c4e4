"""What an open workflow waits for, according to Temporal's description of it."""

import time

from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse

from dawam.store.live import Live
from dawam.store.log.history import History
from dawam.workflows.payloads import HANDOVER, WORKER_DIED, Activity

PATIENCE = 3
"""Seconds that a task may lie in a queue before that is worth telling."""


async def waiting(described: DescribeWorkflowExecutionResponse, history: History, trouble: str | None) -> Live:
    """What the workflow has been waiting for, if it is more than its own work. `trouble` is the follower's."""
    queue, task = described.execution_config.task_queue.name, described.pending_workflow_task
    long_ago = time.time() - PATIENCE
    unserved = Live(waiting_for=f"a worker on the queue {queue}", unserved_queue=queue)
    if task.attempt > 1 and trouble:
        return Live(waiting_for=f"a worker on the queue {queue} that can run it. The last one said: {trouble}")
    if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED and (
        task.scheduled_time.ToSeconds() < long_ago
    ):
        return unserved
    for pending in described.pending_activities:
        name, failure = pending.activity_type.name, pending.last_failure
        is_started = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
        if is_started and pending.last_started_time.ToSeconds() < long_ago:
            continue  # Whatever failed its earlier attempts has not failed this one.
        if failure.application_failure_info.type not in ("", HANDOVER, WORKER_DIED, "ProviderError"):
            return Live(waiting_for=f"{name} to succeed. It failed with: {await history.message(failure)}")
        due = max(pending.scheduled_time.ToSeconds(), pending.next_attempt_schedule_time.ToSeconds())
        if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED and due < long_ago:
            shared, at, host = (pending.activity_options.task_queue.name or queue).rpartition("@")
            if at and name in (Activity.OPERATE, Activity.INSPECT, Activity.LOCATE):
                return Live(waiting_for=f"the worker of the host {host} on the queue {shared}")
            if at and name == Activity.ASK and shared == queue:
                return Live(waiting_for=f"a worker on the queue {queue} to have room for another request")
            target = shared + at + host
            return unserved if target == queue else Live(waiting_for=f"an operations worker on the queue {target}")
    return Live()
