"""The Session workflow. It feeds the coordinator, records what that decides, and only then acts on it.

Replay reruns the coordinator and the translators, but keeps the recorded items in place of their output. So nothing
here may depend on that output before it has come back from `Record`.
"""

import asyncio
import hashlib
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from ..session import inbox
    from ..session.calls import Tools
    from ..session.coordinator import Coordinator, deadline, is_new
    from ..session.errors import VersionError
    from ..session.events import commands
    from ..session.items import Forked, Item
    from ..session.state import PENDING, Answer, State
    from ..session.status import Ending, Status
    from ..translators.registry import Registry
    from . import display
    from .hosts import Hosts
    from .mailbox import Mailbox, read_settings, signal_text
    from .payloads import (
        SIGNAL,
        WORKFLOW,
        Activity,
        Batch,
        Checkpoint,
        Limits,
        Opening,
        Position,
        Registration,
        Resumption,
    )
    from .runner import Runner
    from .scheduling import TASK_TIMEOUT, cause_of, run_activity, run_local

# Temporal terminates a run at 51,200 events or 50 MB, and refuses signals after 10,000. At the first limit a run
# waits for its request in flight; at these it does not.
_ROLLOVER_BYTES = 4 * 2**20
_MOST_EVENTS = 8000
_MOST_BYTES = 24 * 2**20
_EVENTS_A_WATCH = 4


