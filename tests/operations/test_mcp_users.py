"""The hook `mcp_headers`, against a real server that demands a user's token for everything."""

import asyncio
import json
import logging
from collections import defaultdict

import pytest

import dawam
from dawam.activities.credentials import Credentials
from dawam.activities.hooks import calling
from dawam.activities.hooks.calling import HookCaller
from dawam.activities.mcp import pool
from dawam.activities.mcp.servers import McpServers
from dawam.activities.operations.base import ToolContext
from dawam.session.calls.operations import Operation
from dawam.store.blobs.base import FolderStore
from support.hosts import bytes_under, history_bytes, run_calls
from support.mcp_users_server import users_server
from support.provider import Call, Say
from support.rig import until

pytestmark = pytest.mark.slow
WORKERS_OWN = {"AUTHORIZATION": "Bearer secret-of-worker", "X-Gateway": "the-workers-pass"}


class Vault(dawam.Hooks):
    def __init__(self):
        self.given, self.asked = {}, []

    async def mcp_headers(self, server, session):
        self.asked.append((server, session))
        user = session.labels["user"]
        given = self.given.get(user, f"secret-of-{user}")
        if isinstance(given, Exception):
            raise given
        return {"Authorization": f"Bearer {given}"} if isinstance(given, str) else given


def info(user):
    return user and dawam.SessionInfo(id=user, root=user, labels={"user": user})


