"""Schedules, on a real server. Most tests choose their firings' times by a backfill, and so wait for no clock."""

import base64
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from temporalio import client as temporal
from temporalio.service import RPCError
from temporalio.worker import Replayer

from dawam import DawamError, Settings, UnknownSessionError, UsageError
from dawam.workflows.relay import Relay
from support.durable import GATED, echo, ended, handle, held
from support.rig import until
from support.schedules import YEARLY, fire, firing_id, relays, schedule_of, sweep

SECOND = timedelta(seconds=1)


@pytest.fixture
async def rig(rig):
    rig.provider.script = echo
    yield rig
    await sweep(rig)


async def inputs(rig):
    with suppress(UnknownSessionError):
        ids = [getattr(item, "input", item).id for item in await rig.items() if item.kind in ("input", "arrived")]
        return list(dict.fromkeys(ids))
    return []


async def answered(rig, year):
    await fire(rig, year)
    await until(lambda: has_input(rig, year))
    return await rig.client.wait(rig.session, firing_id(rig, year))


async def has_input(rig, year):
    return firing_id(rig, year) in await inputs(rig)


async def skipped(rig, count):
    return (await schedule_of(rig).describe()).info.num_actions_skipped_overlap >= count


async def waiting_relay(rig):
    """The relay that waits for the answer to an earlier firing."""
    for relay in await relays(rig):
        pending = (await relay.describe()).raw_description.pending_activities
        if pending and pending[0].last_failure.application_failure_info.type == "Overlap":
            return relay
    return None


@pytest.mark.slow
async def test_firing_starts_the_session_with_its_settings_and_a_relay_replays(rig):
    (folder := rig.workspace / "inner").mkdir()
    settings = Settings(model="chat:other", workspace=str(folder), approvals={"Bash": "deny"})
    added = await rig.client.schedule(rig.session, "Report", cron=YEARLY, settings=settings)
    assert await rig.client.schedules() == [added]
    assert (added.prompt, added.settings, added.task_queue) == ("Report", settings, rig.queue)
    async with await rig.worker():
        assert (await answered(rig, 2020)).text == "re: Report"
        (relay,) = await relays(rig)
        await relay.result()
    status = await rig.client.status(rig.session)
    assert (status.model, status.workspace) == ("chat:other", str(folder))
    replayer = Replayer(workflows=[Relay], data_converter=rig.temporal.data_converter, debug_mode=True)
    await replayer.replay_workflow(await relay.fetch_history())


@pytest.mark.slow
async def test_interval_fires_by_the_clock_until_it_is_removed(rig):
    async def three():
        return len(set(await inputs(rig))) >= 3

    async with await rig.worker():
        await rig.client.schedule(rig.session, "Tick", every=SECOND)
        await until(three)
        await rig.client.unschedule(rig.session)
    ids = await inputs(rig)
    assert ids == sorted(set(ids))
    assert await rig.client.schedules() == []


@pytest.mark.slow
async def test_backfill_delivers_each_time_once_however_often_it_is_run(rig):
    await rig.client.schedule(rig.session, "Report", cron=YEARLY)
    async with await rig.worker():
        await fire(rig, 2020, 2021, overlap="BUFFER_ALL")
        await until(lambda: has_input(rig, 2021))
        await fire(rig, 2020, 2022, overlap="BUFFER_ALL")
        await until(lambda: has_input(rig, 2022))
        await rig.client.wait(rig.session, firing_id(rig, 2022))
    assert len(await relays(rig)) == 5
    assert await inputs(rig) == [firing_id(rig, year) for year in (2020, 2021, 2022)]
    assert len(rig.provider.requests) == 3


@pytest.mark.slow
async def test_relay_that_is_run_again_after_its_delivery_doubles_nothing(rig):
    """To the session, this is what a worker's death between the signal and the activity's end looks like."""
    await rig.client.schedule(rig.session, f"$ {GATED}", cron=YEARLY)
    async with await rig.worker():
        await fire(rig, 2020)
        await until((rig.workspace / "f").exists)
        await (await relays(rig))[0].result()
        await fire(rig, 2020, overlap="BUFFER_ALL")

        async def second():
            return (await relays(rig))[1:]

        await (await until(second))[0].result()
        (rig.workspace / "go").touch()
        await rig.client.wait(rig.session, firing_id(rig, 2020))
    assert (await inputs(rig), (rig.workspace / "f").read_text()) == ([firing_id(rig, 2020)], "x\n")


