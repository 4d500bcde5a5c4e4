"""The coordinator: a state machine without I/O that decides what to append to the log.

A step takes events (how commands ended), mail (inputs) and the time, and gives new items. The caller records them,
applies what was recorded to its state, and only then starts what `events.commands` wants of that state.

The rules:

1. A turn starts when an input awaits its answer, the model has something new to see, and no request is in flight.
2. After a response, the next turn waits until that response's calls are all done or GRACE has passed.
3. With nothing new and calls running, the session sleeps. After HEARTBEAT of quiet it tells the model what runs.
   Calls held for approval cause no heartbeat.
4. Inputs are answered by the last reply once no call is open and the model has seen every result. Queued inputs
   then join, one at a time.
5. A compaction goes before the turn that needs it.
6. A failure or a limit settles the inputs. Running calls go on, and the next input takes up their results.
7. A stop, interrupt or fork cancels the request and the calls. Mail behind a stop or fork waits until that is over.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import assert_never

from . import budget, inbox
from . import items as log
from .calls import Calls, Tools
from .draft import Draft
from .events import Ask, Configure, Event, Failure, HostAway, Operate, Resolution, Rewind, Rewound, pending_change
from .forks import record_fork
from .inbox import Mail, SettingsPatch
from .operations import Outcome
from .settings import Settings
from .state import State
from .structured import check_answer

GRACE = 1.0
HEARTBEAT = 600.0
MAX_OVERFLOWS = 6
MAX_CORRECTIONS = 2


class Coordinator:
    """One step. It works on a copy of the state, and leaves its decisions in `items`."""

    def __init__(self, state: State, now: float, tools: Tools, new_id: Callable[[], str]) -> None:
        self._log = Draft(state, now)
        self._state = self._log.state
        self._calls = Calls(self._log, tools, new_id)
        self._now = self._log.now
        self.items = self._log.items

    def open(self, task_queue: str, settings: SettingsPatch, *, gap: bool = False) -> None:
        self._log.add(log.Opened(task_queue=task_queue, settings=settings))
        if gap:
            text = (
                "Part of this session is missing: it was terminated, and Temporal deleted that run's history before it "
                "was sealed. Inputs and work from that time are not shown, though the work may have taken effect."
            )
            self._log.add(log.Note(cause="gap", text=text))

    def step(self, events: Iterable[Event], mail: Sequence[Mail] = (), seen: Container[str] = ()) -> int:
        """Decide, and return how much of the mail was taken. `seen` has the ids that only the store remembers."""
        for event in events:
            self._handle(event)
        taken = 0
        while taken < len(mail) and self._state.takes_mail:
            if is_new(self._state, mail[taken], seen):
                self._accept(mail[taken])
            taken += 1
        self._advance()
        return taken

    # Mail

    def _accept(self, mail: Mail) -> None:
        match mail:
            case inbox.ExternalInput():
                self._log.add(log.Received(id=mail.id, text=mail.payload, delivery=mail.delivery))
                if mail.delivery == "interrupt":
                    self._abort_turn()
            case inbox.CrashInput():
                self._log.add(log.Crashed(id=mail.id, reason=mail.payload.reason))
            case inbox.ControlInput():
                self._control(mail.id, mail.payload)
            case inbox.StoredInput():
                self._log.add(log.Rejected(id=mail.id, reason="a stored input cannot refer to another"))
            case inbox.Malformed():
                self._log.add(log.Rejected(id=mail.id, reason=mail.reason))
            case _:
                assert_never(mail)

    def _control(self, input_id: str, control: inbox.Control) -> None:
        refusal = self._refusal(control)
        self._log.add(log.Controlled(id=input_id, control=control, refusal=refusal))
        match None if refusal else control:
            case inbox.Stop() | inbox.Interrupt() | inbox.ForkAt():
                self._abort_turn()
                for call_id in list(self._state.calls):
                    self._calls.cancel(call_id)
                self._log.abandon_inputs(f"stopped by the {control.action} control")
            case inbox.CancelCall(call_id=call_id):
                self._calls.cancel(call_id)
            case inbox.Approve(call_id=call_id):
                self._calls.approve(call_id)
            case inbox.Deny(call_id=call_id, reason=reason):
                self._calls.deny(call_id, reason)

    def _refusal(self, control: inbox.Control) -> str | None:
        calls = self._state.calls
        match control:
            case inbox.CancelCall(call_id=call_id) if call_id not in calls:
                return f"no call {call_id[:80]!r} is running"
            case inbox.Approve(call_id=call_id) | inbox.Deny(call_id=call_id):
                if call_id not in calls or not calls[call_id].held:
                    return f"no call {call_id[:80]!r} awaits approval"
            case inbox.ForkAt(at=at) if at > self._state.seq:
                return f"there is no item {at}: the log ends at {self._state.seq}"
            case inbox.ForkAt(settings=patch) if patch and (unknown := patch.keys() - Settings.model_fields.keys()):
                # A wrong value is mended by the right one, but a wrong name would stay and fail every input.
                return f"there is no setting {min(unknown)[:80]!r}"
            case inbox.Continue() | inbox.Compact() if not (self._state.tokens or self._state.news or self._state.busy):
                return "the session has no conversation yet"
        return None

    # Events

    def _handle(self, event: Event) -> None:
        """Events of work that is no longer wanted are dropped."""
        state = self._state
        match event.command, event.result:
            case Configure() as command, Resolution() | Failure() as result if command == pending_change(state):
                self._configured(command, result)
            case Ask(turn=number), result if state.turn and state.turn.number == number:
                assert isinstance(result, log.Responded | log.Compacted | Failure)
                self._turn_ended(result)
            case Operate(call_id=call_id, job=job), Outcome() as outcome:
                self._calls.end(call_id, job.operation.id, outcome)
            case Operate(call_id=call_id, job=job), HostAway() as away:
                self._calls.reassign(call_id, job.operation.id, away)
            case Rewind(), Rewound() as rewound if state.forking:
                assert isinstance(state.forking.control, inbox.ForkAt)
                record_fork(self._log, rewound, state.forking.control.settings or {})
                self._log.answer([state.forking.id], "answered", "")
            case Rewind(), Failure(message=message) if state.forking:
                self._log.answer([state.forking.id], "rejected", message)

    def _configured(self, command: Configure, result: Resolution | Failure) -> None:
        state = self._state
        if isinstance(result, Resolution):
            changed = result.configuration if result.configuration != state.configuration else None
            self._log.add(log.Configured(configuration=changed, host=result.host, warnings=result.warnings or None))
            self._log.answer([command.input_id] if command.input_id else [], "answered", "")
        elif command.input_id:
            self._log.answer([command.input_id], "rejected", result.message)
        else:
            # A resume or a move can find a request in flight, made under the settings that were to be replaced.
            self._abort_turn()
            if state.compaction:
                self._start_turn(state.compaction)
                self._log.add(log.Aborted(cause="error", message=result.message))
            self._log.answer(state.working + state.waiting, "failed", result.message)

    def _turn_ended(self, result: log.Responded | log.Compacted | Failure) -> None:
        state = self._state
        match result:
            case log.Compacted():
                # The settings may have changed while the summary was written, and readers look no further back.
                self._log.add(result.model_copy(update={"configuration": state.configuration}))
            case log.Responded(calls=calls) if calls:
                self._calls.start(result)
            case log.Responded(text=text, stop=stop) if stop and not (text or "").strip():
                self._log.add(result)
                cause = "refused the request" if stop == "refusal" else "reached its output limit before it wrote text"
                self._log.answer(state.working, "failed", f"the model {cause}")
            case log.Responded():
                self._log.add(result)
            case Failure(overflow=True) if state.overflows < MAX_OVERFLOWS:
                self._log.add(log.Aborted(cause="overflow", message=result.message))
            case Failure():
                # Inputs that wait behind a compaction would start it again, and it counts toward no limit.
                failed = state.working + (state.waiting if state.turn and state.turn.compaction else [])
                self._log.add(log.Aborted(cause="error", message=result.message))
                self._log.answer(failed, "failed", result.message)

    # What follows from the state

    def _advance(self) -> None:
        state = self._state
        if state.takes_mail and not state.closed:
            self._work()
        if state.stopping == "now" and not state.calls:
            self._log.add(log.Closed(reason="stop"))
        elif state.stopping == "when-idle" and state.idle:
            self._log.add(log.Closed(reason="stop-when-idle"))

    def _work(self) -> None:
        state = self._state
        if state.working and not (state.turn or state.news or state.calls):
            self._answer()
        if (ends := _time_budget_ends(state)) and self._now >= ends:
            self._abort_turn()
            self._reach_limit("the time budget (max_seconds) is spent")
        if (beat := _heartbeat_due(state)) and self._now >= beat:
            self._log.add(log.Note(cause="heartbeat", text=self._calls.describe_running()))
        while not state.turn:
            if state.queued and not state.busy:
                self._log.dequeue(next(iter(state.queued)))
            if pending_change(state) or self._now < _grace_ends(state):
                return
            wanted = _wants_turn(state)
            if wanted and (limit := _limit_reached(state)):
                self._reach_limit(limit)
            elif state.compaction:
                self._start_turn(state.compaction)
            elif wanted:
                self._start_turn("usage" if _nearly_full(state) else None)
            else:
                return

    def _answer(self) -> None:
        state = self._state
        schema = state.configuration.settings.output_schema if state.configuration else None
        text, problem = (state.reply, None) if schema is None else check_answer(state.reply, schema)
        if problem is None:
            self._log.answer(state.working, "answered", text)
        elif state.corrections < MAX_CORRECTIONS:
            text = f"That is not a valid answer: {problem}\nReply again, with only JSON that meets the schema."
            self._log.add(log.Note(cause="correction", text=text))
        else:
            self._log.answer(state.working, "failed", f"the answer does not meet the output schema: {problem}")

    def _start_turn(self, compaction: log.CompactionCause | None) -> None:
        self._log.add(log.Turn(number=self._state.turns + 1, compaction=compaction))

    def _abort_turn(self) -> None:
        if self._state.turn:
            self._log.add(log.Aborted(cause="interrupt"))

    def _reach_limit(self, text: str) -> None:
        self._log.answer(self._state.working + self._state.waiting, "limit", text)


def is_new(state: State, mail: Mail, seen: Container[str]) -> bool:
    """The inbox's rule: an id takes effect once, and the same malformed input is recorded once."""
    if isinstance(mail, inbox.Malformed):
        return mail.id is None or state.malformed.get(mail.id) != mail.reason
    return not state.has_seen(mail.id) and mail.id not in seen


