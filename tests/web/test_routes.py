"""The routes, for a caller who sees every session."""

import asyncio
import base64
import io
import json
import re
import sys
from pathlib import Path

import jsonschema
import pytest
from PIL import Image

from dawam import Settings
from dawam.frontends.web.access import GRANTS
from support.rig import until
from support.web import at, mounted


def png():
    Image.new("RGB", (3, 2)).save(data := io.BytesIO(), "PNG")
    return {"type": "image", "data": base64.b64encode(data.getvalue()).decode(), "name": "dot.png"}


async def test_an_input_is_durable_with_no_worker_and_takes_effect_once(rig, anyone):
    session, input_id = f"{rig.session}/events %2F é?#", "a/b c"
    for _ in range(2):
        sent = await anyone.say(session, "say Hello", id=input_id)
        assert (sent.status_code, sent.json()) == (202, {"id": input_id})
    answers = [await anyone.get(at(session, "answers", one), params={"wait": 0.05}) for one in (input_id, "other")]
    assert [one.json()["state"] for one in answers] == ["pending", "unknown"]
    async with await rig.worker():
        assert await anyone.settled(session, sent) == {"state": "answered", "text": "Hello"}
    assert (await anyone.get(at(session))).json()["usage"]["turns"] == len(rig.provider.requests) == 1
    assert await rig.client.wait(session, input_id)


async def test_bad_input_gets_a_4xx_with_its_cause_and_starts_nothing(rig, caller):
    http, inputs = caller(sessions=True, write=True, grants=GRANTS), at(rig.session, "inputs")
    text = {"id": "a", "type": "external-input", "payload": "Hi"}
    child_limits = {"type": "terms", "operation": "o", "bounds": {}, "task_queue": "q", "grants": {}}
    stored = {"id": "a", "type": "stored", "payload": f"payloads/{'0' * 32}/{'0' * 64}"}
    refusals = [
        (http.post(inputs, content=b"{"), 400, "one JSON object"),
        (http.post(inputs, content=b"[" * 100_000), 400, "nested"),
        (http.post(inputs, content=b"\xff"), 400, "UTF-8"),
        (http.post(inputs, data={"a": "b"}), 415, "application/json"),
        (http.post(inputs, json=text | {"payload": " "}), 400, "empty"),
        (http.post(inputs, json=text | {"id": None}), 400, "id"),
        (http.post(inputs, json=text | {"settings": {"max_turns": 0}}), 400, "max_turns"),
        (http.post(inputs, json=text | {"images": []}), 400, "no such field"),
        (http.post(inputs, json=text | {"payload": [png() | {"data": "AAAA"}]}), 400, "dot.png"),
        (http.post(inputs, json=child_limits), 400, "its type must be"),
        (http.post(inputs, json=stored), 400, "its type must be"),
        (http.control(rig.session, "settings", settings={"modle": "a"}), 400, "modle"),
        (http.control(rig.session, "interrupt"), 404, "no such session"),
        (http.say("x" * 201, "Hi"), 400, "a session id"),
        (http.say(f"{rig.session}/call00001", "Hi"), 400, "subagent"),
        (http.get("/sessions/%ff"), 400, "UTF-8"),
        (http.get(at("a\tb", "events")), 400, "a session id"),
        (http.get(at(rig.session)), 404, "no such session"),
        (http.get(at(rig.session, "answers", "a"), params={"wait": "nan"}), 400, "wait"),
        (http.get(at(rig.session, "events"), headers={"Last-Event-ID": "-1"}), 400, "Last-Event-ID"),
        (http.get(at(rig.session, "images", "one", 0)), 400, "seq"),
        (http.post(at(rig.session, "forks"), json={"at": 1}), 400, "new"),
        *((http.get("/sessions", params={name: "-"}), 400, name) for name in ("size", "state", "label", "page", "x")),
        (http.get(inputs), 405, "Method"),
    ]
    for request, status, cause in refusals:
        response = await request
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text
    assert not [one for one in await rig.client.sessions(descendants=True) if one.startswith(rig.session)]


