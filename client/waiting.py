"""Waiting for an input's answer: on an Update where that works, and else by following the log.

A follower is woken by every step of a task, while an Update costs nothing until the answer is there. But an Update
needs a worker, few may be in flight, and it ends with its run. So it is only a short cut. One that brings anything but
a final answer leaves the matter to the follower, which alone decides what is rejected, unknown or an error.
"""

import asyncio
from contextlib import suppress

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.enums.v1 import UpdateWorkflowExecutionLifecycleStage as Stage
from temporalio.api.update.v1 import Input, Meta, Outcome, Request, WaitPolicy
from temporalio.api.workflowservice.v1 import (
    PollWorkflowExecutionUpdateRequest,
    UpdateWorkflowExecutionRequest,
    UpdateWorkflowExecutionResponse,
)
from temporalio.service import RPCError

from dawam.session.errors import StoreUnavailableError, UnknownSessionError
from dawam.session.inputs.state import Answer
from dawam.session.text import clean_json, digest
from dawam.store.log.follower import OUTAGE, PAUSE, UNSETTLED, Follower
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import Update

from .connection import Connection

_PATIENCE = 0.5
"""How long a worker has to accept the Update before the log is read too, where the answer may be already."""
_PATIENCE_WHEN_NEW = 60
"""For an id that was just made up. Reading the log would only add to the load that makes the worker slow."""
_ACCEPTED = WaitPolicy(lifecycle_stage=Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_ACCEPTED)
_COMPLETED = WaitPolicy(lifecycle_stage=Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED)
_CUT_OFF = "AcceptedUpdateCompletedWorkflow"
"""The type of the failure that Temporal gives an Update whose run has ended."""


class Wait:
    def __init__(self, connection: Connection, session: str, input_id: str, *, is_new: bool = False) -> None:
        self._patience = _PATIENCE_WHEN_NEW if is_new else _PATIENCE
        self._temporal = connection.temporal
        self._logs = connection.logs
        self._session = session
        self._input_id = input_id
        self._follower: Follower | None = None
        self._run: str | None = None
        """The latest run to accept the Update."""

    async def from_view(self, view: SessionView) -> Answer:
        """The answer to an input of any age. Workers are left alone if the log has it."""
        self._follower = Follower(self._logs, self._session, view)
        is_awaited = view.run and (await self._follower.answer(self._input_id)).state in UNSETTLED
        return await (self.answer() if is_awaited else self._follow())

    async def answer(self) -> Answer:
        """The answer to an input that was just delivered."""
        with suppress(RPCError, StoreUnavailableError):
            if answer := await self._by_update():
                return answer
        return await self._follow()

    async def _by_update(self) -> Answer | None:
        while isinstance(accepted := await self._accepted_or_logged(), UpdateWorkflowExecutionResponse):
            earlier_run, self._run = self._run, accepted.update_ref.workflow_execution.run_id
            outcome = await self._outcome(accepted)
            if outcome.HasField("success"):
                answer: Answer = await self._logs.history.decode(outcome.success.payloads, Answer)
                # A rejected input leaves its id free, so this may be the outcome of an earlier wait for another.
                return None if answer.state in (*UNSETTLED, "rejected") else answer
            if outcome.failure.application_failure_info.type != _CUT_OFF or self._run == earlier_run:
                return None
        return accepted

    async def _accepted_or_logged(self) -> UpdateWorkflowExecutionResponse | Answer:
        update, log = asyncio.create_task(self._send()), asyncio.create_task(self._follow(after=self._patience))
        try:
            await asyncio.wait([update, log], return_when=asyncio.FIRST_COMPLETED)
            return log.result() if log.done() else update.result()
        finally:
            update.cancel()
            log.cancel()
            await asyncio.gather(update, log, return_exceptions=True)

    async def _send(self) -> UpdateWorkflowExecutionResponse:
        """The SDK's own call would retry a refusal for seconds, and turn a cancellation into an error."""
        arguments = await self._temporal.data_converter.encode([clean_json(self._input_id)])
        request = UpdateWorkflowExecutionRequest(
            namespace=self._temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=self._session),
            wait_policy=_ACCEPTED,
            request=Request(
                # Temporal merges Updates of one id, so all the waits for an input share one slot.
                meta=Meta(update_id=f"{Update.ANSWER}-{digest(self._input_id)}", identity=self._temporal.identity),
                input=Input(name=Update.ANSWER, args=Payloads(payloads=arguments)),
            ),
        )
        while True:
            response = await self._temporal.workflow_service.update_workflow_execution(request)
            if response.stage >= _ACCEPTED.lifecycle_stage:
                return response

    async def _outcome(self, accepted: UpdateWorkflowExecutionResponse) -> Outcome:
        request = PollWorkflowExecutionUpdateRequest(
            namespace=self._temporal.namespace, update_ref=accepted.update_ref, wait_policy=_COMPLETED
        )
        outcome = accepted.outcome
        while not outcome.WhichOneof("value"):
            polled = await self._temporal.workflow_service.poll_workflow_execution_update(request, retry=True)
            outcome = polled.outcome
        return outcome

    async def _follow(self, after: float = 0) -> Answer:
        await asyncio.sleep(after)
        self._follower = self._follower or Follower(self._logs, self._session, await self._view())
        return await self._follower.settled(self._input_id)

    async def _view(self) -> SessionView:
        while True:
            try:
                view = await self._logs.view(self._session)
                break
            except RPCError as error:
                if error.status not in OUTAGE:
                    raise
            except StoreUnavailableError:
                pass
            await asyncio.sleep(PAUSE)
        # If Temporal has deleted the run that was waited on, the follower finds that out and says so.
        view.run = view.run or self._run
        if not (view.exists or view.run):
            raise UnknownSessionError(self._session)
        return view
