"""What a session remembers of its log. Only `State.apply` changes it: live, on resume and in forks.

The state is a fold of the items, so a worker, a follower and a fork all agree on it, and a checkpoint can stand for all
the items before it. It holds no conversation: requests are made from the log itself.

An input that wants an answer moves through these fields, and is in just one of them until it is answered:

    queued ──joins──▶ waiting ──a turn starts──▶ working ──▶ answered
                                                  ▲   │ other overrides take effect while its calls are held
                                                  └─ parked

Everything in `waiting` and `working` runs under the same overrides, and so shares turns and an answer.

Calls are open from their response until their result. A call's jobs are held while they have no host, under way until
they have an outcome, and the call has ended once all have one. Its result follows as soon as the model may see it. A
job that waits is under way with no activity. `children.py` says how one waits for a child session. A command that
outlives its call's result moves to `background`, where no answer waits for it: see `background.py`.

Replay applies recorded items with today's `apply`. So what an existing item does here must never change in a way that
`events.commands` can see. New behaviour comes with a new item, or a new field of one.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self, assert_never

from pydantic import ConfigDict

from .budget.spent import Estimate, Spent
from .calls.files_read import FilesRead
from .calls.operations import BASH, Operation, Outcome
from .calls.state import PENDING, Answer, Child, Decision, Job, Lineage, OpenCall, Queued, Rejection
from .context import sizes
from .context.messages import ToolDefinition
from .inputs import inbox
from .log import items as log
from .log.items import CompactionCause, Item, StopReason
from .record import Versioned
from .settings.configuration import Configuration
from .settings.fields import SettingsPatch
from .settings.state import SessionSettings
from .subagents.protocol import TASK, Bulletin, Diff, Parent, RequestSizes
from .text import digest, one_line, preview
from .turns.recovery import Ladder
from .turns.repeats import Repeats

REMEMBERED_INPUTS = 200
REMEMBERED_BYTES = 100_000
"""How many settled inputs a rollover carries, and how much of their text. Other ids are looked up in the store."""
REMEMBERED_DECISIONS = 50
KEPT_ARGUMENTS = 20_000
"""The characters of an open call's arguments that an approver can be shown in the status, and can change."""


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != "overflows"} | {
        "queued": {input_id: Queued.plain(input_id, text) for input_id, text in state.get("queued", {}).items()},
        "malformed": {input_id: {"reason": reason} for input_id, reason in state.get("malformed", {}).items()},
    }


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had the fields of `SessionSettings` among its own."""
    moved = state.keys() & SessionSettings.model_fields.keys()
    queued = {input_id: Queued.model_validate(entry) for input_id, entry in state.get("queued", {}).items()}
    of_inputs = {
        input_id: {"patch": patch, "accepted": entry.checked}
        for input_id, entry in queued.items()
        if (patch := inbox.settings_of(entry.input))
    }
    settings = {name: state[name] for name in moved} | {"of_inputs": of_inputs}
    refusals = {
        name: {input_id: log.with_cause(one, words) for input_id, one in state.get(name, {}).items()}
        for name, words in (("answers", "text"), ("malformed", "reason"))
    }
    return {name: value for name, value in state.items() if name not in moved} | refusals | {"settings": settings}


def _models(configuration: Configuration) -> object:
    return configuration.model, configuration.settings.fallback_models


def _amended(item: log.Translated) -> dict[str, str]:
    if item.arguments is None:
        return {}
    why = f" Their reason: {item.reason}" if item.reason else ""
    amendment = f"[The approver changed the arguments to {item.arguments}.{why}]"
    return {"arguments": item.arguments, "preview": preview(item.arguments), "amendment": amendment}


def _remembered(texts: dict[str, str]) -> set[str]:
    """The ids of the latest texts that fit the room. The last that has any is kept whatever its size."""
    kept, room = set(), REMEMBERED_BYTES
    for input_id, text in reversed(list(texts.items())[-REMEMBERED_INPUTS:]):
        size = len(text.encode())
        if size <= room or room == REMEMBERED_BYTES:
            kept.add(input_id)
            room = max(room - size, 0)
    return kept


class State(Versioned):
    """Small however long the log is. Heads and checkpoints store it."""

    model_config = ConfigDict(frozen=False)
    migrations = {1: _from_version_1, 2: _from_version_2}

    v: int = 3
    seq: int = 0
    at: float = 0
    task_queue: str | None = None
    lineage: Lineage | None = None
    closed: StopReason | None = None
    closed_before: StopReason | None = None
    """Why it was closed, while nothing has come of the mail that reopened it."""

    settings: SessionSettings = SessionSettings()
    host: str | None = None
    outdated: bool = False
    """Whether a deploy is still to be taken up."""
    shown: tuple[ToolDefinition, ...] | None = None
    """The tools of the latest request, if the configuration has had others since."""

    answers: dict[str, Answer] = {}
    """By input id, oldest first."""
    malformed: dict[str, Rejection] = {}
    """These ids are still free."""
    forgetful: bool = False
    """Whether some ids are only in the store."""
    queued: dict[str, Queued] = {}
    waiting: list[str] = []
    """Inputs that no turn has seen."""
    working: list[str] = []
    """Inputs that the next answer is for."""
    parked: dict[str, SettingsPatch] = {}
    """Inputs that wait for their calls while others are worked on, each with its overrides."""
    last_answer: Answer | None = None
    interim: tuple[str, ...] = ()
    """Unanswered inputs that want a reply as soon as their calls are held or wait."""
    parked_replies: dict[str, str] = {}
    """The last reply to each parked input."""
    replies: tuple[log.ReplyOwed, ...] = ()

    turns: int = 0
    retries: int = 0
    """Attempts beyond the first of each turn."""
    turn: log.Turn | None = None
    """The request in flight."""
    news: bool = False
    """Whether the model has yet to respond to something other than a waiting input."""
    reply: str = ""
    is_cut_off: bool = False
    """Whether the next response carries `reply` on."""
    checking: int | None = None
    """The seq at which the check of `reply` began."""
    quiet_since: float = 0
    calls: dict[str, OpenCall] = {}
    calls_made: int = 0
    most_calls: int = 0
    """The most that have been open at once, since a response last found none open."""
    last_result_at: float = 0
    """0 if that was the last result of the latest response, which the model is waiting for."""
    decisions: dict[str, Decision] = {}
    """Of the latest calls that were approved or denied."""
    files: FilesRead = FilesRead()
    background: dict[str, OpenCall] = {}

    task_turns: int = 0
    task_started: float = 0
    corrections: int = 0
    nudges: int = 0
    """How often in a row the model was asked to mend a reply."""
    repeats: Repeats = Repeats()
    date: str | None = None
    """The latest that a note has told the model, if its context still holds that note."""

    spent: Spent = Spent()
    last_request: Estimate | None = None
    """What the latest request to the present model came to."""
    request_sizes: RequestSizes = RequestSizes()
    """Since a response last found no call open."""
    reserved: tuple[str, ...] = ()
    """The requests of this session and its descendants that the tree's budget has room for."""
    cut_off_turns: int = 0
    """How many turns in a row have ended because their attempts broke off."""

    tokens: int = 0
    """The size of the last request and its response."""
    unsent_tokens: int = 0
    """About what the next request adds to that."""
    compaction: CompactionCause | None = None
    """A compaction that is due."""
    just_compacted: bool = False
    ladder: Ladder = Ladder()
    stuck: bool = False
    """Whether an input has failed, and the model has not responded since."""
    is_retrying: bool = False
    """Whether the next turn only sends a failed request again."""
    fallback: str | None = None
    """The model that is asked in place of the session's, until the inputs being worked on are settled."""

    under_way: dict[str, log.Controlled] = {}
    """Controls whose effect is not complete, by input id."""
    stopping: Literal["now", "when-idle"] | None = None
    forking: log.Controlled | None = None

    parent: Parent | None = None
    task_answer: Answer | None = None
    """The answer to the parent's task."""
    has_returned: bool = False
    """Whether it has closed, and so ended its parent's call. It is then on its own, but for its bounds."""
    doing: str | None = None
    """For its parent: its latest call."""
    changed_at: int = 0
    """The seq of the last item that may have changed the terms of its children."""
    agents: int = 0
    """How many descendants it has had."""
    agents_by_input: dict[str, int] = {}
    """The same for each input that may still lead to more."""
    descendants_turns: int = 0

    @classmethod
    def of(cls, items: Iterable[Item]) -> Self:
        state = cls()
        for item in items:
            state.apply(item)
        return state

    def draft(self) -> Self:
        """A copy that can change on its own."""
        containers = ("answers", "malformed", "queued", "waiting", "working", "parked", "calls", "under_way")
        return self.model_copy(update={name: getattr(self, name).copy() for name in containers})

    def trimmed(self) -> Self:
        """A copy without old answers, for when the whole log is sealed."""
        state = self.draft()
        kept = _remembered({input_id: answer.text for input_id, answer in self.answers.items()})
        state.answers = {key: one for key, one in self.answers.items() if key in kept or one.state == "pending"}
        state.forgetful = self.forgetful or len(state.answers) < len(self.answers)
        kept = _remembered({input_id: one.reason for input_id, one in self.malformed.items()})
        state.malformed = {input_id: one for input_id, one in self.malformed.items() if input_id in kept}
        return state

    @property
    def busy(self) -> bool:
        """Whether some input wants turns."""
        return bool(self.waiting or self.working)

    @property
    def unanswered(self) -> list[str]:
        """The inputs that have joined the conversation and await their answer."""
        return [*self.parked, *self.working, *self.waiting]

    @property
    def wants_turn(self) -> bool:
        """Whether an input awaits its answer, and the model has something new to see."""
        return bool(self.waiting or (self.working and (self.news or self._owes_interim_reply)))

    @property
    def _owes_interim_reply(self) -> bool:
        is_wanted = self.interim and not set(self.interim).isdisjoint(self.working)
        return bool(is_wanted) and any(call.awaits not in ("", call.told) for call in self.own_calls)

    @property
    def answers_to_parent(self) -> bool:
        return self.parent is not None and not self.has_returned

    @property
    def idle(self) -> bool:
        has_inputs = self.busy or self.parked or self.queued or self.settings.changes
        return not (has_inputs or self.turn or self.calls or self.compaction or self.forking)

    @property
    def configuration(self) -> Configuration | None:
        return self.settings.configuration

    @property
    def overrides(self) -> SettingsPatch:
        return self.settings.overrides

    @property
    def next_model(self) -> str:
        assert self.configuration
        return self.fallback or self.configuration.model

    @property
    def compact_controls(self) -> list[log.Controlled]:
        return [one for one in self.under_way.values() if isinstance(one.control, inbox.Compact)]

    @property
    def own_calls(self) -> list[OpenCall]:
        """The calls that the inputs being worked on wait for."""
        return [call for call in self.calls.values() if call.overrides == self.overrides]

    @property
    def is_ending_calls(self) -> bool:
        """Whether a stop or a fork has yet to wait for something that it has cancelled."""
        return bool(self.calls) or any(call.cancelling for call in self.background.values())

    @property
    def running_commands(self) -> dict[str, str]:
        """The operation of each command that has been sent to its host and has not ended, by its call's id."""
        return {
            call_id: job.operation.id
            for call_id, call in (self.calls | self.background).items()
            for job in call.jobs
            if job.operation.type == BASH and job.host and not job.outcome
        }

    @property
    def open_operations(self) -> set[str]:
        return {job.operation.id for call in (self.calls | self.background).values() for job in call.jobs}

    @property
    def root(self) -> str | None:
        """For a subagent: the session at the top of its tree."""
        return self.parent.root or self.parent.session if self.parent else None

    @property
    def takes_mail(self) -> bool:
        """Inputs behind a stop or fork wait until it is complete."""
        return self.stopping != "now" and self.forking is None

    def has_seen(self, input_id: str) -> bool:
        return input_id in self.answers

    def answer(self, input_id: str) -> Answer:
        if input_id in self.malformed and input_id not in self.answers:
            rejection = self.malformed[input_id]
            return Answer(state="rejected", text=rejection.reason, cause=rejection.cause)
        return self.answers.get(input_id, Answer(state="unknown"))

    def apply(self, item: Item) -> None:
        self.seq, self.at, self.ladder = item.seq, item.at, self.ladder.after(item)
        ending = item.compaction if isinstance(item, log.Trial) else item
        if isinstance(ending, log.Responded | log.Compacted | log.Aborted):
            self.retries += (ending.attempts or 1) - 1
            self.spent = self.spent.add_cut_off(ending.cut_off)
        match item:
            case log.Opened():
                self.task_queue, self.closed_before, self.closed = item.task_queue, self.closed, None
                self.settings, self.changed_at = self.settings.opened(item.settings), item.seq
                self.spent, self.files = self.spent.add_cut_off(item.cut_off), self.files.opened(item.at)
            case log.Configured():
                self._configure(item.configuration)
                self.host, self.outdated = item.host, False
                self.closed_before, self.changed_at = None, item.seq
            case log.Deployed():
                self.outdated = True
            case log.Arrived():
                self._arrive(item.input)
            case log.Accepted():
                accepted = {"checked": True, "after_answers": bool(item.after_answers)}
                self.queued[item.id] = self.queued[item.id].model_copy(update=accepted)
                self.settings, self.changed_at = self.settings.accepted(item.id), item.seq
            case log.Received(delivery="queue"):
                self._remember(item.id, PENDING)
                self.queued[item.id] = Queued.plain(item.id, item.text)
            case log.Received() | log.Dequeued():
                self._admit(item.id, self.waiting)
                self._grow(item.text, len(log.images_of(item)))
                self.interim += (item.id,) if isinstance(item, log.Received) and item.interim else ()
            case log.Crashed():
                self._admit(item.id, self.waiting)
                self._grow(item.reason)
            case log.Controlled():
                self._control(item)
            case log.Rejected():
                self._reject(item)
            case log.Note():
                self._note(item)
            case log.Checking():
                self.checking = item.seq
            case log.Turn():
                self._start_turn(item)
            case log.Responded():
                self._respond(item)
            case log.Compacted():
                self.turn, self.tokens, self.just_compacted, self.date = None, item.tokens, True, None
                self._pay_for(item)
            case log.Trial():
                self.turn = None
                self._pay_for(item.compaction)
            case log.Aborted():
                self._abort(item)
            case log.Recovery():
                self._recover(item)
            case log.Translated():
                earlier = next(iter(self.calls[item.call_id].jobs), None)
                jobs = tuple(self._job(one, earlier, held=bool(item.held)) for one in item.operations or ())
                self._update_call(item.call_id, jobs=jobs, approved=False, always=item.always, **_amended(item))
                diff = Diff(state="pending") if item.wants_diff else None
                self._update_call(item.call_id, unsandboxed=item.unsandboxed, diff=diff)
            case log.Previewed():
                self._update_call(item.call_id, diff=item.diff)
            case log.OperationChanged():
                self._change_operation(item)
            case log.Cancelling() if call := self.background.get(item.call_id):
                self.background = self.background | {item.call_id: call.model_copy(update={"cancelling": True})}
            case log.Cancelling():
                self._update_call(item.call_id, cancelling=True, why_cancelled=item.reason)
            case log.Waiting():
                self._wait(item)
            case log.Granted():
                self._grant(item)
            case log.Reserved():
                self._reserve(item)
            case log.Spawned():
                self._update_child(item.call_id, session=item.session)
            case log.Heard():
                self._hear(item.bulletin)
            case log.Bound():
                self.settings = self.settings.changed(
                    bounds=item.bounds,
                    tentative_bounds=item.tentative or {},
                    host_rules=item.host_rules or self.settings.host_rules,
                )
                self.parent, self.host, self.changed_at = item.parent or self.parent, item.host or self.host, item.seq
                self.files = FilesRead(since=item.began) if item.began else self.files
            case log.ReplyOwed():
                self.replies += (item,)
            case log.Replied():
                paid = (item.id, item.to) if item.owed else None
                self.replies = tuple(one for one in self.replies if (one.id, one.to) != paid)
            case log.Resulted():
                self._end_call(item)
            case log.Backgrounded():
                call = self.calls[item.call_id]
                jobs = tuple(job.model_copy(update={"since": item.seq}) for job in call.jobs)
                self.background = self.background | {item.call_id: call.model_copy(update={"jobs": jobs})}
            case log.Exited():
                self._exit(item)
            case log.Answered():
                self._answer(item)
            case log.Forked():
                self._fork(item)
            case log.Closed():
                self.closed, self.has_returned = item.reason, self.parent is not None
                self.stopping = self.compaction = self.closed_before = None
                self.settings = self.settings.changed(tentative_bounds={})
            case _:
                assert_never(item)

    def _remember(self, input_id: str, answer: Answer) -> None:
        self.answers.pop(input_id, None)
        self.answers[input_id] = answer

    def _configure(self, configuration: Configuration | None) -> None:
        before, earlier_overrides = self.configuration, self.overrides
        self.settings = self.settings.configured(configuration)
        if self.turn and before and configuration and self.shown is None and before.tools != configuration.tools:
            self.shown = before.tools
        if before and configuration and _models(before) != _models(configuration):
            self.fallback = self.last_request = None
        if self.overrides != earlier_overrides:
            parked = self.parked | dict.fromkeys(self.working, earlier_overrides)
            replies = self.parked_replies | dict.fromkeys(self.working, self.reply)
            self.working = [input_id for input_id, overrides in parked.items() if overrides == self.overrides]
            self.parked = {input_id: overrides for input_id, overrides in parked.items() if overrides != self.overrides}
            self.parked_replies = {input_id: replies.get(input_id, "") for input_id in self.parked}
            self._start_task()

    def _arrive(self, arrived: inbox.Input) -> None:
        has_settings = not isinstance(arrived, inbox.CrashInput) and bool(arrived.settings or arrived.overrides)
        self._remember(arrived.id, PENDING)
        self.queued[arrived.id] = Queued(input=arrived, checked=not has_settings)
        if has_settings:
            self.changed_at = self.seq
        self.settings = self.settings.with_input(arrived.id, inbox.settings_of(arrived))

    def _reject(self, item: log.Rejected) -> None:
        if item.id is None:
            return
        self.malformed[item.id] = Rejection(reason=item.reason, digest=item.digest, cause=item.cause)
        # A malformed signal may bear the id of a sound input, which it must not take with it.
        is_workers_refusal = item.digest is None
        if is_workers_refusal and item.id in self.queued and not self.queued[item.id].checked:
            del self.queued[item.id], self.answers[item.id]
            self.settings = self.settings.without_input(item.id)

    def _admit(self, input_id: str, into: list[str]) -> None:
        self._dequeue(input_id)
        self._remember(input_id, PENDING)
        into.append(input_id)
        self._start_task()

    def _dequeue(self, input_id: str) -> None:
        self.queued.pop(input_id, None)
        self.settings = self.settings.without_input(input_id)

    def _start_task(self) -> None:
        self.task_turns = self.corrections = self.nudges = self.cut_off_turns = 0
        self.task_started, self.repeats = self.at, Repeats()

    def _note(self, item: log.Note) -> None:
        self._grow(item.text)
        self.date = item.date or self.date
        self.calls_made = item.calls_made or self.calls_made
        if item.cause in ("gap", "date", "reset"):
            return
        self.news, self.checking = True, None
        self.corrections += item.cause == "correction"
        self.nudges += item.cause in ("cut-off", "empty", "call")
        self.is_cut_off = self.is_cut_off or item.cause == "cut-off"
        if item.cause == "repeat":
            self.repeats = self.repeats.model_copy(update={"told": True})

    def _pay_for(self, item: log.Compacted) -> None:
        if item.usage or item.estimated_tokens:
            self.spent = self.spent.add(item.usage, item.cost, item.estimated_tokens or 0)

    def _abort(self, item: log.Aborted) -> None:
        self.news = self.news or not (self.turn and self.turn.compaction)
        self.turn = None
        self.cut_off_turns += bool(item.cut_off) and item.cause == "error"
        if item.cause == "overflow":
            self.compaction = "overflow"
        elif self.compact_controls:
            self.compaction = "control"

    def _recover(self, item: log.Recovery) -> None:
        # The first release met every overflow with a compaction. Now this item says what follows one.
        if self.compaction == "overflow":
            self.compaction = "control" if self.compact_controls else None
        self.fallback = item.model or self.fallback
        self.is_retrying = item.action in ("try", "fallback") and (self.is_retrying or self.news)
        self.just_compacted = self.just_compacted or item.action == "skip"

    @property
    def _message_limit(self) -> int:
        return sizes.message_limit(
            self.configuration.context_window if self.configuration else sizes.DEFAULT_CONTEXT_WINDOW
        )

    def _grow(self, text: str, images: int = 0) -> None:
        self.unsent_tokens += sizes.tokens(text[: self._message_limit], images)

    def _control(self, item: log.Controlled) -> None:
        if item.refusal:
            self._dequeue(item.id)
            self._remember(item.id, Answer(state="rejected", text=item.refusal, cause=item.cause))
            return
        answer = Answer(state="answered")
        if item.under_way:
            self.under_way[item.id], answer = item, PENDING
        else:
            self._decide(item.control)
        match item.control:
            case inbox.Stop():
                self.stopping = "now"
            case inbox.StopWhenIdle():
                self.stopping = "when-idle"
            case inbox.Continue():
                self._admit(item.id, self.working)
                answer = PENDING
            case inbox.Compact():
                self.compaction = self.compaction or "control"
            case inbox.ChangeSettings(settings=settings):
                self.settings, answer, self.changed_at = self.settings.with_change(item.id, settings), PENDING, item.seq
            case inbox.Approve() if item.allow:
                self.settings, answer = self.settings.with_change(item.id, {"allow": list(item.allow)}), PENDING
            case inbox.ForkAt():
                self.forking, answer = item, PENDING
            case inbox.Move(task_queue=task_queue):
                self.task_queue, self.changed_at = task_queue, item.seq
                self.settings = self.settings.opened({})
            case inbox.Complete(call_id=call_id) if call_id in self.calls and not self.calls[call_id].waiting_job:
                self._update_call(call_id, early=item.control.outcome)
        self._remember(item.id, answer)

    def _decide(self, control: inbox.Control) -> None:
        """Remember an approval or a denial that has taken effect."""
        if not isinstance(control, inbox.Approve | inbox.Deny):
            return
        decision = Decision(verdict="approved" if isinstance(control, inbox.Approve) else "denied", by=control.by)
        self.decisions = dict([*self.decisions.items(), (control.call_id, decision)][-REMEMBERED_DECISIONS:])
        if isinstance(control, inbox.Approve) and control.reason and control.call_id in self.calls:
            self._update_call(control.call_id, amendment=f"[The approver allowed this, and said: {control.reason}]")

    def _start_turn(self, item: log.Turn) -> None:
        self.turn, self.turns, self.shown = item, item.number, None
        self.checking = None
        for call_id, awaits in (item.waits or {}).items():
            self._update_call(call_id, told=awaits)
        if self.configuration:
            self.ladder = self.ladder.for_model(item.model or self.configuration.model)
        self.tokens, self.unsent_tokens = self.tokens + self.unsent_tokens, 0
        if item.compaction:
            # A trial does not stand for a compaction that is due.
            self.compaction = self.compaction if self.ladder.tries else None
        else:
            if self.is_cut_off and self.waiting:
                self.reply += "\n\n"  # The model may turn to the new input, and leave its sentence as it is.
            self.working, self.waiting = self.working + self.waiting, []
            self.news = self.just_compacted = False
            # A request that is sent again with a remedy, or to another model, is the same turn to `max_turns`.
            self.task_turns += not self.is_retrying
            self.is_retrying = False

    def _respond(self, item: log.Responded) -> None:
        if not self.calls:
            self.most_calls, self.request_sizes = 0, RequestSizes()
        self.most_calls = max(self.most_calls, len(self.calls) + len(item.calls or ()))
        for call in item.calls or ():
            self.calls[call.id] = OpenCall(
                tool=call.name,
                preview=preview(call.arguments),
                started=item.at,
                turn=self.turns,
                digest=digest(call.name + call.arguments),
                overrides=self.overrides,
                arguments=call.arguments if len(call.arguments) <= KEPT_ARGUMENTS else None,
                input_id=self.working[-1] if self.working else None,
            )
            self.calls_made += 1
            self.doing = one_line(f"{call.name}: {self.calls[call.id].preview}") if self.parent else None
        self.reply = (self.reply if self.is_cut_off else "") + (item.text or "")
        self.turn, self.quiet_since = None, item.at
        self.is_cut_off = self.is_cut_off and not (item.calls or (item.text or "").strip())
        self.stuck = self.just_compacted = False
        self.nudges = 0 if item.calls else self.nudges
        self.tokens = item.tokens
        self.spent = self.spent.add(item.usage, item.cost, item.tokens)
        self.last_request, self.cut_off_turns = Estimate(tokens=item.tokens, cost=item.cost or 0), 0

    def _end_call(self, item: log.Resulted) -> None:
        self.news, self.last_result_at = True, item.at
        self._grow(item.text, len(item.images or ()))
        if (call := self.calls.pop(item.call_id, None)) is None:
            return
        if call.turn == self.turns and not any(other.turn == call.turn for other in self.calls.values()):
            self.last_result_at = 0
        self.repeats = self.repeats.after(
            item, call.digest, call.turn, item.at - call.started, is_valid=bool(call.jobs)
        )
        if item.file:
            is_cut = len(item.text) > self._message_limit
            self.files = self.files.after(item.file, made_in=call.turn, shown_in=self.turns + 1, is_cut=is_cut)
        # A child that was terminated never tells what its last requests came to.
        if call.child and call.child.bulletin:
            for name, request in (call.child.bulletin.requests or {}).items():
                if request.started or f"{item.call_id}/{name}" in self.reserved:
                    self.spent = self.spent.add_cut_off(request.estimate)

    def _job(self, operation: Operation, earlier: Job | None, *, held: bool = False) -> Job:
        assert self.configuration
        settings = self.configuration.settings
        return Job(
            operation=operation,
            workspace=earlier.workspace if earlier else self.configuration.workspace,
            context=earlier.context if earlier else settings.context,
            queue=settings.operations_queue,
            host=None if held else self.host,
            since=self.seq,
        )

    def _update_call(self, call_id: str, **fields: object) -> None:
        self.calls[call_id] = self.calls[call_id].model_copy(update=fields)

    def _wait(self, item: log.Waiting) -> None:
        waiting = {"wait": item.wait, "until": None if item.wait.seconds is None else item.at + item.wait.seconds}
        call = self.calls[item.call_id]
        jobs = tuple(job.model_copy(update=waiting) if job.operation.id == item.id else job for job in call.jobs)
        self._update_call(item.call_id, jobs=jobs, early=None, child=Child() if item.wait.on == "agent" else None)

    def _exit(self, item: log.Exited) -> None:
        """It is news only to inputs like the one that started it. Any other turn sees it in passing."""
        call = self.background.get(item.call_id)
        self.news = self.news or bool(call and self.working and call.overrides == self.overrides)
        self.background = {call_id: one for call_id, one in self.background.items() if call_id != item.call_id}
        self._grow(item.text)

    def _child(self, call_id: str) -> Child:
        child = self.calls[call_id].child
        assert child
        return child

    def _update_child(self, call_id: str, **fields: object) -> None:
        self._update_call(call_id, child=self._child(call_id).model_copy(update=fields))

    def _grant(self, item: log.Granted) -> None:
        call_id, _, below = item.call_id.partition("/")
        if below:
            self._update_child(call_id, grants=self._child(call_id).grants | {below: item.refusal or ""})
        elif not item.refusal:
            self._update_child(call_id, granted=item.seq)
        if not item.refusal:
            live = {*self.unanswered, *(call.input_id or "" for call in self.calls.values())}
            counts = {input_id: count for input_id, count in self.agents_by_input.items() if input_id in live}
            input_id = self.calls[call_id].input_id or ""
            self.agents, self.agents_by_input = self.agents + 1, counts | {input_id: counts.get(input_id, 0) + 1}

    def _reserve(self, item: log.Reserved) -> None:
        other_calls = self.calls.keys() - {item.call_id} if item.call_id else ()
        self.reserved = (*(one for one in self.reserved if one.partition("/")[0] in other_calls), *item.requests)

    def _hear(self, bulletin: Bulletin) -> None:
        child = self._child(bulletin.call_id)
        before = child.bulletin
        self.spent = self.spent.moved(before.spent if before else Spent(), bulletin.spent)
        self.request_sizes = self.request_sizes.after(before, bulletin) if before else self.request_sizes
        self.descendants_turns += bulletin.turns - (before.turns if before else 0)
        asking = {one.call_id for one in bulletin.calls or () if one.waits_for == "slot"}
        grants = {path: refusal for path, refusal in child.grants.items() if path in asking}
        self._update_child(bulletin.call_id, bulletin=bulletin, grants=grants)

    def _change_operation(self, item: log.OperationChanged) -> None:
        self.host = item.host or self.host

        def changed(job: Job) -> Job:
            if item.state == "pending" or item.state == "running":
                self.quiet_since = item.at
                return self._job(job.operation, job).model_copy(update={"moves": job.moves + bool(item.host)})
            return job.model_copy(update={"outcome": item.outcome or Outcome(state=item.state)})

        call = self.calls[item.call_id]
        jobs = tuple(changed(job) if job.operation.id == item.id else job for job in call.jobs)
        is_released = call.held and item.state == "running"
        released = item.at if is_released else call.released
        self._update_call(item.call_id, jobs=jobs, approved=is_released or call.approved, released=released)

    def _answer(self, item: log.Answered) -> None:
        answer, settled = Answer(state=item.state, text=item.text), set(item.inputs)
        if not settled.isdisjoint(self.unanswered):
            self.last_answer, self.stuck = answer, self.stuck or item.state == "failed"
            # What was left unfinished is there for a `continue` to take up.
            self.news = self.news or item.state != "answered"
        if not settled.isdisjoint(self.working):
            self.ladder, self.checking, self.is_cut_off, self.is_retrying = self.ladder.settled(), None, False, False
        if self.parent and TASK in settled:
            self.task_answer = self.task_answer or answer
        had_compact_controls = bool(self.compact_controls)
        self.interim = tuple(input_id for input_id in self.interim if input_id not in settled)
        self.parked_replies = {key: reply for key, reply in self.parked_replies.items() if key not in settled}
        self.waiting = [input_id for input_id in self.waiting if input_id not in settled]
        self.working = [input_id for input_id in self.working if input_id not in settled]
        for input_id in item.inputs:
            self.settings = self.settings.settled(input_id, took_effect=item.state == "answered")
            self.parked.pop(input_id, None)
            if (passed_down := self.under_way.pop(input_id, None)) and item.state == "answered":
                self._decide(passed_down.control)
            self.queued.pop(input_id, None)
            self._remember(input_id, answer)
        if had_compact_controls and not self.compact_controls:
            self.compaction = None
        if not self.working and not self.turn:
            self.fallback = None
        if item.state != "rejected":
            self.closed_before = None
        if self.forking and self.forking.id in settled:
            self.forking = None

    def _fork(self, item: log.Forked) -> None:
        point = item.point
        self.settings = self.settings.changed(configuration=point.configuration, requested=point.requested)
        self.news, self.reply, self.tokens = point.unfinished, point.reply, point.tokens
        self.turn = self.compaction = self.closed = self.date = None
        self.files = point.files or FilesRead(since=self.files.since)
        self.just_compacted, self.unsent_tokens, self.ladder = False, 0, Ladder()
        self.calls = {
            call_id: OpenCall(tool=tool, preview="", started=item.at, turn=0)
            for call_id, tool in (item.open_calls or {}).items()
        }
        if item.parent:
            self.lineage, self.spent = Lineage(parent=item.parent, seq=point.seq), Spent()
            self.stopping = self.parent = self.task_answer = None
            self.replies, self.agents, self.descendants_turns, self.background = (), 0, 0, {}
