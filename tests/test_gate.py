"""Who may reach the embedded server, and how the relay carries their bytes."""

import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import psutil
import pytest

from dawam.embedded import gate
from dawam.embedded.gate.peers import Peers
from dawam.embedded.temporal_cli import temporal_binary
from support.rig import until

pytestmark = pytest.mark.skipif(gate.find_obstacle([]) is not None, reason="needs network namespaces")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
unsandboxed = pytest.mark.skipif(sys.platform == "linux" and resource.getrlimit(10)[1] == 0, reason="is sandboxed")

SANDBOXED = ["bash", "-c", 'ulimit -x 0; exec "$@"', "bash"]
NOBODY = 65534
ECHO = """
import asyncio, resource, sys

async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.write(b"bye")
    writer.close()

async def main():
    for port in sys.argv[1:]:
        await asyncio.start_server(echo, "127.0.0.1", int(port), backlog=2000)
    print("ready", flush=True)
    await asyncio.Event().wait()

resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
asyncio.run(main())
"""
CLIENT = """
import ctypes, os, socket, sys
{before}
client = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
try:
    client.sendall(b"hello")
    print(client.recv(5).decode(), end="")
except ConnectionError:
    pass
"""


class Echo:
    """A server behind a gate. It sends back what it gets, and then "bye"."""

    def __init__(self, stack, prefix=()):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self.port, self.ui_port = one.getsockname()[1], other.getsockname()[1]
        server = [sys.executable, "-c", ECHO, str(self.port), str(self.ui_port)]
        command = [*prefix, *gate.behind_gate(server, self.port, self.ui_port, [])]
        self.gate = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(self.gate.kill)
        assert self.gate.stdout.readline() == "ready\n"
        (self.relay,) = psutil.Process(self.gate.pid).children()
        self.idle_files = self.relay.num_fds()

    def connect(self, port=None):
        return socket.create_connection(("127.0.0.1", port or self.port), timeout=30)

    def admits(self, prefix=(), before=""):
        command = [*prefix, sys.executable, "-I", "-S", "-c", CLIENT.format(before=before), str(self.port)]
        return subprocess.check_output(command, timeout=30) == b"hello"

    def wait_until_idle(self):
        deadline = time.monotonic() + 30
        while self.relay.num_fds() > self.idle_files:
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def echo(stack):
    return Echo(stack)


def read_all(client):
    with client.makefile("rb") as stream:
        return stream.read()


def in_user_namespace(*options):
    prefix = ["unshare", "--user", *options]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_owner_is_admitted_also_from_a_user_namespace_as_a_flatpak_browser_is(echo):
    assert echo.admits()
    assert echo.admits(in_user_namespace())


def test_owner_is_admitted_with_a_dual_stack_socket_as_java_has(echo):
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    with socket.create_connection(("::ffff:127.0.0.1", echo.port)) as client:
        client.sendall(b"hello")
        assert client.recv(5) == b"hello"


@needs_root
def test_other_user_is_refused_and_the_log_says_so(echo):
    assert not echo.admits(before=f"'a'.encode('idna'); os.setuid({NOBODY})")
    assert echo.gate.stdout.readline() == f"Refused a connection: it comes from user {NOBODY}\n"


@unsandboxed
def test_sandboxed_command_is_refused_but_a_soft_limit_is_no_mark(echo):
    assert not echo.admits(SANDBOXED)
    assert "sandboxed" in echo.gate.stdout.readline()
    assert echo.admits(["bash", "-c", 'ulimit -S -x 0; exec "$@"', "bash"])


@unsandboxed
def test_process_that_was_admitted_is_refused_once_it_is_marked(echo):
    admitted = "first = socket.create_connection(('127.0.0.1', int(sys.argv[1]))); first.send(b'x'); first.recv(1)"
    assert not echo.admits(before=f"{admitted}; import resource; resource.setrlimit(10, (0, 0))")


def test_server_that_is_itself_sandboxed_admits_sandboxed_commands(stack):
    assert Echo(stack, SANDBOXED).admits(SANDBOXED)


@unsandboxed
def test_gate_works_without_privileges(stack):
    echo = Echo(stack, in_user_namespace("--map-user=1000", "--map-group=1000"))
    beside = ["nsenter", f"--target={echo.gate.pid}", "--user", "--preserve-credentials"]
    assert echo.admits(beside)
    assert not echo.admits([*beside, *SANDBOXED])


