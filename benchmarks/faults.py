"""A seeded campaign of faults against many sessions at once. It exits with 1 if anything is lost, doubled or stuck.

The seed fixes which faults come in which order. Their timing is the machine's.
"""

import argparse
import asyncio
import logging
import os
import random
import shutil
import signal
import sys
import time
import uuid
from collections import Counter, deque
from contextlib import suppress

from faults_check import Witness, check
from lab import Lab, kill, wait_for
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

import dawam
from dawam import embedded, sending
from dawam.session import inbox
from support.provider import Call, Fail, Provider, Say, bash

WEIGHTS = {
    "kill-worker": 8, "term-worker": 2, "kill-server": 2, "provider-error": 10, "cut-stream": 10, "overflow": 3,
    "duplicate": 12, "malformed": 8, "fork": 5, "fork-beside": 2, "cancel": 8, "interrupt": 5, "stop": 5,
    "terminate": 3, "cancel-workflow": 2, "compact": 4,
}  # fmt: skip
MALFORMED = [[], [1, 2], [b"\xff"], [None], [{"id": "", "type": "external-input"}], [{"type": "control", "payload": 7}]]
TOOL = """
import asyncio, dawam

@dawam.tool
async def mark(nonce: str, seconds: float) -> str:
    with open("effects", "a") as file:
        file.write(nonce + "\\n")
    await asyncio.sleep(seconds)
    return "out-" + nonce
"""
MODELS = ["chat:scripted", "openai:scripted", "anthropic:scripted"]
SETTLE_SECONDS = 180


class Model:
    """Makes calls at random, each with a nonce that it writes down once, and fails when it is told to."""

    def __init__(self, seed, slow):
        self.random, self.slow, self.mishaps, self.winding_down = random.Random(seed), slow, deque(), False

    def __call__(self, seen):
        with suppress(IndexError):
            return self.mishaps.popleft()
        if not seen.tools:
            return Say("Tasks were done.")
        if self.winding_down or self.random.random() < 0.3:
            return Say("Done for now.")
        return Say("Working.", [self.call() for _ in range(self.random.choice([1, 1, 2, 3]))], reasoning=True)

    def call(self):
        nonce, seconds = uuid.uuid4().hex, self.random.uniform(0.5, 3) if self.random.random() < self.slow else 0
        if self.random.random() < 0.4:
            return Call("mark", {"nonce": nonce, "seconds": seconds})
        return bash(f"echo {nonce} >> effects; sleep {seconds:.2f}; echo out-{nonce}; seq 300")


