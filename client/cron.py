"""Making a Temporal Schedule fire when crontab would.

Temporal reads the same five fields, but it differs from crontab in three ways:

1. It wants both the day of the month and the day of the week to match, where crontab takes either. So each gets an
   expression of its own.
2. It passes over a time that the clock skips in spring, where crontab fires right after the change. That moment is
   added.
3. Around the hour that the clock repeats in autumn, it may fire twice, late or not at all, depending on the zone. So
   those hours are skipped, and crontab's times in them are added. A skip applies to added times too, so it covers only
   each minute's first second, and these fire in the next. The same is done for a day whose midnight the clock skips,
   since Temporal may take it for the weekday before.

A schedule's calendar has only local times, which are ambiguous here. So a moment is added as an interval that
reaches from 1970 to that moment, and will not come round again for over fifty years. cronsim, which follows Debian's
cron, says when crontab fires.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from temporalio.client import ScheduleCalendarSpec, ScheduleIntervalSpec, ScheduleRange, ScheduleSpec

from dawam.session.errors import UsageError

_SECOND, _HOUR, _WEEK = timedelta(seconds=1), timedelta(hours=1), timedelta(weeks=1)
_WEEKS = range(-3 * 52, 30 * 52)
"""The weeks, counted from now, that are searched for clock changes. Past weeks are included for backfills."""
_MAX_ADDED = 2000
_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def spec_of(cron: str, time_zone: str) -> ScheduleSpec:
    fields, zone = _fields(cron), _zone(time_zone)
    if len(fields) == 7:
        # crontab has no such form, so it means what it does in Temporal.
        return ScheduleSpec(cron_expressions=[cron], time_zone_name=time_zone)
    minute, hour, day, month, weekday = fields
    restricts_both_days = not day.startswith("*") and not weekday.startswith("*")
    days = [(day, "*"), ("*", weekday)] if restricts_both_days else [(day, weekday)]
    try:
        added, skipped = _around_clock_changes(" ".join(fields), zone)
    except CronSimError as error:
        raise UsageError(
            f"{cron!r} is not a cron expression: {error}. See crontab(5) for what a field may hold"
        ) from None
    return ScheduleSpec(
        cron_expressions=[f"{minute} {hour} {day} {month} {weekday}" for day, weekday in days],
        intervals=[ScheduleIntervalSpec(timedelta(seconds=moment.timestamp())) for moment in added],
        skip=skipped,
        time_zone_name=time_zone,
    )


def _fields(cron: str) -> list[str]:
    """Split an expression into its fields. Refuse the forms that Temporal would read differently from the user."""
    if "TZ=" in cron:
        raise UsageError("give the time zone apart from the cron expression")
    if "#" in cron:
        # Temporal would read FRI#2 as every Friday, followed by a comment.
        raise UsageError("a cron expression has no #. For a day such as the second Friday, write '0 0 8 8-14 * FRI *'")
    fields = _SHORTHANDS.get(cron.strip(), cron).split()
    # Many schedulers read the first of six fields as seconds, while Temporal reads the last as the year.
    if len(fields) not in (5, 7) or not "".join(fields).isprintable():
        raise UsageError(
            f"{cron!r} is not a cron expression. One has five fields, as in '30 9 * * MON-FRI': the minute, the hour, "
            "the day of the month, the month and the day of the week"
        )
    return fields


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"unknown time zone {name!r}. Give a name such as Europe/Berlin") from None


def _around_clock_changes(cron: str, zone: ZoneInfo) -> tuple[list[datetime], list[ScheduleCalendarSpec]]:
    """The moments to add, and the hours to skip."""
    # Shorten names such as Monday for cronsim. Temporal accepts the full names, and checks their spelling itself.
    cron = re.sub("([A-Za-z]{3})[A-Za-z]+", r"\1", cron)
    CronSim(cron, datetime.now(UTC))  # Reject an invalid expression even if the zone's clock never changes.

    def times(start: datetime, end: datetime) -> list[datetime]:
        following = (time.astimezone(UTC) for time in CronSim(cron, (start - _SECOND).astimezone(zone)))
        return list(takewhile(lambda time: time < end, following))

    names_weekday = not cron.endswith(" *")
    added: list[datetime] = []
    skipped: list[ScheduleCalendarSpec] = []
    for change, goes_forward in _clock_changes(zone):
        if len(added) > _MAX_ADDED:
            break
        skips_midnight = goes_forward and (change - _SECOND).astimezone(zone).hour == 23
        if skips_midnight and names_weekday:
            added += [time + _SECOND for time in times(change, change + 23 * _HOUR)]
            skipped.append(replace(_whole_hour(change.astimezone(zone)), hour=[ScheduleRange(0, 23)]))
        elif goes_forward:
            added += times(change, change + _SECOND)
        elif times(change - 2 * _HOUR, change + _HOUR):
            added += [time + _SECOND for time in times(change - 2 * _HOUR, change + 2 * _HOUR)]
            skipped += [_whole_hour((change + hours * _HOUR).astimezone(zone)) for hours in (-2, -1, 1)]
    return added, skipped


def _clock_changes(zone: ZoneInfo) -> Iterator[tuple[datetime, bool]]:
    """The moment of each change, and whether the clock goes forward."""

    def offset(moment: datetime) -> timedelta:
        return moment.astimezone(zone).utcoffset() or timedelta()

    def change_after(start: datetime) -> datetime:
        seconds = range(_WEEK // _SECOND)
        return start + _SECOND * bisect_left(seconds, True, key=lambda n: offset(start + n * _SECOND) != offset(start))

    now = datetime.now(UTC).replace(microsecond=0)
    for start in (now + weeks * _WEEK for weeks in _WEEKS):
        if offset(start) != offset(start + _WEEK):
            yield change_after(start), offset(start) < offset(start + _WEEK)


def _whole_hour(local: datetime) -> ScheduleCalendarSpec:
    return ScheduleCalendarSpec(
        minute=[ScheduleRange(0, 59)],
        hour=[ScheduleRange(local.hour)],
        day_of_month=[ScheduleRange(local.day)],
        month=[ScheduleRange(local.month)],
        year=[ScheduleRange(local.year)],
    )