class Host:
    def __init__(self, folder, entry, hooks, limit):
        (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": entry}}))
        self.folder, self.vault, credentials = folder, hooks, Credentials()
        options = {"hooks": HookCaller(hooks, credentials), "most_connections": limit}
        self.servers = McpServers(
            folder / "mcp.json", FolderStore(folder / "store"), credentials, folder, 60, **options
        )

    async def call(self, user, tool="whoami", **arguments):
        operation = Operation(id="op", type="mcp", input={"server": "crm", "tool": tool, "arguments": arguments})
        outcome = await self.servers.run(operation, ToolContext("op", user, self.folder, None, headers_for=info(user)))
        return outcome.error or outcome.output


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with users_server(tmp_path_factory.mktemp("crm")) as server:
        yield server


@pytest.fixture
def crm(running):
    running.forget()
    return running


@pytest.fixture
async def connect(crm, tmp_path):
    hosts = []

    def connect(url=crm.url_with_sessions, hooks=Vault, limit=10):
        hosts.append(Host(tmp_path, {"url": url, "headers": WORKERS_OWN}, hooks and hooks(), limit))
        return hosts[-1]

    yield connect
    for host in hosts:
        await host.servers.aclose()


def tokens_by_connection(crm):
    found = defaultdict(set)
    for request in crm.requests():
        if connection := request.headers.get("mcp-session-id"):
            found[connection].add(request.token.removeprefix("secret-of-"))
    return sorted(map(sorted, found.values()))


def closed(crm):
    return [request.token.removeprefix("secret-of-") for request in crm.requests() if request.method == "DELETE"]


async def test_each_user_has_one_connection_of_their_own_and_one_without_headers_has_the_workers(connect, crm):
    host, users = connect(), ["ann", "bob", "guest"] * 3
    host.vault.given["guest"] = None

    assert await asyncio.gather(*map(host.call, users)) == ["ann", "bob", "worker"] * 3
    assert tokens_by_connection(crm) == [["ann"], ["bob"], ["worker"]]
    assert {request.headers["x-gateway"] for request in crm.requests()} == {"the-workers-pass"}


@pytest.mark.parametrize("protocol", ["url", "url_with_sessions"])
async def test_expired_token_is_reported_and_a_new_one_works_on_the_next_call(connect, crm, protocol, caplog):
    caplog.set_level(logging.DEBUG)
    host = connect(getattr(crm, protocol))
    assert await host.call(protocol) == protocol

    crm.expire(f"secret-of-{protocol}")
    refused = "Not run: MCP server 'crm' is unavailable: bad token [redacted] (HTTP 401 Unauthorized)"
    assert await host.call(protocol) == refused

    host.vault.given[protocol] = "secret-of-renewed"
    *notes, name = (await host.call(protocol)).splitlines()
    assert name == "renewed"
    assert ["state from earlier calls was reset" in note for note in notes] == [True] * ("sessions" in protocol)
    assert await host.call(protocol, "echo") == "you sent [redacted]"
    assert "you sent [redacted]" in await host.call(protocol, "echo", fail=True)
    assert "secret-of" not in caplog.text


async def test_least_recently_used_connection_makes_room_and_an_idle_one_is_closed(connect, crm, monkeypatch):
    host = connect(limit=2)
    for user in ("ann", "bob", "ann", "cy"):
        assert await host.call(user) == user
    assert await until(lambda: closed(crm)) == ["bob"]

    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    assert await host.call("ann") == "ann"
    await until(lambda: closed(crm) == ["bob", "ann"])


async def test_connection_in_use_is_never_closed_and_the_next_user_waits_for_it(connect, crm, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    host = connect(limit=1)
    slow = asyncio.create_task(host.call("ann", after=str(tmp_path / "go")))
    assert await host.call("ann") == "ann"
    waiting = asyncio.create_task(host.call("bob"))

    with pytest.raises(pool.UnavailableError, match="DAWAM_MCP_CONNECTIONS"):
        async with host.servers._pool.use("crm", {"authorization": "Bearer secret-of-cy"}, patience=0.2):
            pass
    assert (tokens_by_connection(crm), closed(crm)) == ([["ann"]], [])

    (tmp_path / "go").touch()
    assert (await slow, await waiting) == ("ann", "bob")


@pytest.mark.parametrize(
    ("given", "told"),
    [
        (KeyError("secret-of-ann"), "the hook mcp_headers raised KeyError"),
        (dawam.Refuse("Sign in first."), "Sign in first."),
        (False, "returned bool"),
        ({"Authorization": None}, "one line of ASCII"),
        ({"Authorization": "Bearer secret-of-ann\nX-More: 1"}, "one line of ASCII"),
    ],
)
async def test_nothing_is_sent_if_the_hook_gives_no_usable_answer(connect, crm, given, told, caplog, monkeypatch):
    monkeypatch.setattr(calling, "_PAUSES", ())
    host = connect()
    host.vault.given["ann"] = given

    error, listing = await host.call("ann"), await host.servers.list_tools(info("ann"))

    assert error.startswith("Not run: ")
    assert told in error
    assert (listing.tools, listing.is_incomplete, told in listing.warnings[0]) == ((), True, True)
    assert crm.requests() == []
    assert "secret-of" not in error + listing.warnings[0] + caplog.text


@pytest.mark.parametrize(("hooks", "user"), [(None, "ann"), (dawam.Hooks, "ann"), (Vault, "")])
async def test_nothing_is_sent_if_only_the_session_or_only_its_host_has_the_hook(connect, crm, hooks, user):
    assert "Give all workers the same hooks" in await connect(hooks=hooks).call(user)
    assert crm.requests() == []


def use(rig, crm):
    (path := rig.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": {"url": crm.url}}}))
    rig.setenv(DAWAM_MCP_CONFIG=path)
    return dawam.Settings(labels={"user": "ann"}, context={"plan": "gold"})


async def test_user_who_signs_in_later_gets_the_tools_at_the_next_input_and_so_does_a_subagent(rig, crm, caplog):
    caplog.set_level(logging.DEBUG)
    settings, vault = use(rig, crm), Vault()
    vault.given["ann"] = "a-stale-secret"

    def script(seen):
        if seen.new[-1].text == "Delegate":
            return Say(calls=[Call("Agent", {"task": "Look"})])
        if seen.new[-1].text == "Look":
            return Say(calls=[Call("mcp__crm__whoami", {}), Call("mcp__crm__echo", {"fail": True})])
        return Say(" ".join(message.text for message in seen.new))

    rig.provider.script = script
    async with await rig.worker(hooks=vault, expose=["Agent", "mcp__*"]):
        assert crm.requests() == []
        await rig.client.ask(rig.session, "Hi", settings=settings)
        assert list(rig.provider.requests[-1].tools) == ["Agent"]

        del vault.given["ann"]
        await rig.client.ask(rig.session, "Delegate")
        child = vault.asked[-1][1]
        texts = sorted(result.text for result in await rig.items("result", child.id))
        asked = len(vault.asked)
        await rig.client.ask(rig.session, "Thanks")
        assert len(vault.asked) == asked
        await rig.client.stop(rig.session)

    assert (child.root, child.context, child.id != rig.session) == (rig.session, {"plan": "gold"}, True)
    assert ("you sent [redacted]" in texts[0], texts[1]) == (True, "ann")
    everything = await history_bytes(rig) + bytes_under(rig.home) + caplog.text.encode()
    assert b"bad token [redacted]" in everything
    assert [secret for secret in (b"secret-of", b"stale-secret") if secret in everything] == []


async def test_operations_worker_asks_its_own_hook(rig, crm):
    settings = use(rig, crm).model_copy(update={"operations_queue": f"{rig.queue}-host"})
    async with (
        await rig.worker(hooks=Vault(), role="sessions"),
        await rig.worker(hooks=Vault(), role="operations", task_queue=settings.operations_queue),
    ):
        (result,) = await run_calls(rig, Call("mcp__crm__whoami", {}), settings=settings)
    assert result.text == "ann"
