"""The cost of real work: a model that streams for seconds, and a command that runs for minutes."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from statistics import median, quantiles

from drivers.work import PAUSE
from lab import kill, table, verdict, wait_for
from meter import Meter, cpu_seconds
from peers import DAWAM, DRIVERS, PYDANTIC_AI, PYDANTIC_AI_STREAMING, STREAMING_PEERS, collect, launch
from scale import megabytes, start_worker

import dawam
from support.simulation import working

STREAM_SECONDS = 10
SESSIONS = 8
CALLS = 3
WAITING_SECONDS = 126
"""Six times the interval of a command's heartbeats."""
SURGE_TIMEOUT = 150
LOCAL, VALKEY, UNWATCHED = "Dawam, watched on one machine", "Dawam, watched through Valkey", "Dawam, unwatched"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def load(lab, options):
    """8 sessions whose model streams for 10 s a turn. Each turn ends in a call, but for the last, which answers.

    A watched session is awaited by its client as an unwatched one is, and another process follows its live text too.
    The targets are against pydantic-ai as it streams. It also runs as it comes, when it waits as long for each reply.
    """
    peers = [] if options.no_peers else [*STREAMING_PEERS, PYDANTIC_AI]
    turns, wholes, delays, sessions = {}, {}, {}, options.size(SESSIONS)
    for name in (LOCAL, VALKEY, UNWATCHED, *peers):
        turns[name], wholes[name], delays[name] = _costs(lab, name, sessions)
    _report("A turn", turns, sessions * CALLS)
    _report(f"A turn, with the start and close of a session of {CALLS + 1}", wholes, sessions * (CALLS + 1))
    _report_kinds(turns, sessions * CALLS)
    figures = {name: (median(one), quantiles(one, n=20)[-1], max(one)) for name, one in delays.items() if one}
    table(
        ("From the model to a watcher, ms", "words", "median", "95th percentile", "worst"),
        *((name, len(delays[name]), *(f"{one * 1000:.0f}" for one in row)) for name, row in figures.items()),
    )
    unwatched, peer = turns[UNWATCHED], turns.get(PYDANTIC_AI_STREAMING)
    for name in (LOCAL, VALKEY):
        cost, label = turns[name], name.replace("Dawam, watched", "A turn watched")
        for field, what, limit in (("requests", "requests", 6), ("actions", "billed actions", 0)):
            more = getattr(cost, field).total() - getattr(unwatched, field).total()
            verdict(f"{label}: {what} more than unwatched", more / (sessions * CALLS), limit)
        # The peer streams to nobody, so the watcher's own process is left out. The tables have it.
        serving = _cpu(cost) - cost.other_cpu["watcher"]
        verdict(f"{label}: CPU of the servers and the worker, against unwatched", serving / _cpu(unwatched), 1.5)
        if peer:
            verdict(f"{label}: the same, against streaming pydantic-ai", serving / _cpu(peer), 1)
        verdict(f"{label}: seconds until the watcher has a word, 95th percentile", figures[name][1], 0.1)
    if peer:
        share = unwatched.requests.total() / peer.requests.total()
        verdict("An unwatched turn: requests, against streaming pydantic-ai", share, 1.25)
        verdict("An unwatched turn: all CPU, against streaming pydantic-ai", _cpu(unwatched) / _cpu(peer), 0.7)


def _costs(lab, name, count):
    """The cost of whole turns, the cost from start to close, and for a watched session the delay of each word.

    Whole turns are counted from the middle of the first stream to the middle of the last.
    """
    sessions, others = [uuid.uuid4().hex for _ in range(count)], {}
    contender = DAWAM if name in (LOCAL, VALKEY, UNWATCHED) else name
    variables = {"DAWAM_LIVE": lab.valkey_url} if name == VALKEY else {}
    process, folder = launch(lab, contender, CALLS, sessions, STREAM_SECONDS, variables=variables, **PIPES)
    if name == VALKEY:
        others["Valkey"] = lab.valkey

    def until_pause(process):
        if f"{PAUSE}\n".encode() not in process.stdout:
            sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")

    def resume(process):
        process.stdin.write(b"\n")
        process.stdin.flush()

    def until_streaming(step):
        deadline = time.monotonic() + 3 * STREAM_SECONDS * (step + 1)
        while not all(began := [dict(lab.arrivals(session)).get(step) for session in sessions]):
            if time.monotonic() > deadline:
                sys.exit(f"{name} did not reach its turn {step + 1}:\n{lab.log.read_text()[-3000:]}")
            time.sleep(0.5)
        return began

    def in_mid_stream(step):
        began = until_streaming(step)
        time.sleep(max((min(began) + max(began) + STREAM_SECONDS) / 2 - time.monotonic(), 0))
        return meter.read()

    until_pause(process)
    watcher = None
    if name in (LOCAL, VALKEY):
        environment = os.environ | variables | {"DAWAM_HOME": str(folder / "home")}
        command = sys.executable, DRIVERS / "watcher.py", folder / "seen.json", *sessions
        watcher = others["watcher"] = lab.spawn(*command, env=environment, **PIPES)
        until_pause(watcher)
    meter = Meter(lab, process, **others)
    start = meter.read()
    resume(process)
    if watcher:
        until_streaming(0)
        resume(watcher)
    first, last = in_mid_stream(0), in_mid_stream(CALLS)
    for one in filter(None, (process, watcher)):
        until_pause(one)
    end = meter.read()
    resume(process)
    if error := collect(lab, contender, process, folder)["error"]:
        sys.exit(f"{name} failed: {error}")
    delays = []
    if watcher:
        kill(watcher)
        for session, seen in json.loads((folder / "seen.json").read_text()).items():
            # The watcher came in the middle of the first reply, so that one is left out.
            for sent, received in zip(lab.words(session)[1:], seen[1:], strict=True):
                delays += [end - began for began, end in zip(sent, received, strict=True)]
    return last - first, end - start, delays


