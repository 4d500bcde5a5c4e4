"""Dawam, with the standard tool or with Bash, and a context window that no compaction is needed for."""

import asyncio
import sys
from pathlib import Path

import work
from stopwatch import QUEUE, measure, prompt

import dawam

TOOL = sys.argv[1]


async def main():
    config = dawam.Config.load(model="chat:scripted", context_window=10**8, max_turns=10**6)
    client = await dawam.Client.connect(config, task_queue=QUEUE)
    Path("record").write_text(work.record(0))

    async def run(session, turns):
        answer = await client.ask(session, prompt(session, turns, TOOL))
        await client.stop(session)
        return answer.text

    def blobs():
        return {"blobs": sum(path.stat().st_size for path in (config.home / "store").rglob("*") if path.is_file())}

    async with dawam.Worker(client, tools=[] if TOOL == "Bash" else [dawam.tool(work.lookup)]):
        await measure(run, client=client._connection.temporal, more=blobs)


asyncio.run(main())
