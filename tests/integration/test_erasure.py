"""An erasure leaves nothing of a customer, and takes nothing of anyone else's."""

import asyncio
import itertools
import json
import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.service import RPCError

import dawam
from dawam import Config, File, Settings, UsageError, Worker
from dawam.activities.operations import cleanup, last_seen
from dawam.client import erasing, removing
from dawam.client.presence import host_id
from dawam.embedded import server
from dawam.store.blobs import disk
from dawam.store.blobs.base import FolderStore, session_key
from dawam.store.log import deletion_requests, removal, workflow_runs
from support.delegating import ONE, tree_worker
from support.durable import echo, handle, said, signal, stored
from support.hosts import ForbiddingStore, bytes_under
from support.rig import until

SECRET = "Ann-Roe-born-1970"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module", name="server")
def _server_for_this_module(tmp_path_factory):
    """An erasure reports each session that it cannot read, and other tests leave those on the shared server."""
    yield server.start(folder := tmp_path_factory.mktemp("temporal"), ports=None)
    server.stop(folder)


@pytest.fixture(autouse=True)
def _quick(rig, monkeypatch):
    monkeypatch.setattr(cleanup, "_ROUND_SECONDS", 0.05)
    monkeypatch.setattr(erasing, "_LAG_SECONDS", 0)
    rig.provider.script = echo


@pytest.fixture
def ann(rig):
    """Unique on the server."""
    return {"customer": f"ann-{rig.session}"}


def traces(rig, text, *folders):
    """The files whose name or content has the text."""
    walked = [one for folder in (rig.home, rig.workspace, *folders) for one in os.walk(folder)]
    paths = [Path(parent, name) for parent, subfolders, files in walked for name in (*subfolders, *files)]
    return [
        path
        for path in paths
        if text in path.name or (path.is_file() and text.encode() in (disk.read_if_present(path) or b""))
    ]


def keys_left(rig):
    return [key for key in stored(rig) if not key.startswith(("heads/", "stamps/", "hosts/"))]


async def runs_with(temporal, text):
    """The workflows, Temporal's own schedulers included, that have the text in their histories."""
    found = []
    for query in ("", "TemporalNamespaceDivision = 'TemporalScheduler'"):
        async for run in temporal.list_workflows(query):
            try:
                history = await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
            except RPCError:
                continue
            if any(text.encode() in event.SerializeToString() for event in history.events):
                found.append(run.workflow_type)
    return found


@pytest.mark.parametrize("labels", [{}, None, {"customer": ""}, {"customer": None}, "customer=ann"])
async def test_filter_that_is_empty_or_wrong_is_refused(rig, labels):
    with pytest.raises(UsageError, match="labels"):
        await rig.client.erase(labels=labels)


@pytest.mark.slow
async def test_nothing_of_the_customer_is_left_anywhere_and_all_else_stays(rig, ann, quick_deletes):
    class Undeliverable(dawam.Hooks):
        async def on_event(self, event, session):
            raise ConnectionError

    (rig.workspace / "uploads").mkdir()
    (rig.workspace / "uploads" / "mine.txt").write_text("the user's")
    async with await rig.worker(hooks=Undeliverable()):
        client, temporal = rig.client, rig.client._connection.temporal
        own, shared = Settings(labels=ann, workspace="dawam-sessions/own"), Settings(labels=ann | {"topic": "tax"})
        await client.ask("own", f"$ echo {SECRET} | tee note.txt /tmp/note.txt", settings=own)
        await client.ask("own", SECRET * 70_000)
        await client.stop("own")
        await client.fork("own", (await client.status("own")).seq, new="fork")
        await client.ask("shared", ["Read", File(SECRET.encode(), name="ann.txt")], settings=shared)
        await client.ask("bob", ["Read", File(b"Bob's", name="bob.txt")], settings=Settings(labels={"customer": "bob"}))
        await client.schedule("shared", SECRET, every=timedelta(days=1))
        await client.schedule("not-begun", SECRET, every=timedelta(days=1), settings=shared)
        await temporal.get_schedule_handle("dawam-schedule:shared").trigger()
        await until(lambda: any(SECRET in seen.user_texts for seen in rig.provider.requests))
        await client.send("shared", f"$ echo {SECRET}; touch began; sleep 600")
        await until((rig.workspace / "began").exists)
        shell = rig.shell()
        assert {"Session", "DawamRelay", "temporal-sys-scheduler-workflow"} <= set(await runs_with(temporal, SECRET))

        erasure = await client.erase(labels=ann)

        assert (erasure.sessions, erasure.is_complete) == (("fork", "not-begun", "own", "shared"), True)
        assert traces(rig, SECRET) == traces(rig, ann["customer"]) == []
        assert not shell.is_running() and await client.schedules() == []
        assert {path.name for path in rig.workspace.rglob("*") if path.is_file()} == {
            "mine.txt", "bob.txt", "began", ".gitignore"
        }  # fmt: skip
        assert not [key for key in keys_left(rig) if session_key("bob") not in key]

        async def only_bob_is_left():
            others = [run async for run in temporal.list_workflows() if "bob" not in (run.id, run.parent_id)]
            return not others and not await runs_with(temporal, SECRET)

        await until(only_bob_is_left)
        assert (await client.ask("bob", "Still there?")).state == "answered"
        assert (await client.erase(labels=ann)).sessions == ()


