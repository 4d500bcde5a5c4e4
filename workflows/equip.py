"""How a worker sets up each session's workflow."""

from typing import Any

from temporalio import workflow
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from ..session.calls import Tools


class Equip(Interceptor):
    """Gives a session the worker's registry, which Temporal's own way of making a workflow has no room for."""

    def __init__(self, tools: Tools) -> None:
        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                workflow.instance().tools = tools
                return await super().execute_workflow(input)

        self._inbound = Inbound

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        return self._inbound
