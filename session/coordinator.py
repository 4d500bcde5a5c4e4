"""The coordinator: a state machine without I/O that decides what to append to the log.

A step takes events (how commands ended), mail (inputs) and the time, and gives new items. `stepper.py` has them
recorded, applies what was recorded to its state, and only then starts what `events.commands` wants of that state. So
replay does not depend on anything in this file.

The rules:

1. A turn starts when an input awaits its answer, the model has something new to see, no request is in flight, and no
   settings are being resolved. Under a budget it also waits for room in it, as `spending.py` says.
2. After a response, the next turn waits until that response's calls are all done or GRACE has passed. Of more than
   MANY_CALLS, the results are gathered until they stop coming for a while, since a turn for each would repeat them all.
3. With nothing new and calls running, the session sleeps. After REMINDER of quiet it tells the model what runs,
   and then ever more seldom, since each such turn is paid for in full. Only a running operation causes one.
4. Inputs are answered by the last reply once none of their calls is open and the model has seen every result.
   `queue.py` says when further inputs join.
   A reply that is empty, or that does not meet the output schema, is first sent back a few times.
5. A compaction goes before the turn that needs it. `turns.py` says what follows a request that fails.
6. A failure or a limit settles the inputs. Running calls go on, and the next input takes up their results.
7. A stop, interrupt or fork cancels the request and the calls. Mail behind a stop or fork waits until that is over.
8. A call that is held or waits is no news, unless an input wants an interim reply. `children.py` has the tree's rules,
   and `background.py` those of commands that outlive their call.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from pydantic import Field

from .budget import spending
from .budget.limits import limit_reached
from .calls import background
from .calls.lifecycle import Calls
from .calls.operations import Outcome
from .calls.tools import Tools
from .commands import (
    Ask,
    Check,
    Configure,
    Event,
    Failure,
    HostAway,
    MonitorChild,
    Operate,
    Preview,
    Resolution,
    Rewind,
    Rewound,
    Spawn,
    Started,
    Verdict,
    pending_change,
    pending_check,
)
from .inputs import inbox
from .inputs.admission import Admission
from .inputs.inbox import Incoming
from .inputs.pending import awaits_images, is_new
from .inputs.replies import Replies
from .inputs.state import Answer
from .log import items as log
from .log.draft import Draft
from .log.forks import record_fork, with_sandbox
from .log.gaps import Loss, record_gap
from .record import Record
from .settings import restrictions
from .settings.fields import SettingsPatch
from .signals import OutgoingSignal, ReplySignal
from .state import State
from .subagents.children import Children
from .subagents.messages import to_children, to_parent
from .subagents.protocol import Bulletin, ChildArguments, ChildLimits, Diff
from .turns import repeats
from .turns.lifecycle import MAX_NUDGES, Turns

GRACE = 1.0
MANY_CALLS = 8
LONGEST_GATHERING = 60.0
REMINDER = 600.0
REMINDER_GROWTH = 6
LONGEST_SLEEP = 6 * 3600.0
MAX_CORRECTIONS = 2

CORRECTION = "That is not a valid answer: {}\nReply again, with only JSON that meets the schema."
_EMPTY = "Your reply was empty. Go on with the task, or give your answer as text."
_REPEATING = (
    "You are repeating yourself: the same call has failed in the same way {} times, and will again. Read its error, "
    "and then do something else, or tell the user what stops you."
)


class Opening(Record):
    """How a session was started or resumed."""

    settings: SettingsPatch
    gap: bool = False
    child_arguments: ChildArguments | None = Field(None, alias="brief")
    loss: Loss | None = None
    """What is known of the gap."""
    after: str | None = None
    """The run that was reset, and has continued as this one. Temporal's index may not have it yet."""


