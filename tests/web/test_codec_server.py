"""`dawam serve --codec`, and Temporal's own CLI and UI as its callers."""

import base64
import json

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from temporalio.api.common.v1 import Payload

from dawam import UsageError
from dawam.client.connection import keyring_of
from dawam.config import Config
from dawam.embedded.temporal_cli import temporal_binary
from dawam.frontends.web.codec_server import MAX_BYTES, CodecServer, codec_token
from dawam.session.errors import BlobError
from dawam.store.blobs import remote_codec
from dawam.store.blobs.base import blob_folder, put_blob
from dawam.store.blobs.codec import large_payloads, payload_folder
from dawam.store.blobs.remote_codec import RemoteCodec
from support.browser import CHROMIUM, chromium
from support.provider import Say
from support.rig import until
from support.web import Http, listening

KEYS = f"k1:{base64.b64encode(b'k' * 32).decode()}"
TOKEN, UI = "made-up-for-this-test", "https://temporal.example"
LARGE = json.dumps("x" * 100_000).encode()


def payload(data, encoding=b"json/plain"):
    return Payload(metadata={"encoding": encoding}, data=data)


def reference(key):
    return payload(json.dumps({"blob": key}).encode(), b"json/dawam-stored")


async def post(http, action, *payloads):
    return await http.post(f"/codec/{TOKEN}/{action}", json={"payloads": [MessageToDict(one) for one in payloads]})


async def converted(http, action, *payloads):
    response = await post(http, action, *payloads)
    return [ParseDict(one, Payload()) for one in response.raise_for_status().json()["payloads"]]


@pytest.fixture
async def connection(rig):
    rig.setenv(DAWAM_ENCRYPTION_KEYS=KEYS)
    return (await rig.connect())._connection


@pytest.fixture
async def http(connection):
    codec = RemoteCodec(connection.store, keyring_of(connection.config))
    app = CodecServer(codec, TOKEN, "default", "https://Temporal.example:443/ui/")
    async with listening(app) as url, Http(url) as http:
        yield http


async def test_what_it_encodes_a_worker_reads_and_nothing_is_left_in_the_store(connection, http):
    originals = [payload(b'"secret"'), payload(LARGE)]
    encoded = await converted(http, "encode", *originals)
    assert {one.metadata["encoding"] for one in encoded} == {b"binary/dawam-encrypted"}
    assert await connection.temporal.data_converter.payload_codec.decode(encoded) == originals
    assert await connection.store.keys("payloads") == []


async def test_a_bad_payload_spoils_only_itself_and_reaches_no_other_key(rig, connection, http):
    codec, private = connection.temporal.data_converter.payload_codec, payload(b'"private"').SerializeToString()
    small, large = await codec.encode([payload(b'"secret"'), payload(LARGE)])
    elsewhere = await put_blob(connection.store, private, blob_folder(rig.session))
    outside = await put_blob(connection.store, private, "../outside")
    folder, restores = payload_folder(rig.session), []
    large_payloads(connection.temporal).listeners.append(restores.append)
    wrong_keys = [elsewhere, outside, f"{folder}/../../{elsewhere}", str(rig.home / "store" / elsewhere), 7, None]
    bad = [
        *((reference(key), "names no stored payload") for key in wrong_keys),
        (payload(b"[" * 5000, b"json/dawam-stored"), "names no stored payload"),
        (reference(f"{folder}/{'0' * 64}"), "is missing from the store"),
        (reference(await put_blob(connection.store, b'{"an": "input"}', folder)), "not a Temporal payload"),
        (payload(small.data[:-1], b"binary/dawam-encrypted"), "cannot decrypt"),
        (payload(small.data.replace(b"k1", b"k2", 1), b"binary/dawam-encrypted"), "key 'k2'"),
    ]
    first, *spoiled, last = await converted(http, "decode", small, *(one for one, _ in bad), large)
    assert (first.data, last.data, restores) == (b'"secret"', LARGE, [])
    for one, (_, cause) in zip(spoiled, bad, strict=True):
        assert cause in json.loads(one.data)["dawam_cannot_decode"]
    for one in (spoiled[0], reference(elsewhere), small):
        assert (await post(http, "encode", one)).status_code == 400
    with pytest.raises(BlobError, match="names no stored payload"):
        await codec.decode([reference(outside)])


async def test_one_request_reads_a_bounded_amount_from_the_store(connection, http, monkeypatch):
    monkeypatch.setattr(remote_codec, "MAX_FETCHED_BYTES", 150_000)
    (large,) = await connection.temporal.data_converter.payload_codec.encode([payload(LARGE)])
    assert [one.data == LARGE for one in await converted(http, "decode", *[large] * 3)] == [True, True, False]


