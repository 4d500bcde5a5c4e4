"""Dawam with the hooks that its arguments name, each of which does nothing. It also runs on a commit that has no hooks.

One session takes many inputs. Each is a turn that calls a tool, and a turn that answers.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import work
from stopwatch import JOB, QUEUE, history_bytes

import dawam

TOOL, *HOOKS = sys.argv[1:]


async def nothing(*_):
    return None


async def instructions(self, session):
    return "Be brief."


async def around_request(self, request, send, session):
    return await send(api_key="a-tenants-own-key")


async def mcp_headers(self, server, session):
    return {"Authorization": "Bearer a-users-own-token"}


async def pause():
    await asyncio.sleep(1)  # What follows an answer, such as its event, belongs to that input.
    print(work.PAUSE, flush=True)
    await asyncio.to_thread(sys.stdin.readline)


async def main():
    config = dawam.Config.load(model="chat:scripted", context_window=10**8)
    client = await dawam.Client.connect(config, task_queue=QUEUE)
    assert Path(dawam.__file__).is_relative_to(os.environ.get("PYTHONPATH", "/")), "the wrong commit was imported"
    (session,), options = JOB["sessions"], {"tools": [dawam.tool(work.lookup)]}
    if HOOKS:
        options["hooks"] = type("Idle", (dawam.Hooks,), {name: globals().get(name, nothing) for name in HOOKS})()

    async def ask():
        start = time.monotonic()
        answer = await client.ask(session, f"bench:{session}:1:{TOOL}")
        assert answer.text == "done", answer
        return time.monotonic() - start

    async with dawam.Worker(client, **options):
        await ask()
        await asyncio.sleep(1)
        before = await history_bytes(client._connection.temporal, session)
        await pause()
        seconds = [await ask() for _ in range(JOB["turns"])]
        await pause()
        stored = await history_bytes(client._connection.temporal, session) - before
        await client.stop(session)
    Path(JOB["result"]).write_text(json.dumps({"seconds": median(seconds), "stored": stored, "error": None}))


asyncio.run(main())
