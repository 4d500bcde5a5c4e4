"""The free backtest over many sessions: its time, and whether its memory grows with their number."""

import asyncio
import subprocess
import time

from lab import kill, table, verdict
from scale import FLAT, megabytes, start_worker

import dawam

TURNS = 20


def measure(lab, *arguments):
    """The seconds and the most memory of one command, which must find that every call would now be held."""
    start = time.monotonic()
    flags = ["--tools", "standard:lookup", "--ask", "lookup"]
    process = lab.dawam("backtest", *arguments, *flags, stdout=subprocess.PIPE, text=True)
    # The kernel's own figure for a child's peak is never below the size of the process that started it.
    most = 0
    while process.poll() is None:
        most = max(most, megabytes(process))
        time.sleep(0.05)
    assert process.returncode == 1, lab.log.read_text()[-3000:]
    return time.monotonic() - start, most, process.stdout.read().splitlines()[-1]


async def backtests(lab, options):
    """20 turns a session, with 19 results of 4 KB. An open one is read from Temporal, a closed one from the store."""
    worker, client, count = start_worker(lab), await dawam.Client.connect(), options.size(1000)
    sessions, slots = [f"s{number}" for number in range(count)], asyncio.Semaphore(20)

    async def record(number, session):
        async with slots:
            settings = dawam.Settings(labels={"set": "all", "tenth": str(number % 10)})
            answer = await client.ask(session, f"bench:{session}:{TURNS - 1}:lookup", settings=settings)
            assert answer.text == "done", answer

    async def stop(session):
        async with slots:
            await client.stop(session)

    await asyncio.gather(*(record(*one) for one in enumerate(sessions)))
    runs = {"A tenth, open": measure(lab, "--label", "tenth=0"), "All, open": measure(lab, "--label", "set=all")}
    await asyncio.gather(*map(stop, sessions))
    kill(worker)
    runs |= {"A tenth, closed": measure(lab, "--label", "tenth=0"), "All, closed": measure(lab, "--label", "set=all")}

    rows = [(name, f"{seconds:.1f}", f"{size:.0f}", found) for name, (seconds, size, found) in runs.items()]
    table(("Sessions", "seconds", "MB", "Report"), *rows)
    for state in ("open", "closed"):
        seconds, size, _ = runs[f"All, {state}"]
        verdict(f"A free backtest of {count:,} {state} sessions, seconds", seconds, 60)
        verdict(f"Its memory with all {state} sessions, against a tenth", size / runs[f"A tenth, {state}"][1], FLAT)