@pytest.mark.slow
async def test_with_no_worker_one_firing_waits_and_the_rest_are_skipped(rig):
    await rig.client.schedule(rig.session, "Report", cron=YEARLY)
    await fire(rig, 2010, 2019)
    await until(lambda: skipped(rig, 9))
    (relay,) = await relays(rig)
    async with await rig.worker():
        await relay.result()
        await rig.client.wait(rig.session, firing_id(rig, 2010))
    assert await inputs(rig) == [firing_id(rig, 2010)]
    assert (await rig.client.schedules())[0].skipped == 9


@pytest.mark.slow
async def test_behind_a_long_task_one_firing_waits_and_the_rest_are_skipped(rig):
    await rig.client.schedule(rig.session, f"$ {GATED}", cron=YEARLY)
    async with await rig.worker():
        await fire(rig, 2010)
        await until((rig.workspace / "f").exists)
        await fire(rig, 2011, 2019)
        await until(lambda: skipped(rig, 8))
        relay = await until(lambda: waiting_relay(rig))
        assert await inputs(rig) == [firing_id(rig, 2010)]
        (rig.workspace / "go").touch()
        await relay.result()
        await rig.client.wait(rig.session, firing_id(rig, 2011))
    assert await inputs(rig) == [firing_id(rig, 2010), firing_id(rig, 2011)]


@pytest.mark.slow
async def test_firing_that_its_session_has_not_read_holds_the_next_back(rig):
    await rig.client.schedule(rig.session, "Report", cron=YEARLY)
    await rig.temporal.start_workflow("Session", id=rig.session, task_queue=f"{rig.queue}-unpolled")
    async with await rig.worker():
        await fire(rig, 2010, 2011, overlap="BUFFER_ALL")
        relay = await until(lambda: waiting_relay(rig))
        await rig.client.unschedule(rig.session)
        assert (await relay.describe()).status.name == "TERMINATED"
    assert len((await rig.client._logs.view(rig.session, with_pending=True)).pending) == 1