def _cpu(cost):
    return cost.server_cpu + cost.process_cpu + cost.other_cpu.total()


def _report(title, costs, turns):
    def row(cost):
        cpus = _cpu(cost), cost.server_cpu, cost.process_cpu, cost.other_cpu["watcher"], cost.other_cpu["Valkey"]
        counts = (f"{count.total() / turns:.1f}" for count in (cost.requests, cost.actions))
        return *counts, *(f"{seconds * 1000 / turns:.0f}" if seconds else "" for seconds in cpus)

    heads = "requests", "billed actions", "all CPU, ms", "server", "worker and client", "watcher", "Valkey"
    table((title, *heads), *((name, *row(cost)) for name, cost in costs.items()))


def _report_kinds(costs, turns):
    def kinds(counts):
        return ", ".join(f"{kind} {count / turns:.1f}" for kind, count in counts.most_common())

    rows = ((name, kinds(cost.requests), kinds(cost.actions)) for name, cost in costs.items())
    table(("A turn", "requests by kind", "billed actions by kind"), *rows)


async def waiting(lab, options):
    """A Bash command that only runs: what it asks of the server, and in an hour of the provider."""
    worker, client = start_worker(lab, "--expose", "Bash"), await dawam.Client.connect()
    hold = lab.workspace / "waiting.hold"
    sent = await client.send("waiting", "bench:waiting:1:Hold")
    assert await wait_for(hold.exists, 60), lab.log.read_text()
    # What the command's start costs belongs to its turn.
    await asyncio.sleep(3)
    meter = Meter(lab, worker)
    before = meter.read()
    await asyncio.sleep(seconds := options.size(WAITING_SECONDS))
    cost, minutes = meter.read() - before, seconds / 60
    hold.unlink()
    assert (await client.wait("waiting", sent)).text == "done"
    table(
        ("While a command runs", "requests a minute"),
        *((kind, f"{count / minutes:.1f}") for kind, count in sorted(cost.requests.items())),
    )
    asked = _requests_in_an_hour()
    print(f"At that rate an hour takes {cost.actions.total() / minutes * 60:.0f} Temporal Cloud actions, turns aside.")
    others = sum(count for kind, count in cost.requests.items() if not kind.startswith("Poll"))
    verdict("Requests a minute while a command runs, polls aside", others / minutes, 4)
    verdict("Provider requests while a call runs for an hour", asked, 3)


def _requests_in_an_hour():
    """Counted on the pure core, in the 3,600 seconds after the response that makes a call."""
    session = working()
    session.model_calls("sleep 3600")
    for _ in range(3600):
        session.advance(1)
        if session.asking:
            session.model_says("I shall wait.")
    assert session.running
    return len(session.requests) - 1


async def surge(lab, options):
    """500 sessions of two 10 s turns at once, on one `dawam worker`. Each is awaited by a client in this process."""
    worker, client = start_worker(lab), await dawam.Client.connect()
    await client.ask("warm", "bench:warm:1:lookup")
    sessions, meter = [f"surge-{number}" for number in range(options.size(500))], Meter(lab, worker)
    before, model_cpu, start, peak = meter.read(), cpu_seconds(lab.model), time.monotonic(), 0
    asks = (client.ask(session, f"bench:{session}:1:lookup:{STREAM_SECONDS}") for session in sessions)
    work = asyncio.gather(*(asyncio.wait_for(ask, SURGE_TIMEOUT) for ask in asks), return_exceptions=True)
    while not work.done():
        await asyncio.wait([work], timeout=0.2)
        peak = max(peak, megabytes(worker))
    seconds, cost, model_cpu = time.monotonic() - start, meter.read() - before, cpu_seconds(lab.model) - model_cpu
    failures = [one for one in work.result() if isinstance(one, Exception) or not one.text.endswith("done")]
    requests = [request for session in sessions for request in lab.requests(session)]
    repeats = len(requests) - len({request["hash"] for request in requests})
    table(
        (f"{len(sessions)} sessions at once", ""),
        ("Answered", len(sessions) - len(failures)),
        ("Turns of the script", 2 * len(sessions)),
        ("Requests that the provider saw", len(requests)),
        ("Of those, sent before", repeats),
        ("Worker's peak memory, MB", f"{peak:.0f}"),
        ("Seconds", f"{seconds:.0f}"),
        ("CPU of server, worker and model, s", f"{cost.server_cpu:.0f}, {cost.process_cpu:.0f}, {model_cpu:.1f}"),
    )
    if failures:
        print(f"The first that was not answered: {failures[0]!r}")
    label = f"{len(sessions)} streaming sessions on one worker"
    verdict(f"{label}: not answered", len(failures), 0)
    verdict(f"{label}: requests sent twice", repeats, 0)
    verdict(f"{label}: MB", round(peak), 500)
