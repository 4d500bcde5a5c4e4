"""A server with production's default limits is enough, since ordinary life asks nothing of its visibility store."""

import asyncio
import shutil
import time
from dataclasses import replace

import pytest
from temporalio.service import RPCError, RPCStatusCode

from dawam import Settings, embedded
from dawam.activities.orphans import cleanup, inputs
from dawam.store.log import hidden_runs, visibility
from dawam.store.log.follower import Follower
from dawam.store.log.reader import Logs
from support.default_server import use_default_limits
from support.delegating import ONE, calls_that, tree_worker
from support.durable import control, echo, ended, handle, roll_over, said, signal
from support.rig import until

pytestmark = pytest.mark.slow
VISIBILITY = ("list_workflow_executions", "count_workflow_executions", "list_schedules")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    use_default_limits(folder := tmp_path_factory.mktemp("temporal"))
    yield embedded.start(folder, ports=None)
    embedded.stop(folder)


class Listings(list):
    """The visibility requests of this process. The first `refusals` of them are refused, as by the rate limit."""

    refusals = 0


@pytest.fixture
def listings(rig, monkeypatch):
    service, made = type(rig.temporal.service_client), Listings()
    call = service._rpc_call

    async def counted(self, rpc, req, *arguments, **options):
        if rpc in VISIBILITY:
            made.append(req.query)
            if len(made) <= made.refusals:
                raise RPCError("namespace rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b"")
        return await call(self, rpc, req, *arguments, **options)

    rig.provider.script = echo
    monkeypatch.setattr(service, "_rpc_call", counted)
    return made


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(cleanup, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(inputs, "LAG_SECONDS", 0.1)


async def indexed(rig, status, count=1):
    async def is_listed():
        query = f"WorkflowId = '{rig.session}' AND ExecutionStatus = '{status}'"
        return (await rig.temporal.count_workflows(query)).count == count

    await until(is_listed)


async def test_ordinary_life_makes_no_visibility_request(rig, listings, quick_sweeps):
    async def follow():
        return [item async for item in client.follow(session)]

    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    client, session, fork = rig.client, rig.session, f"{rig.session}-fork"
    async with await tree_worker(rig):
        sent = await client.send(session, "agent call refund", settings=Settings(labels={"of": session}))
        following = asyncio.create_task(follow())
        await until(lambda: calls_that(rig, "approval"))
        await roll_over(rig)
        await client.approve(session, f"{ONE}/{ONE}")
        assert "paid" in (await client.wait(session, sent)).text
        await client.stop(session)
        assert await following == await rig.items()
        await client.ask(session, "say again")
        await client.fork(session, (await client.status(session)).seq, new=fork)
        await client.ask(fork, "say more")
        await client.fork(session, 3)
        await client.export(session, rig.folder / "copy.zip")
        statuses = await asyncio.gather(*(client.status(fork) for _ in range(150)))
    assert ({status.state for status in statuses}, listings) == ({"idle"}, [])
    await client.find_page(labels={"of": session})
    assert len(listings) == 1


async def test_sessions_of_a_plain_client_open_with_no_listing_and_then_share_one(rig, listings, monkeypatch):
    sessions = [f"{rig.session}-{number}" for number in range(3)]
    monkeypatch.setattr(cleanup, "SWEEP_SECONDS", 3600)
    async with await rig.worker():
        for rig.session in sessions:
            for text in ("One", "Two"):
                await signal(rig, said(text))
                assert (await rig.client.wait(rig.session, text)).text == f"re: {text}"
                await rig.client.stop(rig.session)
                await ended(rig)
    assert listings == []
    monkeypatch.setattr(inputs, "LAG_SECONDS", 0)
    sweeper = inputs.HiddenInputs(rig.temporal, rig.client._logs)
    await sweeper.sweep()
    await sweeper.sweep()
    assert len(listings) == 1


async def test_input_of_a_run_that_nothing_links_to_arrives_late_with_its_settings(rig, listings, quick_sweeps):
    await signal(rig, said("One"), settings={"tools": ["ViewImage"], "model": "chat:first"})
    await signal(rig, control("halt", "stop"))
    await handle(rig).terminate()
    await indexed(rig, "Terminated")
    await signal(rig, said("Two"), settings={"model": "chat:second"})
    async with await rig.worker():
        assert "One" in (await rig.client.wait(rig.session, "One")).text
        await rig.client.ask(rig.session, "Three")
    seen = rig.provider.requests[-1]
    assert (seen.user_texts, seen.model, len(seen.tools)) == (["Two", "One", "Three"], "second", 1)
    assert await rig.items("closed") == []


async def test_worker_that_starts_after_a_restore_finds_the_runs_that_nothing_links_to(rig, listings, monkeypatch):
    store, backup = rig.home / "store", rig.folder / "backup"
    async with await rig.worker():
        for text in ("One", "Two"):
            await signal(rig, said(text))
            await rig.client.stop(rig.session, when_idle=True)
            await ended(rig)
            if not backup.exists():
                long_ago = time.time() - 2 * hidden_runs.STALE_SECONDS
                await rig.client._logs.hidden.set_last_sweep(hidden_runs.LastSweep(at=long_ago))
                shutil.copytree(store, backup, ignore=shutil.ignore_patterns(".*"))
    await indexed(rig, "Completed", 2)
    shutil.rmtree(store)
    backup.rename(store)
    await signal(rig, said("Three"))
    async with await rig.worker():
        await rig.client.wait(rig.session, "Three")
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Three"]


async def test_recovery_and_listing_wait_out_the_rate_limit(rig, listings, monkeypatch):
    monkeypatch.setattr(visibility, "_PAUSE_SECONDS", 0)
    await signal(rig, said("One"))
    await handle(rig).terminate()
    await indexed(rig, "Terminated")
    await signal(rig, said("Two"))
    await handle(rig).terminate()
    for listing in (rig.client.find_page, rig.client.sessions, rig.client.schedules, rig.items):
        listings.refusals = len(listings) + 3
        await listing()
        assert len(listings) == listings.refusals + 1
    listings.refusals = len(listings) + 3
    async with await rig.worker():
        await rig.client.ask(rig.session, "Three")
    assert rig.provider.requests[-1].user_texts == ["One", "Two", "Three"]


async def test_read_that_waits_for_a_listing_sees_no_gap_if_the_session_moves_on(rig, listings, monkeypatch):
    logs = Logs(rig.temporal, rig.client._logs.segments.store)
    list_runs = logs.history.runs

    async def list_late(*arguments, **options):
        async with await rig.worker():
            await rig.client.wait(rig.session, "Two")
            await handle(rig).terminate()
            await rig.client.ask(rig.session, "Three")
        await indexed(rig, "Terminated", 2)
        await indexed(rig, "Running")
        return await list_runs(*arguments, **options)

    await rig.client.send(rig.session, "One")
    await handle(rig).terminate()
    await rig.client.send(rig.session, "Two", input_id="Two")
    monkeypatch.setattr(logs.history, "runs", list_late)
    view = await logs.view(rig.session)
    assert (view.gap, view.items_after_gap) == (False, [])


async def test_follower_that_has_missed_items_fetches_them(rig, listings):
    logs = rig.client._logs
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
        before = (await logs.view(rig.session)).state
        await rig.client.ask(rig.session, "Two")
        follower = Follower(logs, rig.session, replace(await logs.view(rig.session), state=before))
        await rig.client.stop(rig.session)
    assert [item async for batch in follower.batches() for item in batch] == (await rig.items())[before.seq :]


async def test_more_listings_at_once_than_the_server_allows_all_succeed(rig):
    pages = await asyncio.gather(*(rig.client.find_page(labels={"of": rig.session}) for _ in range(25)))
    assert [page.summaries for page in pages] == [()] * 25
