"""Follows sessions live, from a process of its own. It writes when it first had each word of each reply."""

import asyncio
import json
import sys
import time
from pathlib import Path

from work import PAUSE

import dawam


async def pause():
    print(PAUSE, flush=True)
    await asyncio.to_thread(sys.stdin.readline)


async def watch(client, session):
    replies = []
    async for update in client.follow(session, live=True):
        if update.kind == "turn":
            replies.append([])
        elif update.kind in ("live", "response") and update.text:
            # Each of the model's words ends in a space.
            replies[-1] += [time.monotonic()] * (update.text.count(" ") - len(replies[-1]))
    return replies


async def main(result, *sessions):
    client = await dawam.Client.connect()
    await pause()
    seen = await asyncio.gather(*(watch(client, session) for session in sessions))
    Path(result).write_text(json.dumps(dict(zip(sessions, seen, strict=True))))
    await pause()


asyncio.run(main(*sys.argv[1:]))
