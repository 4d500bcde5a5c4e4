"""The Session workflow: a shell that gives the stepper Temporal's messages, markers, timers and activities.

Replay reruns the coordinator and the translators, but keeps the recorded step in place of their output. So nothing here
may depend on that output before it has come back from `Record`. `session/step_loop.py` has the theory.
"""

import asyncio
import hashlib
import itertools
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, TypedSearchAttributes
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from pydantic import ValidationError

    from dawam.session.calls.state import PENDING, Answer
    from dawam.session.commands import Attend, Operate, Spawn
    from dawam.session.coordinator import Opening
    from dawam.session.errors import VersionError
    from dawam.session.inputs import inbox
    from dawam.session.inputs.pending import Screened
    from dawam.session.log.items import Forked
    from dawam.session.state import State
    from dawam.session.status import Ending, Status
    from dawam.session.step_loop import Step, Stepper
    from dawam.session.subagents.protocol import Brief
    from dawam.translators.registry import Registry

    from . import display, visibility
    from .children import Tree
    from .hosts import Hosts
    from .payloads import (
        BULLETIN,
        LOOK,
        SIGNAL,
        STORE_MEMO,
        WORKFLOW,
        Activity,
        Batch,
        Checkpoint,
        Limits,
        Position,
        Registration,
        Resumption,
        signal_text,
    )
    from .resets import until_reset, was_reset
    from .runner import Runner
    from .scheduling import cause_of, run_activity, run_local, task_timeout
    from .updates import Updates

# Temporal terminates a run at 51,200 events or 50 MB, and refuses signals after 10,000. At the first limit a run
# waits for its request in flight; at these it does not.
_ROLLOVER_BYTES = 4 * 2**20
_MOST_EVENTS = 8000
_MOST_BYTES = 24 * 2**20
_EVENTS_A_WATCH = 4


