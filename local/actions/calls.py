"""Approving, denying or completing a call, whether or not a worker serves its session.

With no worker, the control would wait unread, and its sender would never learn that it was refused. So the control is
first tried in a dry run, and is not sent if the session is certain to refuse it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from dawam.activities.sandbox.process_setup import is_model_command
from dawam.client import building, sending
from dawam.client.answers.predicting import Prediction, predict, use_of_id
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.local.serving import is_served
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.state import Answer
from dawam.session.state import State
from dawam.session.status import Status
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

_VERDICT_SECONDS = 5
"""How long to wait for a served session to accept or refuse the control."""

CallAnswer = inbox.Approve | inbox.Deny | inbox.Complete


def is_run_by_a_person() -> bool:
    return not is_model_command()


def require_a_person(what: str) -> None:
    """Keep a model from making a person's decision by running Dawam's own command."""
    if not is_run_by_a_person():
        raise UsageError(f"only a person may {what}, and a model has started this command. Ask the user to do it")


async def answer_call(
    connection: Connection, session: str, control: CallAnswer, input_id: str | None, notify: Callable[[str], None]
) -> str | None:
    """Send the control. Returns None once the session has accepted it, or else the queue on which it waits.

    Raises UsageError if the session refuses it, or is certain to.
    """
    message, client = building.control(control, input_id), Client(connection)
    await sending.require_session(connection, session)
    view = await connection.view(session, with_pending=True)
    use = await use_of_id(connection, view, message, exact=True)
    if use == "taken":
        raise UsageError(f"another input has used the id {message.id!r}, so this one changes nothing")
    if use == "free":
        _check(await predict(connection, view, message), view.state, control, notify)
    elif (await client.answer(session, message.id)).state != "pending":
        # The control was already decided. Delivering it again would start a new run if the session has closed.
        _require_accepted(await client.wait(session, message.id))
        return None

    queue = await sending.deliver(connection, session, message, DEFAULT_TASK_QUEUE)
    if await is_served(connection, session, queue):
        with suppress(TimeoutError):
            _require_accepted(await asyncio.wait_for(client.wait(session, message.id), _VERDICT_SECONDS))
            return None
    if not isinstance(control, inbox.Complete):
        # Another person's decision may have arrived since the dry run.
        again = await predict(connection, await connection.view(session, with_pending=True), message)
        if again.answer.state == "rejected":
            raise UsageError(again.answer.text)
    return queue


def _check(prediction: Prediction, state: State, control: CallAnswer, notify: Callable[[str], None]) -> None:
    is_result = isinstance(control, inbox.Complete)
    if prediction.answer.state == "rejected":
        refusal = prediction.answer.text
        if not is_result and refusal.endswith("awaits approval"):
            held = [call.call_id for call in Status.of(state).pending_approvals]
            refusal += f". Those that do: {', '.join(held) or 'none'}"
        raise UsageError(refusal)
    if is_result and prediction.answers_question:
        require_a_person("answer a question")
    if not is_result and prediction.follows_undecided_approval:
        notify("An approval with changed arguments came first. This counts only if those arguments are refused.")


def _require_accepted(verdict: Answer) -> None:
    if verdict.state != "answered":
        raise UsageError(verdict.text)
