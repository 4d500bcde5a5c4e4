"""A session goes once `expire_after` has passed since its last input, and never takes an input with it."""

import asyncio
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from dawam import File, Settings, UnknownSessionError
from dawam.client import expiring
from dawam.store.blobs.base import FolderStore, session_key
from dawam.store.log import creation, expiries, removal, workflow_runs
from support.delegating import ONE, tree_worker
from support.durable import GATED, echo, handle, stored
from support.hosts import ForbiddingStore, bytes_under
from support.rig import until

SECRET = "Ann-Roe-born-1970"
DAY = Settings(expire_after=timedelta(days=1))


@pytest.fixture(autouse=True)
def _echo(rig):
    rig.provider.script = echo


@pytest.fixture
def later(monkeypatch):
    """Moves on the clock by which expiry is judged. Inputs keep their real times."""

    def move(seconds):
        clock = type("Clock", (), {"time": staticmethod(lambda: time.time() + seconds)})
        monkeypatch.setattr(expiring, "time", clock)

    return move


@pytest.fixture
def age(monkeypatch):
    """Makes the inputs so far a day old. One that comes afterwards is new."""

    def by_a_day():
        now, real_due = time.time(), expiring._due

        async def due(*arguments):
            at = await real_due(*arguments)
            return at - 86400 if 0 < at < now + 86400 else at

        monkeypatch.setattr(expiring, "_due", due)

    return by_a_day


async def sweep(rig):
    connection = rig.client._connection
    for reminder in await expiries.reminders(connection.store, expiring.time.time()):
        await expiring._act_on(connection, reminder)


async def exists(rig, session=None):
    return (await rig.client._connection.view(session or rig.session)).exists


async def test_reminders_come_when_due_and_go_to_one_worker(tmp_path):
    store, now = FolderStore(tmp_path), time.time()
    for session, after in (("soon", 10), ("put off", 10), ("put off", 10**6), ("never", 10), ("never", 0)):
        await expiries.restart(store, session, after)
    assert await expiries.reminders(store, now + 5) == []
    (reminder,) = await expiries.reminders(store, now + 10**5)
    assert reminder.session_key == session_key("soon")
    assert sorted(await asyncio.gather(*(expiries.take(store, reminder, 60) for _ in range(2)))) == [False, True]


async def test_day_whose_reminders_cannot_be_read_holds_up_no_other(tmp_path, caplog):
    first, second = (expiries.Reminder.of("session", time.time() + days * 86400) for days in (1, 2))
    store = ForbiddingStore(tmp_path, f"expiries/{first.day}")
    for reminder in (first, second):
        await expiries.remind(store, reminder)
    assert await expiries.reminders(store, second.due * 2) == [second]
    assert f"cannot expire: expiries/{first.day}" in caplog.text
    assert await expiries.reminders(FolderStore(tmp_path), second.due) == [first, second]


@pytest.mark.slow
async def test_any_worker_removes_an_idle_session_by_the_real_clock(rig, monkeypatch):
    monkeypatch.setattr(expiring, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(expiring, "LEASE_SECONDS", 5)  # The first worker may begin the removal just as it stops.
    other = f"{rig.session}-other"
    async with await rig.worker():
        await rig.client.ask(other, "Hello")
        assert not [key for key in stored(rig) if "expir" in key]
        await rig.client.ask(rig.session, SECRET, settings=DAY)
        await rig.client.configure(rig.session, Settings(expire_after=timedelta(seconds=2)))
    async with await rig.worker(task_queue=f"{rig.queue}-other"):
        await until(lambda: not [key for key in stored(rig) if key.startswith("expir")])
    assert SECRET.encode() not in bytes_under(rig.home)
    assert (await exists(rig), await exists(rig, other)) == (False, True)


@pytest.mark.slow
async def test_trees_forks_and_sessions_past_retention_expire_unless_that_was_turned_off(rig, later):
    cut_off, fork, kept = (f"{rig.session}-{name}" for name in ("cut-off", "fork", "kept"))
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, f"agent {SECRET}", settings=DAY)
        await rig.client.stop(rig.session)
        await rig.client.ask(cut_off, SECRET, settings=DAY)
        await rig.client.ask(kept, "Hello", settings=DAY)
        await rig.client.configure(kept, Settings(expire_after=None))
    await rig.client.fork(rig.session, (await rig.client.status(rig.session)).seq, new=fork)
    async with rig.own_server():
        later(86000)
        await sweep(rig)
        assert len(await rig.client.sessions(descendants=True)) == 5
        later(86500)
        await sweep(rig)
        assert await rig.client.sessions(descendants=True) == [kept]
    assert SECRET.encode() not in bytes_under(rig.home)
    assert not [key for key in stored(rig) if key.startswith("expiry/")]


