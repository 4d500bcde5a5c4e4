import asyncio
import gzip
import io
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

import support
from dawam.activities.credentials import Credentials
from dawam.activities.hooks.calling import HookCaller
from dawam.activities.mcp import servers
from dawam.activities.mcp.servers import McpServers
from dawam.activities.operations.base import ToolContext
from dawam.session.calls.operations import Operation
from dawam.session.errors import UsageError
from dawam.store.blobs.base import FolderStore, get_blob
from dawam.translators.base import InvalidCallError
from dawam.translators.tools.mcp import McpTranslator

SCRIPTS = Path(next(iter(support.__path__)))
STDIO = {"command": sys.executable, "args": [str(SCRIPTS / "mcp_server.py")]}
RESET = "state from earlier calls was reset"


def raw(tools=("echo",), *flags, **env):
    tools = [{"name": tool, "inputSchema": {"type": "object"}} if isinstance(tool, str) else tool for tool in tools]
    return {
        "command": sys.executable,
        "args": [str(SCRIPTS / "mcp_raw_server.py"), json.dumps(tools), *flags],
        "env": env,
    }


class Host:
    """A worker's side of MCP: it lists, translates and runs."""

    def __init__(self, folder, entries, passed=(), timeout=60):
        (folder / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
        self.folder = folder
        self.store = FolderStore(folder / "store")
        credentials = Credentials(passed)
        options = {"hooks": HookCaller(None, credentials), "most_connections": 1}
        self.servers = McpServers(folder / "mcp.json", self.store, credentials, folder, timeout, **options)

    async def call(self, tool, server="test", session="s", **arguments):
        (definition,) = [each for each in self.definitions if each.route == (server, tool)]
        (work,) = McpTranslator(definition).translate(arguments)
        return await self.servers.run(Operation(id="op", **dict(work)), ToolContext("op", session, self.folder, None))

    async def kill_server(self):
        process = psutil.Process(json.loads((await self.call("process")).output)["pid"])
        process.kill()
        await until(lambda: not any(each == process for each in live_children()))


def live_children():
    found = psutil.process_iter(["ppid", "cmdline"])
    return [
        each for each in found if each.info["ppid"] == os.getpid() and "mcp_" in " ".join(each.info["cmdline"] or ())
    ]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.fixture
async def connect(tmp_path):
    hosts = []

    async def connect(passed=(), timeout=60, **entries):
        hosts.append(host := Host(tmp_path, entries, passed, timeout))
        listing = await host.servers.list_tools()
        host.definitions, host.instructions, host.warnings = listing.tools, listing.instructions, listing.warnings
        return host

    yield connect
    for host in hosts:
        await host.servers.aclose()


class HttpServer:
    def __init__(self, *flags):
        self.flags = flags
        self.port = 0
        self.start()
        self.entry = {"url": f"http://127.0.0.1:{self.port}/mcp", "headers": {"Authorization": "Bearer made-up-token"}}

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port = listener.getsockname()[1]
            command = [sys.executable, *STDIO["args"], str(listener.fileno()), *self.flags]
            self.process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        httpx.get(f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)  # It answers once it is up.

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(params=["stdio", "http", "http with sessions"])
def transport(request):
    """The server's entry, and the server if it is ours to start."""
    if request.param == "stdio":
        yield STDIO, None
    else:
        server = HttpServer(*request.param.split()[2:])
        yield server.entry, server
        server.stop()


@pytest.mark.slow
async def test_calls_share_a_connection_and_one_that_waits_or_fails_holds_back_no_other(transport, connect, tmp_path):
    host = await connect(test=transport[0])
    assert (host.warnings, host.instructions) == ((), {"test": "Count before you wait."})
    assert (host.definitions[0].name, host.definitions[0].description) == (
        "mcp__test__count",
        "Add one to the counter.",
    )
    notes = tmp_path / "notes"
    waiting = asyncio.create_task(host.call("wait", file=str(notes)))
    await until(notes.exists)

    assert [(await host.call("count")).output for _ in range(3)] == ["1", "2", "3"]
    failed = await host.call("count", fail=True)
    assert failed.state == "failed"
    assert "failed at 4" in failed.error
    assert (await host.call("text", size=3_000_000)).output == "x" * 3_000_000

    waiting.cancel()
    await until(lambda: notes.read_text() == "started\ncancelled\n")
    assert (await host.call("count")).output == "5"


@pytest.mark.slow
async def test_call_that_loses_its_server_is_lost_and_not_sent_again(transport, connect, tmp_path):
    entry, http = transport
    host = await connect(test=entry)
    notes = tmp_path / "notes"
    waiting = asyncio.create_task(host.call("wait", file=str(notes)))
    await until(lambda: notes.exists() and notes.read_text())

    await host.kill_server()

    assert (await waiting).state == "lost"
    if http:
        http.stop()
        http.start()
    after = await host.call("count")
    assert after.output.splitlines()[-1] == "1"
    assert (RESET in after.output) == (not http or "sessions" in http.flags)
    assert (await host.call("count")).output == "2"
    assert notes.read_text() == "started\n"


@pytest.mark.slow
async def test_server_that_died_while_idle_is_started_once_for_calls_made_together(connect):
    host = await connect(test=STDIO)
    await host.kill_server()

    outcomes = await asyncio.gather(*(host.call("count") for _ in range(3)))

    assert sorted(outcome.output[-1] for outcome in outcomes) == ["1", "2", "3"]
    assert any(RESET in outcome.output for outcome in outcomes)


@pytest.mark.slow
async def test_next_worker_reports_the_reset_once_to_each_session_that_used_the_server(connect):
    first = await connect(test=raw(WHO="first"))
    assert (await first.call("echo", session="old")).output == "first echo 1"
    await first.servers.aclose()
    assert live_children() == []

    second = await connect(test=raw(WHO="second"))

    assert (await second.call("echo", session="new")).output == "second echo 1"
    assert RESET in (await second.call("echo", session="old", result={"content": [], "isError": True})).error
    assert (await second.call("echo", session="old")).output == "second echo 3"


@pytest.mark.slow
async def test_http_server_that_refuses_or_is_down_is_reported_without_the_token(connect):
    server = HttpServer()
    try:
        host = await connect(
            test=server.entry, other={**server.entry, "headers": {"Authorization": "Bearer canary-42"}}
        )
    finally:
        server.stop()

    assert host.warnings == ("MCP server 'other' is left out: bad token [redacted] (HTTP 401 Unauthorized)",)
    down = await host.call("count")
    assert down.state == "failed"
    assert down.error.startswith("Not run: MCP server 'test' is unavailable")


async def test_awkward_names_on_two_servers_get_valid_distinct_stable_aliases_that_route(connect):
    names = ["a.b", "a_b", "n" * 70, "n" * 69 + "m", "Bash"]
    host = await connect(**{"x.y": raw(names, WHO="x.y"), "x_y": raw(names, WHO="x_y")})

    aliases = [definition.name for definition in host.definitions]
    assert len(set(aliases)) == 10
    assert all(re.fullmatch(r"mcp__[\w-]{1,59}", alias, re.ASCII) for alias in aliases)
    for server in ("x.y", "x_y"):
        for name in names:
            assert (await host.call(name, server)).output.startswith(f"{server} {name} ")
    alone = await connect(x_y=raw(names[::-1]))
    assert alone.definitions == host.definitions[5:]


async def test_odd_tools_are_adapted_or_skipped_and_the_normal_one_works(connect):
    union = {"anyOf": [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "url")]}
    odd = [{"name": "union", "inputSchema": union}, {"name": "broken", "inputSchema": {"properties": 7}}, {}, "normal"]
    host = await connect(test=raw(odd, WHO="raw"))

    assert [definition.route[1] for definition in host.definitions] == ["normal", "union"]
    assert len(host.warnings) == 2
    assert "tool 'broken' is left out" in host.warnings[0]
    assert (await host.call("normal")).output == "raw normal 1"
    assert (await host.call("union", url="u")).output == "raw union 2"