class Coordinator:
    """One step. It works on a copy of the state, and leaves its decisions in `items`."""

    def __init__(self, state: State, now: float, tools: Tools, new_id: Callable[[], str], session: str) -> None:
        self._draft = Draft(state, now)
        self._state = self._draft.state
        self._calls = Calls(self._draft, tools, new_id, session)
        self._admission = Admission(self._draft, self._calls, tools)
        self._turns = Turns(self._draft, self._calls)
        self._children = Children(self._draft, self._calls, self._admission)
        self._replies = Replies(self._draft)
        self._has_parent, self._is_orphan = state.tree.answers_to_parent, False
        self._now = self._draft.now
        self.items = self._draft.items
        self.outcome = self._state
        """The state with those items."""

    def open(
        self, task_queue: str, opening: Opening, incoming: Sequence[Incoming], seen: Container[str]
    ) -> list[Incoming]:
        """Open the session if it is due, and return the mail to go on with.

        The settings of the input that opens a session become those of the opening, unless earlier inputs are still to
        be answered. If they are wrong, they then fail every input until they are corrected.
        """
        state, incoming, loss = self._state, list(incoming), opening.loss or Loss()
        if opening.child_arguments and not state.seq:
            self._draft.add(log.Opened(task_queue=task_queue, settings=opening.settings))
            self._children.begin(opening.child_arguments)
            self._has_parent = True
            if opening.gap:
                record_gap(self._draft, self._calls, loss)
            return incoming
        new = [
            index for index, one in enumerate(incoming) if is_new(state, one, seen) and not isinstance(one, ChildLimits)
        ]
        if state.closed:
            new = [index for index in new if not self._is_refused(incoming[index])]
            if not new:
                return incoming
        settings = {} if opening.child_arguments else opening.settings
        if new and not (state.inputs.unanswered or state.inputs.queued):
            first = incoming[new[0]]
            own = inbox.settings_of(first)
            if isinstance(first, inbox.ExternalInput | inbox.ControlInput) and not first.overrides:
                incoming[new[0]] = first.model_copy(update={"settings": None})
            elif inbox.are_valid(own):
                # The input may be rejected for another fault, and must then leave nothing behind but restrictions.
                own = restrictions.tightening(state.settings.restrictions({}), own)
            settings = settings | own
        # A request that is aborted counts by that item.
        is_sent_again = state.turns.current and not opening.gap and not (new and _is_fork(incoming[new[0]]))
        cut_off = spending.estimate(state) if is_sent_again else loss.spent
        self._draft.add(log.Opened(task_queue=task_queue, settings=settings, cut_off=cut_off))
        if state.turns.current and is_sent_again and (spent := spending.budget_spent(state, state.overrides)):
            self._draft.add(log.Aborted(cause="error", message=spent, turn=state.turns.current.number))
        if opening.gap:
            record_gap(self._draft, self._calls, loss)
        return incoming

    def take_bulletin(self, bulletin: Bulletin) -> None:
        self._children.take_bulletin(bulletin)

    def undelivered(self, signal: OutgoingSignal, why: str) -> None:
        if isinstance(signal, ReplySignal):
            self._replies.undelivered(signal, why)
        elif isinstance(signal.message, Bulletin):
            self._is_orphan = True

    def step(
        self,
        events: Iterable[Event],
        incoming: Sequence[Incoming],
        seen: Container[str],
        recalled: Mapping[str, Answer],
    ) -> int:
        """Decide, and return how much of the mail was taken.

        `seen` has the ids that only the store remembers, and `recalled` some of their answers.
        """
        for event in events:
            self._handle(event)
        taken = 0
        # An input whose images have not been screened is left for the next step, which screens them.
        while taken < len(incoming) and self._state.reads_inputs and not awaits_images(self._state, incoming[taken]):
            self._take(incoming[taken], seen)
            self._replies.note(incoming[taken], recalled)
            taken += 1
        self._advance()
        self._replies.send_settled()
        return taken

    def outgoing(self) -> list[OutgoingSignal]:
        """The replies of this step, and all that the parent and the children should have heard by now."""
        state = self._state
        return [*self._replies.outgoing, *to_children(state), *(to_parent(state) if self._has_parent else ())]

    def _take(self, incoming: Incoming, seen: Container[str]) -> None:
        if isinstance(incoming, ChildLimits):
            self._children.apply_limits(incoming)
        elif is_new(self._state, incoming, seen):
            self._admission.take(incoming)

    def deadline(self) -> float | None:
        """When the next step is due even if nothing happens."""
        state = self._state
        if state.closed or not state.reads_inputs:
            return None
        only_grace_holds_turn = (state.wants_turn or state.context.compaction) and not _is_held_up(state)
        grace = _grace_ends(state) if only_grace_holds_turn else None
        waits = [
            operation.until
            for call in state.calls.open.values()
            for operation in call.operations
            if not operation.outcome
        ]
        return min(filter(None, (grace, _reminder_due(state), _time_budget_ends(state), *waits)), default=None)

    def _is_refused(self, incoming: Incoming) -> bool:
        if isinstance(incoming, inbox.ControlInput):
            return self._admission.refusal(incoming.payload) is not None
        return isinstance(incoming, inbox.Malformed)

    # Events

    def _handle(self, event: Event) -> None:
        """Events of work that is no longer wanted are dropped."""
        state = self._state
        match event.command, event.result:
            case Configure() as command, Resolution() | Failure() as result if command == pending_change(state):
                self._admission.configured(command, result)
            case Ask(turn=number), result if state.turns.current and state.turns.current.number == number:
                assert isinstance(result, log.Responded | log.Compacted | Failure)
                self._turns.end(result)
            case Check() as command, Verdict() as verdict if command == pending_check(state) and _is_answered(state):
                self._judge(verdict)
            case Check(), Failure(message=message) if state.turns.checking:
                self._draft.answer(state.inputs.working, "failed", message)
            case Operate(call_id=call_id, open_operation=open_operation), Outcome() as outcome:
                self._calls.operated(call_id, open_operation.id, outcome)
            case Operate(call_id=call_id, open_operation=open_operation), HostAway() as away:
                self._calls.reassign(call_id, open_operation.id, away)
            case Preview(call_id=call_id, open_operation=open_operation), Diff() | Failure() as result:
                self._calls.previewed(call_id, open_operation.id, result)
            case Spawn(call_id=call_id), Started(session=session):
                self._children.started(call_id, session)
            case Spawn(call_id=call_id) | MonitorChild(call_id=call_id), Failure(message=message):
                self._calls.end_wait(call_id, Outcome(state="failed", error=message))
            case Rewind(), Rewound() as rewound if state.forking:
                fork = state.forking.control
                assert isinstance(fork, inbox.ForkAt)
                kept = state.settings.to_keep if fork.keep_settings else {}
                record_fork(self._draft, rewound, with_sandbox(state, kept | (fork.settings or {})))
                if rewound.recap:
                    self._draft.add(log.Note(cause="reset", text=rewound.recap))
                self._draft.answer([state.forking.id], "answered", "")
            case Rewind(), Failure(message=message) if state.forking:
                self._draft.answer([state.forking.id], "rejected", message)

    def _judge(self, verdict: Verdict) -> None:
        state, problem = self._state, verdict.problem
        if problem is None:
            self._draft.answer(state.inputs.working, "answered", verdict.answer)
        elif state.task.corrections < MAX_CORRECTIONS:
            self._draft.add(log.Note(cause="correction", text=CORRECTION.format(problem)))
        else:
            self._draft.answer(state.inputs.working, "failed", f"the answer does not meet the output schema: {problem}")

    # What follows from the state

    def _advance(self) -> None:
        state = self._state
        self._calls.end_overdue_waits()
        self._children.advance()
        self._calls.settle()
        if state.reads_inputs and not state.closed:
            self._work()
        self._children.reserve_requests()
        self._children.close_if_done(is_orphan=self._is_orphan)
        self._admission.answer_controls()
        if state.stopping == "now" and not state.calls.are_ending:
            self._draft.add(log.Closed(reason="stop"))
        elif state.stopping == "when-idle" and state.idle and state.calls.background:
            background.cancel_all(self._draft)
        elif state.stopping == "when-idle" and state.idle:
            self._draft.add(log.Closed(reason="stop-when-idle"))
        elif state.closed_before and state.idle and self._has_rejected():
            self._draft.add(log.Closed(reason=state.closed_before))

    def _has_rejected(self) -> bool:
        return any(isinstance(item, log.Answered) and item.state == "rejected" for item in self.items)

    def _work(self) -> None:
        state = self._state
        if (ends := _time_budget_ends(state)) and self._now >= ends and not _is_answered(state):
            self._draft.abort_turn()
            self._reach_limit("the time budget (max_seconds) is spent")
            self._calls.settle()
        if (due := _reminder_due(state)) and self._now >= due:
            self._draft.add(log.Note(cause="heartbeat", text=self._calls.describe_running()))
        while self._take_one_step():
            self._calls.settle()

    def _take_one_step(self) -> bool:
        """Do the first thing that the state calls for, and say whether there was any."""
        state = self._state
        if _is_answered(state):
            return self._answer()
        if self._admission.join_next():
            pass
        elif _is_held_up(state) or self._now < _grace_ends(state):
            return False
        elif state.wants_turn and (limit := limit_reached(state)):
            self._reach_limit(limit)
        elif state.wants_turn and state.task.repeats.is_hopeless:
            why = "the model keeps making calls that fail in the same way or cannot be run. The log has their errors"
            self._draft.answer(state.inputs.working + state.inputs.waiting, "failed", why)
        elif state.wants_turn and state.task.repeats.count >= repeats.TOLD_AT and not state.task.repeats.told:
            self._draft.add(log.Note(cause="repeat", text=_REPEATING.format(state.task.repeats.count)))
        elif state.inputs.compact_controls and (spent := spending.budget_spent(state, state.overrides)):
            self._draft.answer([control.id for control in state.inputs.compact_controls], "failed", spent)
        elif state.context.compaction or state.wants_turn:
            self._turns.start_next()
        else:
            return False
        return True

    def _answer(self) -> bool:
        """Make the last reply the answer if it can be one, and say whether anything was done."""
        state = self._state
        is_empty = state.turns.is_cut_off or not state.turns.reply.strip()
        if is_empty and state.task.nudges < MAX_NUDGES:
            self._draft.add(log.Note(cause="empty", text=_EMPTY))
        elif is_empty:
            self._draft.answer(
                state.inputs.working, "failed", f"the model's reply was empty {MAX_NUDGES + 1} times in a row"
            )
        elif not state.configuration or state.configuration.settings.output_schema is None:
            self._draft.answer(state.inputs.working, "answered", state.turns.reply)
        elif state.turns.checking:
            return False
        else:
            self._draft.add(log.Checking())
        return True

    def _reach_limit(self, text: str) -> None:
        self._draft.answer(self._state.inputs.working + self._state.inputs.waiting, "limit", text)


