"""One run's loop, without Temporal. The workflow drives it, and so does the tests' simulation.

Temporal rebuilds a workflow by running its code again, perhaps years later and in another release. That code must then
start the same activities and timers in the same order. If it acted directly on the coordinator's decisions, any change
to the coordinator, a tool or a permission rule could break every open session. So a step has two halves:

    decide    The coordinator says what should happen. Another release may say something else.
    commit    The step comes back from history as it was first recorded, and the run acts only on that.

Between the two, the workflow passes the step through a local activity, which stores it as a marker. In a live run, the
same step comes back. In a replay, the old marker comes back, and what `decide` has just said is thrown away.

A recorded step therefore holds all that the run acts on: the items, how many pending inputs were taken, the signals to
send, and when the next step is due. Every step is recorded, even one with no items. Otherwise the number of markers
would depend on whether today's coordinator has anything to say.

Replay still depends on the code that turns a state into activities, and WORKFLOW_VERSION numbers that code. A run
records the version that it starts with, and a step records it again if it has changed. So replay follows an old version
for just as long as it was in force, and the first live step moves an old run on. See docs/versions.md.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Literal

from pydantic import Field, FiniteFloat, ValidationError, field_validator

from .budget.spending import has_budget
from .budget.spent import Spent
from .calls.permissions import Permissions
from .calls.tools import Tools
from .commands import Command, CommandResult, Event, Operate, Preview, commands
from .compat.workflow_v1 import WorkflowV1
from .coordinator import Coordinator, Opening
from .hooks.protocol import OutgoingEvent
from .inputs import inbox
from .inputs.pending import PendingInput, PendingInputs, Prefetch, Prefetched, is_new, prefetch_for, with_fetched
from .log.items import Item
from .record import Record, check_version
from .signals import OutgoingSignal, TreeSignal
from .state import State
from .subagents.protocol import Bulletin
from .summary import summary_key

WORKFLOW_VERSION = 3


def check_workflow_version(workflow_version: int | None) -> int | None:
    if workflow_version is not None:
        check_version(workflow_version, range(1, WORKFLOW_VERSION + 1), "the workflow")
    return workflow_version


class Step(Record):
    """One round of the coordinator, as it is recorded."""

    items: tuple[Item, ...]
    taken: int | None = None
    """How many pending inputs the step took."""
    cursor: int | None = None
    """Tells a reader of history which signals are still unread: see `PendingInputs.cursor_after`."""
    due: FiniteFloat | None = None
    """When the next step is due even if nothing happens."""
    outgoing: tuple[OutgoingSignal, ...] | None = Field(None, alias="posts")
    events: tuple[OutgoingEvent, ...] | None = None
    workflow_version: int | None = Field(None, alias="rules")
    """The workflow version from this step on, if it has changed."""
    publish: Literal[True] | None = None
    """The session's summary is out of date after this step."""

    spent: Spent | None = None
    """Under a budget, the session's new total. The store keeps a copy, and the marker leaves it out."""
    expire_after: float | None = None
    """The session now expires in this many seconds, or never if it is 0. The marker leaves this out too."""

    _known_version = field_validator("workflow_version")(check_workflow_version)