def deadline(state: State) -> float | None:
    """When a step is next due even if nothing happens."""
    if state.closed or not state.takes_mail:
        return None
    wanted = _wants_turn(state) or state.compaction
    grace = _grace_ends(state) if wanted and not state.turn and not pending_change(state) else None
    return min(filter(None, (grace, _heartbeat_due(state), _time_budget_ends(state))), default=None)


def _wants_turn(state: State) -> bool:
    return bool(state.waiting or (state.working and state.news))


def _grace_ends(state: State) -> float:
    return max((call.started + GRACE for call in state.calls.values() if call.turn == state.turns), default=0)


def _heartbeat_due(state: State) -> float | None:
    asleep = state.working and not state.turn and not _wants_turn(state)
    return state.quiet_since + HEARTBEAT if asleep and any(not call.held for call in state.calls.values()) else None


def _time_budget_ends(state: State) -> float | None:
    seconds = state.configuration.settings.max_seconds if state.configuration else None
    return state.task_started + seconds if seconds and state.busy and not pending_change(state) else None


def _limit_reached(state: State) -> str | None:
    assert state.configuration
    settings, spent = state.configuration.settings, state.spent
    tokens = spent.input_tokens + spent.output_tokens + spent.estimated_tokens
    if state.task_turns >= state.configuration.max_turns:
        return f"the limit of {state.configuration.max_turns} turns for one input (max_turns) is reached"
    if settings.max_tokens and tokens >= settings.max_tokens:
        return f"the session has used {tokens} tokens of its {settings.max_tokens}: raise max_tokens to go on"
    if settings.max_cost and spent.known_cost >= settings.max_cost:
        return f"the session has cost ${spent.known_cost:.4f} of its ${settings.max_cost:g}: raise max_cost to go on"
    return None


def _nearly_full(state: State) -> bool:
    assert state.configuration
    size = state.tokens + state.unsent_tokens
    return size > state.configuration.context_window * budget.COMPACT_AT and not state.just_compacted
