"""The sessions of the fault campaign: its workers, a sender and a follower for each root, and how they come to rest."""

import asyncio
import json
import random
from contextlib import suppress

from faults_check_tree import has_closed
from faults_clerk import Clerk
from faults_model import BILLED, ROOT_CALLS, USAGE
from faults_witness import Witness
from lab import patiently, poll, wait_for
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy

import dawam
from dawam.client import sending
from dawam.session.errors import BlobError
from dawam.workflows.payloads import WORKFLOW

PROVIDERS = ["chat", "openai", "anthropic"]
SETTLE_SECONDS = 180
MOST_BUDGETS = 100
PRICES = {
    f"{PROVIDERS[number % 3]}:{BILLED}b{number}": {"input": 1000, "output": 1000} for number in range(MOST_BUDGETS)
}
"""A token costs a tenth of a cent."""


async def _through_restores(function, *arguments, **options):
    """A reader fails if the store is restored under it. A blob that stays missing is damage."""
    with suppress(BlobError):
        return await patiently(function, *arguments, **options)
    return await patiently(function, *arguments, **options)


class Campaign:
    def __init__(self, lab, options, provider, client):
        self.lab, self.options, self.provider, self.client = lab, options, provider, client
        self.model, self.temporal = provider.script, client._connection.temporal
        self.all_workers = []
        self.workers = [self.start_worker() for _ in range(2)]
        self.witnesses, self.children = {}, {}
        self.targets = []
        """The roots that faults may be dealt to now."""
        self.hooks = None
        self.talkers, self.followers, self.settling, self.problems = {}, {}, {}, []
        self.clerk = Clerk(client._connection, self.witnesses, options.seed)

    def start_worker(self):
        tools = [*(f"--tools=marking:{name}" for name in ("mark", "pay", "hook")), "--expose", ",".join(ROOT_CALLS)]
        self.all_workers.append(self.lab.dawam("worker", *tools, "--context-window", 6000, "--retry-for", 5))
        return self.all_workers[-1]

    def witness(self, session):
        return self.witnesses.get(session) or self.children.setdefault(session, Witness())

    def turns(self):
        return sum(item.kind == "response" for witness in self.witnesses.values() for item in witness.followed)

    # Beginning

    async def begin(self):
        self.hooks = asyncio.create_task(self.clerk.hear_hooks(self.lab.workspace / "hooks"))
        for number in range(self.options.sessions):
            model = f"{PROVIDERS[number % 3]}:{f'picky-{number}' if number % 2 else 'scripted'}"
            await self.adopt(f"s{number}", dawam.Settings(model=model))

    async def adopt_with_budget(self, requests):
        """A new tree that works until its budget is spent. Every other one has it in dollars."""
        budgeted = [root for root, witness in self.witnesses.items() if witness.budget]
        number, tokens = len(budgeted), requests * sum(USAGE)
        if number == MOST_BUDGETS or sum(root not in self.settling for root in budgeted) >= 3:
            return False
        limit = {"max_cost": tokens / 1000} if number % 2 else {"max_tokens": tokens}
        await self.adopt(f"b{number}", dawam.Settings(model=list(PRICES)[number], **limit), budget=requests)
        return True

    async def adopt(self, session, settings=None, inherited=0, budget=None):
        # No worker serves this workflow. Its history is the record of the replies that it was sent.
        desk = {"id": f"desk-{session}", "task_queue": "desk"}
        await patiently(
            self.temporal.start_workflow, "Desk", **desk, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING
        )
        self.witnesses[session] = Witness(budget=budget, inherited=inherited)
        await self.say(session, None, settings)
        self.talkers[session] = asyncio.create_task(self.talk(session))
        self.followers[session] = asyncio.create_task(self.follow(session))
        self.targets.append(session)

    # Sending and following

    async def say(self, session, delivery, settings=None):
        sent = self.witnesses[session].sent
        input_id, wants_reply = f"{session}-input-{len(sent)}", len(sent) % 3 == 0
        await self.send(session, input_id, f"Task {input_id}.", wants_reply, delivery=delivery, settings=settings)
        sent.append(input_id)
        return input_id

    async def send(self, session, input_id, text, wants_reply, **options):
        async def deliver():
            if wants_reply:
                self.witnesses[session].wanted_replies[input_id] += 1
                options["reply_to"] = {"workflow_id": f"desk-{session}", "signal": "answer"}
            await self.client.send(session, text, input_id=input_id, **options)

        async with self.witnesses[session].sending:
            await patiently(deliver)

    async def talk(self, session):
        chance = random.Random(f"{self.options.seed}{session}")
        witness = self.witnesses[session]
        while not (self.model.winding_down or witness.is_spent):
            if witness.budget or chance.random() < 0.7:
                await wait_for(lambda: witness.sent[-1] in witness.settled or self.model.winding_down, 10)
            await self.say(session, chance.choice([None, None, None, "queue", "interrupt"]))

    async def follow(self, session):
        witness = self.witnesses[session]
        while True:
            with suppress(dawam.DawamError):
                async for item in self.client.follow(session, after=len(witness.followed)):
                    witness.see(item)
                    if item.seq > witness.inherited:
                        self.clerk.see(session, item)
            await asyncio.sleep(0.2)

    def follow_again(self, session, after):
        """For a log that has lost its end, whose numbers are then used again."""
        self.followers[session].cancel()
        self.witnesses[session].forget(after)
        self.followers[session] = asyncio.create_task(self.follow(session))

    async def log(self, session):
        with suppress(dawam.UnknownSessionError):
            return await _through_restores(self.client.log, session, abandoned=True)
        return []

    # Ending

    def retire(self):
        """Let the roots come to rest that nobody talks to any more."""
        for session in [one for one in self.targets if self.talkers[one].done()]:
            self.targets.remove(session)
            self.talkers[session].result()
            self.settling[session] = asyncio.create_task(self.settle(session))

    async def end(self):
        await asyncio.gather(*self.talkers.values())
        self.retire()
        await asyncio.gather(*self.settling.values())
        self.hooks.cancel()

    async def settle(self, session):
        """A new input would also wake a session that is stuck, so those already sent must settle first."""
        witness = self.witnesses[session]
        latest = await patiently(sending.latest_run, self.client._connection, session)
        if not latest or witness.losses or latest.status == WorkflowExecutionStatus.TERMINATED:
            await self.say(session, "queue")
        due = set(witness.sent) - witness.lost_ids
        witness.settled_unaided = await wait_for(lambda: due <= witness.settled, SETTLE_SECONDS)
        last = await self.say(session, "queue")
        await wait_for(lambda: last in witness.settled, SETTLE_SECONDS)
        await self.clerk.dismiss(session)
        with suppress(TimeoutError):
            await asyncio.wait_for(_through_restores(self.client.stop, session, when_idle=True), SETTLE_SECONDS)
        log = await self.log(session)
        await wait_for(lambda: len(witness.followed) >= len(log), 30)
        self.followers[session].cancel()

    async def runs(self, condition="WorkflowId != ''"):
        query = f"WorkflowType = '{WORKFLOW}' AND {condition}"
        return [run async for run in self.temporal.list_workflows(query)]

    async def family(self):
        """A witness for each root and child, and all their runs, once the workers have ended what was left behind."""

        async def have_runs_ended():
            return not await self.runs("ExecutionStatus = 'Running'")

        async def is_nothing_left():
            have_ended = await have_runs_ended()
            for session in [one for one, child in self.children.items() if not (child.log and has_closed(child))]:
                await self.read(session)
            return have_ended and all(map(has_closed, self.children.values())) and not self.model.commands()

        have_ended = await poll(have_runs_ended, SETTLE_SECONDS)
        for run in await self.runs():
            self.witness(run.id).terminated |= run.status == WorkflowExecutionStatus.TERMINATED
        await poll(is_nothing_left, SETTLE_SECONDS if have_ended else 0)
        for session, witness in self.witnesses.items():
            await self.read(session)
            events = self.temporal.get_workflow_handle(f"desk-{session}").fetch_history_events()
            signals = [event.workflow_execution_signaled_event_attributes async for event in events]
            witness.replies = [json.loads(payload.data) for one in signals for payload in one.input.payloads]
        family = self.witnesses | self.children
        deleted = [one.run for witness in family.values() for one in witness.deletions]
        runs = list({run.run_id: run for run in [*await self.runs(), *deleted]}.values())
        for run in [run for run in runs if run.parent_id]:
            # The runs of one start are a chain, and all but its last have rolled over. A reset begins a further chain.
            family[run.id].starts += run.status != WorkflowExecutionStatus.CONTINUED_AS_NEW
            family[run.id].starts -= run.run_id in family[run.id].copies
        return family, runs

    async def read(self, session):
        witness = self.witness(session)
        witness.log = await self.log(session)
        for deletion in witness.deletions:
            deletion.compare_with(witness.log)
        witness.ends_in_gap = (await _through_restores(self.client._connection.logs.view, session)).gap
        witness.status = await patiently(self.client.status, session) if witness.log else None
