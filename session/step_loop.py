"""One run's loop, without Temporal. The workflow drives it, and so does the tests' simulation.

Temporal rebuilds a workflow by running its code again, perhaps years later and in another release, and that code must
then start the same activities and timers. So a step has two halves:

    decide    The coordinator says what should happen. Any release may say something else.
    commit    The step comes back from history, as it was first recorded, and only that is acted on.

A recorded step holds all that the run acts on: the items, how much mail was taken, the signals to send, and when the
next step is due. Every step is recorded, even one with no items, or replay would depend on whether today's coordinator
has anything to say.

What is left to the code is how a state turns into activities. RULES numbers that. A run records the number that it
starts with, and a step records it again if it has changed. So replay follows the old rules just as far as they were in
force, and the first live step of an old run moves it on to the new ones. See docs/versions.md.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Literal

from pydantic import Field, FiniteFloat, ValidationError, field_validator

from .budget.spending import has_budget
from .budget.spent import Spent
from .calls.tools import Tools
from .commands import Command, CommandResult, Event, Operate, Preview, commands
from .compat.workflow_v1 import WorkflowV1
from .coordinator import Coordinator, Opening
from .inputs import inbox
from .inputs.pending import PendingInput, PendingInputs, Prefetch, Prefetched, prefetch_for, with_fetched
from .log.items import Item
from .record import Record, check_version
from .settings import restrictions
from .settings.configuration import Isolation
from .settings.restrictions import CallRules
from .signals import OutgoingSignal, TreeSignal
from .state import State
from .subagents.protocol import Bulletin, ChildLimits
from .summary import summary_key

WORKFLOW_VERSION = 2


def check_workflow_version(workflow_version: int | None) -> int | None:
    if workflow_version is not None:
        check_version(workflow_version, range(1, WORKFLOW_VERSION + 1), "the workflow")
    return workflow_version


class Step(Record):
    items: tuple[Item, ...]
    taken: int | None = None
    """How many letters it took."""
    cursor: int | None = None
    """Tells a reader of history which signals are still unread: see `Mailbox.cursor_after`."""
    due: FiniteFloat | None = None
    """When the next step is due even if nothing happens."""
    outgoing: tuple[OutgoingSignal, ...] | None = Field(None, alias="posts")
    workflow_version: int | None = Field(None, alias="rules")
    """The rules from here on, if they have changed."""
    publish: Literal[True] | None = None
    """The session's summary is out of date after this step."""

    spent: Spent | None = None
    """Under a budget, the session's new total. The store keeps a copy, and the marker leaves it out."""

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
        self._events: dict[str, Event] = {}
        self._step_inputs: list[PendingInput] = []
        self._sent: dict[tuple[str, str], TreeSignal] = {}
        self.bulletins: list[str] = []
        """The JSON of those that no step has taken yet."""
        self.undelivered: list[tuple[OutgoingSignal, str]] = []
        """Posts that found no workflow, each with the cause, until a step has taken them."""
        self._published: object = None
        self._workflow_v1 = WorkflowV1()

    # A step

    @property
    def has_work(self) -> bool:
        """Whether something other than the time calls for a step."""
        has_inputs = self.pending_inputs.unread and self.state.reads_inputs
        return bool(self._events or self.bulletins or self.undelivered or has_inputs)

    def next_inputs(
        self, segment: str | None, awaited: Container[str] = ()
    ) -> tuple[list[PendingInput], Prefetch | None]:
        """The letters for the next step, and what the store must be asked first. Rules 1 screened no images."""
        inputs = self.pending_inputs.for_next_step(self.state, knows_images=self.workflow_version > 1)
        return inputs, prefetch_for(inputs, self.state, segment, awaited, knows_images=self.workflow_version > 1)

    def decide(
        self,
        inputs: list[PendingInput],
        prefetched: Prefetched,
        now: float,
        task_queue: str,
        new_id: Callable[[], str],
    ) -> tuple[Step, bool]:
        """The step to record, and whether the rules in force record it. The first release's skipped empty ones."""
        self._step_inputs, state, seen = with_fetched(inputs, prefetched), self.state, prefetched.seen
        events, self._events = self._events, {}
        for key in events:
            del self.under_way[key]
        coordinator = Coordinator(state, now, self.tools, new_id, self.session)
        incoming = [pending.parsed for pending in self._step_inputs]
        if self.opening or state.closed:
            incoming = coordinator.open(task_queue, self.opening or Opening(settings={}), incoming, seen)
        while self.bulletins:
            with suppress(ValidationError):
                coordinator.take_bulletin(Bulletin.model_validate_json(self.bulletins.pop(0)))
        while self.undelivered:
            coordinator.undelivered(*self.undelivered.pop(0))
        taken = coordinator.step(events.values(), incoming, seen, prefetched.answers or {})
        outgoing = [one for one in coordinator.outgoing() if not (isinstance(one, TreeSignal) and self._was_sent(one))]
        outcome = coordinator.outcome
        step = Step.model_construct(
            items=tuple(coordinator.items),
            taken=taken or None,
            cursor=self.pending_inputs.cursor_after(taken) if taken else None,
            due=coordinator.deadline(),
            outgoing=tuple(outgoing) or None,
            workflow_version=None if self.workflow_version == WORKFLOW_VERSION else WORKFLOW_VERSION,
            publish=summary_key(outcome) != self._published or None,
            spent=outcome.budget.spent if outcome.budget.spent != state.budget.spent and has_budget(outcome) else None,
        )
        opens = bool(self.opening) and not state.closed
        is_recorded = (
            self.workflow_version > 1
            or opens
            or bool(events)
            or self._workflow_v1.records(state, self._step_inputs, seen, now)
        )
        return step, is_recorded

    def _was_sent(self, signal: TreeSignal) -> bool:
        return signal.key in self._sent and signal.repeats(self._sent[signal.key])

    def commit(self, step: Step) -> None:
        """Act on the step that was recorded in place of the one that `decide` gave."""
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

    @property
    def has_unread_inputs(self) -> bool:
        """Whether a session that has closed needs another run, for mail that may be new or that wants a reply."""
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

    def may_start(self, command: Operate) -> bool:
        """Whether the rules still allow an operation that was let through earlier, in case it has not started.

        This and `isolation` may use what is not recorded, since they shape only an activity's argument, which replay
        does not compare.
        """
        call = self.state.calls.open.get(command.call_id)
        if call is None or not self.tools.offers(call.tool, command.open_operation.operation):
            return False
        policy = self.tools.policy(
            call.tool, [command.open_operation.operation], command.open_operation.workspace, self._restrictions(command)
        )
        return policy == "allow" or (policy == "ask" and call.approved is not False)

    def may_leave_sandbox(self, command: Operate | Preview) -> bool:
        """Whether the operation was judged as one that leaves. If that does not let it start, `may_start` says so."""
        call, open_operation, rules = (
            self.state.calls.open.get(command.call_id),
            command.open_operation,
            self._restrictions(command),
        )
        if call is None or not self.tools.leaves_sandbox(
            call.tool, [open_operation.operation], open_operation.workspace, rules
        ):
            return False
        # An approval counts only if its card said that the call would leave.
        return (
            bool(call.unsandboxed)
            or self.tools.policy(call.tool, [open_operation.operation], open_operation.workspace, rules) == "allow"
        )

    def judged_path(self, command: Operate) -> str | None:
        call = self.state.calls.open.get(command.call_id)
        return (
            self.tools.judged_path(call.tool, command.open_operation.operation, self._restrictions(command))
            if call
            else None
        )

    def has_shell(self, command: Operate | Preview) -> bool:
        return self.tools.has_shell(self._restrictions(command))

    def isolation(self, command: Operate | Preview) -> Isolation | None:
        return restrictions.isolation(self._restrictions(command))

    def has_strict_sandbox(self, command: Operate | Preview) -> bool:
        return self._restrictions(command).get("sandbox") is True

    def _restrictions(self, command: Operate | Preview) -> CallRules:
        """Unread mail counts too: a worker that comes back learns of it and of a broken watch in the same moment."""
        call, unread = self.state.calls.open.get(command.call_id), []
        for pending in self.pending_inputs.unread:
            match pending.parsed:
                case inbox.ExternalInput() | inbox.ControlInput() if self.state.inputs.has_seen(pending.parsed.id):
                    continue
                case inbox.ControlInput(payload=inbox.ChangeSettings(settings=settings)):
                    unread.append(settings)
                case inbox.ExternalInput() | inbox.ControlInput():
                    unread.append(inbox.settings_of(pending.parsed))
                case ChildLimits(bounds=bounds, tentative=tentative):
                    unread.append(tentative or bounds)
        return self.state.settings.rules_on_calls(call.overrides if call else {}, unread)
