"""Dawam with Bash through the real `dawam run`, which also follows the session and prints its progress."""

import asyncio
import sys
from pathlib import Path

import work
from stopwatch import TEMPORAL, measure, prompt
from temporalio.client import Client


async def run(session, turns):
    command = [sys.executable, "-P", "-m", "dawam", "run", "--session", session, prompt(session, turns, "Bash")]
    command += ["--context-window", str(10**8), "--max-turns", str(10**6), *sys.argv[1:]]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0].decode().strip()


async def main():
    Path("record").write_text(work.record(0))
    await measure(run, client=await Client.connect(TEMPORAL))


asyncio.run(main())
