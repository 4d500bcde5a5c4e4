"""Listing, exporting, importing and removing a session that has descendants."""

import json
import zipfile
from contextlib import suppress

import pytest

from dawam import Settings, UnknownSessionError, UsageError
from dawam.store.blobs.base import FolderStore, blob_folder, session_key
from support.delegating import ONE, TWO, calls_that, tree_worker
from support.durable import stored
from support.rig import until

pytestmark = pytest.mark.slow


def tree(root):
    return [root, f"{root}/{ONE}", f"{root}/{ONE}/{ONE}"]


async def everyone(rig):
    return set(await rig.client.sessions(descendants=True))


async def is_alone(rig, *sessions):
    """Temporal's list of open runs lags a moment."""
    return await everyone(rig) == set(sessions)


def blobs(rig):
    return [key for key in stored(rig) if not key.startswith(("heads/", "notices/", "requests/", "stamps/"))]


@pytest.fixture
async def file(rig):
    """The export of a closed session that has a child and a grandchild."""
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "agent agent Deep")
        await rig.client.stop(rig.session)
    await rig.client.export(rig.session, rig.folder / "tree.zip")
    return rig.folder / "tree.zip"


@pytest.mark.parametrize("suffix", ["-copy", "é" * 92], ids=["short", "long"])
async def test_import_gives_descendants_ids_under_the_new_root_and_each_tree_is_removed_alone(rig, file, suffix):
    ids = [await rig.client.restore(file, session=rig.session + suffix)]
    while spawned := await rig.items("child", ids[-1]):
        ids.append(spawned[0].session)
    assert [(await rig.client.status(one)).parent for one in ids] == [None, *ids[:2]]
    assert (await rig.items("input", ids[2]))[0].text == "Deep"
    written = b"".join([item.to_json() for one in ids for item in await rig.items(None, one)])
    assert f'"{rig.session}/'.encode() not in written
    assert set(await rig.client.sessions()) == {rig.session, ids[0]}
    assert await everyone(rig) == {*tree(rig.session), *ids}

    await rig.client.remove(ids[0])
    assert await everyone(rig) == set(tree(rig.session))
    await rig.client.remove(rig.session)
    assert blobs(rig) == []
    await rig.client.restore(file)
    assert await everyone(rig) == set(tree(rig.session))


async def test_import_is_all_or_nothing_if_an_id_is_taken_before_or_meanwhile(rig, file):
    early, late = tree(f"{rig.session}-early"), tree(f"{rig.session}-late")
    await rig.client.fork(rig.session, 2, new=early[2])
    before = stored(rig)
    with pytest.raises(UsageError, match=f"{early[2]}' exists already"):
        await rig.client.restore(file, session=early[0])
    assert stored(rig) == before

    class Raced(FolderStore):
        async def put(self, key, data):
            if key.startswith(blob_folder(late[2])):
                with suppress(UsageError):
                    await rig.client.fork(rig.session, 2, new=late[2])
            await super().put(key, data)

    with pytest.raises(UsageError, match=f"{late[2]}' exists already"):
        await (await rig.connect(store=Raced(rig.home / "store"))).restore(file, session=late[0])
    assert await everyone(rig) == {*tree(rig.session), early[2], late[2]}


async def test_export_whose_descendants_do_not_fit_is_refused(rig, file):
    faults = {
        "no item named 'descendants/3.jsonl'": lambda child, grandchild: [child, grandchild, child],
        "is not the child": lambda child, grandchild: [child | {"session": "other"}, grandchild],
        "descendants/2.jsonl does not hold": lambda child, grandchild: [child, grandchild | {"seq": 1}],
    }
    before, broken = stored(rig), rig.folder / "broken.zip"
    for message, change in faults.items():
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(broken, "w") as target:
            manifest = json.loads(source.read("manifest.json"))
            target.writestr("manifest.json", json.dumps(manifest | {"descendants": change(*manifest["descendants"])}))
            for name in set(source.namelist()) - {"manifest.json"}:
                target.writestr(name, source.read(name))
        with pytest.raises(UsageError, match=message):
            await rig.client.restore(broken, session=f"{rig.session}-copy")
    assert stored(rig) == before


