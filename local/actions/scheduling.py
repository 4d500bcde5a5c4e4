"""Checking a new schedule, and finding out whether a schedule's firings are served."""

from dataclasses import dataclass
from typing import Literal

from dawam.client import schedules, sending
from dawam.client.connection import Connection
from dawam.client.presence import is_polled
from dawam.client.schedules import Schedule as Schedule
from dawam.local.hosting import Hosting, local_workspace
from dawam.local.serving import is_served
from dawam.session.errors import DawamError, UsageError
from dawam.workflows.payloads import firing_prefix

from .calls import require_a_person


class OnAnotherQueueError(UsageError):
    def __init__(self, session: str, queue: str) -> None:
        super().__init__(f"the session {session!r} is on the queue {queue}")


@dataclass(frozen=True)
class Service:
    """Who serves a schedule's firings, and what a worker would need to do so."""

    by: Literal["queue", "command", "nobody"]
    """The queue's workers, a command such as `chat` that serves the session locally, or nobody."""
    workspace: str | None = None
    worker_settings: tuple[str, ...] = ()
    """The names of the worker settings in the session's hosting record."""


@dataclass(frozen=True)
class Listed:
    schedule: Schedule
    unserved_queue: str | None
    last_firing: str | None
    """The state of the answer to the latest firing that the session remembers."""


async def check_new(connection: Connection, session: str, task_queue: str | None, *, sets_rules: bool) -> bool:
    """Refuse a schedule that this session cannot be given, and return whether the session exists."""
    found = await sending.locate(connection, session)
    if found.exists and sets_rules:
        require_a_person("change a session's rules")
    if task_queue and found.queue and found.queue != task_queue:
        raise OnAnotherQueueError(session, found.queue)
    return found.exists


async def has_schedule(connection: Connection, session: str) -> bool:
    return await schedules.exists(connection, session)


async def service_of(connection: Connection, schedule: Schedule) -> Service:
    session, queue = schedule.session, schedule.task_queue
    if await is_polled(connection, queue):
        return Service("queue")
    workspace = schedule.settings.workspace or local_workspace((await connection.view(session)).state)
    has_command, hosting = await is_served(connection, session, queue), await Hosting.recall(connection, session)
    return Service("command" if has_command else "nobody", workspace, tuple(hosting.settings) if hosting else ())


async def listed(connection: Connection) -> tuple[list[Listed], list[DawamError]]:
    """All schedules, and an error for each one that could not be read."""
    found, errors = await schedules.list_all(connection)
    rows = []
    for one in found:
        try:
            rows.append(
                Listed(one, await _unserved_queue(connection, one), await _last_firing(connection, one.session))
            )
        except DawamError as error:
            errors.append(DawamError(f"{one.session}: {error}"))
    return rows, errors


async def _unserved_queue(connection: Connection, schedule: Schedule) -> str | None:
    """The first queue that lacks a worker. If the session has moved, its queue and its schedule's both need one."""
    for queue in (schedule.task_queue, (await sending.locate(connection, schedule.session)).queue):
        if queue and not await is_served(connection, schedule.session, queue):
            return queue
    return None


async def _last_firing(connection: Connection, session: str) -> str | None:
    inputs = (await connection.view(session)).state.inputs
    firings = [one for one in (*inputs.answers, *inputs.malformed) if one.startswith(firing_prefix(session))]
    return inputs.answer(max(firings)).state if firings else None