async def test_error_of_the_http_library_is_reported_by_its_type_alone(connect):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/mcp"
        host = await connect(test={"url": url, "headers": {"Content-Length": "wrong"}})
    (warning,) = host.warnings
    assert warning.endswith("LocalProtocolError")


@pytest.mark.slow
async def test_bad_servers_cost_a_warning_each_and_leak_nothing(connect, monkeypatch, caplog, capfd):
    monkeypatch.setattr(servers, "CONNECT_SECONDS", 2)
    caplog.set_level(logging.INFO)
    secret = {"SERVICE_TOKEN": "canary-1234"}
    host = await connect(
        absent={"command": "/no/such/program"},
        crashing={"command": "sh", "args": ["-c", "echo bad token $SERVICE_TOKEN >&2"], "env": secret},
        endless=raw("abc", "endless"),
        hanging={"command": "sh", "args": ["-c", "cat >/dev/null # mcp_"]},
        stuck=raw("a", "stuck"),
        test=raw(WHO="good", **secret),
    )

    causes = ["/no/such/program", "stderr ends: bad token [redacted]", "never ends", "answer within 2 s", "list its"]
    for cause, warning in zip(causes, host.warnings, strict=True):
        assert cause in warning
    assert (await host.call("echo")).output == "good echo 1"
    assert "canary" not in caplog.text + "".join(capfd.readouterr())
    await host.servers.aclose()
    assert live_children() == []