class Campaign:
    def __init__(self, lab, options, provider, client):
        self.lab, self.options, self.provider, self.client = lab, options, provider, client
        self.model, self.random = provider.script, random.Random(options.seed)
        self.workers = [self.start_worker() for _ in range(2)]
        self.witnesses, self.talkers, self.followers, self.dealt = {}, [], [], Counter()

    def start_worker(self):
        return self.lab.dawam("worker", "--tools", "marking:mark", "--expose", "Bash,mark", "--context-window", 6000)

    async def run(self):
        options = self.options
        for number in range(options.sessions):
            await self.adopt(f"s{number}", dawam.Settings(model=MODELS[number % 3]))
        kinds = options.kinds.split(",") if options.kinds else list(WEIGHTS)
        while self.dealt.total() < options.faults or self.turns() < options.turns:
            mark = len(self.provider.requests)
            await wait_for(lambda mark=mark: len(self.provider.requests) >= mark + options.every, 5 + options.every)
            kind = self.random.choices(kinds, [WEIGHTS[kind] for kind in kinds])[0]
            chance = random.Random(self.random.random())
            self.dealt[kind] += await self.strike(kind, chance.choice(list(self.witnesses)), chance) is not False
        self.model.winding_down = True
        self.model.mishaps.clear()
        await asyncio.wait(self.talkers, timeout=SETTLE_SECONDS)
        await asyncio.gather(*map(self.settle, self.witnesses))
        for task in self.talkers + self.followers:
            task.cancel()

    def turns(self):
        return sum(item.kind == "response" for witness in self.witnesses.values() for item in witness.followed)

    async def adopt(self, session, settings=None):
        self.witnesses[session] = Witness()
        await self.say(session, None, settings)
        self.talkers.append(asyncio.create_task(self.talk(session)))
        self.followers.append(asyncio.create_task(self.follow(session)))

    async def say(self, session, delivery, settings=None):
        input_id = f"{session}-input-{len(self.witnesses[session].sent)}"
        await patiently(
            self.client.send, session, f"Task {input_id}.", input_id=input_id, delivery=delivery, settings=settings
        )
        self.witnesses[session].sent.append(input_id)
        return input_id

    async def talk(self, session):
        chance = random.Random(f"{self.options.seed}{session}")
        witness = self.witnesses[session]
        while not self.model.winding_down:
            if chance.random() < 0.7:
                await wait_for(lambda: witness.sent[-1] in witness.settled or self.model.winding_down, 10)
            await self.say(session, chance.choice([None, None, None, "queue", "interrupt"]))

    async def follow(self, session):
        witness = self.witnesses[session]
        while True:
            with suppress(dawam.DawamError):
                async for item in self.client.follow(session, after=len(witness.followed)):
                    witness.see(item)
            await asyncio.sleep(0.2)

    async def settle(self, session):
        """A new input would also wake a session that is stuck, so those already sent must settle first."""
        witness = self.witnesses[session]
        if await self.is_terminated(session):
            await self.say(session, "queue")
        witness.settled_unaided = await wait_for(lambda: witness.settled.issuperset(witness.sent), SETTLE_SECONDS)
        last = await self.say(session, "queue")
        await wait_for(lambda: last in witness.settled, SETTLE_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(patiently(self.client.stop, session, when_idle=True), SETTLE_SECONDS)
        witness.log, witness.status = await self.client.log(session, abandoned=True), await self.client.status(session)
        await wait_for(lambda: len(witness.followed) >= len(witness.log), 30)

    async def is_terminated(self, session):
        latest = await patiently(sending.latest_run, self.client._connection, session)
        return latest.status == WorkflowExecutionStatus.TERMINATED

    async def strike(self, kind, session, chance):
        """False if there was nothing to strike."""
        witness, connection = self.witnesses[session], self.client._connection
        handle = connection.temporal.get_workflow_handle(session)

        async def control(action):
            message = sending.control(action)
            for _ in range(chance.choice([1, 2])):
                await patiently(sending.deliver, connection, session, message, "dawam")
            self.witnesses[session].controls.append(message.id)

        match kind:
            case "kill-worker" | "term-worker":
                victim = self.workers.pop(chance.randrange(2))
                kill(victim) if kind == "kill-worker" else victim.terminate()
                self.workers.append(self.start_worker())
            case "kill-server":
                os.kill(self.lab.server.pid, signal.SIGKILL)
                await wait_for(lambda: not embedded.running(self.lab.folder / "server"), 10)
                await asyncio.to_thread(self.lab.start_server)
            case "provider-error":
                self.model.mishaps.append(Fail(chance.choice([429, 500, 503, 529, 400]), "scripted failure"))
            case "cut-stream":
                self.model.mishaps.append(Say("Half", [bash("echo never >> effects")], cut=True))
            case "overflow":
                self.model.mishaps.append(Fail(400, "prompt is too long", code="context_length_exceeded"))
            case "duplicate":
                await patiently(self.client.send, session, "A duplicate.", input_id=chance.choice(witness.sent))
            case "fork" if witness.followed:
                await control(inbox.ForkAt(at=chance.choice(witness.followed[-200:]).seq))
            case "fork-beside" if witness.followed and len(self.witnesses) < 2 * self.options.sessions:
                child = f"s{len(self.witnesses)}"
                await patiently(self.client.fork, session, chance.choice(witness.followed).seq, new=child)
                await self.adopt(child)
            case "cancel" if running := [(name, call) for name, one in self.witnesses.items() for call in one.running]:
                session, call_id = chance.choice(running)
                await control(inbox.CancelCall(call_id=call_id))
            case "interrupt" | "stop" | "compact":
                await control({"interrupt": inbox.Interrupt, "stop": inbox.Stop, "compact": inbox.Compact}[kind]())
            case "malformed" | "terminate" | "cancel-workflow":
                try:
                    if kind == "malformed":
                        await handle.signal("input", args=chance.choice(MALFORMED))
                        witness.malformed += 1
                    else:
                        await (handle.terminate() if kind == "terminate" else handle.cancel())
                except RPCError:
                    return False
            case _:
                return False
        return True


async def patiently(function, *arguments, **options):
    """Redeliver through an outage, as a sender would."""
    while True:
        try:
            return await function(*arguments, **options)
        except dawam.ServerError:
            await asyncio.sleep(0.2)


async def main(options):
    logging.getLogger().addHandler(logging.NullHandler())
    with Lab() as lab, Provider(Model(options.seed, options.slow)) as provider:
        os.environ.update(provider.env, DAWAM_ROLLOVER_EVENTS=str(options.rollover))
        (lab.workspace / "marking.py").write_text(TOOL)
        (lab.workspace / "effects").touch()
        start, client = time.monotonic(), await dawam.Client.connect()
        campaign = Campaign(lab, options, provider, client)
        await campaign.run()
        effects = Counter((lab.workspace / "effects").read_text().split())
        problems = list(check(campaign.witnesses, effects, provider))
        runs = [run async for run in client._connection.temporal.list_workflows()]
        problems += [f"{run.id}: a run failed" for run in runs if run.status == WorkflowExecutionStatus.FAILED]
        rollovers = sum(run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW for run in runs)
        items = [item for witness in campaign.witnesses.values() for item in witness.own_items]
        kinds = Counter(item.kind for item in items)
        dealt, seconds = campaign.dealt, time.monotonic() - start
        print(f"Seed {options.seed}: {dealt.total()} faults in {seconds:.0f} s: {dict(dealt)}")
        print(
            f"{len(campaign.witnesses)} sessions, {kinds['input']} inputs, {kinds['response']} turns, "
            f"{effects.total()} side effects, {rollovers} rollovers, {kinds['compaction']} compactions"
        )
        lost = sum(item.kind == "operation" and item.state == "lost" for item in items)
        print(f"{lost} operations died with their worker, and the model was told so")
        print(*problems[:50], f"{len(problems)} problems", sep="\n")
        if problems and options.keep:
            for worker in campaign.workers:
                kill(worker)
            shutil.copytree(lab.folder, options.keep, dirs_exist_ok=True)
        return bool(problems)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--seed", type=int, default=1, help="of the faults")
parser.add_argument("--faults", type=int, default=500, help="at least this many")
parser.add_argument("--turns", type=int, default=0, help="go on for at least this many turns")
parser.add_argument("--sessions", type=int, default=8, help="to begin with; forks add as many")
parser.add_argument("--every", type=int, default=4, help="model requests between two faults")
parser.add_argument("--slow", type=float, default=0.25, help="the share of calls that take seconds")
parser.add_argument("--rollover", type=int, default=120, help="history events in a run")
parser.add_argument("--kinds", help=f"some of {','.join(WEIGHTS)}")
parser.add_argument("--keep", metavar="DIR", help="after a problem, copy the server, store and logs here")
sys.exit(asyncio.run(main(parser.parse_args())))
