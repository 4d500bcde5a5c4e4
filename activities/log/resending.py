"""Sending the signals that a terminated run had recorded in its log, but may never have delivered."""

import uuid

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from dawam.session.subagents.protocol import Parent
from dawam.store.log.history import UnconfirmedReply
from dawam.workflows.payloads import LOOK


async def resend_reply(temporal: Client, session: str, unconfirmed: UnconfirmedReply) -> None:
    """This is safe to repeat: the request id is the same each time, and Temporal drops a duplicate."""
    signal = unconfirmed.signal
    arguments = [] if signal.to.empty else [signal.reply.model_copy(update={"session": session})]
    request = SignalWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=signal.to.workflow_id),
        signal_name=signal.to.signal,
        input=Payloads(payloads=await temporal.data_converter.encode(arguments)),
        identity=temporal.identity,
        request_id=str(uuid.uuid5(uuid.UUID(unconfirmed.run), str(unconfirmed.number))),
    )
    try:
        if not await _has_arrived(temporal, unconfirmed):
            await temporal.workflow_service.signal_workflow_execution(request, retry=True)
    except RPCError as error:
        # A target that no longer exists, or whose address is invalid, must not keep the session from opening.
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
            raise


async def report_close_to_parent(temporal: Client, parent: Parent) -> None:
    """A closed child sends no more bulletins, so ask the parent to read the outcome from the child's log."""
    try:
        await temporal.get_workflow_handle(parent.session).signal(LOOK, parent.child)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def _has_arrived(temporal: Client, unconfirmed: UnconfirmedReply) -> bool:
    """A run sends a workflow one signal at a time, so any signal from that run since `sent_at` is this reply."""
    if unconfirmed.sent_at is None:
        return False
    async for event in temporal.get_workflow_handle(unconfirmed.signal.to.workflow_id).fetch_history_events():
        signal = event.workflow_execution_signaled_event_attributes
        is_ours = signal.external_workflow_execution.run_id == unconfirmed.run
        if is_ours and event.event_time.ToNanoseconds() >= unconfirmed.sent_at:
            return True
    return False