@pytest.mark.slow
async def test_stdio_server_gets_only_the_credentials_that_its_entry_passes(connect, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GITHUB_TOKEN", "ORDINARY"):
        monkeypatch.setenv(name, f"made-up-{name}")
    host = await connect(passed=["GITHUB_TOKEN"], test={**STDIO, "env": {"GIVEN": "${ANTHROPIC_API_KEY}"}})

    environment = json.loads((await host.call("process")).output)["env"]

    assert {name for name, value in environment.items() if value.startswith("made-up-")} == {"GIVEN", "ORDINARY"}


@pytest.mark.slow
async def test_images_are_scaled_and_stored(connect, tmp_path):
    Image.new("RGB", (4000, 100), "red").save(tmp_path / "wide.png")
    host = await connect(test=STDIO)

    outcome = await host.call("picture", file=str(tmp_path / "wide.png"))

    (image,) = outcome.images
    assert Image.open(io.BytesIO(await get_blob(host.store, image.blob))).size == (2000, 50)
    assert "4000" in outcome.output


async def test_every_kind_of_content_is_shown_or_named(connect):
    host = await connect(test=raw())
    content = [
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b.zip", "blob": "AAAA"}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    ]

    outcome = await host.call("echo", result={"content": content, "structuredContent": {"total": 7}})

    assert (outcome.state, outcome.images) == ("completed", None)
    for part in ("inside", "b.zip is left out", "file:///c", "Audio is left out", "image is left out", '{"total": 7}'):
        assert part in outcome.output
    assert "The call ran, but" in (await host.call("echo", result={"content": "wrong"})).error


def texts(*lines):
    return [{"type": "text", "text": line} for line in lines]


async def test_structured_content_is_shown_unless_the_text_repeats_it(connect):
    host = await connect(test=raw())
    for lines, data, shown in [
        (["ok"], {"rows": [1]}, 'ok\n{"rows": [1]}'),
        (["7"], {"unread": 7}, '7\n{"unread": 7}'),
        (["ok"], {"result": "ok", "id": 3}, 'ok\n{"result": "ok", "id": 3}'),
        (['{"a": 1}'], {"a": 1, "b": 2}, '{"a": 1}\n{"a": 1, "b": 2}'),
        ([], {"result": []}, '{"result": []}'),
        (["Found:", '{ "b":2, "a":1 }'], {"a": 1, "b": 2}, 'Found:\n{ "b":2, "a":1 }'),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        (["a file"], {"content": "a file"}, "a file"),
    ]:
        assert (await host.call("echo", result={"content": texts(*lines), "structuredContent": data})).output == shown
    failure = {"content": texts("no"), "structuredContent": {"retry_in": 5}, "isError": True}
    assert (await host.call("echo", result=failure)).error == 'no\n{"retry_in": 5}'


async def test_instructions_are_redacted_and_bounded(connect):
    host = await connect(
        long=raw(ADVICE="x" * 50_000), none=raw(), test=raw(ADVICE="Use canary-1234\n", SERVICE_TOKEN="canary-1234")
    )
    assert host.instructions == {"long": "x" * servers.MAX_INSTRUCTION_CHARACTERS, "test": "Use [redacted]"}
    assert ["'long': its instructions were cut" in warning for warning in host.warnings] == [True]


async def test_reply_that_shares_its_line_with_noise_arrives_and_the_noise_is_reported(connect, caplog):
    host = await connect(test=raw(WHO="raw"))
    logged_request = 'got {"jsonrpc": "2.0", "id": 1, "method": "tools/call"} '
    noises = ["working...", "10%\r90%\r", "{'step': 2}", '{"id": ', "\ufeff", logged_request, "a line\n"]
    for number, noise in enumerate(noises, 1):
        note, text = (await host.call("echo", before=noise)).output.split("\n")
        assert text == f"raw echo {number}"
        assert f"printed {' '.join(noise.split())!r}, which is not MCP" in note
    assert (await host.call("echo", after="done")).output.endswith("raw echo 8")
    assert ["A banner that is not JSON" in record.message for record in caplog.records] == [True]


async def test_call_that_gets_no_reply_ends_at_the_limit_and_the_next_one_works(connect):
    host = await connect(timeout=0.3, test=raw(WHO="raw"))
    outcome = await host.call("echo", before="stuck\n", silent=True)
    assert outcome.state == "lost"
    assert all(part in outcome.error for part in ("'stuck'", "within 0.3 s", "DAWAM_MCP_TIMEOUT", "may or may not"))
    assert (await host.call("echo")).output == "raw echo 2"


CUT = json.dumps({"content": texts("cut \ud83d, \ude00, whole \U0001f600, \ud83d\U0001f600, spelt \\ud83d")})
MENDED = "cut \ufffd, \ufffd, whole \U0001f600, \ufffd\U0001f600, spelt \\ud83d"


async def test_result_with_half_a_surrogate_pair_arrives_over_stdio(connect):
    host = await connect(test=raw())
    assert (await host.call("echo", written=CUT)).output == MENDED


@pytest.mark.parametrize("form", ["json", "gzip", "events"])
async def test_result_with_half_a_surrogate_pair_arrives_over_http(connect, form):
    about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
    results = {"initialize": about, "tools/list": {"tools": [{"name": "echo"}]}, "tools/call": json.loads(CUT)}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            result = results.get(request["method"])
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
            body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}).encode()
            self.send_response_only(200 if "id" in request else 202)
            self.send_header("content-type", "text/event-stream" if form == "events" else "application/json")
            self.send_header("content-encoding", "gzip" if form == "gzip" else "identity")
            self.end_headers()
            self.wfile.write({"json": body, "gzip": gzip.compress(body), "events": b"data: %s\n\n" % body}[form])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            host = await connect(test={"url": f"http://127.0.0.1:{server.server_port}"})
            assert (await host.call("echo")).output == MENDED
        finally:
            server.shutdown()