@workflow.defn(name=WORKFLOW)
class Session:
    def __init__(self) -> None:
        self.stepper = Stepper(Registry())
        """The worker gives it its own registry."""
        self._mailbox = self.stepper.mailbox
        self._tree = Tree(self.stepper)
        self._updates = Updates(self.stepper)
        self._loaded = False
        self._segment: str | None = None
        self._digest = self._queue = ""
        self._steps = 0
        self._hosts: Hosts | None = None
        self._forked = self._head_is_old = False
        self._next_attributes: TypedSearchAttributes | None = None
        self._timer: tuple[float, asyncio.Task[None]] | None = None

    @property
    def _state(self) -> State:
        return self.stepper.state

    # A handler with a name would fail every workflow task after a signal with the wrong number of arguments.
    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        if name == SIGNAL:
            self._mailbox.add(signal_text([argument.payload for argument in arguments]))
        elif name == BULLETIN:
            self.stepper.bulletins.append(signal_text([argument.payload for argument in arguments]))
        elif name == LOOK:
            with suppress(ValueError, RecursionError):
                self._tree.look_for(str(json.loads(signal_text([argument.payload for argument in arguments]))))

    @workflow.update(dynamic=True, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def update(self, name: str, arguments: Sequence[RawValue]) -> Any:
        return await self._updates.handle(name, arguments)

    @update.validator
    def validate_update(self, name: str, arguments: Sequence[RawValue]) -> None:
        self._updates.validate(name, arguments)

    @workflow.query
    def answer(self, input_id: str) -> Answer:
        return self._mailbox.answer(self._state, input_id) if self._loaded else PENDING

    @workflow.query
    def status(self) -> Status:
        queues = self._hosts.awaited if self._hosts else []
        status = Status.of(self._state, f"an operations worker on the queue {queues[0]}" if queues else None)
        unread = self._mailbox.letters or not self._loaded
        return status.model_copy(update={"state": "running"}) if unread and self._state.idle else status

    @workflow.run
    async def run(self, settings: Any = None, checkpoint: Any = None, brief: Any = None) -> Ending:
        life = asyncio.create_task(self._live(settings, checkpoint, brief))
        try:
            await _unless_reset(life, brief)
        except asyncio.CancelledError:
            # Cancelling the workflow is a stop, so that the log is sealed and can be resumed.
            stop = inbox.ControlInput(id=f"cancel-{workflow.info().run_id}", payload=inbox.Stop())
            self._mailbox.add(stop.to_json().decode(), "workflow")
            await _unless_reset(life, brief)
            self._hand_over()
            raise
        self._hand_over()
        last = self._state.last_answer or Answer(state="unknown")
        assert self._state.closed
        return Ending(state=last.state, answer=last.text, reason=self._state.closed)

    async def _live(self, settings: Any, checkpoint: Any, brief: Any) -> None:
        try:
            limits = await self._begin(settings, checkpoint, brief)
            if self._belongs_here():
                await self._work(limits)
            self._segment = await run_activity(Activity.SEAL, self._checkpoint(), str | None, "seal the log")
            self._next_attributes = await visibility.for_next_run(is_closed=bool(self._state.closed))
        except (ActivityError, VersionError) as error:
            # The run's history keeps its items and signals, and the next run takes them up.
            message = cause_of(error) if isinstance(error, ActivityError) else str(error)
            raise ApplicationError(message, type="DawamError", non_retryable=True) from None

    async def _begin(self, settings: Any, carried: Any, brief: Any) -> Limits:
        registration: Registration
        if carried is not None and workflow.info().continued_run_id:
            checkpoint = Checkpoint.model_validate(carried)
            self._load(checkpoint)
            registration = await run_local(Activity.REGISTER, checkpoint, Registration, "register this run")
        else:
            after = workflow.info().continued_run_id
            opening = Opening(settings=inbox.read_settings(settings), brief=_own_brief(brief), after=after)
            resumption: Resumption = await run_activity(Activity.OPEN, opening, Resumption, "open the session")
            self._load(resumption.checkpoint)
            registration = resumption
            if memo := display.memo(self.status()) | ({STORE_MEMO: resumption.store} if resumption.store else {}):
                workflow.upsert_memo(memo)
        self._queue, self.stepper.rules = registration.task_queue, registration.limits.rules
        return registration.limits

    def _load(self, checkpoint: Checkpoint) -> None:
        self.stepper.state, self.stepper.opening = checkpoint.state.draft(), checkpoint.opening
        self._segment, self._digest = checkpoint.segment, workflow.info().run_id
        self._mailbox.put_first(checkpoint.mail)
        self.stepper.session, self._loaded = workflow.info().workflow_id, True
        self._updates.begin()

    def _belongs_here(self) -> bool:
        """Signal-with-start resumes a closed session on the sender's queue, whose workers may have other keys."""
        controls = (one.mail.payload for one in self._mailbox.letters if isinstance(one.mail, inbox.ControlInput))
        return self._state.task_queue in (None, self._queue) or inbox.Move(task_queue=self._queue) in controls

    async def _work(self, limits: Limits) -> None:
        stepper, self._hosts = self.stepper, Hosts(limits.host_timeout)
        tree = self._tree
        runner = Runner(stepper, self._hosts, tree)
        has_worked = False
        while True:
            step = await self._step()
            state = self._state
            runner.cancel(stepper.drop_unwanted())
            # A run does some work before it rolls over, or a flood of signals would keep every run from any.
            is_over = self._must_end() or (has_worked and _should_roll_over(limits, stepper, self._head_is_old))
            if not is_over:
                has_worked = True
                position = Position(segment=self._segment, seq=state.seq, digest=self._digest)
                runner.start(stepper.start_wanted(), position)
                self._set_timer()
                workflow.set_current_details(display.details(self.status()))
            await tree.send(step.posts or ())
            if is_over and not stepper.undelivered:
                break
            await workflow.wait_condition(lambda: stepper.has_work or self._timer_fired())
        runner.cancel(stepper.under_way)
        if self._state.closed:
            await tree.outlast_children()
        workflow.set_current_details(display.details(self.status()))

    def _must_end(self) -> bool:
        # Temporal may never schedule a child whose parent's run ends before it has recorded the start.
        is_spawning = any(isinstance(command, Spawn) for command in self.stepper.under_way.values())
        return bool(self._state.closed or self._forked or (self._state.task_queue != self._queue and not is_spawning))

    async def _step(self) -> Step:
        (letters, screening), screened = self.stepper.next_mail(self._segment, self._updates.awaited), Screened()
        if screening:
            screened = await run_local(Activity.SCREEN, screening, Screened, "look up inputs")
        # One draw a step, however many operations there are: a replay under other translators draws the same.
        base, count = workflow.uuid4(), itertools.count()
        with workflow.unsafe.imports_passed_through():
            step, is_recorded = self.stepper.decide(
                letters, screened, workflow.time(), self._queue, lambda: uuid.uuid5(base, str(next(count))).hex
            )
        self._steps += 1
        # Where rules 1 recorded nothing, only a patch marker can tell their history from a step that is taken now.
        if is_recorded or workflow.patched(f"record step {self._steps}"):
            step = await self._record(step)
        else:
            step = Step(items=())
        with workflow.unsafe.imports_passed_through():
            self.stepper.commit(step)
        if isinstance(step, Batch) and step.publish:
            visibility.publish(self._state, with_attributes=bool(step.attributes))
        self._updates.settle(screened.answers or {})
        self._forked = self._forked or any(isinstance(item, Forked) for item in step.items)
        return step

    async def _record(self, step: Step) -> Batch:
        digest = hashlib.sha256(b"".join([self._digest.encode(), *(item.to_json() for item in step.items)]))
        batch = Batch.model_construct(
            **dict(step), parent=self._digest, segment=self._segment, digest=digest.hexdigest()[:12]
        )
        recorded: Batch = await run_local(Activity.RECORD, batch, Batch, display.batch_label(step.items))
        self._digest = recorded.digest
        self._head_is_old = self._head_is_old or bool(recorded.head_is_old)
        return recorded

    def _set_timer(self) -> None:
        """A timer that is too early is left to fire, which costs less history than a new one for every turn."""
        due = self.stepper.due
        is_too_late = self._timer and due and due < self._timer[0]
        if self._timer and (self._timer_fired() or not self._state.busy or is_too_late):
            self._timer[1].cancel()
            self._timer = None
        if due and not self._timer:
            wait = max(due - workflow.time(), 0.001)
            summary = "wait for quick calls" if wait <= 1.001 else "reminder or time budget"
            self._timer = due, asyncio.create_task(workflow.sleep(wait, summary=summary))

    def _timer_fired(self) -> bool:
        return self._timer is not None and self._timer[1].done()

    def _checkpoint(self) -> Checkpoint:
        mail = tuple(letter.text for letter in self._mailbox.letters)
        return Checkpoint(state=self._state.trimmed(), segment=self._segment, mail=mail, opening=self.stepper.opening)

    def _hand_over(self) -> None:
        """Continue as new, unless the session is closed and nothing arrived while it was being sealed."""
        with workflow.unsafe.imports_passed_through():
            goes_on = not self._state.closed or self.stepper.has_unread_mail
        if goes_on:
            queue = self._state.task_queue or self._queue
            workflow.continue_as_new(
                args=[None, self._checkpoint()],
                task_queue=queue,
                task_timeout=task_timeout(queue),
                memo={key: RawValue(value) for key, value in workflow.info().raw_memo.items()},
                search_attributes=self._next_attributes,
            )


async def _unless_reset(life: asyncio.Task[None], brief: Any) -> None:
    """Wait for the run's work to end. After a reset, hand over at once, with nothing but a child's brief."""
    reset = asyncio.create_task(until_reset())
    waiting = asyncio.shield(life)
    reset.add_done_callback(lambda _: waiting.cancel())
    try:
        await waiting
    except (asyncio.CancelledError, ApplicationError):
        if not was_reset():
            raise
    if was_reset():
        workflow.continue_as_new(args=[None, None, brief])


def _own_brief(given: Any) -> Brief | None:
    """Only the workflow that Temporal names as the parent can make a session its child."""
    parent = workflow.info().parent
    if given is None or parent is None:
        return None
    with suppress(ValidationError):
        if (brief := Brief.model_validate(given)).parent.session == parent.workflow_id:
            return brief
    return None


def _should_roll_over(limits: Limits, stepper: Stepper, head_is_old: bool) -> bool:
    info = workflow.info()
    events, size = info.get_current_history_length(), info.get_current_history_size()
    # The next run can attach to operations and children, but would have to send a request again.
    if not all(isinstance(command, Operate | Attend) for command in stepper.under_way.values()):
        return events > _MOST_EVENTS or size > _MOST_BYTES
    # The next run starts every watch anew, so a run that they alone fill would gain nothing by ending.
    events -= _EVENTS_A_WATCH * len(stepper.under_way)
    is_long = events > limits.rollover_events or size > _ROLLOVER_BYTES or info.is_continue_as_new_suggested()
    return is_long or head_is_old
