"""Many event streams on one `dawam serve`."""

import asyncio
import os
import re
import secrets
import subprocess
import time
from statistics import fmean
from urllib.parse import urlsplit

from lab import table, verdict, wait_for
from meter import Meter
from scale import megabytes, start_worker

import dawam

STREAMS = 200
IDLE_SECONDS = 20
"""One round of long polls."""
TURN_SECONDS = 10
SETTLING_SECONDS = 2


class Reader(asyncio.Protocol):
    """Keeps a stream's bytes, and parses them later. An HTTP client would take CPU from what is timed."""

    def __init__(self, request):
        self.request, self.received = request, bytearray()

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.request.encode())

    def data_received(self, data):
        self.received += data

    @property
    def ids(self):
        return [int(seq) for seq in re.findall(rb"(?m)^id: (\d+)$", self.received)]

    @property
    def has_live_text(self):
        return bool(re.search(rb'"kind": ?"delta"', self.received))


async def streams(lab, options):
    """The worker is a process of its own, and the readers are in this one, so the CPU of `serve` is only HTTP's."""
    worker, client, count = start_worker(lab), await dawam.Client.connect(), options.size(STREAMS)
    sessions, rows, times, wrong = [f"stream-{number}" for number in range(count)], [], {}, 0
    os.environ["DAWAM_SERVE_TOKEN"] = token = secrets.token_hex()
    serve = lab.dawam("serve", "--port", 0, "--task-queue", "dawam", stdout=subprocess.PIPE)
    url, meter = urlsplit(serve.stdout.readline().decode().strip()), Meter(lab, serve, worker=worker)

    async def open_stream(session):
        head = f"GET /sessions/{session}/events HTTP/1.1\r\nhost: {url.netloc}\r\nauthorization: Bearer {token}\r\n\r\n"
        return (await asyncio.get_running_loop().create_connection(lambda: Reader(head), url.hostname, url.port))[1]

    async def turn(session, seconds=TURN_SECONDS):
        assert (await client.ask(session, f"bench:{session}:0:lookup:{seconds}")).text.endswith("done")

    async def measure(name, readers, writing):
        await asyncio.sleep(SETTLING_SECONDS)
        before, start = meter.read(), time.monotonic()
        await (asyncio.gather(*map(turn, writing)) if writing else asyncio.sleep(options.size(IDLE_SECONDS)))
        seconds, cost = time.monotonic() - start, meter.read() - before
        times.setdefault(name, []).append(seconds)
        shares = (f"{cpu / seconds:.1%}" for cpu in (cost.process_cpu, cost.other_cpu["worker"], cost.server_cpu))
        rate, with_text = f"{cost.requests.total() / seconds:.0f}", sum(one.has_live_text for one in readers)
        rows.append((name, f"{megabytes(serve):.0f}", *shares, rate, with_text or "", f"{seconds:.1f}"))

    async def with_streams(followed, *measures):
        nonlocal wrong
        readers = [await open_stream(session) for session in followed]
        assert await wait_for(lambda: all(one.ids for one in readers), 60), readers[-1].received
        for name, writing in measures:
            await measure(name, readers, writing)
        logs = {session: [item.seq for item in await client.log(session)] for session in set(followed)}
        wanted = [logs[session] for session in followed]
        await wait_for(lambda: [one.ids for one in readers] == wanted, 30)
        wrong += sum(one.ids != seqs or not one.has_live_text for one, seqs in zip(readers, wanted, strict=True))
        for one in readers:
            one.transport.close()

    await asyncio.gather(*(turn(session, 0) for session in sessions))
    # The unwatched rounds come before and after the watched ones, so that a drift of the machine falls on both.
    unwatched, watched = f"No stream, while {count} sessions write", f"{count} sessions that write"
    await measure(unwatched, [], sessions)
    await with_streams(sessions, (f"{count} idle sessions", []), (watched, sessions), (watched, sessions))
    await measure(unwatched, [], sessions)
    await with_streams(sessions[:1] * count, ("One session that writes", sessions[:1]))
    heads = "MB of `serve`", "its CPU", "the worker's", "Temporal's", "its requests a second", "streams with live text"
    table((f"{count} streams on", *heads, "seconds"), *rows)
    share = fmean(times[watched]) / fmean(times[unwatched])
    verdict(f"{count} watched sessions over HTTP, against the unwatched time", share, 1.2)
    verdict("Streams that lacked live text, or did not get each item exactly once", wrong, 0)
