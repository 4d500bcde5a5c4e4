"""Getting an input to its session: checked, on the session's own queue, and by reference if it is large."""

import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio.client import WorkflowExecutionDescription

from .connection import Connection
from .session import inbox
from .session.errors import UnknownSessionError, UsageError
from .session.record import Record, explain
from .session.settings import Settings
from .session.text import clean_json
from .store.blobs import put_blob, session_key
from .store.codec import payload_folder
from .workflows.payloads import SIGNAL, WORKFLOW
from .workflows.scheduling import TASK_TIMEOUT

MAX_SESSION_ID = 200
_SIGNAL_BYTES = 2**20

RecordT = TypeVar("RecordT", bound=Record)


@dataclass(frozen=True)
class Whereabouts:
    exists: bool
    is_open: bool
    queue: str | None


def own_queue(session: str) -> str:
    """The queue on which a command serves a session that it starts."""
    return f"session-{session_key(session)[:16]}"


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def check_session_id(session: str) -> None:
    if not session.strip() or not session.isprintable() or len(session.encode()) > MAX_SESSION_ID:
        raise UsageError(f"a session id must be 1 to {MAX_SESSION_ID} bytes of printable text")


def checked(kind: type[RecordT], **fields: Any) -> RecordT:
    try:
        return kind.model_validate(clean_json(fields))
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def external(text: str, input_id: str | None = None, delivery: inbox.Delivery | None = None) -> inbox.ExternalInput:
    if len(text) > inbox.MAX_INPUT_BYTES:
        raise _too_large()
    return checked(inbox.ExternalInput, id=new_id() if input_id is None else input_id, payload=text, delivery=delivery)


def control(action: inbox.Control, input_id: str | None = None) -> inbox.ControlInput:
    return checked(inbox.ControlInput, id=input_id or f"{action.action}-{new_id()}", payload=action)


def patch(settings: Settings | None) -> inbox.SettingsPatch:
    return settings.model_dump(mode="json", exclude_unset=True) if settings else {}


async def latest_run(connection: Connection, session: str) -> WorkflowExecutionDescription | None:
    check_session_id(session)
    with connection.explaining():
        latest = await connection.logs.history.describe(session)
    if latest and latest.workflow_type != WORKFLOW:
        raise UsageError(f"{session!r} is the id of a {latest.workflow_type} workflow, not of a session")
    return latest


async def locate(connection: Connection, session: str) -> Whereabouts:
    latest = await latest_run(connection, session)
    if latest and not latest.close_time:
        return Whereabouts(True, True, latest.task_queue)
    head = await connection.logs.segments.head(session)
    if latest and not (head and head.sealed and head.started >= latest.start_time.timestamp()):
        return Whereabouts(True, False, (head and head.checkpoint.state.task_queue) or latest.task_queue)
    if head and not head.is_empty:
        return Whereabouts(True, False, head.checkpoint.state.task_queue)
    return Whereabouts(False, False, None)


async def require_session(connection: Connection, session: str) -> Whereabouts:
    if not (found := await locate(connection, session)).exists:
        raise UnknownSessionError(session)
    return found


async def deliver(
    connection: Connection,
    session: str,
    message: inbox.Input,
    default_queue: str,
    settings: inbox.SettingsPatch | None = None,
) -> str:
    """Signal-with-start, and return the session's queue. `settings` count only if this starts or resumes it."""
    data = message.to_json()
    if len(data) > inbox.MAX_INPUT_BYTES:
        raise _too_large()
    with connection.explaining():
        async with connection.turn_to_send(session):
            found = await locate(connection, session)
            queue = found.queue or default_queue
            if isinstance(message.payload, inbox.Move) and not found.is_open:
                queue = message.payload.task_queue
            signal: inbox.Input | inbox.StoredInput = message
            if len(data) > _SIGNAL_BYTES:
                key = await put_blob(connection.store, data, payload_folder(session))
                signal = inbox.StoredInput(id=message.id, payload=key)
            await connection.temporal.start_workflow(
                WORKFLOW,
                args=[settings] if settings else [],
                id=session,
                task_queue=queue,
                task_timeout=TASK_TIMEOUT,
                start_signal=SIGNAL,
                start_signal_args=[signal],
            )
    return queue


def _too_large() -> UsageError:
    return UsageError(
        f"an input may have {inbox.MAX_INPUT_BYTES // 2**20} MiB at most. Put the text in a file in the workspace, "
        "and name the file"
    )
