"""What a session leaves on hosts and in the store is bounded, and goes when it is removed."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from dawam import Config, Settings, Worker, tool
from dawam.activities.operations import cleanup
from dawam.client.presence import host_id
from dawam.store.blobs.base import FolderStore, session_key
from dawam.store.log import deletion_requests
from support.durable import echo, stored
from support.hosts import bytes_under, run_calls
from support.provider import Call, Say
from support.rig import until

PERSONAL = b"Jane Roe, born 1970"
RELEASE = Path(__file__).parents[1] / "stored" / "v1"


@tool
def customer() -> str:
    """Who it is."""
    return PERSONAL.decode()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(cleanup, "_ROUND_SECONDS", 0.05)


def blobs(rig):
    return [key for key in stored(rig) if not key.startswith("heads/") and key != "stamps/store"]


class Remote:
    """An operations host with a home of its own."""

    def __init__(self, rig, monkeypatch):
        monkeypatch.delattr(FolderStore, "put_if_absent")  # So that the host's disk keeps the outcome.
        self.rig, self.home = rig, rig.folder / "remote"
        self.config = Config.load(home=self.home, store=str(rig.home / "store"))
        self.settings = Settings(operations_queue=f"{rig.queue}-operations")

    async def worker(self, queue=None):
        client, queue = await self.rig.connect(config=self.config), queue or self.settings.operations_queue
        return Worker(client, task_queue=queue, role="operations", workspace=self.rig.workspace, tools=[customer])

    async def use(self):
        async with await self.rig.worker(role="sessions", tools=[customer]):
            await run_calls(self.rig, Call("customer"), settings=self.settings)
            await self.rig.client.stop(self.rig.session)
        assert PERSONAL in bytes_under(self.home)


@pytest.mark.slow
@pytest.mark.parametrize("form", ['{}"x', "{}\\x", "{}'x", '"{}\\'])
async def test_every_run_goes_whatever_the_id_holds_and_a_like_id_keeps_its_own(rig, form, monkeypatch):
    session = form.format(rig.session)
    rig.provider.script = echo

    async def runs(of):
        return [run async for run in rig.temporal.list_workflows() if run.id == of]

    async def is_listed():
        return (len(await runs(session)), len(await runs(f"{session}2"))) == (2, 1)

    async with await rig.worker():
        for one in (session, session, f"{session}2"):
            await rig.client.ask(one, "Hello")
            await rig.client.stop(one)
    await until(is_listed)

    # Temporal takes up to a minute to delete a run, so this looks at what it is asked to delete.
    service, deleted = rig.temporal.workflow_service, set()
    delete, expected = service.delete_workflow_execution, {run.run_id for run in await runs(session)}

    async def record_deletion(request, **options):
        deleted.add(request.workflow_execution.run_id)
        return await delete(request, **options)

    monkeypatch.setattr(service, "delete_workflow_execution", record_deletion)
    await rig.client.remove(session)
    assert deleted == expected


@pytest.mark.slow
async def test_claims_are_swept_while_a_session_lives_and_go_with_it(rig, monkeypatch):
    monkeypatch.setattr(cleanup, "SWEEP_AT", 5)
    folder = rig.home / "operations" / session_key(rig.session)
    async with await rig.worker(tools=[customer]):
        results = await run_calls(rig, *[Call("customer")] * 12)
        assert {result.text for result in results} == {PERSONAL.decode()}
        await until(lambda: len(list(folder.glob("*.claim"))) < 5)
        await until(lambda: len(list((rig.home / "store" / "outcomes").glob("*/*"))) < 5)
        await run_calls(rig, Call("customer"))
        await rig.client.stop(rig.session)
    assert await rig.client.remove(rig.session) == []
    assert not folder.exists() and PERSONAL not in bytes_under(rig.home)
    assert blobs(rig) == []


@pytest.mark.slow
async def test_removal_reaches_another_host(rig, monkeypatch):
    remote = Remote(rig, monkeypatch)
    async with await remote.worker():
        await remote.use()
        assert await rig.client.remove(rig.session) == []
        assert PERSONAL not in bytes_under(remote.home) + bytes_under(rig.home)


@pytest.mark.slow
async def test_host_that_is_down_is_named_and_catches_up_on_any_queue(rig, monkeypatch):
    monkeypatch.setattr(deletion_requests, "_WAIT_SECONDS", 0.1)
    remote = Remote(rig, monkeypatch)
    async with await remote.worker():
        await remote.use()
    assert await rig.client.remove(rig.session) == [host_id(remote.config)]
    async with await remote.worker(f"{rig.queue}-other"):
        await until(lambda: not any((rig.home / "store" / "notices").iterdir()))
    assert PERSONAL not in bytes_under(remote.home)


@pytest.mark.slow
async def test_late_deletion_request_spares_a_new_session_of_the_same_id(rig):
    rig.provider.script = echo
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "$ echo x >> f; until [ -e go ]; do sleep 0.02; done; echo done")
        await until((rig.workspace / "f").exists)
        store, host = rig.client._connection.store, host_id(Config.load())
        await deletion_requests.add(store, host, rig.session)
        assert await deletion_requests.notify_and_wait(store, [host], rig.session) == []
        (rig.workspace / "go").touch()
        assert "done" in (await rig.client.wait(rig.session, sent)).text
    assert (rig.workspace / "f").read_text() == "x\n"


@pytest.mark.slow
async def test_removal_reads_no_other_session_than_one_that_shares_its_blobs(rig):
    class RecordingStore(FolderStore):
        async def get(self, key):
            read.append(key)
            return await super().get(key)

    rig.provider.script, read = echo, []
    stranger, fork, sibling = (f"{rig.session}-{name}" for name in ("stranger", "fork", "sibling"))
    async with await rig.worker():
        for session in (rig.session, stranger):
            await rig.client.ask(session, "One")
            await rig.client.stop(session)
    for child in (fork, sibling):
        await rig.client.fork(rig.session, 3, new=child)
    client = await rig.connect(store=RecordingStore(rig.home / "store"))
    await client.remove(fork)
    assert read and not any(session_key(sibling) in key for key in read)
    await client.remove(rig.session)
    assert not any(session_key(stranger) in key for key in read)
    assert len(await rig.items(session=sibling)) > 3


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0)])
async def test_image_stays_until_the_last_copy_goes(rig, order):
    Image.new("RGB", (8, 8), "red").save(rig.workspace / "dot.png")
    rig.provider.script = [Say(calls=[Call("ViewImage", {"path": "dot.png"})]), Say("Red")]
    sessions, file = [rig.session, *(f"{rig.session}-{number}" for number in range(3))], rig.folder / "export.zip"
    async with await rig.worker():
        await rig.client.ask(rig.session, "Look")
        await rig.client.stop(rig.session)
    point = (await rig.items("answer"))[0].seq
    await rig.client.export(rig.session, file)
    await rig.client.restore(file, session=sessions[1])
    await rig.client.fork(sessions[1], point, new=sessions[2])
    await rig.client.fork(sessions[2], point, new=sessions[3])
    for number in order:
        await rig.client.export(sessions[number], file)  # This reads every blob.
        assert await rig.client.remove(sessions[number]) == []
    assert blobs(rig) == []


@pytest.mark.slow
async def test_sessions_of_the_first_release_go_with_their_claims_and_spare_each_other(rig):
    shutil.copytree(RELEASE / "store", rig.home / "store", dirs_exist_ok=True)
    (claims := rig.home / "operations" / session_key("rolled-over")).mkdir(parents=True)
    (claims.parent / "host-id").write_text("stored")
    (claims / "one.claim").write_text("started\n")
    (claims / "one.outcome").write_bytes(b'{"state":"completed","output":"%s"}' % PERSONAL)
    async with rig.own_server():
        await rig.client.restore(RELEASE / "export.zip", session=rig.session)
        for session in [rig.session, *(one for one in await rig.client.sessions() if one != rig.session)]:
            await rig.client.export(session, rig.folder / "export.zip")
            assert await rig.client.remove(session) == []
    assert not claims.exists()
    assert not [key for key in stored(rig) if key.startswith(("heads/", "users/", "notices/"))]