@pytest.mark.slow
async def test_session_is_spared_while_it_works_and_while_an_input_waits_for_a_worker(rig, later, monkeypatch):
    async with await rig.worker():
        sent = await rig.client.send(rig.session, f"$ {GATED}", settings=Settings(expire_after=timedelta(minutes=10)))
        await until((rig.workspace / "f").exists)
        later(700)
        await sweep(rig)
        (rig.workspace / "go").touch()
        assert "done" in (await rig.client.wait(rig.session, sent)).text
        later(0)
    began = time.time()
    await rig.client.send(rig.session, "Newer")
    monkeypatch.setattr(expiring, "time", SimpleNamespace(time=lambda: began + 590))
    assert await expiring._expire(rig.client._connection, rig.session) > began + 600


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "step", "is_kept"),
    [
        (workflow_runs, "terminate", True),
        (removal, "hide", True),
        (None, "last write", True),
        (removal, "finish", False),
    ],
    ids=["terminate", "hide", "last write", "finish"],
)
async def test_input_that_races_with_the_expiry_is_answered(rig, monkeypatch, age, owner, step, is_kept):
    connection, sent, large = rig.client._connection, [], "Racing " * 200_000
    owner, name = (owner, step) if owner else (connection.logs.segments, "replace_head")
    original = getattr(owner, name)

    async def racing(*arguments):
        if not sent and (step != "last write" or arguments[1].is_empty):
            sent.append(await rig.client.send(rig.session, large))
            if step == "last write":
                await connection.view(rig.session)
        return await original(*arguments)

    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=DAY)
    age()
    monkeypatch.setattr(owner, name, racing)
    await expiring._expire(connection, rig.session)
    assert (await handle(rig).describe()).close_time is None
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, sent[0])).state == "answered"
    assert [item.text for item in await rig.items("input")] == ([SECRET, large] if is_kept else [large])
    assert (SECRET.encode() in bytes_under(rig.home)) == is_kept


@pytest.mark.slow
async def test_caller_who_waits_is_not_told_of_the_termination_if_the_session_stays(rig, monkeypatch, age):
    terminate, resume, waits = workflow_runs.terminate, expiring._resume_if_terminated, []

    async def just_after_an_input(*arguments):
        sent = await rig.client.send(rig.session, "Racing")
        await terminate(*arguments)
        waits.append(asyncio.create_task(rig.client.wait(rig.session, sent)))

    async def slowly(*arguments):
        await asyncio.wait(waits, timeout=1)
        await resume(*arguments)

    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello", settings=DAY)
    age()
    monkeypatch.setattr(workflow_runs, "terminate", just_after_an_input)
    monkeypatch.setattr(expiring, "_resume_if_terminated", slowly)
    await expiring._expire(rig.client._connection, rig.session)
    async with await rig.worker():
        assert (await waits[0]).state == "answered"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Hello", "call refund"], ids=["closed", "open"])
async def test_input_to_a_subagent_is_kept_when_its_root_has_just_expired(rig, monkeypatch, age, task):
    child, hide, sent = f"{rig.session}/{ONE}", removal.hide, []

    async def racing(*arguments):
        sent.append(await rig.client.send(child, "Racing"))
        return await hide(*arguments)

    async def has_input(session, text):
        return text in [item.text for item in await rig.items("input", session)]

    async with await tree_worker(rig):
        await rig.client.ask(rig.session, f"agent {task}", settings=DAY, interim=True)
    age()
    monkeypatch.setattr(removal, "hide", racing)
    await expiring._expire(rig.client._connection, rig.session)
    assert not await exists(rig)
    async with await tree_worker(rig):
        await until(lambda: has_input(child, "Racing"))
    assert [item.text for item in await rig.items("input", child)] == [task, "Racing"]


@pytest.mark.slow
@pytest.mark.parametrize("is_fork_first", [True, False])
async def test_fork_that_races_with_the_expiry_is_whole_or_is_refused(rig, monkeypatch, age, is_fork_first):
    fork = f"{rig.session}-fork"
    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=DAY)
        await rig.client.stop(rig.session)
    seq = (await rig.client.status(rig.session)).seq
    age()
    hide, create = removal.hide, creation.create

    async def after_a_fork(*arguments):
        await rig.client.fork(rig.session, seq, new=fork)
        return await hide(*arguments)

    async def and_expire(*arguments, **options):
        await create(*arguments, **options)
        await expiring._expire(rig.client._connection, rig.session)

    if is_fork_first:
        monkeypatch.setattr(removal, "hide", after_a_fork)
        await expiring._expire(rig.client._connection, rig.session)
        assert [item.text for item in await rig.items("input", fork)] == [SECRET]
    else:
        monkeypatch.setattr(creation, "create", and_expire)
        with pytest.raises(UnknownSessionError):
            await rig.client.fork(rig.session, seq, new=fork)
        assert not await exists(rig, fork) and SECRET.encode() not in bytes_under(rig.home)


@pytest.mark.slow
async def test_upload_goes_after_a_week_unless_its_session_has_begun(rig, later):
    begun = f"{rig.session}-begun"
    await rig.client.upload(rig.session, SECRET.encode())
    async with await rig.worker():
        await rig.client.ask(begun, ["Read", File(b"Bob's")])
    async with rig.own_server():  # The session that has begun now has a gap.
        for days in (6.9, 7.1):
            assert SECRET.encode() in bytes_under(rig.home)
            later(days * 86400)
            await sweep(rig)
        assert await exists(rig, begun)
    assert SECRET.encode() not in bytes_under(rig.home) and b"Bob's" in bytes_under(rig.home / "store")
    assert not [key for key in stored(rig) if key.startswith("expir")]
