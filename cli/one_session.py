"""Keeps a worker to one session. Whatever else its queue holds is handed back untouched."""

from typing import Any

from temporalio import activity, workflow
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from ..activities.heartbeat import handover, heartbeating
from ..workflows.payloads import Activity, Order


class OneSession(Interceptor):
    def __init__(self, session: str, *, paused: bool) -> None:
        """While `paused`, the session's own requests and operations are not started either."""

        class Workflows(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                if workflow.info().workflow_id != session:
                    raise RuntimeError("this worker serves only another session")
                return await super().execute_workflow(input)

        class Activities(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                if activity.info().workflow_id != session:
                    raise handover()
                if paused and _starts_work(input):
                    with heartbeating():
                        await activity.wait_for_worker_shutdown()
                    raise handover()
                return await super().execute_activity(input)

        self._workflows, self._activities = Workflows, Activities

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        return self._workflows

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return self._activities(next)


def _starts_work(input: ExecuteActivityInput) -> bool:
    if isinstance(order := input.args[0], Order):
        return not order.cancel
    return activity.info().activity_type in (Activity.ASK, Activity.CONFIGURE, Activity.SURVEY)
