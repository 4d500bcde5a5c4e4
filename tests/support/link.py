"""A network link that a test can cut: two namespaces of its own, joined by a veth pair and to nothing else."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import pytest

NEAR, FAR = "192.0.2.1", "192.0.2.2"
# A socket stays in the namespace where it was made, whichever process holds it.
_LISTEN = f"""
import socket
listener = socket.create_server(("{NEAR}", 0))
socket.send_fds(socket.socket(fileno=0), [b"x"], [listener.fileno()])
"""


def ip(*arguments, **options):
    subprocess.run(["ip", *arguments], check=True, **options)


class Link:
    def __init__(self, near, far, stack):
        self._near, self._stack = near, stack
        self.far = ["ip", "netns", "exec", far]
        """Put before a command, to run it at the far end."""

    async def relay(self, address):
        """The address at which the far end reaches one of the test's loopback servers."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ip("netns", "exec", self._near, sys.executable, "-c", _LISTEN, stdin=theirs)
            listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        server = await asyncio.start_server(partial(_forward, *address.split(":")), sock=listener)
        self._stack.callback(server.close)
        return f"{NEAR}:{listener.getsockname()[1]}"

    def set(self, state):
        ip("-n", self._near, "link", "set", "wire", state)


@asynccontextmanager
async def link():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    near, far = (f"dawam-{uuid.uuid4().hex[:8]}" for _ in range(2))
    async with AsyncExitStack() as stack:
        for name in near, far:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", near, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far)
        for name, address in (near, NEAR), (far, FAR):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        yield Link(near, far, stack)


async def _forward(host, port, reader, writer):
    async def pump(source, target):
        with suppress(OSError):
            while data := await source.read(65536):
                target.write(data)
                await target.drain()
        target.close()

    onward_reader, onward_writer = await asyncio.open_connection(host, port)
    await asyncio.gather(pump(reader, onward_writer), pump(onward_reader, writer))