@pytest.mark.parametrize("how", ["closed", "reset", "parked in a message"])
def test_socket_that_nobody_holds_is_refused(stack, how):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    sender, _ = map(stack.enter_context, socket.socketpair())
    with socket.create_connection(listener.getsockname()) as client:
        accepted, peers = stack.enter_context(listener.accept()[0]), Peers()
        assert peers.refusal(accepted) is None
        if how == "reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if how == "parked in a message":
            socket.send_fds(sender, [b"."], [client.fileno()])
    assert peers.refusal(accepted)


def test_gate_outlives_connections_that_are_gone_before_it_looks(echo):
    echo.gate.send_signal(signal.SIGSTOP)
    for linger in (0, 1):
        with echo.connect() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
    echo.gate.send_signal(signal.SIGCONT)
    assert echo.admits()


def test_half_closed_connection_gets_all_its_reply(echo):
    data = os.urandom(20_000_000)
    with echo.connect() as client, ThreadPoolExecutor() as pool:
        reply = pool.submit(read_all, client)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        assert reply.result() == data + b"bye"
    echo.wait_until_idle()


def test_client_that_does_not_read_holds_back_nobody_else_and_leaves_nothing_behind(echo):
    with echo.connect() as stuck:
        stuck.settimeout(0.2)
        with pytest.raises(TimeoutError):
            stuck.sendall(bytes(200_000_000))
        assert echo.admits()
        assert echo.relay.memory_info().rss < 50_000_000
    echo.wait_until_idle()


@pytest.mark.slow
def test_thousand_connections_at_once_whatever_the_soft_limit_on_files(stack):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    echo = Echo(stack, ["sh", "-c", 'ulimit -S -n 256; exec "$@"', "sh"])
    clients = [stack.enter_context(echo.connect()) for _ in range(1000)]
    for number, client in enumerate(clients):
        client.sendall(b"%d" % number)
    for number, client in reversed(list(enumerate(clients))):
        client.shutdown(socket.SHUT_WR)
        assert read_all(client) == b"%dbye" % number
    echo.wait_until_idle()


def test_relay_that_runs_out_of_files_recovers(stack):
    echo = Echo(stack, ["sh", "-c", 'ulimit -n 30; exec "$@"', "sh"])
    with ExitStack() as many:
        clients = [many.enter_context(echo.connect()) for _ in range(30)]
        assert clients[-1].recv(1) == b""
    echo.wait_until_idle()
    assert echo.admits()


@pytest.mark.parametrize(
    ("rest", "is_passed_on"),
    [
        (b"Host: localhost:8233\r\n\r\n", True),
        (b"Cookie: " + b"x" * 100_000 + b"\r\nhost: 127.0.0.1\r\nAccept: */*\r\n\r\n", True),
        (b"Host: localhost.example.com\r\n\r\n", False),
        (b"Host: example.com\r\nX-Host: localhost\r\n\r\n\r\nHost: localhost\r\n\r\n", False),
        (b"\r\n", False),
    ],
    ids=["plain", "long", "prefix", "elsewhere", "none"],
)
def test_request_to_the_ui_must_name_loopback(echo, rest, is_passed_on):
    request = b"POST / HTTP/1.1\r\n" + rest
    with echo.connect(echo.ui_port) as client:
        client.sendall(request)
        with suppress(OSError):
            client.shutdown(socket.SHUT_WR)
        reply = read_all(client)
    assert reply == request + b"bye" if is_passed_on else reply.startswith(b"HTTP/1.1 403")


@unsandboxed
def test_plain_cli_reaches_the_real_server_unless_it_is_sandboxed(server):
    command = [temporal_binary(), "operator", "cluster", "health", f"--address={server.address}"]
    options = {"env": {"PATH": os.defpath, "TEMPORAL_CONFIG_FILE": os.devnull}, "capture_output": True}
    assert b"SERVING" in subprocess.run([*command, "--env-file", os.devnull], **options).stdout
    assert subprocess.run([*SANDBOXED, *command, "--env-file", os.devnull], **options).returncode


async def test_real_ui_answers_its_owner_but_not_a_page_that_rebinds_its_name(server):
    url = f"{server.ui}/api/v1/namespaces/default"
    get = partial(httpx.get, url, trust_env=False)
    # The UI of a server that has just started may take a second more to connect to it.
    assert (await until(lambda: get().json().get("namespaceInfo")))["name"] == "default"
    assert get(headers={"Host": "rebound.example"}).status_code == 403
