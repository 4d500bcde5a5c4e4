"""Sessions' schedules. Each is a Temporal Schedule that starts a relay workflow, and a session has at most one.

A Temporal Schedule counts as Dawam's only if it has Dawam's form of id and starts the relay. Others are left alone.
"""

import asyncio
import math
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from temporalio import client as temporal
from temporalio.api.common.v1 import Payload
from temporalio.service import RPCError, RPCStatusCode

from dawam.session.errors import DawamError, UsageError
from dawam.session.record import Record
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.subagents.protocol import check_session_id
from dawam.store.log.visibility import fetch_page
from dawam.workflows.payloads import INLINE_BYTES, RELAY, ScheduledInput, schedule_id
from dawam.workflows.scheduling import task_timeout

from . import building, sending
from .connection import Connection
from .cron import spec_of

_SECOND = timedelta(seconds=1)
_MAX_INTERVAL = timedelta(days=3650)
_MAX_BYTES = INLINE_BYTES - 4096
"""A larger payload would go to the blob store at each firing, where nothing would delete it."""
_INDEX_SECONDS = 5
_ABSENT = (RPCStatusCode.NOT_FOUND, RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED)
"""These statuses mean "no schedule", so that sessions also work in a namespace that does not allow schedules."""


class Schedule(Record):
    """A session's schedule. It has either `cron` and `time_zone`, or `every`."""

    session: str
    prompt: str
    settings: Settings
    cron: str | None
    time_zone: str | None
    every: timedelta | None
    task_queue: str
    """The workers of this queue deliver the firings."""
    next_at: datetime | None
    """When the schedule next fires. None while it is paused in Temporal, or if it will never fire again."""
    skipped: int
    """How many firings were skipped because an earlier one was still waiting."""


class Timing(NamedTuple):
    cron: str | None
    every: timedelta | None
    time_zone: str | None


async def add(
    connection: Connection, session: str, prompt: str, timing: Timing, settings: SettingsPatch, default_queue: str
) -> Schedule:
    spec, cron = _spec(*timing), timing.cron
    scheduled = building.checked(
        ScheduledInput, session=session, prompt=building.external(prompt).text, settings=settings, cron=cron
    )
    if len(scheduled.to_json()) > _MAX_BYTES:
        raise UsageError(
            f"a schedule's prompt and settings may have {_MAX_BYTES // 1024} KiB at most. Put the text in a file in "
            "the workspace, and name the file"
        )
    queue = (await sending.locate(connection, session)).queue or default_queue
    action = temporal.ScheduleActionStartWorkflow(
        RELAY, scheduled, id=schedule_id(session), task_queue=queue, task_timeout=task_timeout(queue)
    )
    policy = temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.SKIP)
    with connection.explaining():
        try:
            handle = await connection.temporal.create_schedule(action.id, temporal.Schedule(action, spec, policy))
        except temporal.ScheduleAlreadyRunningError:
            if not await exists(connection, session):
                raise UsageError(f"the id {action.id!r} is taken by a Temporal Schedule that is not Dawam's") from None
            raise UsageError(f"the session {session!r} has a schedule already. Remove that one first") from None
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            given = f"{cron!r} in the time zone {spec.time_zone_name!r}" if cron else str(timing.every)
            raise UsageError(f"Temporal refuses the schedule {given}: {error.message}") from None
        added = await _read(connection, await handle.describe())
        if added.next_at is None:
            await handle.delete()
            raise UsageError(f"the cron expression {cron!r} matches no time in the future")
        # Temporal's index lags, and a listing that follows at once should have the new schedule.
        with suppress(TimeoutError):
            async with asyncio.timeout(_INDEX_SECONDS):
                while session not in await _listed(connection):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
    return added


async def list_all(connection: Connection) -> tuple[list[Schedule], list[DawamError]]:
    """Return the schedules, sorted by session, and an error for each one that cannot be read.

    A schedule is unreadable if it was created under other encryption keys, for example.
    """
    found, errors = [], []
    with connection.explaining():
        for session in sorted(await _listed(connection)):
            if description := await _describe(connection, session):
                try:
                    found.append(await _read(connection, description))
                except DawamError as error:
                    errors.append(DawamError(f"the schedule of {session!r} cannot be read: {error}"))
    return found, errors


async def exists(connection: Connection, session: str) -> bool:
    return await queue_of(connection, session) is not None


async def queue_of(connection: Connection, session: str) -> str | None:
    description = await _describe(connection, session)
    return _action(description).task_queue if description else None


async def is_removed(connection: Connection, session: str) -> bool:
    """Whether the session has no schedule. Unlike `exists`, this raises if Temporal refuses to say."""
    return await _describe(connection, session, absent=[RPCStatusCode.NOT_FOUND]) is None


