"""How a worker sets up each session's workflow."""

from typing import Any

from temporalio import workflow
from temporalio.converter import WorkflowSerializationContext
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowInterceptorClassInput,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from ..session.calls import Tools


def workflow_runner() -> WorkflowRunner:
    """Temporal's sandbox, without importing Dawam anew for each session."""
    return _Sandbox(restrictions=SandboxRestrictions.default.with_passthrough_modules("dawam"))


class _Sandbox(SandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        # The SDK would enter the sandbox to ask this of every payload, at a tenth of a worker's time. Our codec needs
        # only the session's id.
        context = WorkflowSerializationContext(namespace=det.info.namespace, workflow_id=det.info.workflow_id)
        vars(instance)["get_serialization_context"] = lambda _: context
        return instance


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
