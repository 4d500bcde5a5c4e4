"""Runs the campaign's workers and root sessions. Each root has a task that sends to it and a task that follows it."""

import asyncio
import json
import random
from contextlib import suppress

from lab import patiently, poll, wait_for
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy

import dawam
from dawam.client import sending
from dawam.session.errors import BlobError
from dawam.workflows.payloads import WORKFLOW

from .model import BILLED, ROOT_CALLS, USAGE
from .records import SessionRecord
from .responder import Responder
from .tree_checks import has_closed

PROVIDERS = ["chat", "openai", "anthropic"]
SETTLE_SECONDS = 180
MOST_BUDGETS = 100
PRICES = {
    f"{PROVIDERS[number % 3]}:{BILLED}b{number}": {"input": 1000, "output": 1000} for number in range(MOST_BUDGETS)
}
"""A token costs a tenth of a cent."""


async def _through_restores(function, *arguments, **options):
    """Try once more if a blob is missing, as it may be during a restore. A blob that stays missing is real damage."""
    with suppress(BlobError):
        return await patiently(function, *arguments, **options)
    return await patiently(function, *arguments, **options)


class Campaign:
    def __init__(self, lab, options, provider, client):
        self.lab, self.options, self.provider, self.client = lab, options, provider, client
        self.model, self.temporal = provider.script, client._connection.temporal
        self.all_workers = []
        self.workers = [self.start_worker() for _ in range(2)]
        self.roots, self.children = {}, {}
        """A `SessionRecord` for each session."""
        self.targets = []
        """The roots that a fault may be aimed at now."""
        self.hooks = None
        self.senders, self.followers, self.settling, self.problems = {}, {}, {}, []
        self.responder = Responder(client._connection, self.roots, options.seed)

    def start_worker(self):
        tools = [*(f"--tools=marking:{name}" for name in ("mark", "pay", "hook")), "--expose", ",".join(ROOT_CALLS)]
        self.all_workers.append(self.lab.dawam("worker", *tools, "--context-window", 6000, "--retry-for", 5))
        return self.all_workers[-1]

    def record_of(self, session):
        return self.roots.get(session) or self.children.setdefault(session, SessionRecord())

    def turns(self):
        return sum(item.kind == "response" for record in self.roots.values() for item in record.followed)

    # Beginning

    async def begin(self):
        self.hooks = asyncio.create_task(self.responder.answer_hooks(self.lab.workspace / "hooks"))
        for number in range(self.options.sessions):
            model = f"{PROVIDERS[number % 3]}:{f'picky-{number}' if number % 2 else 'scripted'}"
            await self.add_root(f"s{number}", dawam.Settings(model=model))

    async def add_root_with_budget(self, requests):
        """Start a tree that works until its budget is spent. Budgets alternate between tokens and dollars."""
        budgeted = [root for root, record in self.roots.items() if record.budget]
        number, tokens = len(budgeted), requests * sum(USAGE)
        if number == MOST_BUDGETS or sum(root not in self.settling for root in budgeted) >= 3:
            return False
        limit = {"max_cost": tokens / 1000} if number % 2 else {"max_tokens": tokens}
        await self.add_root(f"b{number}", dawam.Settings(model=list(PRICES)[number], **limit), budget=requests)
        return True

    async def add_root(self, session, settings=None, inherited=0, budget=None):
        # No worker serves this workflow. Its history holds the replies that it was sent.
        reply_target = {"id": f"reply-target-{session}", "task_queue": "unserved"}
        await patiently(
            self.temporal.start_workflow,
            "ReplyTarget",
            **reply_target,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        self.roots[session] = SessionRecord(budget=budget, inherited=inherited)
        await self.say(session, None, settings)
        self.senders[session] = asyncio.create_task(self.keep_sending(session))
        self.followers[session] = asyncio.create_task(self.follow(session))
        self.targets.append(session)

    # Sending and following

    async def say(self, session, delivery, settings=None):
        sent = self.roots[session].sent
        input_id, wants_reply = f"{session}-input-{len(sent)}", len(sent) % 3 == 0
        await self.send(session, input_id, f"Task {input_id}.", wants_reply, delivery=delivery, settings=settings)
        sent.append(input_id)
        return input_id

    async def send(self, session, input_id, text, wants_reply, **options):
        async def deliver():
            if wants_reply:
                self.roots[session].wanted_replies[input_id] += 1
                options["reply_to"] = {"workflow_id": f"reply-target-{session}", "signal": "answer"}
            await self.client.send(session, text, input_id=input_id, **options)

        async with self.roots[session].sending:
            await patiently(deliver)

    async def keep_sending(self, session):
        chance = random.Random(f"{self.options.seed}{session}")
        record = self.roots[session]
        while not (self.model.winding_down or record.budget_is_spent):
            if record.budget or chance.random() < 0.7:
                await wait_for(lambda: record.sent[-1] in record.settled or self.model.winding_down, 10)
            await self.say(session, chance.choice([None, None, None, "queue", "interrupt"]))

    async def follow(self, session):
        record = self.roots[session]
        while True:
            with suppress(dawam.DawamError):
                async for item in self.client.follow(session, after=len(record.followed)):
                    record.see(item)
                    if item.seq > record.inherited:
                        self.responder.see(session, item)
            await asyncio.sleep(0.2)

    def follow_again(self, session, after):
        """Restart the follower of a log that has lost its end, since the lost sequence numbers will be used again."""
        self.followers[session].cancel()
        self.roots[session].forget(after)
        self.followers[session] = asyncio.create_task(self.follow(session))

    async def log(self, session):
        with suppress(dawam.UnknownSessionError):
            return await _through_restores(self.client.log, session, abandoned=True)
        return []

    # Ending

    def settle_finished_roots(self):
        """Begin to settle each root whose sender has finished."""
        for session in [one for one in self.targets if self.senders[one].done()]:
            self.targets.remove(session)
            self.senders[session].result()
            self.settling[session] = asyncio.create_task(self.settle(session))

    async def end(self):
        await asyncio.gather(*self.senders.values())
        self.settle_finished_roots()
        await asyncio.gather(*self.settling.values())
        self.hooks.cancel()

    async def settle(self, session):
        """Wait for the root's answers, then stop it. A new input would wake a stuck session, so the last one waits."""
        record = self.roots[session]
        latest = await patiently(sending.latest_run, self.client._connection, session)
        if not latest or record.losses or latest.status == WorkflowExecutionStatus.TERMINATED:
            await self.say(session, "queue")
        due = set(record.sent) - record.lost_ids
        record.settled_unaided = await wait_for(lambda: due <= record.settled, SETTLE_SECONDS)
        last = await self.say(session, "queue")
        await wait_for(lambda: last in record.settled, SETTLE_SECONDS)
        await self.responder.finish(session)
        with suppress(TimeoutError):
            await asyncio.wait_for(_through_restores(self.client.stop, session, when_idle=True), SETTLE_SECONDS)
        log = await self.log(session)
        await wait_for(lambda: len(record.followed) >= len(log), 30)
        if not self.followers[session].cancel():
            self.problems.append(f"{session}: its follower failed with {self.followers[session].exception()!r}")

    async def runs(self, condition="WorkflowId != ''"):
        query = f"WorkflowType = '{WORKFLOW}' AND {condition}"
        return [run async for run in self.temporal.list_workflows(query)]

    async def final_records(self):
        """Wait until the workers have ended all that was left running. Returns each session's record, and all runs."""

        async def have_runs_ended():
            return not await self.runs("ExecutionStatus = 'Running'")

        async def is_nothing_left():
            have_ended = await have_runs_ended()
            for session in [one for one, child in self.children.items() if not (child.log and has_closed(child))]:
                await self.read(session)
            return have_ended and all(map(has_closed, self.children.values())) and not self.model.commands()

        have_ended = await poll(have_runs_ended, SETTLE_SECONDS)
        for run in await self.runs():
            self.record_of(run.id).terminated |= run.status == WorkflowExecutionStatus.TERMINATED
        await poll(is_nothing_left, SETTLE_SECONDS if have_ended else 0)
        for session, record in self.roots.items():
            await self.read(session)
            events = self.temporal.get_workflow_handle(f"reply-target-{session}").fetch_history_events()
            signals = [event.workflow_execution_signaled_event_attributes async for event in events]
            record.replies = [json.loads(payload.data) for one in signals for payload in one.input.payloads]
        records = self.roots | self.children
        deleted = [one.run for record in records.values() for one in record.deletions]
        runs = list({run.run_id: run for run in [*await self.runs(), *deleted]}.values())
        for run in [run for run in runs if run.parent_id]:
            # The runs of one start are a chain, and all but its last have rolled over. A reset begins a further chain.
            records[run.id].starts += run.status != WorkflowExecutionStatus.CONTINUED_AS_NEW
            records[run.id].starts -= run.run_id in records[run.id].reset_runs
        return records, runs

    async def read(self, session):
        record = self.record_of(session)
        record.log = await self.log(session)
        for deletion in record.deletions:
            deletion.compare_with(record.log)
        record.ends_in_gap = (await _through_restores(self.client._connection.logs.view, session)).gap
        record.status = await patiently(self.client.status, session) if record.log else None