@pytest.mark.slow
async def test_sessions_that_no_worker_has_seen_are_found_at_once(rig, ann):
    large, later, other = (f"{rig.session}-{name}" for name in ("large", "later", "other"))
    async with await rig.worker():
        await rig.client.ask(later, SECRET)
    await rig.client.deliver(
        later, {"id": "label", "type": "control", "payload": {"action": "settings", "settings": {"labels": ann}}}
    )
    await rig.client.send(other, "Hello", settings=Settings(labels={"customer": ann["customer"].upper()}))
    await rig.client.send(large, SECRET * 70_000, settings=Settings(labels=ann))
    await signal(rig, said("one", SECRET), settings={"labels": ann})
    assert (await rig.client.erase(labels=ann)).sessions == (rig.session, large, later)
    assert traces(rig, SECRET) == []
    assert (await handle(rig, other).describe()).close_time is None


@pytest.mark.slow
async def test_sessions_past_retention_and_of_earlier_releases_are_found(rig, ann):
    cut_off = f"{rig.session}-cut-off"
    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
        own = Settings(labels=ann, workspace="dawam-sessions/own")
        await rig.client.ask(cut_off, f"$ echo {SECRET} > note.txt", settings=own)
        await handle(rig, cut_off).terminate()
    shutil.copytree(STORED / "v1" / "store", rig.home / "store", dirs_exist_ok=True)
    (other := rig.folder / "other").mkdir()
    shutil.unpack_archive(STORED / "v2-paths" / "overrides.tar.xz", other)
    shutil.copytree(other / "store", rig.home / "store", dirs_exist_ok=True)
    async with rig.own_server():
        assert (await rig.client.erase(labels=ann)).sessions == (rig.session, cut_off)
        assert traces(rig, SECRET) == []
        before = set(await rig.client.sessions())
        erasure = await rig.client.erase(labels={"team": "billing"})
        assert erasure.sessions and not erasure.problems
        assert set(await rig.client.sessions()) == before - set(erasure.sessions)
        assert traces(rig, "billing") == []


@pytest.mark.slow
async def test_fork_with_other_labels_is_named_each_time_and_keeps_the_folder(rig, ann):
    kept, second = f"{rig.session}-kept", f"{rig.session}-second"
    async with await rig.worker():
        own = Settings(labels=ann, workspace="dawam-sessions/own")
        await rig.client.ask(rig.session, f"$ echo {SECRET} > note.txt", settings=own)
        seq = (await rig.client.status(rig.session)).seq
        await rig.client.fork(rig.session, seq, new=kept, settings=Settings(labels={"use": "eval"}), task_queue="eval")
        await rig.client.fork(kept, (await rig.client.status(kept)).seq, new=second)
        first, again = await rig.client.erase(labels=ann), await rig.client.erase(labels=ann)
    assert (first.sessions, again.sessions, again.is_complete) == ((rig.session,), (), False)
    assert first.forks == again.forks == (kept, second)
    await rig.client.remove(kept)
    assert (rig.workspace / "dawam-sessions" / "own" / "note.txt").exists()
    await rig.client.remove(second)
    assert traces(rig, SECRET) == []


