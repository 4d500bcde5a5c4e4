"""`dawam serve`, as a process."""

import os
import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from support.rig import until
from support.web import Http, Stream, at

pytestmark = pytest.mark.slow
TOKEN = "made-up-for-this-test"


async def serving(rig, *flags):
    process = rig.spawn("serve", "--port", 0, *flags)
    await until(lambda: process.out or process.code is not None)
    assert process.code is None, process.err
    url, _, token = process.out.strip().partition("#token=")
    return process, Http(url, authorization=f"Bearer {token or TOKEN}")


async def test_it_listens_on_loopback_wants_its_token_and_ends_cleanly(rig):
    process, http = await serving(rig, "--allow-host", "box.example")
    listening = [one.laddr.ip for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    async with http, http.following(rig.session) as stream:
        token = http.headers["authorization"].removeprefix("Bearer ")
        for headers, status in [
            ({"Authorization": ""}, 401),
            ({"Authorization": f"Bearer {token[:-1]}"}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
            ({"Host": "rebound.example"}, 400),
            ({"Origin": "https://other.example"}, 403),
            ({"Host": "box.example"}, 200),
            ({"Host": "localhost:1234"}, 200),
            *(({"Host": host}, 200) for host in ("192.0.2.7:8400", "[2001:db8::1]:80", socket.gethostname().upper())),
            *(({"Host": host}, 400) for host in ("127.0.0.1.rebound.example", "localhost.rebound.example", "[a]", "")),
        ]:
            assert (await http.get("/openapi.json", headers=headers)).status_code == status, headers
        assert (await http.say(rig.session, "Hi", overrides={"context": 1})).status_code == 403
        assert (await http.post(at(rig.session, "inputs"), content=b" " * (16 * 2**20 + 1))).status_code == 413
        assert (await http.ask(rig.session, "bash echo ran"))["text"].startswith("Heard: ran")
        process.signal(signal.SIGTERM)
        await stream.reading
    assert ((await process.ended()).code, token in process.err, "Traceback" in process.err) == (0, False, False)


async def test_killed_in_mid_stream_another_server_gives_each_item_once(rig):
    rig.setenv(DAWAM_SERVE_TOKEN=TOKEN)
    (first, one), (second, other) = [await serving(rig, "--task-queue", rig.queue) for _ in range(2)]
    assert TOKEN not in first.out
    async with one, other:
        sent = await one.say(rig.session, "slowly a b c d e f g h i j k l")
        assert (await one.get(at(rig.session, "answers", sent.json()["id"]) + "?wait=1")).json()["state"] == "pending"
        async with await rig.worker():
            async with one.following(rig.session) as before:
                await before.sees("delta")
                first.kill()
            async with other.following(rig.session, before.ids[-1]) as after:
                answer = await after.sees("answer")
    assert before.ids + after.ids == [item.seq for item in await rig.items()]
    assert after.of("delta")[0]["first"]
    assert answer["text"].startswith("".join(delta["text"] for delta in after.of("delta")))
    assert (len(rig.provider.requests), second.code) == (1, None)


async def test_an_ag_ui_run_says_that_it_has_no_worker_and_that_its_server_is_shutting_down(rig):
    process, http = await serving(rig, "--task-queue", rig.queue)
    run = {"threadId": rig.session, "runId": "r", "messages": [{"id": "a", "role": "user", "content": "Hi"}]}
    async with http, http.stream("POST", "/ag-ui", json=run) as response:
        stream = Stream(response)
        await until(lambda: len(stream.events) == 2)
        process.signal(signal.SIGTERM)
        await stream.reading
    _, live, last = stream.events
    assert (live["name"], live["value"]) == ("live", {"waiting_for": f"a worker on the queue {rig.queue}"})
    assert (last["type"], last["code"]) == ("RUN_ERROR", "503")
    assert ((await process.ended()).code, process.err) == (0, "")


async def test_the_manuals_requests_work_and_commands_do_not_get_the_token(rig):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    rig.setenv(DAWAM_SERVE_TOKEN=TOKEN)
    _, http = await serving(rig)
    script = re.findall(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/http.md").read_text(), re.DOTALL)[1]
    script = script.replace("8400", str(http.base_url.port)).replace("notes", rig.session)
    shell = await rig.start("bash", "-ec", script, env={"no_proxy": "127.0.0.1", "PATH": os.environ["PATH"]}).ended()
    assert '{"state":"answered","text":"Heard: Hello"}id: 1\n' in shell.out
    async with http:
        assert "[]" in (await http.ask(rig.session, 'bash echo "[$DAWAM_SERVE_TOKEN]"'))["text"]


async def test_with_one_key_and_no_model_it_picks_that_providers(rig):
    rig.setenv(DAWAM_MODEL=None, OPENAI_API_KEY=None, OPENROUTER_API_KEY=None)
    process, http = await serving(rig)
    async with http:
        assert (await http.ask(rig.session, "Hello"))["text"] == "Heard: Hello"
    assert f"Using anthropic:{rig.provider.requests[0].body['model']}, since ANTHROPIC_API_KEY is set" in process.err


async def test_each_mistake_is_reported_in_one_line(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, env, cause in [
            (["--port", taken.getsockname()[1]], {}, "already in use. Choose another --port"),
            (["--port", 0, "--task-queue", "q", "--ask", "Bash"], {}, "give --ask to that queue's workers"),
            (["--port", 0, "--allow-host", "https://box.example"], {}, "no scheme"),
            (["--port", 0], {"DAWAM_SERVE_TOKEN": "two words"}, "DAWAM_SERVE_TOKEN"),
        ]:
            process = await rig.dawam("serve", *flags, env=env)
            assert (process.code, cause in process.err) == (2, True), process.err
