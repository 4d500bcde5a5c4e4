"""The workflow that delivers one event to the hook `on_event`.

Each event has a workflow of its own, so that a webhook which is down for a day holds up no session, and so that the
event outlives its session's run. Its history has only the key of a blob, and none of the event's content.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from .payloads import EVENT, Activity, StoredEvent
    from .scheduling import run_activity

_RETRY = RetryPolicy(
    initial_interval=timedelta(seconds=0.5), backoff_coefficient=1.5, maximum_interval=timedelta(minutes=1)
)


@workflow.defn(name=EVENT)
class EventDelivery:
    @workflow.run
    async def run(self, stored: StoredEvent) -> None:
        await run_activity(Activity.NOTIFY, stored, None, "on_event", retry_policy=_RETRY)
