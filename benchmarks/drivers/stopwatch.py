"""How every driver is timed. A driver is a process that holds both client and worker, and writes one JSON file."""

import asyncio
import json
import os
import sqlite3
import sys
import time
import uuid
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from urllib.request import urlopen

from work import PAUSE

JOB = json.loads(os.environ["BENCHMARK_JOB"])
MODEL_URL, TEMPORAL, QUEUE = JOB["model_url"], JOB["temporal"], uuid.uuid4().hex
STREAM_SECONDS = JOB["stream_seconds"]


def prompt(session, turns, tool="lookup"):
    seconds = STREAM_SECONDS if session in JOB["sessions"] else 1  # The warm-up streams too, but briefly.
    return f"bench:{session}:{turns}:{tool}" + (f":{seconds}" if STREAM_SECONDS else "")


async def pause():
    """Under a streaming model, let the measure read its meters just before and after the sessions."""
    if STREAM_SECONDS:
        print(PAUSE, flush=True)
        await asyncio.to_thread(sys.stdin.readline)


def arrivals_at_model(session):
    with urlopen(f"{MODEL_URL}/arrivals/{session}") as response:
        return json.load(response)


async def history_bytes(client, session):
    """The total size of the histories of all the session's runs."""
    total, run = 0, None
    while True:
        handle = client.get_workflow_handle(session, run_id=run)
        total += (await handle.describe()).raw_info.history_size_bytes
        first = await anext(handle.fetch_history_events(page_size=1))
        if not (run := first.workflow_execution_started_event_attributes.continued_execution_run_id):
            return total


def database_bytes(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("select page_count * page_size from pragma_page_count, pragma_page_size").fetchone()[0]


async def measure(run, *, client=None, database=None, arrivals=arrivals_at_model, more=dict):
    """Warm up with a short session, then time `await run(session, turns)` for each of the job's sessions at once."""

    async def attempt(session, turns):
        try:
            answer = await asyncio.wait_for(run(session, turns), JOB["timeout"])
        except Exception as error:
            return f"{type(error).__name__}: {error.__cause__ or error}"[:200]
        return None if answer.endswith("done") else f"answered {answer[-200:]!r}"

    if error := await attempt(uuid.uuid4().hex, 1 if STREAM_SECONDS else 3):
        raise SystemExit(error)
    sessions = JOB["sessions"]
    await pause()
    size_before, start = database_bytes(database) if database else 0, time.monotonic()
    cpu = time.process_time()
    errors = await asyncio.gather(*(attempt(session, JOB["turns"]) for session in sessions))
    seconds, cpu = time.monotonic() - start, time.process_time() - cpu
    await pause()
    logs = [arrivals(session) for session in sessions]
    gaps = [(later[1] - earlier[1]) * 1000 for earlier, later in pairwise(logs[0])]
    result = {
        "gaps": gaps,
        "cpu": cpu,
        "ms": fmean(gaps),
        "first10": median(gaps[:10]),
        "last10": median(gaps[-10:]),
        "turns_per_second": sum(log[-1][0] for log in logs if log) / seconds,
        "stored": await history_bytes(client, sessions[0]) if client else database_bytes(database) - size_before,
        "error": next(filter(None, errors), None),
        **more(),
    }
    for session, error in zip(sessions, errors, strict=True):
        if error and client and not (await client.get_workflow_handle(session).describe()).close_time:
            await client.get_workflow_handle(session).terminate()
    Path(JOB["result"]).write_text(json.dumps(result))
