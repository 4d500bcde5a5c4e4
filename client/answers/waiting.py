"""Waiting for an input's answer: on an Update where that works, and otherwise by following the log.

`wait_for_answer` is the one way for a caller that wants only the answer. A front end that shows the work as it goes on
follows the log anyway, and asks `local/done.py` when to stop.

A follower is woken by every step of a task, while an Update costs nothing until the answer is there. But an Update
needs a worker, few may be in flight, and it ends with its run. So the Update is only a shortcut. If it returns anything
but a final answer, the follower takes over. Only the follower reports a rejection, an unknown id or an error.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.enums.v1 import UpdateWorkflowExecutionLifecycleStage as UpdateStage
from temporalio.api.update.v1 import Input, Meta, Outcome, Request, WaitPolicy
from temporalio.api.workflowservice.v1 import (
    PollWorkflowExecutionUpdateRequest,
    UpdateWorkflowExecutionRequest,
    UpdateWorkflowExecutionResponse,
)
from temporalio.service import RPCError

from dawam.client.connection import Connection
from dawam.session.errors import StoreUnavailableError, UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.interim import interim_answer
from dawam.session.inputs.pending import is_new
from dawam.session.inputs.state import PENDING, Answer
from dawam.session.log.items import Closed, Controlled, Item, Opened
from dawam.session.state import State
from dawam.session.text import clean_json, digest
from dawam.store.log.follower import UNSETTLED, Follower, Stage
from dawam.store.log.outages import retry_through_outages
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import Update

_ACCEPT_SECONDS = 0.5
"""How long a worker has to accept the Update. After that the log is read too, since it may already have the answer."""
_ACCEPT_SECONDS_FOR_NEW_ID = 60
"""The log cannot have an old answer for a new id, so reading it would only add to the load that slows the worker."""
_ACCEPTED = WaitPolicy(lifecycle_stage=UpdateStage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_ACCEPTED)
_COMPLETED = WaitPolicy(lifecycle_stage=UpdateStage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED)
_RUN_ENDED = "AcceptedUpdateCompletedWorkflow"
"""The type of the failure that Temporal gives an Update whose run has ended."""
_ID_MAY_BE_FREE = ("unknown", "rejected")


async def wait_for_answer(
    connection: Connection,
    session: str,
    input_id: str,
    *,
    until: Stage = "settled",
    view: SessionView | None = None,
    is_new: bool = False,
) -> Answer:
    """Wait until the input reaches the stage `until` or the workflow ends, and return its answer so far.

    Without a `view`, the input is assumed to have just been delivered. With one, the log is read first, and no Update
    is sent if the log has the answer. `is_new` means that the id was just generated, so the log has no old answer.
    """
    accept_seconds = _ACCEPT_SECONDS_FOR_NEW_ID if is_new else _ACCEPT_SECONDS
    wait = _Wait(connection, session, input_id, until, view, accept_seconds)
    # An Update gives only the final answer.
    is_worth_an_update = until == "settled"
    if view and is_worth_an_update:
        is_worth_an_update = bool(view.run) and (await connection.logs.answer(view, input_id)).state in UNSETTLED
    if is_worth_an_update:
        with suppress(RPCError, StoreUnavailableError):
            if answer := await wait.by_update():
                return answer
    return await wait.by_following()


async def answer_so_far(connection: Connection, session: str, input_id: str, *, interim: bool) -> Answer:
    """Return the input's answer without waiting. An input that was delivered but is still unread is pending."""
    view = await connection.existing_view(session)
    answer = await connection.logs.answer(view, input_id)
    if answer.state in _ID_MAY_BE_FREE:
        view = await connection.existing_view(session, with_pending=True)
        answer = await connection.logs.answer(view, input_id)
    unread = (one for one in map(inbox.read, view.pending) if one.id == input_id and is_new(view.state, one, ()))
    if answer.state in _ID_MAY_BE_FREE and any(unread):
        return PENDING
    if interim:
        return interim_answer(view.state, input_id) or answer
    return answer


