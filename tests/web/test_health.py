"""The probes of `dawam serve` and `dawam worker`, and how both stop."""

import asyncio
import json
import signal
import socket
import threading
import time

import pytest

import dawam
from dawam import embedded
from dawam.frontends.cli.service.health import Health, serving_probes
from dawam.store.blobs.base import FolderStore
from support.provider import Say
from support.rig import until
from support.web import Http, at, listening


async def says(http, path, text):
    async def has_text():
        return (response := await http.get(path)).text == text and response

    return (await until(has_text)).status_code


class WatchedStore(FolderStore):
    reads, is_broken = 0, False

    def __init__(self, root):
        super().__init__(root)
        self.awake = asyncio.Event()
        self.awake.set()

    async def get(self, key):
        self.reads += 1
        await self.awake.wait()
        if self.is_broken:
            raise OSError("cannot reach private-bucket")
        return await super().get(key)


@pytest.mark.slow
async def test_probes_share_one_check_and_tell_only_which_part_is_down(rig):
    store, health = WatchedStore(rig.folder / "store"), Health()
    client = await rig.connect(store=store)
    async with serving_probes("127.0.0.1:0", health) as url, Http(url) as http:
        assert await says(http, "/readyz", "not ready: starting\n") == 503
        assert await says(http, "/healthz?from=me", "ok\n") == 200
        health.started(client._connection, None, asyncio.Event())
        store.reads, began = 0, time.monotonic()
        for _ in range(5):
            await asyncio.gather(*(http.get("/readyz") for _ in range(20)))
        assert 1 <= store.reads <= 1 + (time.monotonic() - began) / 2
        assert await says(http, "/readyz", "ok\n") == 200

        store.awake.clear()
        assert await says(http, "/readyz", "not ready: the store does not answer\n") == 503
        store.reads, store.is_broken = 0, True
        assert [(await http.get(path)).status_code for path in ("/readyz", "/healthz")] == [503, 200]
        store.awake.set()
        assert (await http.get("/readyz")).text == "not ready: the store does not answer\n"
        assert store.reads == 0
        store.is_broken = False
        assert await says(http, "/readyz", "ok\n") == 200


async def test_a_workers_probes_survive_what_is_not_a_probe(caplog):
    async with serving_probes("127.0.0.1:0", Health()) as url, Http(url) as http:
        for junk in (b"", b"\x16\x03\x01\r\n\r\n", b"GET /" + b"a" * 70_000):
            _, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
            writer.write(junk)
            writer.close()
        replies = [await http.head("/healthz"), await http.post("/healthz"), await http.get("/sessions")]
    assert [reply.status_code for reply in replies] == [200, 405, 404]
    assert not caplog.records


@pytest.mark.slow
async def test_a_worker_needs_no_web_server_and_stays_healthy_while_temporal_is_down(rig):
    (hidden := rig.folder / "hidden").mkdir()
    for name in ("starlette", "uvicorn"):
        (hidden / f"{name}.py").write_text("raise ImportError")
    async with rig.own_server() as folder:
        worker = rig.spawn("worker", env={"DAWAM_HEALTH_ADDRESS": "127.0.0.1:0", "PYTHONPATH": hidden})
        await until(lambda: '"serving"' in worker.err or worker.code is not None)
        (url,) = [json.loads(line)["health"] for line in worker.err.splitlines() if '"serving"' in line]
        async with Http(url) as http:
            assert await says(http, "/readyz", "ok\n") == 200
            await asyncio.to_thread(embedded.stop, folder)
            assert await says(http, "/readyz", "not ready: Temporal does not answer\n") == 503
            assert await says(http, "/healthz", "ok\n") == 200
            await asyncio.to_thread(embedded.start, folder, ports=None)
            assert await says(http, "/readyz", "ok\n") == 200
            worker.signal(signal.SIGTERM)
            assert (await worker.ended()).code == 0


@pytest.mark.slow
async def test_on_sigterm_serve_is_not_ready_finishes_its_turn_and_ends_its_requests(rig):
    release = threading.Event()
    rig.provider.script = lambda _: release.wait(60) and Say("Done")
    process = rig.spawn("serve", "--port", 0)
    await until(lambda: process.out or process.code is not None)
    url, _, token = process.out.strip().partition("#token=")
    async with (
        Http(url, host="web.pods.example") as probe,
        Http(url, authorization=f"Bearer {token}") as http,
        http.following(rig.session) as stream,
    ):
        assert await says(probe, "/readyz", "ok\n") == 200
        assert (await http.post("/codec/decode", json={})).status_code == 404
        await http.say(rig.session, "Hi")
        waiting = asyncio.create_task(http.get(at(rig.session, "answers", "never") + "?wait=60"))
        await until(lambda: rig.provider.requests)
        process.signal(signal.SIGTERM)
        assert await says(probe, "/readyz", "not ready: stopping\n") == 503
        assert await says(probe, "/healthz", "ok\n") == 200
        release.set()
        await stream.reading
        assert ((await waiting).status_code, "shutting down" in (await waiting).text) == (503, True)
    assert ((await process.ended()).code, "Traceback" in process.err) == (0, False)
    async with await rig.worker(task_queue="dawam"):
        (answer,) = await until(lambda: rig.items("answer"))
    assert (answer.text, len(rig.provider.requests)) == ("Done", 1)


async def test_an_applications_app_has_no_probes_and_no_codec_server(rig):
    app = dawam.asgi(rig.client, authorize=lambda _: dawam.Access(sessions=True, write=True))
    async with listening(app) as url, Http(url) as http:
        replies = [await http.get("/readyz"), await http.post("/codec/decode", json={})]
    assert [reply.status_code for reply in replies] == [404, 404]


@pytest.mark.parametrize("address", ["8401", ":8401", "127.0.0.1", "127.0.0.1:65536", "http://127.0.0.1:8401"])
async def test_an_address_of_the_wrong_form_is_explained(address):
    with pytest.raises(dawam.UsageError, match="is not HOST:PORT"):
        async with serving_probes(address, Health()):
            pass


@pytest.mark.slow
async def test_a_taken_address_stops_the_worker_at_its_start(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = await rig.dawam("worker", "--health-address", f"127.0.0.1:{taken.getsockname()[1]}")
    assert (worker.code, "already in use. Choose another --health-address" in worker.err) == (2, True)
