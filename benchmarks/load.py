"""The cost of real work: a model that streams for seconds, and a command that runs for minutes."""

import asyncio
import subprocess
import sys
import time
import uuid

from drivers.work import PAUSE
from lab import table, verdict, wait_for
from meter import Meter, cpu_seconds
from peers import DAWAM, PYDANTIC_AI, PYDANTIC_AI_STREAMING, STREAMING_PEERS, WATCHED, collect, launch
from scale import megabytes, start_worker

import dawam
from support.simulation import working

STREAM_SECONDS = 10
SESSIONS = 8
SURGE_TIMEOUT = 150


def load(lab, options):
    """8 sessions whose model streams for 10 s a turn. Each turn ends in a call, but for the last, which answers.

    The targets are against pydantic-ai as it streams. It also runs as it comes, when it waits as long for each reply.
    """
    names = [DAWAM, WATCHED] + ([] if options.no_peers else [*STREAMING_PEERS, PYDANTIC_AI])
    calls, costs = options.load_calls, {name: _costs(lab, name, options.load_calls) for name in names}
    spans = {"a turn": calls, "a turn, with the session's start and close": calls + 1}
    for number, (span, turns) in enumerate(spans.items()):
        _report(span, {name: both[number] for name, both in costs.items()}, SESSIONS * turns)


def _costs(lab, name, calls):
    """From the middle of the first stream to the middle of the last, which is whole turns; and from start to close."""
    sessions, pipes = [uuid.uuid4().hex for _ in range(SESSIONS)], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process, folder = launch(lab, name, calls, sessions, stream_seconds=STREAM_SECONDS, **pipes)
    meter = Meter(lab, process)

    def at_pause():
        if f"{PAUSE}\n".encode() not in process.stdout:
            sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")
        reading = meter.read()
        process.stdin.write(b"\n")
        process.stdin.flush()
        return reading

    def in_mid_stream(step):
        deadline = time.monotonic() + 3 * STREAM_SECONDS * (step + 1)
        while not all(began := [dict(lab.arrivals(session)).get(step) for session in sessions]):
            if time.monotonic() > deadline:
                sys.exit(f"{name} did not reach its turn {step + 1}:\n{lab.log.read_text()[-3000:]}")
            time.sleep(0.5)
        time.sleep(max((min(began) + max(began) + STREAM_SECONDS) / 2 - time.monotonic(), 0))
        return meter.read()

    start, first, last, end = at_pause(), in_mid_stream(0), in_mid_stream(calls), at_pause()
    if error := collect(lab, name, process, folder)["error"]:
        sys.exit(f"{name} failed: {error}")
    return last - first, end - start


def _report(span, costs, turns):
    def row(label, value, places=1):
        return label, *(f"{value(cost) / turns:.{places}f}" for cost in costs.values())

    def by_kind(label, field):
        kinds = sorted({kind for cost in costs.values() for kind in getattr(cost, field)})
        yield row(f"**{label}**", lambda cost: getattr(cost, field).total())
        yield from (row(kind, lambda cost, kind=kind: getattr(cost, field)[kind]) for kind in kinds)

    table(
        (span.capitalize(), *costs),
        row("**Server CPU, ms**", lambda cost: cost.server_cpu * 1000, 0),
        row("**Worker and client CPU, ms**", lambda cost: cost.process_cpu * 1000, 0),
        *by_kind("Requests to the server", "requests"),
        *by_kind("Temporal Cloud actions", "actions"),
    )
    if peer := costs.get(PYDANTIC_AI_STREAMING):
        ours = costs[DAWAM]
        verdict(f"server requests / pydantic-ai's, for {span}", ours.requests.total() / peer.requests.total(), 1.25)
        share = (ours.server_cpu + ours.process_cpu) / (peer.server_cpu + peer.process_cpu)
        verdict(f"CPU of server and worker / pydantic-ai's, for {span}", share, 0.7)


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
    await asyncio.sleep(options.waiting_seconds)
    cost, minutes = meter.read() - before, options.waiting_seconds / 60
    hold.unlink()
    assert (await client.wait("waiting", sent)).text == "done"
    table(
        ("While a command runs", "requests a minute"),
        *((kind, f"{count / minutes:.1f}") for kind, count in sorted(cost.requests.items())),
    )
    asked = _requests_in_an_hour()
    print(f"At that rate an hour takes {cost.actions.total() / minutes * 60:.0f} Temporal Cloud actions, turns aside.")
    others = sum(count for kind, count in cost.requests.items() if not kind.startswith("Poll"))
    verdict("server requests a minute, polls aside", others / minutes, 4)
    verdict("provider requests while a call runs for an hour", asked, 3)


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
    sessions, meter = [f"surge-{number}" for number in range(options.surge_sessions)], Meter(lab, worker)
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
    verdict("sessions not answered", len(failures), 0)
    verdict("requests sent twice", repeats, 0)
    verdict("worker's peak memory, MB", peak, 500)
