"""The faults of the campaign, how often each comes, and how it is injected."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

from lab import kill, patiently, wait_for
from temporalio.service import RPCError

from dawam import embedded
from dawam.session.inputs import inbox
from support.provider import Fail, Say, bash

from .operator_faults import OperatorFaults
from .responder import result_for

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


class FaultInjector:
    def __init__(self, campaign):
        self.campaign, self.options, self.lab, self.model = campaign, campaign.options, campaign.lab, campaign.model
        self.operator_faults, self.injected, self.pauses = OperatorFaults(campaign), Counter(), {}

    async def run(self, kinds):
        campaign, options, order = self.campaign, self.options, random.Random(self.options.seed)
        requests = campaign.provider.requests
        await self.operator_faults.back_up()
        while self.injected.total() < options.faults or campaign.turns() < options.turns:
            mark = len(requests)
            await wait_for(lambda mark=mark: len(requests) >= mark + options.every, 5 + options.every)
            kind, chance = order.choices(kinds, [WEIGHTS[kind] for kind in kinds])[0], random.Random(order.random())
            campaign.settle_finished_roots()
            if campaign.targets:
                self.injected[kind] += await self.inject(kind, chance.choice(sorted(campaign.targets)), chance)
        self.model.winding_down = True
        self.model.next_failures.clear()
        await asyncio.gather(*self.pauses.values(), *self.operator_faults.tasks)

    async def wake(self, worker, seconds):
        await asyncio.sleep(seconds)
        worker.send_signal(signal.SIGCONT)
        del self.pauses[worker]

    def replace_worker(self, end, chance):
        end(self.campaign.workers.pop(chance.randrange(2)))
        self.campaign.workers.append(self.campaign.start_worker())

    async def inject(self, kind, session, chance):
        """Inject one fault. Returns False if nothing was in a state to take it."""
        campaign, operator_faults, record = self.campaign, self.operator_faults, self.campaign.roots[session]
        running = [
            (root, path, child)
            for root in campaign.targets
            for paths in campaign.roots[root].running.values()
            for path, child in paths.items()
        ]
        children = [(root, child) for root, _, child in running if child]
        # A deleted run's request in flight is never counted, so no run is deleted in a tree that has a budget.
        unbudgeted = [child for root, child in children if not campaign.roots[root].budget]

        async def control(action):
            await campaign.responder.control(session, action, chance.choice([1, 2]))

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
                with operator_faults.full_disk(of_files=chance.random() < 0.5):
                    await asyncio.sleep(chance.uniform(1, 4))
                    if chance.random() < 0.3:
                        self.replace_worker(kill, chance)
            case "provider-error":
                self.model.next_failures.append(Fail(chance.choice([429, 500, 503, 529, 400]), "scripted failure"))
            case "cut-stream":
                self.model.next_failures.append(Say("Half", [bash("echo never >> effects")], cut=True))
            case "overflow":
                self.model.next_failures.append(Fail(400, "prompt is too long", code="context_length_exceeded"))
            # An id that was only in a deleted history is new to the session.
            case "duplicate" if known := sorted(set(record.sent) - record.lost_ids):
                await campaign.send(session, chance.choice(known), "A duplicate.", chance.random() < 0.5)
            case "late-result" if noticed := [one for one in campaign.responder.noticed if one[0] in campaign.targets]:
                session, path = chance.choice(sorted(noticed))
                await control(result_for(path))
            case "fork" if record.followed:
                await control(inbox.ForkAt(at=chance.choice(record.followed[-200:]).seq))
            case "fork-beside" if record.followed and not record.budget:
                number = sum(not one.budget for one in campaign.roots.values())
                if number >= 2 * self.options.sessions:
                    return False
                at = chance.choice(record.followed).seq
                await patiently(campaign.client.fork, session, at, new=f"s{number}")
                await operator_faults.back_up()
                await campaign.add_root(f"s{number}", inherited=at)
            case "budget":
                return await campaign.add_root_with_budget(chance.randint(8, 30))
            case "cancel" if running:
                session, path, _ = chance.choice(running)
                await control(inbox.CancelCall(call_id=path))
            case "terminate":
                return await operator_faults.terminate(session)
            case "terminate-child" | "terminate-parent" if children:
                root, child = chance.choice(children)
                return await operator_faults.terminate(child if kind == "terminate-child" else root)
            case "abandon":
                return await operator_faults.abandon(chance.choice(children)[0] if children else session)
            case "reset":
                return await operator_faults.reset(session, chance)
            case "reset-child" if children:
                return await operator_faults.reset(chance.choice(children)[1], chance)
            case "delete" if not (record.budget or self.pauses):
                return await operator_faults.delete(session, chance)
            case "delete-child" if unbudgeted and not self.pauses:
                return await operator_faults.delete(chance.choice(unbudgeted), chance)
            case "restore":
                return await operator_faults.restore()
            case "interrupt" | "stop" | "compact":
                await control({"interrupt": inbox.Interrupt, "stop": inbox.Stop, "compact": inbox.Compact}[kind]())
            case "malformed" | "cancel-workflow":
                handle = campaign.temporal.get_workflow_handle(session)
                try:
                    if kind == "malformed":
                        await handle.signal("input", args=chance.choice(MALFORMED))
                        record.malformed += 1
                    else:
                        await handle.cancel()
                except RPCError:
                    return False
            case _:
                return False
        return True
