"""Subagents side by side, and very many sessions that are idle or wait."""

import asyncio
import os
import time
from collections import Counter
from contextlib import aclosing
from statistics import median

import psutil
from lab import table, verdict
from meter import Meter
from scale import FLAT, megabytes

import dawam
from support.provider import Call, Provider, Say, bash

CHILD_SECONDS, CHILDREN = 5, 20
WORK = {
    "request": f"One request of {CHILD_SECONDS} s",
    "command": f"A command of {CHILD_SECONDS} s, between two requests",
}
SESSIONS, QUIET_SECONDS, WOKEN = 1000, 30, 30
WAITS = {
    "result": Call("await_carrier"),
    "timer": Call("Sleep", {"seconds": 2 * 86400}),
    "question": Call("AskUser", {"question": "Shall I?"}),
}
CARRIER = """
import dawam

@dawam.tool
def await_carrier() -> dawam.Deferred:
    return dawam.Deferred(timeout=2 * 86400)
"""


def delegating(seen):
    """For `COUNT WORK` it starts that many children, and its answer is how many of their answers it has seen."""
    match seen.user_texts[0].split():
        case ["request"]:
            return Say("finished", delay=CHILD_SECONDS)
        case ["command"] if not seen.turn:
            return Say(calls=[bash(f"sleep {CHILD_SECONDS}; echo finished")])
        case ["command"]:
            return Say(seen.new[-1].text)
        case [count, work] if not seen.turn:
            return Say(calls=[Call("Agent", {"task": work})] * int(count))
    return Say(str(seen.text.count("finished")))


async def children(lab, options):
    """From a root's input to its answer, with one child and with twenty, on one `dawam worker`."""
    many = options.size(CHILDREN)
    with Provider(delegating) as provider:
        os.environ.update(provider.env)
        worker, client = lab.dawam("worker", "--expose", "Agent,Bash"), await dawam.Client.connect()
        await client.ask("warm", "1 command")
        meter, tries = Meter(lab, worker), {(work, count): [] for work in WORK for count in (1, many)}
        for attempt in range(options.rounds):
            for (work, count), results in tries.items():
                if count == 1 and attempt:  # One child takes its 5 s and little more, so one round is enough.
                    continue
                # The last children are still being cleared away, which is no part of this try.
                await asyncio.sleep(2)
                before, idle, start = meter.read(), psutil.cpu_times().idle, time.monotonic()
                answer = await client.ask(f"{work}-{count}-{attempt}", f"{count} {work}")
                seconds, idle = time.monotonic() - start, psutil.cpu_times().idle - idle
                cost = meter.read() - before
                others = seconds * os.cpu_count() - idle - cost.server_cpu - cost.process_cpu
                assert answer.text == str(count), answer
                results.append((seconds, cost.server_cpu, cost.process_cpu, others, cost.requests.total()))
    medians = {key: [median(column) for column in zip(*results, strict=True)] for key, results in tries.items()}
    rounds = {key: ", ".join(f"{result[0]:.1f}" for result in results) for key, results in tries.items()}
    table(
        (
            "Each child",
            "children",
            "seconds",
            "server CPU, s",
            "worker CPU, s",
            "other CPU, s",
            "requests",
            "each round",
        ),
        *(
            (WORK[work], count, *(f"{one:.1f}" for one in row[:4]), round(row[4]), rounds[work, count])
            for (work, count), row in medians.items()
        ),
    )
    for work in WORK:
        verdict(f"{many} children with a {work} each, against one", medians[work, many][0] / medians[work, 1][0], 1.5)


def waiting(seen):
    call = WAITS.get(seen.user_texts[0])
    return Say(calls=[call]) if call and not seen.turn else Say(seen.new[-1].text)


async def idle(lab, options):
    """1,000 open sessions. A quarter have answered, and the rest wait for a result, a timer or a person."""
    with Provider(waiting) as provider:
        os.environ.update(provider.env)
        (lab.workspace / "carrier.py").write_text(CARRIER)
        worker = lab.dawam("worker", "--tools", "carrier:await_carrier", "--expose", "await_carrier,Sleep,AskUser")
        client, kinds, count = await dawam.Client.connect(), [*WAITS, "nothing"], options.size(SESSIONS)
        sessions, memory = [(f"idle-{number}", kinds[number % len(kinds)]) for number in range(count)], {}

        async def come_to_rest(session, kind):
            await client.send(session, kind, input_id="wait")
            async with aclosing(client.follow(session)) as items:
                async for item in items:
                    if item.kind == "waiting":
                        return item.wait.on
                    if item.kind == "response" and not item.calls:
                        return "nothing"
            return None

        waits = Counter()
        for start in range(0, count, 10):
            waits.update(await asyncio.gather(*(come_to_rest(*one) for one in sessions[start : start + 10])))
            memory[waits.total()] = megabytes(worker)
        assert waits == Counter(kind for _, kind in sessions), waits
        # What the last waits cost as they began belongs to their turns.
        await asyncio.sleep(5)
        meter = Meter(lab, worker)
        before, asked = meter.read(), len(provider.requests)
        await asyncio.sleep(seconds := options.size(QUIET_SECONDS))
        cost, asked = meter.read() - before, len(provider.requests) - asked
        # Sessions that had died would be quiet too. The worker has long dropped these from its cache.
        for session, kind in sessions[:WOKEN]:
            if kind in WAITS:
                await client.complete(session, "call00001", "awake")
            answer = await (client.wait(session, "wait") if kind in WAITS else client.ask(session, "awake"))
            assert answer.text.endswith("awake"), answer
    table((f"{count:,} open sessions", f"requests in {seconds} s"), *sorted(cost.requests.items()))
    print(f"CPU of server and worker in that time: {cost.server_cpu:.2f} s and {cost.process_cpu:.2f} s.")
    marks = [min(one for one in memory if one >= count * share) for share in (0, 0.5, 0.75, 1)]
    table(("Open sessions", "worker memory, MB"), *((mark, f"{memory[mark]:.0f}") for mark in marks))
    # The SDK's `RecordWorkerHeartbeat` reports on the worker, and comes as often when there is no session at all.
    own, label = ("Poll", "RecordWorkerHeartbeat"), f"{count:,} idle or waiting sessions"
    others = sum(number for kind, number in cost.requests.items() if not kind.startswith(own))
    verdict(f"{label}: requests, but for polls and the worker's report on itself", round(others), 0)
    verdict(f"{label}: billed actions and requests to the model", round(cost.actions.total()) + asked, 0)
    verdict(f"{label}: worker memory, against {marks[2]}", memory[count] / memory[marks[2]], FLAT)