async def test_recorded_tool_of_a_server_that_is_no_longer_named_is_not_run(connect):
    before, after = await connect(test=raw()), await connect()
    after.definitions = before.definitions
    assert "has no usable MCP server 'test'" in (await after.call("echo")).error


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UsageError, match=r"install '\.\[mcp\]'"):
        Host(tmp_path, {})


def test_heavy_libraries_wait_until_they_are_needed():
    code = "import sys, dawam.activities.mcp.servers; print({'mcp', 'jsonschema', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.live
async def test_time_server_by_others(connect):
    program = shutil.which(os.environ.get("MCP_SERVER_TIME", "mcp-server-time"))
    assert program, "install mcp-server-time in an environment of its own, and set MCP_SERVER_TIME to its program"
    host = await connect(time={"command": program, "args": ["--local-timezone", "UTC"]})
    assert host.warnings == ()
    assert [each.name for each in host.definitions] == ["mcp__time__convert_time", "mcp__time__get_current_time"]

    noon = await host.call("convert_time", "time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")

    assert json.loads(noon.output)["target"]["datetime"].endswith("T21:00:00+09:00")
    wrong = await host.call("get_current_time", "time", timezone="Mars/Olympus")
    assert wrong.state == "failed"
    assert "Mars/Olympus" in wrong.error
    with pytest.raises(InvalidCallError, match="'timezone' is a required property"):
        await host.call("get_current_time", "time")


@pytest.mark.live
@pytest.mark.skipif(not shutil.which("npx"), reason="needs npx")
async def test_filesystem_server_by_others(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "CONNECT_SECONDS", 100)
    Image.new("RGB", (30, 20)).save(tmp_path / "small.png")
    arguments = ["-y", "@modelcontextprotocol/server-filesystem", str(tmp_path)]
    host = await connect(test={"command": "npx", "args": arguments, "env": {"npm_config_cache": str(tmp_path / "npm")}})
    assert host.warnings == ()

    await host.call("write_file", path=str(tmp_path / "a.txt"), content="héllo")

    assert (tmp_path / "a.txt").read_text() == "héllo"
    assert (await host.call("read_text_file", path=str(tmp_path / "a.txt"))).output == "héllo"
    assert (await host.call("read_text_file", path=str(tmp_path / "absent"))).state == "failed"
    assert len((await host.call("read_media_file", path=str(tmp_path / "small.png"))).images) == 1
