"""Finding a session's task queue, and delivering inputs to the session.

An input that is large or has images or files is put in the blob store, and the signal carries only its key.
"""

from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import WorkflowExecutionDescription
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import files_in
from dawam.session.settings.fields import SettingsPatch
from dawam.session.subagents.protocol import check_session_id
from dawam.store.blobs.base import put_blob, session_key
from dawam.store.blobs.codec import payload_folder
from dawam.store.blobs.files import referred_file
from dawam.store.log import expiries
from dawam.store.log.history import memo_after, signal_with_start
from dawam.workflows.payloads import OWN_QUEUE, WORKFLOW
from dawam.workflows.scheduling import task_timeout

from .building import too_large
from .connection import Connection

_SIGNAL_BYTES = 2**20
_CREATED_FOR = "dawam_created_for"


@dataclass(frozen=True)
class Location:
    exists: bool
    is_open: bool
    queue: str | None


def own_queue(session: str) -> str:
    """The task queue on which a `dawam` command serves only this session, which the command started."""
    return f"{OWN_QUEUE}{session_key(session)[:16]}"


async def latest_run(connection: Connection, session: str) -> WorkflowExecutionDescription | None:
    check_session_id(session)
    with connection.explaining():
        latest = await connection.logs.history.describe(session)
    if latest and latest.workflow_type != WORKFLOW:
        raise UsageError(f"{session!r} is the id of a {latest.workflow_type} workflow, not of a session")
    return latest


async def locate(connection: Connection, session: str) -> Location:
    """Find out whether a session exists, whether it is open, and which queue it is on."""
    return await _locate(connection, session, await latest_run(connection, session))


async def _locate(connection: Connection, session: str, latest: WorkflowExecutionDescription | None) -> Location:
    if latest and not latest.close_time:
        return Location(exists=True, is_open=True, queue=latest.task_queue)
    head = await connection.logs.segments.head(session)
    logged_queue = head.run_start.state.task_queue if head else None
    if latest:
        head_is_current = head is not None and head.sealed and head.started >= latest.start_time.timestamp()
        if not head_is_current:
            return Location(exists=True, is_open=False, queue=logged_queue or latest.task_queue)
    if head and not head.is_empty:
        return Location(exists=True, is_open=False, queue=logged_queue)
    return Location(exists=False, is_open=False, queue=None)


async def require_session(connection: Connection, session: str) -> Location:
    if not (found := await locate(connection, session)).exists:
        raise UnknownSessionError(session)
    return found


async def check_references(connection: Connection, session: str, message: inbox.Input) -> None:
    """The worker checks them too, but only this tells a sender who does not wait for the answer."""
    for part in files_in(message.payload) if isinstance(message, inbox.ExternalInput) else ():
        if part.ref:
            await referred_file(connection.store, session, part)


async def deliver(connection: Connection, session: str, message: inbox.Input, default_queue: str) -> str:
    """Deliver an input by signal-with-start, and return the session's queue."""
    data = message.to_json()
    if len(data) > inbox.MAX_INPUT_BYTES:
        raise too_large()
    with connection.explaining():
        async with connection.send_lock(session):
            latest = await latest_run(connection, session)
            found = await _locate(connection, session, latest)
            queue = found.queue or default_queue
            if isinstance(message.payload, inbox.Move) and not found.is_open:
                queue = message.payload.task_queue
            signal: inbox.Input | inbox.StoredInput = message
            if len(data) > _SIGNAL_BYTES or inbox.has_attachments(message):
                await expiries.postpone(connection.store, session)
                await check_references(connection, session, message)
                key = await put_blob(connection.store, data, payload_folder(session))
                signal = inbox.StoredInput(id=message.id, payload=key, reply_to=message.reply_to)
            await signal_with_start(connection.temporal, session, queue, signal, latest)
    connection.deliveries(session).set()
    return queue


async def create(
    connection: Connection, session: str, settings: SettingsPatch, queue: str, input_id: str | None = None
) -> bool:
    """Start a session unless it exists. If several callers try at once, Temporal takes the settings of only one.

    That caller gets True. So does its retry with the same `input_id`, which is kept in the run's memo.
    """
    if not (await locate(connection, session)).exists:
        with suppress(WorkflowAlreadyStartedError):
            await connection.temporal.start_workflow(
                WORKFLOW,
                settings,
                id=session,
                task_queue=queue,
                task_timeout=task_timeout(queue),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=memo_after(None) | ({_CREATED_FOR: input_id} if input_id else {}),
            )
            return True
    latest = await latest_run(connection, session) if input_id else None
    return latest is not None and await latest.memo_value(_CREATED_FOR, None) == input_id
