"""Reaching a provider through a proxy, or past one. The proxies are real, and lead only to the scripted provider."""

import asyncio
import base64
import os
import socket
import traceback
from contextlib import suppress

import httpx
import pytest

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.proxies import proxy_for
from dawam.session.errors import UsageError
from support.provider import Say

HOST = "model.example.test"
LOGIN = "someone:s3cr%40t"
SECRETS = ("someone", "s3cr", base64.b64encode(b"someone:s3cr@t").decode())


@pytest.fixture(autouse=True)
def distant(server, monkeypatch):
    """The scripted provider, under a name that is not loopback's."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    monkeypatch.setenv("DAWAM_CHAT_BASE_URL", server.url.replace("127.0.0.1", HOST) + "/v1")
    server.script = lambda _: Say("ok")


@pytest.fixture
async def proxy(server):
    """Starts a proxy. Its `greet` talks to a client, and gives the bytes to pass on first, or None to hang up."""
    listeners, tasks = [], []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def start(greet):
        async def serve(reader, writer):
            tasks.append(asyncio.current_task())
            with suppress(asyncio.CancelledError, OSError):
                if (first := await greet(reader, writer)) is not None:
                    back, onward = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
                    onward.write(first)
                    await asyncio.gather(copy(reader, onward), copy(back, writer))
            writer.close()

        listeners.append(await asyncio.start_server(serve, "127.0.0.1", 0))
        return f"127.0.0.1:{listeners[-1].sockets[0].getsockname()[1]}"

    yield start
    for listener in listeners:
        listener.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks)


def socks(heard, accepts=True):
    async def greet(reader, writer):
        await reader.read(512)
        writer.write(b"\5\2")
        heard.append(await reader.read(512))
        writer.write(b"\1\0" if accepts else b"\1\1")
        heard.append(await reader.read(512))
        writer.write(b"\5\0\0\1" + bytes(6))
        return b"" if accepts else None

    return greet


def answering(status, text=""):
    async def greet(reader, writer):
        await reader.read(65536)
        writer.write(f"HTTP/1.1 {status}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode())
        await reader.read()

    return greet


async def silent(reader, _):
    await reader.read()


async def hanging_up(reader, _):
    await reader.read(512)


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
async def test_request_goes_through_a_socks_proxy(ask, proxy, monkeypatch, scheme):
    heard = []
    monkeypatch.setenv("all_proxy", f"{scheme}://{LOGIN}@{await proxy(socks(heard))}")
    assert (await ask("chat:m")).text == "ok"
    assert b"s3cr@t" in heard[0] and HOST.encode() in heard[1]


async def test_request_goes_through_an_http_proxy(server, ask, proxy, monkeypatch):
    async def greet(reader, _):
        return (await reader.readline()).replace(server.url.replace("127.0.0.1", HOST).encode(), b"")

    monkeypatch.setenv("HTTP_PROXY", f"{LOGIN}@{await proxy(greet)}")
    assert (await ask("chat:m")).text == "ok"
    assert server.requests[0].headers["proxy-authorization"] == f"Basic {SECRETS[-1]}"


@pytest.mark.parametrize("scheme", ["socks5", "socks4"])
async def test_host_in_no_proxy_goes_direct_whatever_the_proxy_is(ask, proxy, monkeypatch, scheme):
    monkeypatch.setenv("all_proxy", f"{scheme}://{await proxy(hanging_up)}")
    monkeypatch.setenv("no_proxy", HOST)
    assert (await ask("chat:m")).text == "ok"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_goes_direct(server, ask, proxy, monkeypatch, host):
    monkeypatch.setenv("http_proxy", await proxy(answering("502 Bad Gateway")))
    monkeypatch.setenv("DAWAM_CHAT_BASE_URL", server.url.replace("127.0.0.1", host) + "/v1")
    assert (await ask("chat:m")).text == "ok"


@pytest.mark.parametrize(
    ("no_proxy", "address", "is_direct"),
    [
        *(("", host, True) for host in ("[::1]:8", "127.0.0.2", "0.0.0.0:8", "app.localhost", "LOCALHOST.")),
        *((entry, "a.b.test", True) for entry in ("x, *", "B.test", ".b.test", "*.b.test", "https://a.b.test:443")),
        *((entry, "a.b.test", False) for entry in ("", ",", "x.a.b.test", "est", "a.b.test:8", "192.0.2.0/24")),
        *((entry, "192.0.2.7:8", True) for entry in ("192.0.2.0/24", "192.0.2.7", "192.0.2.7:8")),
        *((entry, "[2001:db8::1]:8", True) for entry in ("2001:db8::/32", "[2001:db8::1]", "[2001:db8::1]:8")),
        ("", "localhost.b.test", False),
    ],
)
def test_which_addresses_bypass_the_proxy(monkeypatch, no_proxy, address, is_direct):
    monkeypatch.setenv("https_proxy", "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(httpx.URL(f"https://{address}/v1")) is None) == is_direct


def test_variable_that_is_named_is_the_one_in_effect(monkeypatch):
    for name in "ALL_PROXY", "HTTPS_PROXY", "https_proxy":
        monkeypatch.setenv(name, f"http://{name.replace('_', '-')}.test")
        assert proxy_for(httpx.URL(f"https://{HOST}")).variable == name
    assert proxy_for(httpx.URL(f"http://{HOST}")).variable == "ALL_PROXY"


@pytest.mark.parametrize(
    ("scheme", "provider_scheme", "greet", "kind"),
    [
        pytest.param("http", "http", answering("502 Bad Gateway"), "transient", id="502"),
        pytest.param("http", "http", answering("407 No", f"s3cr@t {LOGIN} {SECRETS[-1]}"), "permanent", id="echo"),
        pytest.param("http", "http", answering("200 OK", "Sign in"), "permanent", id="portal"),
        pytest.param("http", "https", answering("407 Who is it"), "permanent", id="no tunnel for this user"),
        pytest.param("http", "https", answering("503 Busy"), "transient", id="no tunnel now"),
        pytest.param("socks5", "http", socks([], accepts=False), "permanent", id="wrong password"),
        pytest.param("socks5", "http", answering("400 Bad Request"), "transient", id="not SOCKS"),
        pytest.param("socks5", "http", hanging_up, "transient", id="hangs up"),
        pytest.param("socks5", "http", silent, "transient", id="silent"),
    ],
)
async def test_error_names_the_proxys_variable_and_never_its_credentials(
    ask, proxy, monkeypatch, scheme, provider_scheme, greet, kind
):
    monkeypatch.setenv("DAWAM_CHAT_BASE_URL", os.environ["DAWAM_CHAT_BASE_URL"].replace("http", provider_scheme))
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{LOGIN}@{await proxy(greet)}")
    with pytest.raises(ProviderError, match="proxy in ALL_PROXY") as caught:
        await ask("chat:m", stall_timeout=0.05 if greet is silent else 20)
    assert caught.value.kind == kind
    recorded = "".join(traceback.format_exception(caught.value))
    assert [secret for secret in (*SECRETS, "127.0.0.1") if secret in recorded] == []


async def test_proxy_that_is_down_is_named(ask, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(ProviderError, match=r"(?s)cannot reach.*proxy in http_proxy"):
            await ask("chat:m")


@pytest.mark.parametrize("address", ["socks4://{}@proxy.test", "http://{}@", "http://{}#x@proxy.test", "{}@p:99999"])
async def test_unusable_proxy_is_named_but_not_repeated(ask, monkeypatch, address):
    monkeypatch.setenv("all_proxy", address.format(LOGIN))
    with pytest.raises(UsageError, match=r"all_proxy .* socks5") as caught:
        await ask("chat:m")
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))
