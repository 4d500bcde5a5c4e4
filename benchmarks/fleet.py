"""Workers that are thrown away, as the pods of a cluster are.

Each worker is a `dawam worker` with function tools, and with a new home that is deleted when it ends. They share the
folder of their code, as pods share an image, and the encryption keys. Their services are a Temporal server with
production's default limits, S3-compatible storage and Valkey. This process is their client, with a home of its own.
"""

import asyncio
import base64
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import httpx
import psutil
from drivers.work import PAYMENT_SECONDS
from lab import free_port, kill, program, table, verdict, wait_for
from peers import DRIVERS

import dawam
from support.s3 import seaweed

WORKERS, SESSIONS = 3, 100
STREAM_SECONDS = 5
REFUSE_EVERY = 20
BEFORE_SECONDS, BETWEEN_SECONDS = 40, 5
GRACE_SECONDS = 30
"""How long Kubernetes waits after SIGTERM before it kills a pod."""
STALL_SECONDS = 5
"""The shortest timeout that a session would wait out if its worker had gone unnoticed: that of the sticky queue."""
PATIENCE = 120


class Pod:
    def __init__(self, lab):
        self.lab, self.home = lab, tempfile.mkdtemp(dir=lab.folder, prefix="pod-")
        self.address = f"127.0.0.1:{free_port()}"
        flags = "--tools", "payments:pay", "--tools", "payments:pay_now", "--health-address", self.address
        environment = os.environ | {"DAWAM_HOME": self.home}
        self.process = lab.dawam("worker", *flags, env=environment)

    async def ready(self):
        async with asyncio.timeout(PATIENCE), httpx.AsyncClient(trust_env=False, verify=False) as http:
            while True:
                assert self.process.poll() is None, self.lab.log.read_text()[-3000:]
                with suppress(httpx.TransportError):
                    if (await http.get(f"http://{self.address}/readyz")).is_success:
                        return self
                await asyncio.sleep(0.1)

    async def terminate(self):
        """Returns the exit code, or None if the worker had to be killed."""
        self.process.terminate()
        await wait_for(lambda: self.process.poll() is not None, GRACE_SECONDS)
        code = self.process.poll()
        await self.kill()
        return code

    async def kill(self):
        kill(self.process)
        await asyncio.to_thread(shutil.rmtree, self.home)


async def start_services(lab):
    program("weed")
    for name in ("payments.py", "work.py"):
        shutil.copy(DRIVERS / name, lab.workspace)
    os.environ.update(lab.enter_context(seaweed(lab.folder / "s3")))
    key, effects = base64.b64encode(os.urandom(32)).decode(), lab.folder / "effects"
    effects.touch()
    os.environ.update(DAWAM_LIVE=lab.valkey_url, DAWAM_ENCRYPTION_KEYS=f"1:{key}", BENCHMARK_EFFECTS=str(effects))
    assert lab.model_url
    return await dawam.Client.connect()


def read_effects(lab):
    """By session and input, the times at which a tool `began` and `ended`."""
    effects = defaultdict(lambda: {"began": [], "ended": []})
    for line in (lab.folder / "effects").read_text().splitlines():
        event, session, input_id, _, at = line.split()
        effects[session, input_id][event].append(float(at))
    return effects


def is_unknown(item):
    return item.kind == "operation" and item.state == "lost"


@dataclass
class Input:
    id: str
    sent: float
    ended: float = 0
    problem: str | None = None


@dataclass
class Session:
    """A user who sends one input after another, and a watcher who sees all that happens."""

    id: str
    inputs: list[Input] = field(default_factory=list)
    items: list = field(default_factory=list)
    progress: list[float] = field(default_factory=list)
    """The times at which the watcher got an item, or more text."""
    turns_with_text: set[int] = field(default_factory=set)

    async def watch(self, client):
        text = ""
        async for update in client.follow(self.id, live=True):
            if update.kind != "live":
                self.items.append(update)
                self.progress.append(time.monotonic())
                continue
            if update.text and update.text != text:
                self.turns_with_text.add(update.turn)
                self.progress.append(time.monotonic())
            text = update.text

    async def work(self, client, ending, pause):
        chance = random.Random(self.id)
        # The sessions begin at different times, so that each replacement meets some in every part of their work.
        wait = chance.uniform(0, 2 * STREAM_SECONDS + PAYMENT_SECONDS + pause)
        for number in count():
            with suppress(TimeoutError):
                await asyncio.wait_for(ending.wait(), wait)
                return
            self.inputs.append(one := Input(f"{self.id}-{number}", time.monotonic()))
            try:
                asking = client.ask(self.id, f"bench:{one.id}:1:pay:{STREAM_SECONDS}", input_id=one.id)
                answer = await asyncio.wait_for(asking, PATIENCE)
                one.problem = None if answer.text.endswith("done") else f"answered {answer.text[-100:]!r}"
            except (dawam.DawamError, TimeoutError) as error:
                one.problem = repr(error)
            one.ended, wait = time.monotonic(), chance.uniform(0, 2 * pause)

    def stalls(self, effects):
        """Each span in which an input awaited its answer, no tool ran, and the watcher got neither item nor text."""
        for one in self.inputs:
            effect = effects[self.id, one.id]
            moments = [(at, at) for at in (*self.progress, one.ended) if one.sent <= at <= one.ended]
            latest = one.sent
            for began, ended in sorted([*moments, *zip(effect["began"], effect["ended"], strict=False)]):
                if began > latest:
                    yield latest, began
                latest = max(latest, ended)