async def discard(connection: Connection, session: str, *, made_before: float = math.inf) -> bool:
    """Delete the session's schedule and any firing that is not delivered yet. Returns whether it had a schedule."""
    description = await _describe(connection, session)
    if not description or description.info.created_at.timestamp() >= made_before:
        return False
    with connection.explaining():
        try:
            await connection.temporal.get_schedule_handle(description.id).delete()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
    await _end_relays(connection, description, "its schedule was removed")
    return True


async def discard_if_closed(connection: Connection, session: str) -> None:
    """Delete the schedule of a session that is about to be removed, since a firing would start it again.

    A session that is open or does not exist cannot be removed, so it keeps its schedule.
    """
    if not await exists(connection, session):
        return
    if latest := await sending.latest_run(connection, session):
        is_closed = latest.close_time is not None
    else:
        # A session with no run, such as a new fork, counts as closed.
        is_closed = (await sending.locate(connection, session)).exists
    if is_closed:
        await discard(connection, session)


async def remove(connection: Connection, session: str) -> None:
    if not await discard(connection, session):
        raise UsageError(f"the session {session!r} has no schedule. List them with: dawam schedule ls")


async def move(connection: Connection, session: str, queue: str) -> None:
    """Move the session's schedule, if it has one, to another queue, whose workers then deliver the firings."""
    description = await _describe(connection, session)
    if not description or _action(description).task_queue == queue:
        return
    action = _action(description)
    action.task_queue, action.task_timeout = queue, task_timeout(queue)
    update = temporal.ScheduleUpdate(replace(description.schedule, action=action))
    with connection.explaining():
        await connection.temporal.get_schedule_handle(description.id).update(lambda _: update)
    # A relay left waiting on the old queue would cause every later firing to be skipped.
    await _end_relays(connection, await _describe(connection, session) or description, "its session has moved")


def _spec(cron: str | None, every: timedelta | None, time_zone: str | None) -> temporal.ScheduleSpec:
    if cron is not None and every is None:
        return spec_of(cron, "UTC" if time_zone is None else time_zone)
    if every is None or cron is not None:
        raise UsageError("a schedule needs either a cron expression or an interval, and not both")
    if time_zone is not None:
        raise UsageError("a time zone goes with a cron expression, not with an interval")
    if not isinstance(every, timedelta) or not _SECOND <= every <= _MAX_INTERVAL or every % _SECOND:
        raise UsageError(f"an interval is a duration of whole seconds, from 1 s to {_MAX_INTERVAL.days} days")
    # Temporal counts intervals from 1970. The offset makes them count from now.
    return temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(every, int(time.time()) * _SECOND % every)])


async def _listed(connection: Connection) -> set[str]:
    prefix = schedule_id("")
    listing, ids = await connection.temporal.list_schedules(), []
    while listing.current_page is None or listing.next_page_token:
        await fetch_page(listing)
        ids += [one.id for one in listing.current_page or ()]
    return {one.removeprefix(prefix) for one in ids if one.startswith(prefix) and one != prefix}


async def _describe(
    connection: Connection, session: str, absent: Container[RPCStatusCode] = _ABSENT
) -> temporal.ScheduleDescription | None:
    check_session_id(session)
    with connection.explaining():
        try:
            description = await connection.temporal.get_schedule_handle(schedule_id(session)).describe()
        except RPCError as error:
            if error.status not in absent:
                raise
            return None
    return description if _action(description).workflow == RELAY else None


def _action(description: temporal.ScheduleDescription) -> temporal.ScheduleActionStartWorkflow:
    assert isinstance(description.schedule.action, temporal.ScheduleActionStartWorkflow)
    return description.schedule.action


async def _read(connection: Connection, description: temporal.ScheduleDescription) -> Schedule:
    action, spec, info = _action(description), description.schedule.spec, description.info
    payloads = [one for one in action.args if isinstance(one, Payload)]
    scheduled: ScheduledInput = await connection.logs.history.decode(payloads, ScheduledInput)
    return Schedule(
        session=scheduled.session,
        prompt=scheduled.prompt,
        settings=Settings.model_validate(scheduled.settings),
        cron=scheduled.cron,
        time_zone=spec.time_zone_name,
        every=spec.intervals[0].every if spec.intervals and not scheduled.cron else None,
        task_queue=action.task_queue,
        next_at=None if description.schedule.state.paused else next(iter(info.next_action_times), None),
        skipped=info.num_actions_skipped_overlap,
    )


async def _end_relays(connection: Connection, description: temporal.ScheduleDescription, reason: str) -> None:
    for running in description.info.running_actions:
        assert isinstance(running, temporal.ScheduleActionExecutionStartWorkflow)
        with suppress(RPCError):  # It may have ended meanwhile.
            await connection.temporal.get_workflow_handle(running.workflow_id).terminate(reason=reason)