async def wait_for_step(
    connection: Connection, session: str, view: SessionView, is_awaited: Callable[[State, Sequence[Item]], bool]
) -> None:
    """Wait for a step after the view for which `is_awaited` is true, given the new state and the step's items.

    The wait also ends when the workflow does.
    """
    follower = Follower(connection.logs, session, view)
    async with aclosing(follower.batches()) as batches:
        async for batch in batches:
            if is_awaited(follower.state, batch):
                return


async def wait_for_close(connection: Connection, session: str, view: SessionView, stop_id: str) -> None:
    """Wait until a stop has ended the workflow, or until a later input has opened the session again."""
    is_taken = has_closed = False

    def has_opened_again(_: State, items: Sequence[Item]) -> bool:
        nonlocal is_taken, has_closed
        for item in items:
            if has_closed and isinstance(item, Opened):
                return True
            is_taken = is_taken or (isinstance(item, Controlled) and item.id == stop_id)
            has_closed = has_closed or (is_taken and isinstance(item, Closed))
        return False

    await wait_for_step(connection, session, view, has_opened_again)


def unless_rejected(answer: Answer) -> Answer:
    if answer.state == "rejected":
        raise UsageError(answer.text)
    return answer


def unless_wrong(answer: Answer) -> Answer:
    """Raise if an input's settings were rejected. A hook's refusal is no mistake of the caller's, and is returned."""
    return answer if answer.cause in ("hook", "hook-error") else unless_rejected(answer)


class _Wait:
    def __init__(
        self,
        connection: Connection,
        session: str,
        input_id: str,
        until: Stage,
        view: SessionView | None,
        accept_seconds: float,
    ) -> None:
        self._temporal = connection.temporal
        self._logs = connection.logs
        self._session = session
        self._input_id = input_id
        self._until = until
        self._given_view = view
        self._accept_seconds = accept_seconds
        self._follower: Follower | None = None
        self._run: str | None = None
        """The latest run to accept the Update."""

    async def by_update(self) -> Answer | None:
        """Wait for the answer on an Update, and send it again after a rollover. None means: follow the log instead."""
        while isinstance(accepted := await self._accepted_or_logged(), UpdateWorkflowExecutionResponse):
            earlier_run, self._run = self._run, accepted.update_ref.workflow_execution.run_id
            outcome = await self._outcome(accepted)
            if outcome.HasField("success"):
                answer: Answer = await self._logs.history.decode(outcome.success.payloads, Answer)
                # A rejected input leaves its id free, so this outcome may be for an earlier input with that id.
                return None if answer.state in (*UNSETTLED, "rejected") else answer
            if outcome.failure.application_failure_info.type != _RUN_ENDED or self._run == earlier_run:
                return None
        return accepted

    async def _accepted_or_logged(self) -> UpdateWorkflowExecutionResponse | Answer:
        """Return the Update once a worker accepts it, or the answer if following the log finds that first."""
        update = asyncio.create_task(self._send())
        log = asyncio.create_task(self.by_following(after=self._accept_seconds))
        try:
            await asyncio.wait([update, log], return_when=asyncio.FIRST_COMPLETED)
            return log.result() if log.done() else update.result()
        finally:
            update.cancel()
            log.cancel()
            await asyncio.gather(update, log, return_exceptions=True)

    async def _send(self) -> UpdateWorkflowExecutionResponse:
        """Send the Update by a raw request.

        The SDK's own method would retry a refusal for seconds, and would turn a cancellation into an error.
        """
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

    async def by_following(self, after: float = 0) -> Answer:
        await asyncio.sleep(after)
        if self._follower is None:
            self._follower = Follower(self._logs, self._session, self._given_view or await self._view())
        return await self._follower.wait(self._input_id, self._until)

    async def _view(self) -> SessionView:
        view = await retry_through_outages(lambda: self._logs.view(self._session))
        # If Temporal has deleted the run that was waited on, the follower finds that out and says so.
        view.run = view.run or self._run
        if not (view.exists or view.run):
            raise UnknownSessionError(self._session)
        return view