async def fleet(lab, options):
    """100 watched sessions work while their three workers are replaced one by one. Exits with 1 on a fault.

    For each input the model streams for 5 s, calls a tool that takes 10 s, and streams for 5 s more. The next input
    comes 25 s later on average, a pace that two cores can carry. As in a rolling deploy, a worker gets its SIGTERM once
    its successor is ready.
    """
    lab.model_flags = [REFUSE_EVERY]
    client, ending = await start_services(lab), asyncio.Event()
    pods = await asyncio.gather(*(Pod(lab).ready() for _ in range(WORKERS)))
    sessions = [Session(f"fleet-{number}") for number in range(options.size(SESSIONS))]
    for start in range(0, len(sessions), 10):
        await asyncio.gather(*(client.ask(one.id, "hi") for one in sessions[start : start + 10]))
    watchers = [asyncio.create_task(one.watch(client)) for one in sessions]
    await wait_for(lambda: all(one.items for one in sessions), PATIENCE)
    users = asyncio.gather(*(one.work(client, ending, options.fleet_pause) for one in sessions))
    await asyncio.sleep(BEFORE_SECONDS)

    psutil.cpu_percent()
    replacing, exits = time.monotonic(), []
    for old in pods:
        await Pod(lab).ready()
        start = time.monotonic()
        exits.append((await old.terminate(), time.monotonic() - start))
        await asyncio.sleep(BETWEEN_SECONDS)
    busy, seconds = psutil.cpu_percent(), time.monotonic() - replacing
    ending.set()
    await users

    logs = {one.id: await client.log(one.id) for one in sessions}
    await wait_for(lambda: all(len(one.items) >= len(logs[one.id]) for one in sessions), STALL_SECONDS)
    for watcher in watchers:
        watcher.cancel()
    errors = [one for one in await asyncio.gather(*watchers, return_exceptions=True) if isinstance(one, Exception)]
    effects = read_effects(lab)
    faults = _faults(sessions, logs, effects) | {
        "Watchers that failed": errors,
        "Workers that did not exit with 0 in time": [code for code, _ in exits if code != 0],
    }
    stall = _report(lab, sessions, effects, replacing)
    print(f"The replacements took {seconds:.0f} s, in which the machine's cores were {busy:.0f}% busy.")
    print(f"From SIGTERM to exit took {', '.join(f'{taken:.1f}' for _, taken in exits)} s.")
    await _print_longest_stall(client, sessions, effects)
    table(("Faults", "count"), *((name, len(found)) for name, found in faults.items()))
    label = f"{WORKERS} workers replaced under {len(sessions)} watched sessions"
    verdict(f"{label}: faults", sum(map(len, faults.values())), 0)
    verdict(f"{label}: longest stall, seconds", stall, STALL_SECONDS)
    if any(faults.values()) or stall > STALL_SECONDS:
        examples = "".join(f"{name}: {found[:5]}\n" for name, found in faults.items() if found)
        sys.exit(f"{examples}The longest stall was {stall:.1f} s. The log ends:\n{lab.log.read_text()[-3000:]}")


async def _print_longest_stall(client, sessions, effects):
    """Say what Temporal recorded during it, if it was long."""
    spans = [(end - start, start, one.id) for one in sessions for start, end in one.stalls(effects)]
    seconds, start, session = max(spans)
    if seconds > STALL_SECONDS * 0.6:
        began = time.time() - time.monotonic() + start
        print(f"The events of {session} in the longest stall:", file=sys.stderr)
        async for event in client._connection.temporal.get_workflow_handle(session).fetch_history_events():
            if -1 < (at := event.event_time.ToMilliseconds() / 1000 - began) < seconds:
                details = getattr(event, kind := event.WhichOneof("attributes"))
                queue = details.task_queue.name if hasattr(details, "task_queue") else ""
                print(f"{at:5.1f} s {kind.removesuffix('_event_attributes')} {queue}", file=sys.stderr)


