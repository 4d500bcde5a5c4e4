"""One tenant queues 200 sessions behind `max_requests`, and another then asks its questions one after the other."""

import asyncio
import statistics
import time

from lab import kill, table, verdict, wait_for

import dawam

BUSY, QUESTIONS, LIMIT, SECONDS = 200, 8, 4, 2
"""`LIMIT` is for the whole fleet, and a request takes `SECONDS`."""


async def fairness(lab, options):
    rows = [("Workers", "Median wait, s", "Worst wait, s", "Still queued", "Most in flight", "Requests a second")]
    for workers in (1, 2):
        waits, row = await scene(lab, f"fair{workers}", workers, options.size(BUSY))
        rows.append((workers, *row))
        verdict(f"A quiet tenant's worst wait, in requests ({workers} workers)", max(waits) / SECONDS, 2)
    table(*rows)


async def scene(lab, queue, workers, count):
    assert lab.model_url
    flags = "--task-queue", queue, "--expose", "", "--max-requests", LIMIT // workers
    processes = [lab.dawam("worker", *flags) for _ in range(workers)]
    assert await wait_for(lambda: lab.log.read_text().count(f'"queue": "{queue}"') >= workers, 120), lab.log.read_text()
    client = await dawam.Client.connect(task_queue=queue)

    async def send(session, key, seconds=SECONDS):
        prompt = f"bench:{session}:0:none:{seconds}"
        return await client.send(session, prompt, settings=dawam.Settings(fairness_key=key))

    # Long requests take every place while the sessions are started, so that all of them are queued at the end.
    holders = [f"{queue}-hold{number}" for number in range(LIMIT)]
    await asyncio.gather(*(send(session, "busy", 900) for session in holders))
    assert await wait_for(lambda: all(map(lab.requests, holders)), 120), lab.log.read_text()
    busy = [f"{queue}-busy{number}" for number in range(count)]
    for start in range(0, count, 20):
        await asyncio.gather(*(send(session, "busy") for session in busy[start : start + 20]))
    for session in busy:
        while not (await client.status(session)).turn:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    await asyncio.gather(*map(client.interrupt, holders))

    waits, quiet = [], [f"{queue}-quiet{number}" for number in range(QUESTIONS)]
    began = time.monotonic()
    for number, session in enumerate(quiet):
        await asyncio.sleep(SECONDS * number / QUESTIONS)  # So that the questions come at each point of a request.
        sent = time.monotonic()
        input_id = await send(session, "quiet")
        assert (await client.answer(session, input_id, wait=600)).state == "answered"
        waits.append(lab.requests(session)[0]["began"] - sent)
    seconds = time.monotonic() - began

    for process in processes:
        kill(process)
    requests = [one for session in (*busy, *quiet) for one in lab.requests(session)]
    most = max(sum(other["began"] <= one["began"] < (other["ended"] or 1e99) for other in requests) for one in requests)
    queued, rate = count + QUESTIONS - len(requests), len(requests) / seconds
    return waits, (
        f"{statistics.median(waits):.2f}",
        f"{max(waits):.2f}",
        queued,
        most,
        f"{rate:.2f}",
    )