def _is_fork(incoming: Incoming) -> bool:
    return isinstance(incoming, inbox.ControlInput) and isinstance(incoming.payload, inbox.ForkAt)


def _is_answered(state: State) -> bool:
    """Whether the last reply is the answer to the inputs being worked on."""
    return bool(state.inputs.working) and not (state.turns.current or state.turns.has_unseen_results or state.own_calls)


def _is_held_up(state: State) -> bool:
    """Whether the next turn or limit must wait. Whoever hears of a spent budget may take the tree's worker away."""
    is_stopping_agents = any(call.child and call.why_cancelled and not call.ended for call in state.calls.open.values())
    return bool(state.turns.current or pending_change(state) or is_stopping_agents or spending.awaits_room(state))


def _grace_ends(state: State) -> float:
    calls = state.own_calls
    ends = max((call.started + GRACE for call in calls if call.turn == state.turns.count), default=0)
    starts = [call.started for call in calls if call.running]
    if state.calls.most_open <= MANY_CALLS or state.inputs.waiting or not starts:
        return ends
    # The longer the calls have taken, the further apart their results lie. The fewer are left, the less a wait saves.
    pause = min(max((state.calls.last_result_at - max(starts)) / 2, GRACE), len(starts) * GRACE, LONGEST_GATHERING)
    return max(ends, state.calls.last_result_at + pause)


def _reminder_due(state: State) -> float | None:
    is_asleep = state.inputs.working and not state.turns.current and not state.wants_turn
    starts = [call.released or call.started for call in state.own_calls if call.running and not call.child]
    if not (is_asleep and starts):
        return None
    newest_has_run = state.turns.quiet_since - max(starts)
    return state.turns.quiet_since + min(max(REMINDER, REMINDER_GROWTH * newest_has_run), LONGEST_SLEEP)


def _time_budget_ends(state: State) -> float | None:
    if not state.busy or pending_change(state):
        return None
    seconds = state.settings.restrictions(state.overrides).get("max_seconds")
    return seconds and state.task.started + seconds
