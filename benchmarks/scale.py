"""A very long session, and the start of a command."""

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
    worker, client, turns = start_worker(lab), await dawam.Client.connect(), options.size(2000)
    await finish(client, "warm", 1)
    await finish(client, "short", options.size(100))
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
    for attempt in range(options.rounds):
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
    verdict(f"Worker memory over {turns:,} turns, MB", round(max(samples)), 400)
    verdict("Its last tenth, against the fifth", tenths[-1] / tenths[4], FLAT)
    verdict("Its cold resume, against a short session's", median(resumes["long"]) / median(resumes["short"]), 2)


async def start(lab, options):
    """From the launch of `dawam run` to its first request, with the server up."""
    os.environ.update(OPENROUTER_API_KEY="none", DAWAM_OPENROUTER_BASE_URL=lab.model_url)
    models = {"`dawam run`": "chat:scripted", "`dawam run`, a model with a price": "openrouter:openai/gpt-4o"}
    times = {name: [] for name in ["`import temporalio.client`", *models, "`dawam --help`"]}
    for attempt in range(options.size(5)):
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
        verdict(
            f"{name}, against importing Temporal's client", medians[name] / medians["`import temporalio.client`"], 2
        )