@pytest.mark.parametrize(
    "start", [b"Content-Length: 1001\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001]
)
async def test_a_long_body_is_refused_before_it_has_been_sent(rig, start):
    async with mounted(rig.client, max_bytes=1000) as caller:
        http = caller(sessions=True, write=True)
        for path in [at(rig.session, "inputs"), at(rig.session, "forks")]:
            reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
            writer.write(f"POST /agent{path} HTTP/1.1\r\nHost: a\r\nWho: {http.headers['who']}\r\n".encode() + start)
            reply = await asyncio.wait_for(reader.readuntil(b"}"), 10)
            writer.close()
            assert reply.startswith(b"HTTP/1.1 413")
            assert b"1000 bytes at most" in reply


async def test_another_sites_page_is_refused_though_it_has_the_login(rig):
    async with mounted(rig.client, origins=["https://app.example"]) as caller:
        http = caller(sessions=True)
        own = str(http.base_url).removesuffix("/agent/")
        for headers, status in [
            ({"Origin": "https://other.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://127.0.0.1"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Origin": own}, 200),
            ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
            ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, 200),
        ]:
            response = await http.get("/openapi.json", headers=headers)
            assert response.status_code == status, headers
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.slow
async def test_the_description_has_every_route_and_none_is_open_to_a_stranger(rig, caller):
    anyone = caller(labels={"test": rig.session}, write=True)
    described, stranger = (await anyone.get("/openapi.json")).json(), caller()
    manual = (Path(__file__).parents[2] / "docs/http.md").read_text()
    listed = set(re.findall(r"^\| `(GET|POST) (\S+)`", manual.replace("{id}", "{session}"), re.MULTILINE))
    listed -= {("GET", "/healthz"), ("GET", "/readyz")}  # They belong to the process, and not to the app.
    assert {(method.upper(), path) for path, methods in described["paths"].items() for method in methods} == listed
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(described))) <= {
        *described["components"]["schemas"]
    }
    for method, path in [*listed, ("GET", "/openapi.json")]:
        assert (await stranger.request(method, re.sub(r"{\w+}", "1", path))).status_code == 401

    async with await rig.worker():
        await anyone.ask(rig.session, "Hello")
    for path, url in [("/sessions/{session}", at(rig.session)), ("/sessions", "/sessions")]:
        schema = described["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate((await anyone.get(url)).json(), schema | {"components": described["components"]})


@pytest.mark.slow
async def test_an_image_is_sent_and_read_back_by_its_item(rig, anyone):
    async with await rig.worker():
        await anyone.ask(rig.session, [{"type": "text", "text": "Like this"}, png()])
    (item,) = [one for one in await anyone.log(rig.session) if one["kind"] == "input"]
    assert [(one["name"], "blob" in one) for one in item["images"]] == [("dot.png", False)]
    image = await anyone.get(at(rig.session, "images", item["seq"], 0))
    assert Image.open(io.BytesIO(image.content)).size == (3, 2)
    assert image.headers["content-type"] == item["images"][0]["media_type"]
    for seq, index in [(item["seq"], 1), (item["seq"], -1), (1, 0), (0, 0), (999, 0)]:
        assert (await anyone.get(at(rig.session, "images", seq, index))).status_code == 404


async def test_an_operator_finds_a_held_call_and_approves_it(rig):
    rig.setenv(DAWAM_UI_URL="https://temporal.example")
    async with mounted(await rig.connect()) as caller, await rig.worker(policy={"Bash": "ask"}):
        http = caller(labels={"test": rig.session}, write=True, grants=GRANTS)
        sent = await http.say(rig.session, "bash echo one")
        assert (await http.settled(rig.session, sent, interim=True))["state"] == "waiting"

        async def inbox():
            return (await http.get("/sessions", params={"held": True})).json()["summaries"]

        (summary,) = await until(inbox)
        assert (summary["state"], summary["usage"]["turns"]) == ("running", 1)
        assert (await http.get(at(rig.session))).json()["temporal_ui"].endswith(f"/workflows/{rig.session}")
        changed = {"call_id": summary["held"][0]["call_id"], "arguments": {"command": "echo $((6*7))"}}
        await http.control(rig.session, "approve", **changed)
        assert "42" in (await http.settled(rig.session, sent))["text"]
        late = await http.settled(rig.session, await http.control(rig.session, "approve", **changed))
        assert (late["state"], late["cause"]) == ("rejected", "approved") and "already approved" in late["text"]


@pytest.mark.slow
async def test_the_list_comes_in_pages(rig, caller):
    async with await rig.worker():
        for name in "abc":
            await rig.client.ask(rig.session + name, "Hi", settings=Settings(labels={"test": rig.session}))
    http, query = caller(labels={"test": rig.session}), {"size": 2}

    async def listed():
        found, page = [], {}
        while True:
            given = (await http.get("/sessions", params=query | page)).json()
            assert len(given["summaries"]) <= 2
            found += [one["session"] for one in given["summaries"] if one["session"].startswith(rig.session)]
            if not given["next"] or len(found) == 3:
                return found == [rig.session + name for name in "cba"]
            page = {"page": given["next"]}

    assert await until(listed)


@pytest.mark.slow
async def test_without_the_extra_the_package_imports_and_says_what_to_install(rig):
    program = """
import sys
sys.modules["starlette"] = None
from dawam import *
from dawam.frontends.cli.main import main
try:
    asgi(None, authorize=print)
except UsageError as error:
    print(error)
main(["serve"])
"""
    process = await rig.start(sys.executable, "-c", program).ended()
    assert process.code == 2
    assert process.err == f"dawam: {process.out}"
    assert "pip install '.[serve]'" in process.out


async def test_a_stranger_gets_the_page_and_its_files_but_nothing_beside_them(caller):
    stranger = caller()
    page = await stranger.get("/")
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self' 'sha256-")
    for path in re.findall(r'"(?:\./)?(page/[^"]+)"', page.text):
        assert (await stranger.get(path)).status_code == 200, path
    assert (await stranger.get("/", headers={"If-None-Match": page.headers["etag"]})).status_code == 304
    for path in ("/page/absent.js", "/page/", "/page/vendor", "/page/%2e%2e/app.py", "/page/..%2fapp.py"):
        assert (await stranger.get(path)).status_code == 404, path
