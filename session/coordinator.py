"""The coordinator: a state machine without I/O that decides what to append to the log.

A step takes events (the results of commands), pending inputs and the time, and produces new items. `step_loop.py` has
those items recorded, applies the recorded ones to its state, and only then starts the work that `commands.py` derives
from that state. So replay does not depend on the coordinator, and a release may change its decisions freely.

A turn is one request to the model. Tool calls run in the background, and the model does not wait for them all: it gets
a turn whenever it has something new to see, with a placeholder for each call that is still running. Every turn sends
the whole conversation and is paid for in full, so most of what follows is about not starting one too often.

A turn starts when all of these hold:

1. An input in the conversation awaits its answer, and the model has something new to see. That is a new input, a call's
   result, a note from the coordinator, or work that a failure or a stop broke off. A call that is held for approval or
   that waits is not something new, unless an input has asked for an interim reply.
2. No request is in flight, no settings are being resolved, no uploads are being placed, and the session is not being
   stopped or forked. Nor are its subagents being stopped for a spent budget, or its hooks being asked for
   instructions or about a call.
3. The calls of the last response have all ended, or GRACE seconds have passed since it. If more than MANY_CALLS calls
   were open at once and no new input is waiting, their results are also gathered until they stop coming for a while.
4. Under a budget, there is room for the request beside the others of the tree: see `budget/spending.py`.
5. No limit is reached, and the model is not stuck repeating a call that fails. Otherwise the inputs get the answer
   `limit` or `failed` in place of a turn.

If the context is nearly full, a compaction goes first. That is a turn too, and the `compact` control can start one with
no input waiting. `turns/lifecycle.py` says what follows a request that fails.

Between turns:

1. While calls run and there is nothing new, the session sleeps. After REMINDER quiet seconds, a note tells the model
   what is still running, which starts a turn. Later reminders come ever more seldom. Only a running operation causes
   one: a held call, a waiting call or a subagent does not.
2. The last reply answers the inputs once none of their calls is open and the model has seen every result. A reply that
   is empty, or that does not meet the output schema, is first sent back a few times.
3. A failure or a limit settles the inputs too. Running calls go on, and the next input takes up their results.
4. A stop, an interrupt or a fork cancels the request and the calls. Inputs that arrive behind a stop or a fork are not
   read until it is complete.

`inputs/queue.py` says when an input joins the conversation, `subagents/children.py` how a tree of sessions works,
`calls/background.py` what happens to a command that outlives its call, and `hooks/reviews.py` when hooks are asked.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from pydantic import Field

from .budget import spending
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
    HookCommand,
    HostAway,
    MonitorChild,
    Operate,
    PlaceUploads,
    Preview,
    Resolution,
    Rewind,
    Rewound,
    Spawn,
    Started,
    Verdict,
    pending_change,
    pending_check,
    pending_instructions,
    pending_uploads,
)
from .files import Placed
from .hooks.events import events_of
from .hooks.protocol import OutgoingEvent
from .hooks.reviews import Reviews
from .inputs import inbox
from .inputs.admission import Admission
from .inputs.inbox import Incoming
from .inputs.pending import awaits_storing, is_new
from .inputs.replies import Replies
from .inputs.state import Answer
from .log import items as log
from .log.draft import Draft
from .log.forks import record_fork, with_lasting_settings
from .log.gaps import Loss, record_gap
from .record import Versioned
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
"""The seconds for which the next turn waits for the calls of the last response, so that quick results go together."""
MANY_CALLS = 8
LONGEST_GATHERING = 60.0
REMINDER = 600.0
REMINDER_GROWTH = 6
LONGEST_SLEEP = 6 * 3600.0
MAX_CORRECTIONS = 2
"""How often the model may correct an answer that does not meet the output schema."""

CORRECTION = "That is not a valid answer: {}\nReply again, with only JSON that meets the schema."
_EMPTY = "Your reply was empty. Go on with the task, or give your answer as text."
_REPEATING = (
    "You are repeating yourself: the same call has failed in the same way {} times, and will again. Read its error, "
    "and then do something else, or tell the user what stops you."
)


class Opening(Versioned):
    """How a session was started or resumed."""

    settings: SettingsPatch
    gap: bool = False
    child_arguments: ChildArguments | None = Field(None, alias="brief")
    loss: Loss | None = None
    """What is still known of the items that the gap lost."""
    after: str | None = None
    """The id of the run that was reset and has continued as this one. Temporal's index may not list it yet."""


