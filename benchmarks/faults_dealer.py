"""The faults of the campaign, how often each comes, and how it is dealt."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

from faults_clerk import result_for
from faults_operator import Operator
from lab import kill, patiently, wait_for
from temporalio.service import RPCError

from dawam import embedded
from dawam.session.inputs import inbox
from support.provider import Fail, Say, bash

WEIGHTS = {
    "kill-worker": 8, "term-worker": 2, "kill-server": 2, "provider-error": 10, "cut-stream": 10, "overflow": 3,
    "duplicate": 12, "malformed": 8, "fork": 5, "fork-beside": 2, "cancel": 8, "interrupt": 5, "stop": 5,
    "terminate": 3, "cancel-workflow": 2, "compact": 4, "short-pause": 3, "long-pause": 3,
    "terminate-child": 4, "terminate-parent": 2, "late-result": 4, "abandon": 0.7, "reset": 4, "reset-child": 3,
    "delete": 1.5, "delete-child": 1.5, "restore": 3, "full-disk": 1, "budget": 2,
}  # fmt: skip
MALFORMED = [[], [1, 2], [b"\xff"], [None], [{"id": "", "type": "external-input"}], [{"type": "control", "payload": 7}]]
PAUSES = {"short-pause": (0.1, 0.7), "long-pause": (1.3, 3)}
"""How long a worker is paused, as a share of the time that it takes to notice a dead one."""


class Dealer:
    def __init__(self, campaign):
        self.campaign, self.options, self.lab, self.model = campaign, campaign.options, campaign.lab, campaign.model
        self.operator, self.dealt, self.pauses = Operator(campaign), Counter(), {}

    async def deal(self, kinds):
        campaign, options, order = self.campaign, self.options, random.Random(self.options.seed)
        requests = campaign.provider.requests
        await self.operator.back_up()
        while self.dealt.total() < options.faults or campaign.turns() < options.turns:
            mark = len(requests)
            await wait_for(lambda mark=mark: len(requests) >= mark + options.every, 5 + options.every)
            kind, chance = order.choices(kinds, [WEIGHTS[kind] for kind in kinds])[0], random.Random(order.random())
            campaign.retire()
            if campaign.targets:
                self.dealt[kind] += await self.strike(kind, chance.choice(sorted(campaign.targets)), chance)
        self.model.winding_down = True
        self.model.mishaps.clear()
        await asyncio.gather(*self.pauses.values(), *self.operator.tasks)

    async def wake(self, worker, seconds):
        await asyncio.sleep(seconds)
        worker.send_signal(signal.SIGCONT)
        del self.pauses[worker]

    def replace_worker(self, end, chance):
        end(self.campaign.workers.pop(chance.randrange(2)))
        self.campaign.workers.append(self.campaign.start_worker())

    async def strike(self, kind, session, chance):
        """False if there was nothing to strike."""
        campaign, operator, witness = self.campaign, self.operator, self.campaign.witnesses[session]
        running = [
            (root, path, child)
            for root in campaign.targets
            for paths in campaign.witnesses[root].running.values()
            for path, child in paths.items()
        ]
        children = [(root, child) for root, _, child in running if child]
        # The request that a deleted run had in flight is forgotten with it, so no tree with a budget is deleted from.
        unbudgeted = [child for root, child in children if not campaign.witnesses[root].budget]

        async def control(action):
            await campaign.clerk.control(session, action, chance.choice([1, 2]))

        match kind:
            case "kill-worker" | "term-worker":
                self.replace_worker(kill if kind == "kill-worker" else lambda worker: worker.terminate(), chance)
            case "short-pause" | "long-pause" if awake := [one for one in campaign.workers if one not in self.pauses]:
                victim, seconds = chance.choice(awake), chance.uniform(*PAUSES[kind]) * self.options.worker_timeout
                victim.send_signal(signal.SIGSTOP)
                self.pauses[victim] = asyncio.create_task(self.wake(victim, seconds))
            case "kill-server" if server := embedded.running(self.lab.server_folder):
                with suppress(ProcessLookupError):
                    os.kill(server.pid, signal.SIGKILL)
                await wait_for(lambda: embedded.running(self.lab.server_folder) != server, 10)
                await asyncio.to_thread(self.lab.start_server)
            case "full-disk":
                with operator.full_disk(of_files=chance.random() < 0.5):
                    await asyncio.sleep(chance.uniform(1, 4))
                    if chance.random() < 0.3:
                        self.replace_worker(kill, chance)
            case "provider-error":
                self.model.mishaps.append(Fail(chance.choice([429, 500, 503, 529, 400]), "scripted failure"))
            case "cut-stream":
                self.model.mishaps.append(Say("Half", [bash("echo never >> effects")], cut=True))
            case "overflow":
                self.model.mishaps.append(Fail(400, "prompt is too long", code="context_length_exceeded"))
            # An id that was only in a deleted history is new to the session.
            case "duplicate" if known := sorted(set(witness.sent) - witness.lost_ids):
                await campaign.send(session, chance.choice(known), "A duplicate.", chance.random() < 0.5)
            case "late-result" if noticed := [one for one in campaign.clerk.noticed if one[0] in campaign.targets]:
                session, path = chance.choice(sorted(noticed))
                await control(result_for(path))
            case "fork" if witness.followed:
                await control(inbox.ForkAt(at=chance.choice(witness.followed[-200:]).seq))
            case "fork-beside" if witness.followed and not witness.budget:
                number = sum(not one.budget for one in campaign.witnesses.values())
                if number >= 2 * self.options.sessions:
                    return False
                at = chance.choice(witness.followed).seq
                await patiently(campaign.client.fork, session, at, new=f"s{number}")
                await operator.back_up()
                await campaign.adopt(f"s{number}", inherited=at)
            case "budget":
                return await campaign.adopt_with_budget(chance.randint(8, 30))
            case "cancel" if running:
                session, path, _ = chance.choice(running)
                await control(inbox.CancelCall(call_id=path))
            case "terminate":
                return await operator.terminate(session)
            case "terminate-child" | "terminate-parent" if children:
                root, child = chance.choice(children)
                return await operator.terminate(child if kind == "terminate-child" else root)
            case "abandon":
                return await operator.abandon(chance.choice(children)[0] if children else session)
            case "reset":
                return await operator.reset(session, chance)
            case "reset-child" if children:
                return await operator.reset(chance.choice(children)[1], chance)
            case "delete" if not (witness.budget or self.pauses):
                return await operator.delete(session, chance)
            case "delete-child" if unbudgeted and not self.pauses:
                return await operator.delete(chance.choice(unbudgeted), chance)
            case "restore":
                return await operator.restore()
            case "interrupt" | "stop" | "compact":
                await control({"interrupt": inbox.Interrupt, "stop": inbox.Stop, "compact": inbox.Compact}[kind]())
            case "malformed" | "cancel-workflow":
                handle = campaign.temporal.get_workflow_handle(session)
                try:
                    if kind == "malformed":
                        await handle.signal("input", args=chance.choice(MALFORMED))
                        witness.malformed += 1
                    else:
                        await handle.cancel()
                except RPCError:
                    return False
            case _:
                return False
        return True