@pytest.mark.slow
async def test_fork_keeps_nothing_that_its_parent_was_told_later(rig, ann):
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello")
        seq = (await rig.client.status(rig.session)).seq
        await rig.client.ask(rig.session, [SECRET, File(SECRET.encode())], settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
        await rig.client.fork(rig.session, seq, new=(fork := f"{rig.session}-fork"))
        assert (await rig.client.erase(labels=ann)).forks == (fork,)
        assert traces(rig, SECRET) == []
        await rig.client.ask(fork, "Again")
    assert [item.text for item in await rig.items("input", fork)] == ["Hello", "Again"]


@pytest.mark.slow
async def test_removal_that_was_cut_off_spares_another_customer_who_has_taken_the_id(rig, ann):
    logs = rig.client._connection.logs
    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
        assert await removal.hide(logs, [await removal.plan(logs, rig.session)])
        await rig.client.ask(rig.session, "I am Bob", settings=Settings(labels={"customer": "bob"}))
        assert (await rig.client.erase(labels=ann)).is_complete
    assert traces(rig, SECRET) == []
    assert [item.text for item in await rig.items("input")] == ["I am Bob"]


@pytest.mark.slow
async def test_second_removal_at_the_same_time_does_not_replace_the_plan_of_the_first(rig, ann):
    connection = rig.client._connection
    async with await rig.worker():
        await rig.client.ask(rig.session, "$ touch made", settings=Settings(labels=ann, workspace="dawam-sessions/own"))
        await rig.client.stop(rig.session)
    for _ in range(2):
        await removal.hide(connection.logs, [await removal.plan(connection.logs, rig.session)])
    await removing.finish(connection, await removal.unfinished(connection.logs, rig.session))
    assert not (rig.workspace / "dawam-sessions" / "own").exists()


@pytest.mark.slow
async def test_folder_that_a_person_made_stays(rig, ann):
    (folder := rig.workspace / "dawam-sessions" / "by-hand").mkdir(parents=True)
    async with await rig.worker():
        await rig.client.ask(rig.session, "$ touch made", settings=Settings(labels=ann, workspace=str(folder)))
        assert (await rig.client.erase(labels=ann)).is_complete
    assert (folder / "made").exists()


@pytest.mark.slow
async def test_erasure_that_is_cut_off_at_any_write_is_finished_by_the_next(rig, ann, monkeypatch):
    class Crashing(FolderStore):
        left, last = 0, ""

        def count(self, key):
            self.left -= not key.startswith("blobs/") or not self.last.startswith("blobs/")  # One blob stands for all.
            self.last = key
            if self.left < 0:
                raise InterruptedError

        async def put(self, key, data):
            self.count(key)
            await super().put(key, data)

        async def put_conditionally(self, key, change):
            self.count(key)
            await super().put_conditionally(key, change)

        async def delete(self, key):
            self.count(key)
            await super().delete(key)

    async def nothing(*_):
        return []

    async with await tree_worker(rig):
        settings = Settings(labels=ann, workspace="dawam-sessions/own", expire_after=timedelta(days=1))
        await rig.client.ask(rig.session, f"agent {SECRET}", settings=settings)
        await rig.client.stop(rig.session)
    (rig.workspace / "dawam-sessions" / "own" / "note.txt").write_text(SECRET)
    for folder in (rig.home, rig.workspace):
        shutil.copytree(folder, f"{folder}-before")
    # These would take most of the time, and make no difference here.
    monkeypatch.setattr(disk, "sync", lambda *_: None)
    monkeypatch.setattr(erasing._Eraser, "_wait_for_index", nothing)
    monkeypatch.setattr(erasing._Eraser, "_only_scheduled", nothing)
    monkeypatch.setattr(workflow_runs, "of_session", nothing)
    async with rig.own_server():
        crashing = await rig.connect(store=(store := Crashing(rig.home / "store")))
        for writes in itertools.count():
            for folder in (rig.home, rig.workspace):
                shutil.rmtree(folder)
                shutil.copytree(f"{folder}-before", folder)
            store.left = writes
            (outcome,) = await asyncio.gather(crashing.erase(labels=ann), return_exceptions=True)
            assert (await rig.client.erase(labels=ann)).is_complete
            assert traces(rig, SECRET) + traces(rig, ann["customer"]) + traces(rig, rig.session) == [], writes
            if not isinstance(outcome, InterruptedError):
                break
    assert writes > 20 and outcome.sessions == (rig.session, f"{rig.session}/{ONE}")


@pytest.mark.slow
async def test_erasure_that_is_run_again_asks_the_host_once_for_each_session_of_a_tree(rig, ann):
    class Watched(FolderStore):
        async def put(self, key, data):
            if key.startswith("notices/"):
                asked.append(data.decode())
            await super().put(key, data)

    asked, logs, tree = [], rig.client._connection.logs, [rig.session, f"{rig.session}/{ONE}"]
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "agent Hello", settings=Settings(labels=ann, workspace="dawam-sessions/own"))
        await rig.client.stop(rig.session)
    assert await removal.hide(logs, [await removal.plan(logs, member, ann) for member in tree])
    erasure = await (await rig.connect(store=Watched(rig.home / "store"))).erase(labels=ann)
    assert (list(erasure.sessions), sorted(asked), erasure.is_complete) == (tree, tree, True)


