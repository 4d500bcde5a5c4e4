"""The delays that a user sees. No optimization may make these longer."""

import asyncio
import time
from contextlib import aclosing
from statistics import median

from lab import kill, table, verdict, wait_for
from scale import start_worker

import dawam

DELAYS = (1.0, 2.3, 3.6)
"""Seconds into a stream or a command. They differ, so that the tries do not all fall at one point of a poll."""
PATIENCE = 90


async def feel(lab, options):
    start_worker(lab)
    client, targets = await dawam.Client.connect(), {}
    for name, limit, measure in (
        ("From a watcher's attaching, in another process, to its first text", 1, first_text),
        ("From an interrupt to the close of the provider's connection", 1, interrupt),
        ("From `kill -9` of `dawam run` in a request, to the next request", 10, kill_in_request),
        ("From `kill -9` of `dawam run` in a command, to the next request", 10, kill_in_command),
    ):
        tries = [await measure(lab, client, f"{measure.__name__}-{n}", delay) for n, delay in enumerate(DELAYS)]
        targets[name] = limit, tries
    table(
        (f"Seconds, of {len(DELAYS)} tries", "median", "worst"),
        *((name, f"{median(tries):.2f}", f"{max(tries):.2f}") for name, (_, tries) in targets.items()),
    )
    for name, (limit, tries) in targets.items():
        verdict(f"{name}, worst seconds", max(tries), limit)


async def request(lab, session, number, moment="began"):
    """When the session's request of that number began or ended, once it has."""

    def when():
        return next((one[moment] for one in lab.requests(session)[number - 1 :]), None)

    assert await wait_for(when, PATIENCE), f"{session} has no request {number} that {moment}:\n{lab.log.read_text()}"
    return when()


async def stream_unwatched(lab, client, session, seconds):
    await client.send(session, f"bench:{session}:0:lookup:{PATIENCE // 2}")
    await request(lab, session, 1)
    await asyncio.sleep(seconds)


async def first_text(lab, client, session, delay):
    await stream_unwatched(lab, client, session, delay)
    start = time.monotonic()
    async with asyncio.timeout(PATIENCE), aclosing(client.follow(session, live=True)) as updates:
        async for update in updates:
            if update.kind in ("live", "response") and update.text:
                break
        seconds = time.monotonic() - start
    await client.stop(session)
    return seconds


async def interrupt(lab, client, session, delay):
    await stream_unwatched(lab, client, session, delay)
    start = time.monotonic()
    await client.interrupt(session)
    return await request(lab, session, 1, "ended") - start


async def kill_in_request(lab, client, session, delay):
    process = lab.dawam("run", "--session", session, f"bench:{session}:0:lookup:{PATIENCE // 2}")
    await request(lab, session, 1)
    await asyncio.sleep(delay)
    start = time.monotonic()
    kill(process)
    resumed = lab.dawam("run", "--session", session)
    seconds = await request(lab, session, 2) - start
    kill(resumed)
    return seconds


async def kill_in_command(lab, client, session, delay):
    """The command outlives `dawam run` and ends just after it, so the next request waits only for the takeover."""
    hold = lab.workspace / f"{session}.hold"
    process = lab.dawam("run", "--session", session, f"bench:{session}:1:Hold")
    assert await wait_for(hold.exists, PATIENCE), lab.log.read_text()
    await asyncio.sleep(delay)
    start = time.monotonic()
    kill(process)
    hold.unlink()
    resumed = lab.dawam("run", "--session", session)
    assert await wait_for(lambda: resumed.poll() == 0, PATIENCE), lab.log.read_text()
    return dict(lab.arrivals(session))[1] - start