class Coordinator:
    """Decides one step. It works on a copy of the state, and leaves its decisions in `items`."""

    def __init__(self, state: State, now: float, tools: Tools, new_id: Callable[[], str], session: str) -> None:
        self._draft = Draft(state, now)
        self._state = self._draft.state
        self._calls = Calls(self._draft, tools, new_id, session)
        self._admission = Admission(self._draft, self._calls, tools)
        self._turns = Turns(self._draft, self._calls)
        self._children = Children(self._draft, self._calls, self._admission)
        self._replies = Replies(self._draft)
        self._reviews = Reviews(self._draft, self._calls, tools, session)
        self._events = partial(events_of, state, self._state, self._draft.items, session, new_id)
        self._has_parent = state.tree.answers_to_parent
        self._is_orphan = False
        self._now = self._draft.now
        self.items = self._draft.items
        self.outcome = self._state
        """The state after those items."""

    def open(
        self, task_queue: str, opening: Opening, inputs: Sequence[Incoming], seen: Container[str]
    ) -> list[Incoming]:
        """Open or resume the session, and return the inputs to pass to `step`.

        A closed session reopens only for a new input that it would not refuse.

        The settings of the first new input become those of the opening, unless earlier inputs are still unanswered.
        If those settings are wrong, every input then fails until they are corrected.
        """
        state = self._state
        inputs = list(inputs)
        loss = opening.loss or Loss()
        if opening.child_arguments and not state.seq:
            self._draft.add(log.Opened(task_queue=task_queue, settings=opening.settings))
            self._children.begin(opening.child_arguments)
            self._has_parent = True
        else:
            first = self._first_new(inputs, seen)
            if state.closed and first is None:
                return inputs
            settings = {} if opening.child_arguments else opening.settings
            if first is not None and not (state.inputs.unanswered or state.inputs.queued):
                inputs[first], settings_of_first = self._split_off_settings(inputs[first])
                settings = settings | settings_of_first
            # A gap or a fork aborts the request in flight, and its cost is then counted by the `aborted` item.
            aborts_request = opening.gap or (first is not None and _is_fork(inputs[first]))
            if state.turns.current and not aborts_request:
                self._open_during_turn(task_queue, settings, state.turns.current)
            else:
                self._draft.add(log.Opened(task_queue=task_queue, settings=settings, cut_off=loss.spent))
        if opening.gap:
            record_gap(self._draft, self._calls, loss)
        return inputs

    def take_bulletin(self, bulletin: Bulletin) -> None:
        self._children.take_bulletin(bulletin)

    def undelivered(self, signal: OutgoingSignal, why: str) -> None:
        """Take note of a signal that found no workflow. For a bulletin, that means that the parent is gone."""
        if isinstance(signal, ReplySignal):
            self._replies.undelivered(signal, why)
        elif isinstance(signal.message, Bulletin):
            self._is_orphan = True

    def step(
        self,
        events: Iterable[Event],
        inputs: Sequence[Incoming],
        seen: Container[str],
        recalled: Mapping[str, Answer],
        stops: Mapping[int, float] = {},
    ) -> int:
        """Decide the step, and return how many of the inputs it took.

        `seen` has the input ids that only the store remembers, and `recalled` has the answers to some of those.
        `stops` says since when each stop, interrupt or fork has waited, by its place among all the pending inputs.
        """
        self._reviews.begin_step(inputs[0] if inputs and is_new(self._state, inputs[0], seen) else None)
        for event in events:
            self._handle(event)
        taken = 0
        for incoming in inputs:
            # An input whose attachments are not stored yet is left for the next step, whose prefetch stores them.
            if not self._state.reads_inputs or awaits_storing(self._state, incoming):
                break
            stop_since = min((since for place, since in stops.items() if place > taken), default=None)
            if not self._take(incoming, seen, stop_since):
                break
            self._replies.note(incoming, recalled)
            taken += 1
        self._advance()
        self._replies.send_settled()
        return taken

    def outgoing(self) -> list[OutgoingSignal]:
        """The replies of this step, and every message that the parent and the children should have by now."""
        signals: list[OutgoingSignal] = [*self._replies.outgoing, *to_children(self._state)]
        if self._has_parent:
            signals += to_parent(self._state)
        return signals

    def events(self) -> tuple[OutgoingEvent, ...]:
        """What the hook `on_event` is to be told of this step."""
        return () if self._has_parent else self._events()

    def deadline(self) -> float | None:
        """When the next step is due even if nothing happens."""
        state = self._state
        if state.closed or not state.reads_inputs:
            return None
        times = [_reminder_due(state), _time_budget_ends(state), self._reviews.due]
        if (state.wants_turn or state.context.compaction) and not _is_held_up(state):
            times.append(_grace_ends(state))
        for call in state.calls.open.values():
            times += [operation.until for operation in call.operations if not operation.outcome]
        return min(filter(None, times), default=None)

    # Opening

    def _first_new(self, inputs: Sequence[Incoming], seen: Container[str]) -> int | None:
        """The index of the input that opens the session."""
        for index, incoming in enumerate(inputs):
            if isinstance(incoming, ChildLimits) or not is_new(self._state, incoming, seen):
                continue
            if not (self._state.closed and self._is_refused(incoming)):
                return index
        return None

    def _is_refused(self, incoming: Incoming) -> bool:
        if isinstance(incoming, inbox.ControlInput):
            return self._admission.refusal(incoming.payload) is not None
        return isinstance(incoming, inbox.Malformed)

    def _split_off_settings(self, incoming: Incoming) -> tuple[Incoming, SettingsPatch]:
        """Return what is left of the input that opens the session, and the settings that the opening takes from it."""
        settings = inbox.settings_of(incoming)
        if isinstance(incoming, inbox.ExternalInput | inbox.ControlInput) and not incoming.overrides:
            return incoming.model_copy(update={"settings": None}), settings
        if inbox.are_valid(settings):
            # The input may be rejected for another fault, and must then leave nothing behind but restrictions.
            return incoming, restrictions.tightening(self._state.settings.restrictions({}), settings)
        return incoming, settings

    def _open_during_turn(self, task_queue: str, settings: SettingsPatch, turn: log.Turn) -> None:
        """The last run ended with a request in flight. Count its cost, and send it again if the budget allows."""
        state = self._state
        self._draft.add(log.Opened(task_queue=task_queue, settings=settings, cut_off=spending.estimate(state)))
        if spent := spending.budget_spent(state, state.overrides):
            self._draft.add(log.Aborted(cause="error", message=spent, turn=turn.number))

    # Inputs and events

    def _take(self, incoming: Incoming, seen: Container[str], stop_since: float | None) -> bool:
        """Take an input. Return False if it must stay pending, because hooks are reviewing it."""
        if isinstance(incoming, ChildLimits):
            self._children.apply_limits(incoming)
        elif is_new(self._state, incoming, seen):
            action = self._reviews.review(incoming, stop_since)
            if action == "take":
                self._admission.take(incoming)
            return action != "wait"
        return True

    def _handle(self, event: Event) -> None:
        """Record the result of a command. A result that the state no longer wants is dropped."""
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
            case PlaceUploads() as command, Placed() | Failure() as result if command == pending_uploads(state):
                placed = result if isinstance(result, Placed) else Placed(summary=result.message)
                self._draft.add(log.Note(cause="uploads", text=placed.summary, uploads=placed))
            case Spawn(call_id=call_id), Started(session=session):
                self._children.started(call_id, session)
            case Spawn(call_id=call_id) | MonitorChild(call_id=call_id), Failure(message=message):
                self._calls.end_wait(call_id, Outcome(state="failed", error=message))
            case Rewind(), Rewound() as rewound if state.forking:
                self._fork(state.forking, rewound)
            case Rewind(), Failure(message=message) if state.forking:
                self._draft.answer([state.forking.id], "rejected", message)
            case command, _ if isinstance(command, HookCommand):
                self._reviews.handle(event)

    def _fork(self, forking: log.Controlled, rewound: Rewound) -> None:
        state, fork = self._state, forking.control
        assert isinstance(fork, inbox.ForkAt)
        kept = state.settings.to_keep if fork.keep_settings else {}
        record_fork(self._draft, rewound, with_lasting_settings(state, kept | (fork.settings or {})))
        if rewound.recap:
            self._draft.add(log.Note(cause="reset", text=rewound.recap))
        self._draft.answer([forking.id], "answered", "")

    def _judge(self, verdict: Verdict) -> None:
        """Act on the check of a reply against the output schema."""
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
        self._reviews.end_unreviewable_results()
        self._calls.settle()
        if state.reads_inputs and not state.closed:
            self._work()
        self._children.reserve_requests()
        self._children.close_if_done(is_orphan=self._is_orphan)
        self._admission.answer_controls()
        self._close_if_due()

    def _close_if_due(self) -> None:
        state = self._state
        if state.stopping == "now" and not state.calls.are_ending:
            self._draft.add(log.Closed(reason="stop"))
        elif state.stopping == "when-idle" and state.idle and state.calls.background:
            background.cancel_all(self._draft)
        elif state.stopping == "when-idle" and state.idle:
            self._draft.add(log.Closed(reason="stop-when-idle"))
        elif state.closed_before and state.idle and self._has_rejected():
            # The input that reopened the session was rejected, so the session goes back to how it was.
            self._draft.add(log.Closed(reason=state.closed_before))

    def _has_rejected(self) -> bool:
        return any(
            (item.kind == "answer" and item.state == "rejected") or (item.kind == "rejected" and item.cause == "hook")
            for item in self.items
        )

    def _work(self) -> None:
        state = self._state
        if (ends := _time_budget_ends(state)) and self._now >= ends and not _is_answered(state):
            self._draft.abort_turn()
            self._reach_limit("the time budget (max_seconds) is spent")
            self._calls.settle()
        if (due := _reminder_due(state)) and self._now >= due:
            self._draft.add(log.Note(cause="heartbeat", text=self._calls.describe_running()))
        while self._do_next():
            self._calls.settle()

    def _do_next(self) -> bool:
        """Do the first thing that the state calls for, and return whether there was anything to do."""
        state = self._state
        if _is_answered(state):
            return self._answer()
        if self._admission.join_next():
            return True
        if _is_held_up(state) or self._now < _grace_ends(state):
            return False

        repeated = state.task.repeats
        if state.wants_turn and (limit := _limit_reached(state)):
            self._reach_limit(limit)
        elif state.wants_turn and repeated.is_hopeless:
            why = "the model keeps making calls that fail in the same way or cannot be run. The log has their errors"
            self._draft.answer(state.inputs.working + state.inputs.waiting, "failed", why)
        elif state.wants_turn and repeated.count >= repeats.TOLD_AT and not repeated.told:
            self._draft.add(log.Note(cause="repeat", text=_REPEATING.format(repeated.count)))
        elif state.inputs.compact_controls and (spent := spending.budget_spent(state, state.overrides)):
            self._draft.answer([control.id for control in state.inputs.compact_controls], "failed", spent)
        elif state.context.compaction or state.wants_turn:
            self._turns.start_next()
        else:
            return False
        return True

    def _answer(self) -> bool:
        """Make the last reply the answer, or have it corrected or checked. Return whether anything was done."""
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
    """Whether something other than the grace period keeps the next turn, or the report of a limit, waiting."""
    # Stop the children before reporting a spent budget, since `dawam run` exits on the answer, and its worker with it.
    is_stopping_agents = any(call.child and call.why_cancelled and not call.ended for call in state.calls.open.values())
    awaits_hooks = pending_instructions(state) or state.is_reviewing_calls
    awaits_worker = pending_change(state) or pending_uploads(state) or awaits_hooks
    return bool(state.turns.current or awaits_worker or is_stopping_agents or spending.awaits_room(state))


def _limit_reached(state: State) -> str | None:
    """The limit or the budget that forbids another turn, if there is one."""
    most = state.settings.restrictions(state.overrides)["max_turns"]
    if state.task.turns >= most and not state.turns.is_retrying:
        return f"the limit of {most} turns for one input (max_turns) is reached"
    return spending.budget_spent(state, state.overrides)


def _grace_ends(state: State) -> float:
    """The time until which the next turn waits for more results."""
    calls = state.own_calls
    ends = max((call.started + GRACE for call in calls if call.turn == state.turns.count), default=0)
    starts = [call.started for call in calls if call.running]
    if state.calls.most_open <= MANY_CALLS or state.inputs.waiting or not starts:
        return ends
    # The longer the calls have taken, the further apart their results lie. The fewer are left, the less a wait saves.
    likely_gap = max((state.calls.last_result_at - max(starts)) / 2, GRACE)
    worth_waiting = min(len(starts) * GRACE, LONGEST_GATHERING)
    return max(ends, state.calls.last_result_at + min(likely_gap, worth_waiting))


def _reminder_due(state: State) -> float | None:
    """When a sleeping model is next told of its running calls. The sleep grows with the newest call's age."""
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
    return state.task.started + seconds if seconds else None
