"""How a worker sets up each session's workflow."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteWorkflowInput,
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from dawam.session.calls.tools import Tools

from .payloads import WORKFLOW
from .resets import OwnRunOnly, run_header


class SessionInterceptor(Interceptor):
    """Gives each session its worker's tools and heartbeat timeout, which Temporal has no other way to pass.

    None of this needs to be recorded: replay compares no timeouts or headers.
    """

    def __init__(self, tools: Tools, worker_timeout: float = 30) -> None:
        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
                input.heartbeat_timeout = timedelta(seconds=worker_timeout)
                input.headers = {**input.headers, **run_header(workflow.info().run_id)}
                return super().start_activity(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                if workflow.info().workflow_type == WORKFLOW:
                    workflow.instance().step_loop.tools = tools
                return await super().execute_workflow(input)

        self._inbound = Inbound

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return OwnRunOnly(next)

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        return self._inbound