@pytest.mark.slow
async def test_request_of_another_removal_does_not_make_this_machine_count_as_away(rig, ann, monkeypatch):
    async def clear_then_be_asked_again(self, session):
        is_clear = await clear(self, session)
        await deletion_requests.add(rig.client._connection.store, self._host, session, labels=ann)
        return is_clear

    async with await rig.worker():
        await rig.client.ask(rig.session, "$ touch made", settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
    clear = cleanup.ClaimCleanup.clear
    monkeypatch.setattr(cleanup.ClaimCleanup, "clear", clear_then_be_asked_again)
    assert (await rig.client.erase(labels=ann)).is_complete


@pytest.mark.slow
async def test_session_that_another_removal_hides_during_the_search_is_deleted_too(rig, ann):
    class Overtaken(FolderStore):
        async def keys(self, folder):
            if folder == "heads" and plans:
                assert await removal.hide(logs, [plans.pop()])
            return await super().keys(folder)

    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
    plans = [await removal.plan(logs := rig.client._connection.logs, rig.session)]
    erasure = await (await rig.connect(store=Overtaken(rig.home / "store"))).erase(labels=ann)
    assert (plans, erasure.sessions, traces(rig, SECRET)) == ([], (rig.session,), [])


@pytest.mark.slow
async def test_half_written_files_are_deleted_and_a_folder_that_cannot_be_read_is_named(rig, ann):
    async with await rig.worker():
        for session, text in ((locked := f"{rig.session}-locked", "Hello"), (rig.session, SECRET)):
            await rig.client.ask(session, text, settings=Settings(labels=ann))
            await rig.client.stop(session)
    (rig.home / "store" / "heads" / ".k1ll3d_x").write_text(SECRET)
    store = ForbiddingStore(rig.home / "store", f"blobs/{session_key(locked)}")
    erasure = await (await rig.connect(store=store)).erase(labels=ann)
    assert (erasure.sessions, erasure.problems) == ((rig.session,), (f"{locked}: blobs/{session_key(locked)}",))
    assert traces(rig, SECRET) == []


@pytest.mark.slow
@pytest.mark.parametrize("comes_back", ["as a worker", "to erase"])
async def test_host_that_is_away_is_named_without_a_wait_until_it_has_caught_up(rig, ann, monkeypatch, comes_back):
    monkeypatch.setattr(deletion_requests, "_WAIT_SECONDS", 600)
    monkeypatch.setattr(last_seen, "_INTERVAL_SECONDS", 600)  # Such a write could overtake the one for leaving.
    config = Config.load(home=rig.folder / "remote", store=str(rig.home / "store"))
    worker = Worker(on_the_host := await rig.connect(config=config), workspace=rig.workspace)
    async with worker:
        own = Settings(labels=ann, workspace="dawam-sessions/own")
        await rig.client.ask(rig.session, f"$ echo {SECRET} | tee note.txt", settings=own)
        await rig.client.stop(rig.session)
    for _ in range(2):
        assert (await rig.client.erase(labels=ann)).hosts == (host_id(config),)
    assert ann["customer"].encode() not in bytes_under(rig.home)
    if comes_back == "as a worker":
        async with worker:
            await until(lambda: keys_left(rig) == [])
    else:
        assert (await on_the_host.erase(labels=ann)).is_complete
    assert traces(rig, SECRET, config.home) == []
    assert (await rig.client.erase(labels=ann)).is_complete


@pytest.mark.slow
async def test_host_that_was_given_up_deletes_its_part_if_it_returns_even_if_the_id_is_in_use_again(rig, ann):
    config, store = Config.load(home=rig.folder / "remote", store=str(rig.home / "store")), rig.client._connection.store
    worker = Worker(await rig.connect(config=config), workspace=rig.workspace)
    async with worker:
        await rig.client.ask(rig.session, ["Read", File(SECRET.encode())], settings=Settings(labels=ann))
        await rig.client.stop(rig.session)
    for days, hosts in ((last_seen.GONE_DAYS - 1, (host_id(config),)), (last_seen.GONE_DAYS + 1, ())):
        seen = {"at": time.time() - days * 86400, "has_left": True}
        await store.put(f"seen/{session_key(host_id(config))}", json.dumps(seen).encode())
        assert (await rig.client.erase(labels=ann)).hosts == hosts
    assert not await store.keys("seen") and not await store.keys("hosts")
    sent = await rig.client.send(rig.session, ["Read", File(b"Bob's", name="bob.txt")])
    async with worker:
        await rig.client.wait(rig.session, sent)
        await until(lambda: not [key for key in stored(rig) if key.startswith("notices/")])
    assert traces(rig, SECRET, config.home) == []
    assert (rig.workspace / "uploads" / "bob.txt").exists()


@pytest.mark.slow
async def test_session_that_cannot_be_read_is_named_and_holds_up_no_other(rig, ann):
    async with await rig.worker():
        await rig.client.ask(rig.session, SECRET, settings=Settings(labels=ann))
        (rig.home / "store" / "heads" / session_key("damaged")).write_text("{")
        elsewhere = await rig.connect(config=Config.load(store=str(rig.folder / "another-store")))
        assert any(rig.session in problem for problem in (await elsewhere.erase(labels=ann)).problems)
        done = await rig.dawam("rm", "--label", f"customer={ann['customer']}")
    assert done.code == 1 and f"Removed {rig.session}." in done.err and session_key("damaged") in done.err
    assert traces(rig, SECRET) == []