async def test_it_wants_its_token_its_namespace_and_the_uis_origin(http):
    for path, headers, status in [
        (f"/codec/{TOKEN}/decode", {"Origin": UI, "X-Namespace": "default", "Authorization": "Bearer sso"}, 200),
        ("/codec/decode", {"Authorization": f"Bearer {TOKEN}"}, 200),
        ("/codec/decode", {"Origin": UI}, 401),
        ("/codec/é/encode", {}, 401),
        (f"/codec/{TOKEN[:-1]}/decode", {}, 401),
        (f"/codec/{TOKEN}/encode", {"X-Namespace": "another"}, 403),
        *((f"/codec/{TOKEN}/decode", {"Origin": other}, 403) for other in ("null", f"{UI}:8443", f"{UI}.example")),
    ]:
        response = await http.post(path, headers=headers, json={})
        allowed = UI if headers.get("Origin") == UI else None
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (status, allowed), path
    asked = [await http.options("/codec/decode", headers={"Origin": one}) for one in (UI, "https://other.example")]
    assert [response.status_code for response in asked] == [204, 403]


async def test_a_wrong_body_is_refused_with_its_cause(http):
    for body, status, cause in [
        (b" " * (MAX_BYTES + 1), 413, "bytes at most"),
        (b"{", 400, "JSON"),
        (b"[]", 400, "must be {"),
        (b'{"payloads": [1]}', 400, "an object for each"),
        (b'{"payloads": [{"data": 1}]}', 400, "base64"),
        (b'{"payloads": [{"metadata": {"encoding": null}}]}', 400, "base64"),
        (json.dumps({"payloads": [{}] * 1001}).encode(), 400, "1000 payloads"),
    ]:
        response = await http.post(f"/codec/{TOKEN}/decode", content=body)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


@pytest.mark.parametrize(("token", "cause"), [("a/b=", "a URL cannot carry it"), (TOKEN, "must differ")])
def test_a_token_that_cannot_serve_is_refused(rig, token, cause):
    with pytest.raises(UsageError, match=cause):
        codec_token(Config.load(codec_token=token, serve_token=TOKEN))


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
async def test_temporals_cli_and_ui_read_and_signal_an_encrypted_session(rig, server, connection):
    rig.provider.script = [Say("Marmalade. " * 7000), Say("Again")]
    process = rig.spawn("serve", "--port", 0, "--codec", "--task-queue", rig.queue, env={"DAWAM_UI_URL": server.ui})
    rig.client = await rig.connect()
    async with await rig.worker():
        await rig.client.ask(rig.session, "Quince?")
        await until(lambda: process.out or process.code is not None)
        link, endpoint = process.out.strip().split("\nCodec server: ")
        (url, serve_token), token = link.split("#token="), endpoint.rpartition("/")[2]
        async with Http(url, authorization=f"Bearer {serve_token}") as api:
            assert (await api.post("/codec/decode", json={})).status_code == 401
            assert (await api.get("/access", headers={"Authorization": f"Bearer {token}"})).status_code == 401

        async def temporal(*arguments):
            done = await rig.start(temporal_binary(), "workflow", *arguments, "--workflow-id", rig.session).ended()
            assert done.code == 0, done.err
            return done.out

        message = json.dumps({"id": "cli", "type": "external-input", "payload": "Damson?"})
        await temporal("signal", "--name", "input", "--input", message, "--codec-endpoint", endpoint)
        await rig.client.wait(rig.session, "cli")
        assert "Damson?" in rig.provider.requests[1].text
        assert await connection.store.keys(payload_folder(rig.session))
        hidden = await temporal("show", "--detailed")
        shown = await temporal(
            "show", "--detailed", "--codec-endpoint", f"{url}codec", "--codec-auth", f"Bearer {token}"
        )
        words = ("Quince", "Marmalade", "Damson")
        assert [(word in hidden, word in shown) for word in words] == [(False, True)] * 3

        async with chromium() as browser:
            page, statuses = await browser.new_page(viewport={"width": 1500, "height": 2400}), []
            page.on("response", lambda reply: "/codec/" in reply.url and statuses.append(reply.status))
            await page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
            # This is where the UI's "Codec Server" dialog keeps its fields.
            await page.add_init_script(f"localStorage.endpoint = {json.dumps(json.dumps(endpoint))}")
            run = await rig.temporal.get_workflow_handle(rig.session).describe()
            await page.goto(f"{server.ui}/namespaces/default/workflows/{rig.session}/{run.run_id}/history")
            # The newest is on top, and the two titles are decoded in any order.
            await page.get_by_text("response, answer").nth(1).click(timeout=60_000)
            marker = page.get_by_role("textbox").filter(has_text='"items"').filter(has_text="Marmalade")
            await marker.first.wait_for()
            assert set(statuses) == {200}
    assert token not in process.err
