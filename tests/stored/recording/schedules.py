"""The scene of a schedule. Its firings are backfilled, so it waits for no clock."""

from datetime import UTC, datetime

from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from dawam import Settings
from support.durable import ended
from support.rig import until

CRON = "0 0 0 1 6 * 2020-2022,2099"
"""Fires by the clock neither while a scene is played, nor when a test starts its server years later."""


async def fire(temporal, session, year):
    """Start the relay of this year's firing, and return its handle."""
    schedule = temporal.get_schedule_handle(f"dawam-schedule:{session}")
    span = datetime(year, 1, 1, tzinfo=UTC), datetime(year, 12, 31, tzinfo=UTC)
    await schedule.backfill(ScheduleBackfill(*span, ScheduleOverlapPolicy.BUFFER_ALL))

    async def started():
        actions = (await schedule.describe()).info.recent_actions
        return [one.action.workflow_id for one in actions if one.scheduled_at.year == year]

    return temporal.get_workflow_handle((await until(started))[0])


def firing_id(session, year):
    return f"dawam-schedule:{session}@{year}-06-01T00:00:00Z"


async def schedules(stage):
    """One firing starts the session, the next waits for its answer, and the last resumes the session."""
    session = stage.session
    await stage.client.schedule(session, "$ echo report", cron=CRON, settings=Settings(approvals={"Bash": "ask"}))

    async def approve(relay, year):
        await relay.result()
        await stage.client.approve(session, await stage.call_waiting_for("approval"))
        await stage.wait(firing_id(session, year))

    async def is_retried():
        return any(one.attempt > 1 for one in (await second.describe()).raw_description.pending_activities)

    async with await stage.worker():
        first = await fire(stage.temporal, session, 2020)
        await first.result()
        second = await fire(stage.temporal, session, 2021)
        await until(is_retried)
        await approve(first, 2020)
        await approve(second, 2021)
        await stage.client.stop(session)
        await ended(stage)
        await approve(await fire(stage.temporal, session, 2022), 2022)
        await stage.client.stop(session)


SCENES = [schedules]
