"""The Session workflow: a shell that connects the step loop to Temporal's messages, markers, timers and activities.

A session lives through many runs of this workflow. Each run does four things:

1. It loads its run start, either from the run before it or from the store.
2. It takes steps, and starts the commands that they call for, until the session closes, is forked or moves to another
   queue, or the history grows too long.
3. It seals its items into the store, since Temporal deletes closed runs after their retention.
4. It continues as new, unless the session has closed and nothing more has arrived.

Replay reruns the coordinator and the translators, but uses the recorded step in place of their output. So nothing here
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

    from dawam.session.commands import MonitorChild, Operate, Spawn
    from dawam.session.coordinator import Opening
    from dawam.session.errors import VersionError
    from dawam.session.inputs import inbox
    from dawam.session.inputs.pending import Prefetched
    from dawam.session.inputs.state import PENDING, Answer
    from dawam.session.log.items import Forked
    from dawam.session.state import State
    from dawam.session.status import Ending, Status
    from dawam.session.step_loop import WORKFLOW_VERSION, Step, StepLoop, check_workflow_version
    from dawam.session.subagents.protocol import ChildArguments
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
        Limits,
        Position,
        Registration,
        Resumption,
        RunStart,
        signal_text,
    )
    from .resets import until_reset, was_reset
    from .runner import Runner
    from .scheduling import cause_of, run_activity, run_local, task_timeout
    from .updates import Updates

# Temporal terminates a run at 51,200 events or 50 MB, and refuses signals after 10,000. Past _ROLLOVER_BYTES, a run
# rolls over as soon as no request is in flight. Past either of the next two, it rolls over at once.
_ROLLOVER_BYTES = 4 * 2**20
_MOST_EVENTS = 8000
_MOST_BYTES = 24 * 2**20
_EVENTS_PER_ATTACH = 4


@workflow.defn(name=WORKFLOW)
class Session:
    def __init__(self) -> None:
        self.step_loop = StepLoop(Registry())
        """`SessionInterceptor` replaces the empty registry with the worker's."""
        self._pending_inputs = self.step_loop.pending_inputs
        self._tree = Tree(self.step_loop)
        self._updates = Updates(self.step_loop)
        self._loaded = False
        self._segment: str | None = None
        self._digest = self._queue = ""
        self._steps = 0
        self._unsent: tuple[str, ...] = ()
        self._hosts: Hosts | None = None
        self._forked = self._head_is_old = False
        self._next_attributes: TypedSearchAttributes | None = None
        self._timer: tuple[float, asyncio.Task[None]] | None = None

    @property
    def _state(self) -> State:
        return self.step_loop.state

    # The handler is dynamic, since a named one fails every workflow task after a signal with the wrong arguments.
    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        if name == SIGNAL:
            self._pending_inputs.add(signal_text([argument.payload for argument in arguments]))
        elif name == BULLETIN:
            self.step_loop.bulletins.append(signal_text([argument.payload for argument in arguments]))
        elif name == LOOK:
            with suppress(ValueError, RecursionError):
                self._tree.report_dead(str(json.loads(signal_text([argument.payload for argument in arguments]))))

    @workflow.update(dynamic=True, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def update(self, name: str, arguments: Sequence[RawValue]) -> Any:
        return await self._updates.handle(name, arguments)

    @update.validator
    def validate_update(self, name: str, arguments: Sequence[RawValue]) -> None:
        self._updates.validate(name, arguments)

    @workflow.query
    def answer(self, input_id: str) -> Answer:
        return self._pending_inputs.answer(self._state, input_id) if self._loaded else PENDING

    @workflow.query
    def status(self) -> Status:
        queues = self._hosts.awaited if self._hosts else []
        awaited = f"an operations worker on the queue {queues[0]}" if queues else None
        if self._state.hooks.names and self.step_loop.tools.hooks is None and not self._state.idle:
            awaited = "a worker that has the session's hooks"
        status = Status.of(self._state, awaited)
        unread = self._pending_inputs.unread or not self._loaded
        return status.model_copy(update={"state": "running"}) if unread and self._state.idle else status

    @workflow.run
    async def run(
        self, settings: Any = None, run_start: Any = None, child_arguments: Any = None, workflow_version: Any = None
    ) -> Ending:
        # A worker that is too old for these arguments must fail only its task, so that a newer one takes the run.
        check_workflow_version(workflow_version)
        life = asyncio.create_task(self._live(settings, run_start, child_arguments))
        try:
            await _unless_reset(life, child_arguments)
        except asyncio.CancelledError:
            # Cancelling the workflow is a stop, so that the log is sealed and can be resumed.
            stop = inbox.ControlInput(id=f"cancel-{workflow.info().run_id}", payload=inbox.Stop())
            self._pending_inputs.add(stop.to_json().decode(), "workflow")
            await _unless_reset(life, child_arguments)
            self._hand_over()
            raise
        self._hand_over()
        last = self._state.inputs.last_answer or Answer(state="unknown")
        assert self._state.closed
        return Ending(state=last.state, answer=last.text, reason=self._state.closed)

    async def _live(self, settings: Any, run_start: Any, child_arguments: Any) -> None:
        try:
            limits = await self._begin(settings, run_start, child_arguments)
            if self._belongs_here():
                await self._work(limits)
            self._segment = await run_activity(Activity.SEAL, self._run_start(), str | None, "seal the log")
            self._next_attributes = await visibility.for_next_run(is_closed=bool(self._state.closed))
        except (ActivityError, VersionError) as error:
            # The run's history keeps its items and signals, and the next run takes them up.
            message = cause_of(error) if isinstance(error, ActivityError) else str(error)
            raise ApplicationError(message, type="DawamError", non_retryable=True) from None

    async def _begin(self, settings: Any, carried: Any, child_arguments: Any) -> Limits:
        registration: Registration
        if carried is not None and workflow.info().continued_run_id:
            run_start = RunStart.model_validate(carried)
            self._load(run_start)
            registration = await run_local(Activity.REGISTER, run_start, Registration, "register this run")
        else:
            after = workflow.info().continued_run_id
            opening = Opening(
                settings=inbox.read_settings(settings),
                child_arguments=_own_child_arguments(child_arguments),
                after=after,
            )
            resumption: Resumption = await run_activity(Activity.OPEN, opening, Resumption, "open the session")
            self._load(resumption.run_start)
            registration = resumption
            memo = display.memo(self.status())
            if resumption.store:
                memo[STORE_MEMO] = resumption.store
            if memo:
                workflow.upsert_memo(memo)
        self._queue = registration.task_queue
        self.step_loop.workflow_version = registration.limits.workflow_version
        return registration.limits

    def _load(self, run_start: RunStart) -> None:
        self.step_loop.session = workflow.info().workflow_id
        self.step_loop.state = run_start.state.draft()
        self.step_loop.opening = run_start.opening
        self._segment, self._unsent = run_start.segment, run_start.unsent or ()
        self._digest = workflow.info().run_id
        self._pending_inputs.put_first(run_start.pending)
        self._loaded = True
        self._updates.begin()

    def _belongs_here(self) -> bool:
        """Whether this run is on the session's own queue, or has been told to move the session to the run's queue.

        Signal-with-start resumes a closed session on the sender's queue, whose workers may have other keys. Such a run
        does no work, and continues as new on the right queue.
        """
        controls = (
            one.parsed.payload for one in self._pending_inputs.unread if isinstance(one.parsed, inbox.ControlInput)
        )
        return self._state.task_queue in (None, self._queue) or inbox.Move(task_queue=self._queue) in controls

    async def _work(self, limits: Limits) -> None:
        step_loop, tree = self.step_loop, self._tree
        self._hosts = Hosts(limits.host_timeout)
        runner = Runner(step_loop, self._hosts, tree, self._unsent)
        has_worked = False
        while True:
            step = await self._step()
            state = self._state
            runner.cancel(step_loop.drop_unwanted())
            # A run does some work before it rolls over, or a flood of signals would keep every run from any.
            is_over = self._must_end() or (has_worked and _should_roll_over(limits, step_loop, self._head_is_old))
            if not is_over:
                has_worked = True
                position = Position(segment=self._segment, seq=state.seq, digest=self._digest)
                runner.start(step_loop.start_wanted(), position)
                self._set_timer()
                workflow.set_current_details(display.details(self.status()))
            await tree.send(step.outgoing or ())
            await tree.start_deliveries(step.events or ())
            if is_over and not step_loop.undelivered:
                break
            await workflow.wait_condition(lambda: step_loop.has_work or self._timer_fired())
        runner.cancel(step_loop.under_way)
        self._unsent = runner.unsent
        if self._state.closed:
            await tree.outlast_children()
        workflow.set_current_details(display.details(self.status()))

    def _must_end(self) -> bool:
        if self._state.closed or self._forked:
            return True
        # Temporal may never schedule a child whose parent's run ends before it has recorded the start.
        is_spawning = any(isinstance(command, Spawn) for command in self.step_loop.under_way.values())
        return self._state.task_queue != self._queue and not is_spawning

    async def _step(self) -> Step:
        inputs, prefetch = self.step_loop.next_inputs(self._segment, self._updates.awaited)
        prefetched = Prefetched()
        if prefetch:
            prefetched = await run_local(Activity.PREFETCH, prefetch, Prefetched, "look up inputs")
        # Draw one random value for each step, however many ids it needs, so that a replay with other tools draws the
        # same.
        base, count = workflow.uuid4(), itertools.count()
        with workflow.unsafe.imports_passed_through():
            step, is_recorded = self.step_loop.decide(
                inputs, prefetched, workflow.time(), self._queue, lambda: uuid.uuid5(base, str(next(count))).hex
            )
        self._steps += 1
        # Version 1 recorded no empty step. Only a patch marker can tell its history from an empty step that is taken
        # now.
        if is_recorded or workflow.patched(f"record step {self._steps}"):
            step = await self._record(step)
        else:
            step = Step(items=())
        with workflow.unsafe.imports_passed_through():
            self.step_loop.commit(step)
        if isinstance(step, Batch) and step.publish:
            visibility.publish(self._state, with_attributes=bool(step.attributes))
        self._updates.settle(prefetched.answers or {})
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
        """Set a timer for the next step.

        One that is too early is kept, as a new one for each turn costs more history.
        """
        due = self.step_loop.due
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

    def _run_start(self) -> RunStart:
        pending = tuple(pending.text for pending in self._pending_inputs.unread)
        return RunStart(
            state=self._state.trimmed(),
            segment=self._segment,
            pending=pending,
            opening=self.step_loop.opening,
            unsent=self._unsent or None,
        )

    def _hand_over(self) -> None:
        """Continue as new, unless the session is closed and nothing arrived while it was being sealed."""
        with workflow.unsafe.imports_passed_through():
            goes_on = not self._state.closed or self.step_loop.has_unread_inputs
        if goes_on:
            queue = self._state.task_queue or self._queue
            workflow.continue_as_new(
                args=[None, self._run_start(), None, WORKFLOW_VERSION],
                task_queue=queue,
                task_timeout=task_timeout(queue),
                memo={key: RawValue(value) for key, value in workflow.info().raw_memo.items()},
                search_attributes=self._next_attributes,
            )


async def _unless_reset(life: asyncio.Task[None], child_arguments: Any) -> None:
    """Wait for the run's work to end. After a reset, continue as new at once, with only a child's arguments."""
    reset = asyncio.create_task(until_reset())
    waiting = asyncio.shield(life)
    reset.add_done_callback(lambda _: waiting.cancel())
    try:
        await waiting
    except (asyncio.CancelledError, ApplicationError):
        if not was_reset():
            raise
    if was_reset():
        workflow.continue_as_new(args=[None, None, child_arguments, WORKFLOW_VERSION])


def _own_child_arguments(given: Any) -> ChildArguments | None:
    """Only the workflow that Temporal names as the parent can make a session its child."""
    parent = workflow.info().parent
    if given is None or parent is None:
        return None
    with suppress(ValidationError):
        if (child_arguments := ChildArguments.model_validate(given)).parent.session == parent.workflow_id:
            return child_arguments
    return None


def _should_roll_over(limits: Limits, step_loop: StepLoop, head_is_old: bool) -> bool:
    info = workflow.info()
    events, size = info.get_current_history_length(), info.get_current_history_size()
    # The next run can attach to operations and children, but would have to send a request again.
    if not all(isinstance(command, Operate | MonitorChild) for command in step_loop.under_way.values()):
        return events > _MOST_EVENTS or size > _MOST_BYTES
    # The next run attaches to each of these again, so their events do not count: a rollover would not get rid of them.
    events -= _EVENTS_PER_ATTACH * len(step_loop.under_way)
    is_long = events > limits.rollover_events or size > _ROLLOVER_BYTES or info.is_continue_as_new_suggested()
    return is_long or head_is_old