@workflow.defn(name=WORKFLOW)
class Session:
    def __init__(self) -> None:
        self.tools: Tools = Registry()
        """The worker puts its own here."""
        self._mailbox = Mailbox()
        self._state = State()
        self._loaded = False
        self._segment: str | None = None
        self._head = self._queue = ""
        self._opening: Opening | None = None
        self._hosts: Hosts | None = None
        self._forked = False
        self._timer: tuple[float, asyncio.Task[None]] | None = None

    # A handler with a name would fail every workflow task after a signal with the wrong number of arguments.
    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        if name == SIGNAL:
            self._mailbox.add(signal_text([argument.payload for argument in arguments]))

    @workflow.query
    def answer(self, input_id: str) -> Answer:
        unread = not self._loaded or any(mail.id == input_id for mail in self._mailbox.mail)
        return PENDING if unread and not self._state.has_seen(input_id) else self._state.answer(input_id)

    @workflow.query
    def status(self) -> Status:
        queues = self._hosts.awaited if self._hosts else []
        status = Status.of(self._state, f"an operations worker on the queue {queues[0]}" if queues else None)
        unread = self._mailbox or not self._loaded
        return status.model_copy(update={"state": "running"}) if unread and self._state.idle else status

    @workflow.run
    async def run(self, settings: Any = None, checkpoint: Any = None) -> Ending:
        life = asyncio.create_task(self._live(settings, checkpoint))
        try:
            await asyncio.shield(life)
        except asyncio.CancelledError:
            # Cancelling the workflow is a stop, so that the log is sealed and can be resumed.
            stop = inbox.ControlInput(id=f"cancel-{workflow.info().run_id}", payload=inbox.Stop())
            self._mailbox.add(stop.to_json().decode())
            await life
            self._hand_over()
            raise
        self._hand_over()
        last = self._state.last_answer or Answer(state="unknown")
        assert self._state.closed
        return Ending(state=last.state, answer=last.text, reason=self._state.closed)

    async def _live(self, settings: Any, checkpoint: Any) -> None:
        try:
            limits = await self._begin(settings, checkpoint)
            if self._belongs_here():
                await self._work(limits)
            self._segment = await run_activity(Activity.SEAL, self._checkpoint(), str | None, "seal the log")
        except (ActivityError, VersionError) as error:
            # The run's history keeps its items and signals, and the next run takes them up.
            message = cause_of(error) if isinstance(error, ActivityError) else str(error)
            raise ApplicationError(message, type="DawamError", non_retryable=True) from None

    async def _begin(self, settings: Any, carried: Any) -> Limits:
        registration: Registration
        if carried is not None and workflow.info().continued_run_id:
            checkpoint = Checkpoint.model_validate(carried)
            self._load(checkpoint)
            registration = await run_local(Activity.REGISTER, checkpoint, Registration, "register this run")
        else:
            opening = Opening(settings=read_settings(settings))
            resumption: Resumption = await run_activity(Activity.OPEN, opening, Resumption, "open the session")
            self._load(resumption.checkpoint)
            registration = resumption
            if memo := display.memo(self.status()):
                workflow.upsert_memo(memo)
        self._queue = registration.task_queue
        return registration.limits

    def _load(self, checkpoint: Checkpoint) -> None:
        self._state, self._segment, self._opening = checkpoint.state.draft(), checkpoint.segment, checkpoint.opening
        self._head = workflow.info().run_id
        self._mailbox.put_first(checkpoint.mail)
        self._loaded = True

    def _belongs_here(self) -> bool:
        """Signal-with-start resumes a closed session on the sender's queue, whose workers may have other keys."""
        moves = (mail.payload for mail in self._mailbox.mail if isinstance(mail, inbox.ControlInput))
        return self._state.task_queue in (None, self._queue) or inbox.Move(task_queue=self._queue) in moves

    async def _work(self, limits: Limits) -> None:
        self._hosts = Hosts(limits.host_timeout)
        runner = Runner(self._hosts, first_seq=self._state.seq + 1)
        has_worked = False
        while True:
            await self._step(runner)
            state, wanted = self._state, commands(self._state)
            runner.cancel_unwanted(wanted)
            if state.closed or self._forked or state.task_queue != self._queue:
                break
            # A run does some work before it rolls over, or a flood of signals would keep every run from any.
            if has_worked and _is_long(limits, runner):
                break
            has_worked = True
            runner.start_wanted(wanted, state, Position(segment=self._segment, seq=state.seq, head=self._head))
            self._set_timer()
            workflow.set_current_details(display.details(self.status()))
            await workflow.wait_condition(
                lambda: bool(runner.events or (self._mailbox and self._state.takes_mail) or self._timer_fired())
            )
        runner.cancel_unwanted({})
        workflow.set_current_details(display.details(self.status()))

    async def _step(self, runner: Runner) -> None:
        state = self._state
        mail, seen = await self._mailbox.peek(state, self._segment) if state.takes_mail else ([], ())
        # One draw a step, however many operations there are: a replay under other translators draws the same.
        base, count = workflow.uuid4(), itertools.count()
        coordinator = Coordinator(state, workflow.time(), self.tools, lambda: uuid.uuid5(base, str(next(count))).hex)
        brings_news = any(is_new(state, one, seen) and not isinstance(one, inbox.Malformed) for one in mail)
        if brings_news if state.closed else self._opening:
            opening, self._opening = self._opening or Opening(settings={}), None
            coordinator.open(self._queue, opening.settings, gap=opening.gap)
        with workflow.unsafe.imports_passed_through():
            taken = coordinator.step(runner.take_events(), mail, seen)
        if coordinator.items:
            await self._record(coordinator.items)
        self._mailbox.remove(taken)

    async def _record(self, items: list[Item]) -> None:
        head = hashlib.sha256(b"".join([self._head.encode(), *(item.to_json() for item in items)])).hexdigest()[:16]
        batch = Batch.model_construct(items=tuple(items), parent=self._head, head=head)
        batch = await run_local(Activity.RECORD, batch, Batch, display.batch_label(items))
        self._head = batch.head
        for item in batch.items:
            self._state.apply(item)
            self._forked = self._forked or isinstance(item, Forked)

    def _set_timer(self) -> None:
        """A timer that is too early is left to fire, which costs less history than a new one for every turn."""
        due = deadline(self._state)
        if self._timer and (self._timer_fired() or not self._state.busy or (due and due < self._timer[0])):
            self._timer[1].cancel()
            self._timer = None
        if due and not self._timer:
            wait = max(due - workflow.time(), 0.001)
            summary = "wait for quick calls" if wait <= 1.001 else "heartbeat or time budget"
            self._timer = due, asyncio.create_task(workflow.sleep(wait, summary=summary))

    def _timer_fired(self) -> bool:
        return self._timer is not None and self._timer[1].done()

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            state=self._state.trimmed(), segment=self._segment, mail=self._mailbox.texts, opening=self._opening
        )

    def _hand_over(self) -> None:
        """Continue as new, unless the session is closed and nothing arrived while it was being sealed."""
        if not self._state.closed or any(is_new(self._state, mail, ()) for mail in self._mailbox.mail):
            workflow.continue_as_new(
                args=[None, self._checkpoint()], task_queue=self._state.task_queue, task_timeout=TASK_TIMEOUT
            )


def _is_long(limits: Limits, runner: Runner) -> bool:
    info = workflow.info()
    events, size = info.get_current_history_length(), info.get_current_history_size()
    if not runner.only_watching:
        return events > _MOST_EVENTS or size > _MOST_BYTES
    # The next run starts every watch anew, so a run that they alone fill would gain nothing by ending.
    events -= _EVENTS_A_WATCH * runner.under_way
    return events > limits.rollover_events or size > _ROLLOVER_BYTES or info.is_continue_as_new_suggested()