async def test_copies_of_an_open_tree_go_on_within_their_bounds_and_leave_the_original_alone(rig):
    original, copy, twig = tree(rig.session), tree(f"{rig.session}-copy"), f"{rig.session}-twig"
    caller = {"workflow_id": f"{rig.session}-caller", "signal": "answer"}
    handle = await rig.temporal.start_workflow("Caller", id=caller["workflow_id"], task_queue=f"{rig.queue}-caller")

    async def replies():
        signals = [event.workflow_execution_signaled_event_attributes async for event in handle.fetch_history_events()]
        return [json.loads(one.input.payloads[0].data)["session"] for one in signals if one.signal_name]

    async with await tree_worker(rig):
        bounds = Settings(approvals={"Bash": "deny"})
        sent = await rig.client.send(rig.session, "agent agent call refund", settings=bounds, reply_to=caller)
        (held,) = await until(lambda: calls_that(rig, "approval"))
    unread = await rig.client.send(rig.session, "Unread", delivery="queue", reply_to=caller)
    for session, new in ((rig.session, copy[0]), (original[1], twig)):
        await rig.client.export(session, rig.folder / "open.zip")
        await rig.client.restore(rig.folder / "open.zip", session=new)
    assert (await rig.client.status(twig)).parent is None

    async with await tree_worker(rig):
        before = [await rig.items(None, session) for session in original[1:]]
        for session in (*reversed(copy), twig):
            assert (await rig.client.ask(session, "Go on")).state == "answered"
            if session != copy[0]:
                with pytest.raises(UsageError, match="cannot loosen"):
                    await rig.client.configure(session, Settings(approvals={}))
        assert (await rig.client.wait(copy[0], unread)).state == "answered"
        assert "Outcome unknown" in (await rig.items("result", copy[0]))[0].text
        for session in (*copy, twig):
            await rig.client.stop(session)
        for session in (copy[0], twig):
            await rig.client.remove(session)
        assert [await rig.items(None, session) for session in original[1:]] == before
        await rig.client.approve(rig.session, held.call_id)
        assert (await rig.client.wait(rig.session, sent)).text.endswith("paid")
        await rig.client.wait(rig.session, unread)
        await rig.client.stop(rig.session)
    assert await replies() == [rig.session] * 2


async def test_waiting_call_of_an_import_ends_and_the_originals_waits_on(rig):
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "call track", interim=True)
        await rig.client.export(rig.session, rig.folder / "open.zip")
        copy = await rig.client.restore(rig.folder / "open.zip", session=f"{rig.session}-copy")
        assert "No result will come to this copy" in (await rig.items("result", copy))[0].text
        with pytest.raises(UsageError, match="has ended"):
            await rig.client.complete(copy, ONE, "shipped")
        await rig.client.complete(rig.session, ONE, "shipped")


async def test_removal_takes_abandoned_branches_and_spares_a_forks_original_and_sessions_with_similar_ids(rig):
    root, child, grandchild = tree(rig.session)
    fork, reused, similar = f"{root}-fork", f"{root}/{TWO}", f"{root}/call00003"
    async with await tree_worker(rig):
        await rig.client.ask(root, "agent agent Deep")
        await rig.client.ask(root, "agent Second")
        with pytest.raises(UsageError, match="child of the open session"):
            await rig.client.remove(child)
        await rig.client.fork(root, (await rig.client.status(root)).seq, new=fork)
        await rig.client.fork(root, 3)
        await rig.client.ask(fork, "agent Own")
        for session in (root, fork):
            await rig.client.stop(session)
        await rig.client.remove(reused)
        for session in (reused, similar):
            await rig.client.ask(session, "Mine")
            await rig.client.stop(session)

        await rig.client.remove(fork)
        await until(lambda: is_alone(rig, root, child, grandchild, reused, similar))
        await rig.client.ask(grandchild, "Again")
        with pytest.raises(UsageError, match=f"the descendant '{grandchild}' of '{root}' is open"):
            await rig.client.remove(root)
        await rig.client.stop(grandchild)
    await rig.client.remove(root)
    await until(lambda: is_alone(rig, reused, similar))


@pytest.mark.parametrize("member", range(3))
async def test_removal_that_was_cut_off_is_finished_by_the_next(rig, file, member):
    class Failing(FolderStore):
        async def delete(self, key):
            if key.startswith(blob_folder(tree(rig.session)[member])):
                raise OSError("cut off")
            await super().delete(key)

    with pytest.raises(OSError, match="cut off"):
        await (await rig.connect(store=Failing(rig.home / "store"))).remove(rig.session)
    await rig.client.remove(rig.session)
    assert blobs(rig) == []
    await until(lambda: is_alone(rig))
    with pytest.raises(UnknownSessionError):
        await rig.client.remove(rig.session)


@pytest.mark.parametrize("member", range(2))
async def test_removal_finds_the_descendants_of_a_damaged_session(rig, file, member):
    (rig.home / "store" / "heads" / session_key(tree(rig.session)[member])).write_text("{")
    await rig.client.remove(rig.session)
    assert blobs(rig) == []
    await until(lambda: is_alone(rig))
