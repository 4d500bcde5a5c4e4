"""A cron line fires when it would in crontab. The server itself says which times its schedule has."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

from dawam.client import schedules
from support.schedules import schedule_of, sweep


@pytest.fixture
async def rig(rig):
    yield rig
    await sweep(rig)


async def times(rig, zone, start, days):
    request = ListScheduleMatchingTimesRequest(
        namespace=rig.temporal.namespace,
        schedule_id=schedule_of(rig).id,
        start_time=start - timedelta(seconds=1),
        end_time=start + timedelta(days=days, seconds=-1),
    )
    found = await rig.temporal.workflow_service.list_schedule_matching_times(request)
    return [time.ToDatetime(UTC).astimezone(ZoneInfo(zone)) for time in found.start_time]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 8 15 * FRI", [5, 12, 15, 19, 26]),
        ("0 8 1,12 * Friday", [1, 5, 12, 19, 26]),
        ("0 8 */2 * FRI", [5, 19]),
        ("0 8 * * 7", [7, 14, 21, 28]),
        ("0 0 8 8-14 * FRI *", [12]),
    ],
)
async def test_day_of_the_month_and_day_of_the_week(rig, cron, days):
    await rig.client.schedule(rig.session, "Go", cron=cron)
    assert [time.day for time in await times(rig, "UTC", datetime(2035, 1, 1, tzinfo=UTC), 31)] == days


@pytest.mark.parametrize(
    ("zone", "day", "cron", "expected"),
    [
        ("Europe/Berlin", "2035-03-25", "30 2 * * *", "03:00+0200"),
        ("Europe/Berlin", "2035-03-25", "*/30 2 * * *", ""),
        ("Europe/Berlin", "2035-10-28", "30 2 * * *", "02:30+0200"),
        ("Europe/Berlin", "2035-10-28", "30 1,3 * * *", "01:30+0200 03:30+0100"),
        ("Europe/Berlin", "2035-10-28", "*/30 2 * * *", "02:00+0200 02:30+0200 02:00+0100 02:30+0100"),
        ("Europe/London", "2035-10-28", "@daily", "00:00+0100"),
        ("America/New_York", "2035-11-04", "30 1 * * *", "01:30-0400"),
        ("America/Santiago", "2035-09-02", "@daily", "01:00-0300"),
        ("America/Santiago", "2035-09-02", "0 9 * * SUN", "09:00-0300"),
    ],
)
async def test_day_on_which_the_clock_changes(rig, zone, day, cron, expected):
    added = await rig.client.schedule(rig.session, "Go", cron=cron, time_zone=zone)
    assert (added.cron, added.every, added.time_zone) == (cron, None, zone)
    # A move writes the schedule back as it was read.
    await schedules.move(rig.client._connection, rig.session, f"{rig.queue}-2")
    found = await times(rig, zone, datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=1), 3)
    assert " ".join(f"{time:%H:%M%z}" for time in found if str(time.date()) == day) == expected