@pytest.mark.slow
async def test_settings_hold_for_firings_alone_and_loosen_nothing_in_a_session_that_exists(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello", settings=Settings(approvals={"Bash": "ask"}))
        await rig.client.stop(rig.session)
        settings = Settings(model="chat:other", approvals={})
        await rig.client.schedule(rig.session, "$ true", cron=YEARLY, settings=settings)
        await fire(rig, 2020)
        await rig.client.approve(rig.session, *await held(rig))
        await rig.client.wait(rig.session, firing_id(rig, 2020))
        await rig.client.ask(rig.session, "Again")
    assert [seen.model for seen in rig.provider.requests] == ["scripted", "other", "other", "scripted"]


@pytest.mark.slow
async def test_firing_resumes_a_session_that_was_terminated_in_the_firing_before(rig):
    await rig.client.schedule(rig.session, f"$ {GATED}", cron=YEARLY)
    async with await rig.worker():
        await fire(rig, 2020)
        await until((rig.workspace / "f").exists)
        await handle(rig).terminate()
        (rig.workspace / "go").touch()
        assert (await answered(rig, 2021)).state == "answered"


@pytest.mark.slow
async def test_removing_a_session_removes_its_schedule_but_a_refusal_does_not(rig):
    await rig.client.schedule(rig.session, "Report", cron=YEARLY)
    with pytest.raises(UnknownSessionError):
        await rig.client.remove(rig.session)
    async with await rig.worker():
        await answered(rig, 2020)
        with pytest.raises(UsageError, match="is open"):
            await rig.client.remove(rig.session)
        assert len(await rig.client.schedules()) == 1
        await rig.client.stop(rig.session)
        await ended(rig)
        await rig.client.remove(rig.session)
    assert await rig.client.schedules() == []


async def test_relay_that_outlives_its_schedule_sends_nothing(rig):
    await rig.client.schedule(rig.session, "Report", cron=YEARLY)
    await fire(rig, 2020)
    (relay,) = await until(lambda: relays(rig))
    await schedule_of(rig).delete()
    async with await rig.worker():
        await relay.result()
    assert await rig.client._logs.history.describe(rig.session) is None


async def test_cron_is_read_in_its_time_zone_and_an_interval_counts_from_now(rig):
    zoned = await rig.client.schedule(rig.session, "Go", cron="30 9 * * MON-FRI", time_zone="Asia/Kolkata")
    there = zoned.next_at.astimezone(ZoneInfo("Asia/Kolkata"))
    assert (there.hour, there.minute, there.weekday() < 5) == (9, 30, True)
    plain = await rig.client.schedule(f"{rig.session}-b", "Go", cron="@daily")
    assert (plain.time_zone, plain.next_at.hour) == ("UTC", 0)
    before, week = datetime.now(UTC), timedelta(days=7)
    weekly = await rig.client.schedule(f"{rig.session}-c", "Go", every=week)
    assert before - SECOND <= weekly.next_at - week <= datetime.now(UTC)


async def test_wrong_schedule_is_refused_with_its_cause_and_leaves_nothing(rig):
    cases = [
        ({}, "either a cron expression or an interval"),
        ({"cron": YEARLY, "every": SECOND}, "not both"),
        ({"cron": ""}, "five fields"),
        ({"cron": "every day"}, "five fields"),
        ({"cron": "0 0 9 * * *"}, "five fields"),
        ({"cron": "0 25 * * *"}, "Bad hour"),
        ({"cron": "0 8 * * FRI#2"}, "second Friday"),
        ({"cron": "0 8 L * *"}, "Temporal refuses"),
        ({"cron": "@reboot"}, "five fields"),
        ({"cron": "@sometimes"}, "@sometimes"),
        ({"cron": "0 0 0 30 2 * *"}, "no time in the future"),
        ({"cron": "CRON_TZ=UTC 0 9 * * *"}, "time zone apart"),
        ({"cron": YEARLY, "time_zone": "Mars/Olympus"}, "unknown time zone"),
        ({"cron": YEARLY, "time_zone": ""}, "Europe/Berlin"),
        ({"every": SECOND, "time_zone": "UTC"}, "not with an interval"),
        ({"every": SECOND / 2}, "from 1 s"),
        ({"every": SECOND * 1.5}, "whole seconds"),
        ({"every": 60}, "a duration"),
        ({"every": SECOND, "prompt": " "}, "the text is empty"),
        ({"every": SECOND, "prompt": "x" * 70_000}, "60 KiB"),
        ({"every": SECOND, "session": "a\nb"}, "a session id must be"),
    ]
    for arguments, cause in cases:
        with pytest.raises(UsageError, match=cause):
            await rig.client.schedule(**{"session": rig.session, "prompt": "Go"} | arguments)
    with pytest.raises(UsageError, match="has no schedule"):
        await rig.client.unschedule(rig.session)
    await rig.client.schedule(rig.session, "First", cron=YEARLY)
    with pytest.raises(UsageError, match="has a schedule already"):
        await rig.client.schedule(rig.session, "Second", cron=YEARLY)
    assert [one.prompt for one in await rig.client.schedules()] == ["First"]


async def test_schedules_of_others_are_neither_listed_nor_removed(rig):
    action = temporal.ScheduleActionStartWorkflow("Billing", id="billing", task_queue="unpolled")
    theirs = temporal.Schedule(action, temporal.ScheduleSpec(cron_expressions=[YEARLY]))
    handles = [await rig.temporal.create_schedule(name, theirs) for name in (rig.session, schedule_of(rig).id)]
    await rig.client.schedule(f"{rig.session}-b", "Go", cron=YEARLY)
    assert [one.session for one in await rig.client.schedules()] == [f"{rig.session}-b"]
    with pytest.raises(UsageError, match="has no schedule"):
        await rig.client.unschedule(rig.session)
    with pytest.raises(UsageError, match="not Dawam's"):
        await rig.client.schedule(rig.session, "Go", cron=YEARLY)
    assert [(await one.describe()).schedule.action.workflow for one in handles] == ["Billing"] * 2


@pytest.mark.slow
async def test_prompt_is_encrypted_wherever_temporal_keeps_it(rig):
    keyless = rig.client
    rig.setenv(DAWAM_ENCRYPTION_KEYS=f"k1:{base64.b64encode(os.urandom(32)).decode()}")
    rig.client = await rig.connect()
    await rig.client.schedule(rig.session, "hush-1", cron=YEARLY, settings=Settings(context="hush-2"))
    async with await rig.worker():
        assert (await answered(rig, 2020)).text == "re: hush-1"
    kept = [(await schedule_of(rig).describe()).raw_description]
    for one in (*await relays(rig), handle(rig)):
        kept += (await one.fetch_history()).events
    assert b"hush" not in b"".join(message.SerializeToString() for message in kept)
    with pytest.raises(DawamError, match=f"{rig.session}.*DAWAM_ENCRYPTION_KEYS"):
        await keyless.schedules()
    await keyless.unschedule(rig.session)
    with pytest.raises(RPCError):
        await schedule_of(rig).describe()
