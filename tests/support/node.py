"""The official JavaScript clients of the chat protocols, which tests/web/client drives by lines of JSON."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

CLIENT = Path(__file__).parents[1] / "web" / "client"


@asynccontextmanager
async def driven(script, *arguments):
    """Gives a function that sends the script one line, and returns the fields of its reply."""
    if not (shutil.which("node") and (CLIENT / "node_modules" / "ai").exists()):
        pytest.skip("needs Node, and: npm ci --prefix tests/web/client")
    pipe = asyncio.subprocess.PIPE
    node = await asyncio.create_subprocess_exec(
        "node", CLIENT / script, *arguments, stdin=pipe, stdout=pipe, limit=2**24
    )

    async def send(fields):
        node.stdin.write(json.dumps(fields).encode() + b"\n")
        return SimpleNamespace(**json.loads(await asyncio.wait_for(node.stdout.readline(), 60)))

    try:
        yield send
    finally:
        if node.returncode is None:
            node.kill()
        await node.wait()
