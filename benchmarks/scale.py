"""A very long session, very many idle ones, and the start of a command."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from statistics import median

import psutil
from drivers.work import record
from lab import HERE, kill, table, verdict, wait_for

import dawam

IDLE_SECONDS = 30
FLAT = 1.1
"""Memory counts as flat or bounded if it grows by no more than this."""


def start_worker(lab, *flags):
    shutil.copy(HERE / "drivers/work.py", lab.workspace)
    (lab.workspace / "standard.py").write_text("import dawam, work\nlookup = dawam.tool(work.lookup)\n")
    (lab.workspace / "record").write_text(record(0))
    assert lab.model_url
    return lab.dawam("worker", "--tools", "standard:lookup", "--max-turns", 10**6, *flags)


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6


async def finish(client, session, turns, name=None):
    answer = await client.ask(session, f"bench:{name or session}:{turns}:lookup")
    assert answer.text == "done", answer


async def long(lab, options):
    """One session of thousands of turns, with compaction at the default window."""
    worker, client, turns = start_worker(lab), await dawam.Client.connect(), options.long_turns
    await finish(client, "warm", 1)
    await finish(client, "short", 100)
    start, samples = time.monotonic(), []
    work = asyncio.create_task(finish(client, "long", turns))
    while not work.done():
        await asyncio.wait([work], timeout=1)
        samples.append(megabytes(worker))
    await work
    seconds, items = time.monotonic() - start, await client.log("long")
    tenths = [max(samples[len(samples) * n // 10 : len(samples) * (n + 1) // 10 + 1]) for n in range(10)]
    print(f"{turns} turns and {sum(item.kind == 'compaction' for item in items)} compactions in {seconds:.0f} s")
    print("Worker memory in MB, the most in each tenth:", *(f"{size:.0f}" for size in tenths))
    resumes = {"short": [], "long": []}
    for attempt in range(5):
        for session in ("warm", *resumes):
            await client.stop(session)
        kill(worker)
        worker = start_worker(lab)
        # Otherwise the first of the two would pay for the worker's own warming up.
        await finish(client, "warm", 1, f"warm-{attempt}")
        for session, times in resumes.items():
            start = time.monotonic()
            await finish(client, session, 0, name := f"{session}-{attempt}")
            times.append((lab.arrivals(name)[0][1] - start) * 1000)
    table(("Cold resume", "ms to the model"), *((name, f"{median(times):.0f}") for name, times in resumes.items()))
    verdict("worker memory, MB", max(samples), 400)
    verdict("worker memory, last tenth / fifth", tenths[-1] / tenths[4], FLAT)
    verdict("cold resume, long / short", median(resumes["long"]) / median(resumes["short"]), 2)


async def idle(lab, options):
    """1,000 sessions that have answered and stay open."""
    worker, client = start_worker(lab), await dawam.Client.connect()
    temporal, sessions, memory = client._connection.temporal, [f"idle-{n}" for n in range(1000)], {}
    for start in range(0, len(sessions), 10):
        await asyncio.gather(*(finish(client, session, 1) for session in sessions[start : start + 10]))
        if (start + 10) % 250 == 0 or not start:
            memory[start + 10] = megabytes(worker)

    async def totals():
        events = [(await temporal.get_workflow_handle(session).describe()).history_length for session in sessions]
        return sum(events), sum(len(lab.arrivals(session)) for session in sessions)

    before, cpu = await totals(), sum(psutil.Process(worker.pid).cpu_times()[:2])
    await asyncio.sleep(IDLE_SECONDS)
    cpu, after = sum(psutil.Process(worker.pid).cpu_times()[:2]) - cpu, await totals()
    table(("Open sessions", "worker memory, MB"), *((count, f"{size:.0f}") for count, size in memory.items()))
    print(f"The worker used {cpu:.2f} s of CPU in {IDLE_SECONDS} idle seconds.")
    verdict("worker memory at 1,000 / at 750", memory[1000] / memory[750], FLAT)
    verdict("history events added while idle", after[0] - before[0], 0)
    verdict("model requests while idle", after[1] - before[1], 0)


async def start(lab, options):
    """From the launch of `dawam run` to its first request, with the server up."""
    os.environ.update(OPENROUTER_API_KEY="none", DAWAM_OPENROUTER_BASE_URL=lab.model_url)
    models = {"`dawam run`": "chat:scripted", "`dawam run`, a model with a price": "openrouter:openai/gpt-4o"}
    times = {name: [] for name in ["`import temporalio.client`", *models, "`dawam --help`"]}
    for attempt in range(9):
        for number, (name, taken) in enumerate(times.items()):
            began, session = time.monotonic(), f"start-{attempt}-{number}"
            if name in models:
                process = lab.dawam("run", "--model", models[name], f"bench:{session}:0:lookup")
                assert await wait_for(lambda process=process: process.poll() == 0, 60), lab.log.read_text()
                taken.append(lab.arrivals(session)[0][1] - began)
            else:
                arguments = ["-m", "dawam", "--help"] if "help" in name else ["-c", "import temporalio.client"]
                lab.spawn(sys.executable, "-P", *arguments, stdout=subprocess.DEVNULL).wait()
                taken.append(time.monotonic() - began)
    medians = {name: median(taken) for name, taken in times.items()}
    table(("Start", "seconds"), *((name, f"{seconds:.2f}") for name, seconds in medians.items()))
    for name in models:
        verdict(f"{name} / import", medians[name] / medians["`import temporalio.client`"], 2)