class StepLoop:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.session = ""
        self.state = State()
        self.opening: Opening | None = None
        """How the session was started or resumed, until that is in the log."""
        self.pending_inputs = PendingInputs()
        self.workflow_version = WORKFLOW_VERSION
        self.due: float | None = None
        self.under_way: dict[str, Command] = {}
        """The commands that have been started, by their keys."""
        self._events: dict[str, Event] = {}
        self._step_inputs: list[PendingInput] = []
        self.under_review: PendingInput | None = None
        """The first pending input, as its prefetch has left it, while hooks review it."""
        self._known_inputs = 0
        """How many of the pending inputs were there when the last step began."""
        self._stops_since: dict[str | None, float] = {}
        """When a step first saw each pending stop, interrupt or fork, by its id."""
        self._sent: dict[tuple[str, str], TreeSignal] = {}
        """The last message of each kind that this run has sent to its parent or a child."""
        self.bulletins: list[str] = []
        """The JSON of the children's bulletins that no step has taken yet."""
        self.unreadable_children: set[str] = set()
        """The operations whose children this run has stopped because it could not read their logs."""
        self.undelivered: list[tuple[OutgoingSignal, str]] = []
        """Outgoing signals that found no workflow, each with the cause, until a step has taken them."""
        self._published: object = None
        """The `summary_key` of the summary that this run last published."""
        self._workflow_v1 = WorkflowV1()

    # A step

    @property
    def has_work(self) -> bool:
        """Whether something other than the time calls for a step."""
        # Behind an input under review, only a new arrival is worth a step: it may be a stop.
        unread = len(self.pending_inputs.unread) - (self._known_inputs if self.under_review else 0)
        has_inputs = unread > 0 and self.state.reads_inputs
        return bool(self._events or self.bulletins or self.undelivered or has_inputs)

    def next_inputs(
        self, segment: str | None, awaited: Container[str] = ()
    ) -> tuple[list[PendingInput], Prefetch | None]:
        """The pending inputs for the next step, and what must be fetched from the store before it can take them."""
        self._known_inputs = len(self.pending_inputs.unread)
        if self.under_review:
            return [self.under_review], None
        inputs = self.pending_inputs.for_next_step(self.state, self.workflow_version)
        return inputs, prefetch_for(inputs, self.state, segment, awaited, self.workflow_version)

    def decide(
        self,
        inputs: list[PendingInput],
        prefetched: Prefetched,
        now: float,
        task_queue: str,
        new_id: Callable[[], str],
    ) -> tuple[Step, bool]:
        """Return the step, and whether the run's workflow version records it. Version 1 skipped empty steps."""
        state, seen = self.state, prefetched.seen
        self._step_inputs = with_fetched(inputs, prefetched)
        events = self._take_events()

        coordinator = Coordinator(state, now, self.tools, new_id, self.session)
        parsed = [pending.parsed for pending in self._step_inputs]
        if self.opening or state.closed:
            parsed = coordinator.open(task_queue, self.opening or Opening(settings={}), parsed, seen)
        while self.bulletins:
            with suppress(ValidationError):
                bulletin = Bulletin.model_validate_json(self.bulletins.pop(0))
                if not self._hides_error(bulletin):
                    coordinator.take_bulletin(bulletin)
        while self.undelivered:
            coordinator.undelivered(*self.undelivered.pop(0))
        taken = coordinator.step(events, parsed, seen, prefetched.answers or {}, self._pending_stops(seen, now))
        step = self._step_of(coordinator, taken)

        if self.workflow_version > 1:
            return step, True
        opens = bool(self.opening) and not state.closed
        return step, opens or bool(events) or self._workflow_v1.records(state, self._step_inputs, seen, now)

    def _hides_error(self, bulletin: Bulletin) -> bool:
        """An unreadable child's report that it was stopped can overtake the error that is to end its call."""
        outcome = bulletin.outcome
        return bulletin.operation in self.unreadable_children and outcome is not None and outcome.state != "completed"

    def _pending_stops(self, seen: Container[str], now: float) -> dict[int, float]:
        unread = enumerate(pending.parsed for pending in self.pending_inputs.unread)
        ids = {place: one.id for place, one in unread if inbox.breaks_off(one) and is_new(self.state, one, seen)}
        self._stops_since = {stop_id: self._stops_since.get(stop_id, now) for stop_id in ids.values()}
        return {place: self._stops_since[stop_id] for place, stop_id in ids.items()}

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, {}
        for key in events:
            del self.under_way[key]
        return list(events.values())

    def _step_of(self, coordinator: Coordinator, taken: int) -> Step:
        after = coordinator.outcome
        outgoing = [signal for signal in coordinator.outgoing() if not self._was_sent(signal)]
        has_spent_budget = after.budget.spent != self.state.budget.spent and has_budget(after)
        return Step.model_construct(
            items=tuple(coordinator.items),
            taken=taken or None,
            cursor=self.pending_inputs.cursor_after(taken) if taken else None,
            due=coordinator.deadline(),
            outgoing=tuple(outgoing) or None,
            events=coordinator.events() or None,
            workflow_version=None if self.workflow_version == WORKFLOW_VERSION else WORKFLOW_VERSION,
            publish=summary_key(after) != self._published or None,
            spent=after.budget.spent if has_spent_budget else None,
            expire_after=self._new_expiry(after, taken),
        )

    def _new_expiry(self, after: State, taken: int) -> float | None:
        """An input starts the time to the session's expiry afresh, and so does a change of the setting."""
        old, new = (state.settings.after_inputs().expire_after for state in (self.state, after))
        if new == old and not (new and taken):
            return None
        return new.total_seconds() if new else 0

    def _was_sent(self, signal: OutgoingSignal) -> bool:
        return isinstance(signal, TreeSignal) and signal.key in self._sent and signal.repeats(self._sent[signal.key])

    def commit(self, step: Step) -> None:
        """Apply the recorded step. In a replay, it may differ from the step that `decide` returned."""
        self.workflow_version = step.workflow_version or self.workflow_version
        self._sent |= {signal.key: signal for signal in step.outgoing or () if isinstance(signal, TreeSignal)}
        for item in step.items:
            self.state.apply(item)
            if item.kind == "opened":
                self.opening = None
        if step.publish:
            self._published = summary_key(self.state)
        if self.workflow_version == 1:
            self.pending_inputs.remove(self._workflow_v1.take(self._step_inputs, step.items))
            self.due = self._workflow_v1.deadline(self.state)
        else:
            self.pending_inputs.remove(step.taken or 0)
            self.due = step.due
        self._known_inputs -= step.taken or 0
        left = self._step_inputs[step.taken or 0 :]
        self.under_review = left[0] if left and self.state.hooks.input else None

    @property
    def has_unread_inputs(self) -> bool:
        """Whether a closed session needs another run, for an input that may be new or that wants a reply."""
        if self.workflow_version == 1:
            return self._workflow_v1.has_new(self.state, self.pending_inputs.unread, ())
        return any(
            one.parsed.reply_to or not self.state.inputs.has_seen(one.parsed.id or "")
            for one in self.pending_inputs.unread
        )

    # Commands

    def drop_unwanted(self) -> list[str]:
        """Forget the commands that the state no longer wants, and return their keys."""
        wanted = commands(self.state)
        unwanted = [key for key in self.under_way if key not in wanted]
        for key in unwanted:
            del self.under_way[key]
            self._events.pop(key, None)
        return unwanted

    def start_wanted(self) -> dict[str, Command]:
        """The commands to start now. Each is under way until a step has taken its result, or it is dropped."""
        starting = {key: command for key, command in commands(self.state).items() if key not in self.under_way}
        self.under_way |= starting
        return starting

    def ended(self, key: str, result: CommandResult) -> None:
        self._events[key] = Event(self.under_way[key], result)

    def permissions(self, command: Operate | Preview) -> Permissions:
        """What the command's operation may do now.

        Pending inputs count too. A worker that comes back after an outage learns in the same moment of a tighter
        setting and of an operation that must be sent again, and no step runs between the two.
        """
        return Permissions(command, self.state, self.tools, self.pending_inputs.settings(self.state))