def _faults(sessions, logs, effects):
    sent = {(session.id, one.id): one for session in sessions for one in session.inputs}
    assert sent, "no input was sent"
    return {
        "Inputs not answered": [(one.id, one.problem) for one in sent.values() if one.problem],
        "Effects lost or left half done": [key for key in sent if not effects[key]["ended"]],
        "Effects doubled": [key for key, effect in effects.items() if len(effect["began"]) > (key in sent)],
        "Effects reported as unknown": [name for name, items in logs.items() for item in items if is_unknown(item)],
        "Watchers that did not get each item once": [one.id for one in sessions if one.items != logs[one.id]],
        # The first turn answered "hi", before there was a watcher.
        "Turns that a watcher got no live text of": [
            (one.id, item.number)
            for one in sessions
            for item in logs[one.id]
            if item.kind == "turn" and item.number > 1 and item.number not in one.turns_with_text
        ],
    }


def _report(lab, sessions, effects, replacing):
    """Returns the longest stall. A span counts as before the first replacement if it had ended by then."""
    inputs = [one for session in sessions for one in session.inputs]
    stalls = [span for session in sessions for span in session.stalls(effects)]
    requests = [request for one in inputs for request in lab.requests(one.id)]

    def counts(times):
        is_later = Counter(at > replacing for at in times)
        return is_later[False], is_later[True]

    def longest(spans):
        lengths = ([end - start for start, end in spans if (end > replacing) == later] for later in (False, True))
        return (f"{max(each, default=0):.1f}" for each in lengths)

    table(
        (f"{len(sessions)} watched sessions", "before the first replacement", "from then on"),
        ("Inputs answered", *counts(one.ended for one in inputs if not one.problem)),
        ("Effects", *counts(at for effect in effects.values() for at in effect["ended"])),
        ("Requests to the provider", *counts(one["began"] for one in requests)),
        ("Of those, refused", *counts(one["began"] for one in requests if one["refused"])),
        ("Requests cut off", *counts(one["ended"] or time.monotonic() for one in requests if not one["whole"])),
        ("Longest stall, s", *longest(stalls)),
        ("Slowest answer, s", *longest([(one.sent, one.ended) for one in inputs])),
    )
    print(f"The model and the tool take {2 * STREAM_SECONDS + PAYMENT_SECONDS} s of each answer, and a refusal 1 s.")
    return max(end - start for start, end in stalls)


async def pods(lab, options):
    """One session with function tools, whose only worker is replaced. The model and the tool take no time."""
    client, times = await start_services(lab), {}
    pod, timeout = await Pod(lab).ready(), dawam.Config.load().worker_timeout

    async def answer_time(name, calls):
        start = time.monotonic()
        answer = await asyncio.wait_for(client.ask("pods", f"bench:{name}:{calls}:pay_now"), PATIENCE)
        assert answer.text == "done", (await client.log("pods"))[-8:]
        return time.monotonic() - start

    async def replace(pod):
        successor = await Pod(lab).ready()
        assert await pod.terminate() == 0, lab.log.read_text()[-3000:]
        return successor

    await answer_time("first", 1)
    times["An input with a call, on the same pod"] = await answer_time("same", 1), None
    pod = await replace(pod)
    times["An input with a call, after its pod is replaced"] = await answer_time("open", 1), 2
    await client.stop("pods")
    pod = await replace(pod)
    times['A plain "hi" to a closed session, after its pod is replaced'] = await answer_time("closed", 0), 2

    await client.send("pods", "bench:killed:1:pay", input_id="killed")
    assert await wait_for(lambda: read_effects(lab)["pods", "killed"]["began"], PATIENCE), lab.log.read_text()
    start = time.monotonic()
    await pod.kill()
    await Pod(lab).ready()
    await asyncio.wait_for(client.wait("pods", "killed"), PATIENCE)
    times["From `kill -9` of its pod in a call, to the answer"] = time.monotonic() - start, timeout + 5
    assert len(read_effects(lab)["pods", "killed"]["began"]) == 1, "the call was started again"
    assert any(map(is_unknown, await client.log("pods"))), "the model was not told that the outcome is unknown"

    table(("A session with function tools", "seconds"), *((name, f"{one:.2f}") for name, (one, _) in times.items()))
    for name, (seconds, limit) in times.items():
        if limit:
            verdict(f"{name}, seconds", seconds, limit)
