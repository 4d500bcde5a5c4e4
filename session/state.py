"""What a session remembers of its log. Only `State.apply` changes it: live, on resume and in forks."""

from collections.abc import Iterable
from typing import Literal, Self, assert_never

from pydantic import ConfigDict, JsonValue

from . import budget, inbox
from . import items as log
from .inbox import SettingsPatch
from .items import AnswerState, CompactionCause, Item, StopReason
from .messages import Usage
from .operations import Operation, Outcome
from .record import Record, Versioned
from .settings import Configuration, Settings
from .text import preview

REMEMBERED_INPUTS = 200
"""How many settled inputs a rollover carries. Older ids are looked up in the store."""


class Answer(Record):
    public = True

    state: AnswerState
    text: str = ""


PENDING = Answer(state="pending")


class Job(Record):
    """An operation of an open call."""

    operation: Operation
    workspace: str
    context: JsonValue = None
    """These two are as they were when the call was made, however long it is held."""
    queue: str | None = None
    """The operations queue, if it is not the session's own."""
    host: str | None = None
    """None while the call is held."""
    since: int
    """The seq that sent it to that host."""
    outcome: Outcome | None = None


class OpenCall(Record):
    tool: str
    preview: str
    started: float
    turn: int
    jobs: tuple[Job, ...] = ()
    cancelling: bool = False

    @property
    def held(self) -> bool:
        return any(job.host is None and job.outcome is None for job in self.jobs)


class Lineage(Record):
    parent: str
    seq: int


class Spent(Record):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated_tokens: int = 0
    """Of turns for which the provider reported no usage."""
    known_cost: float = 0
    unpriced_turns: int = 0

    def add(self, usage: Usage | None, cost: float | None, estimate: int) -> "Spent":
        counted = usage or Usage()
        return Spent(
            input_tokens=self.input_tokens + counted.input_tokens,
            output_tokens=self.output_tokens + counted.output_tokens,
            cache_read_tokens=self.cache_read_tokens + (counted.cache_read_tokens or 0),
            cache_write_tokens=self.cache_write_tokens + (counted.cache_write_tokens or 0),
            estimated_tokens=self.estimated_tokens + (0 if usage else estimate),
            known_cost=self.known_cost + (cost or 0),
            unpriced_turns=self.unpriced_turns + (cost is None),
        )


class State(Versioned):
    """Small however long the log is: it holds no conversation. Heads and continuations store it."""

    model_config = ConfigDict(frozen=False)

    seq: int = 0
    at: float = 0
    task_queue: str | None = None
    lineage: Lineage | None = None
    closed: StopReason | None = None

    configuration: Configuration | None = None
    host: str | None = None
    requested: SettingsPatch | None = None
    """Settings to resolve before the next turn. If that fails they stay, since they may be restrictions."""
    changes: dict[str, SettingsPatch] = {}
    """Settings controls not yet resolved, by input id."""

    answers: dict[str, Answer] = {}
    """By input id, oldest first."""
    malformed: dict[str, str] = {}
    """Why each was rejected. These ids are still free."""
    forgetful: bool = False
    """Whether some ids are only in the store."""
    queued: dict[str, str] = {}
    waiting: list[str] = []
    """Inputs that no turn has seen."""
    working: list[str] = []
    """Inputs that the next answer is for."""
    last_answer: Answer | None = None

    turns: int = 0
    turn: log.Turn | None = None
    """The request in flight."""
    news: bool = False
    """Whether the model has yet to respond to something other than a waiting input."""
    reply: str = ""
    quiet_since: float = 0
    calls: dict[str, OpenCall] = {}
    calls_made: int = 0

    task_turns: int = 0
    task_started: float = 0
    corrections: int = 0
    spent: Spent = Spent()

    tokens: int = 0
    """The size of the last request and its response."""
    unsent_tokens: int = 0
    """About what the next request adds to that."""
    compaction: CompactionCause | None = None
    """A compaction that is due."""
    just_compacted: bool = False
    overflows: int = 0

    stopping: Literal["now", "when-idle"] | None = None
    forking: log.Controlled | None = None

    @classmethod
    def of(cls, items: Iterable[Item]) -> Self:
        state = cls()
        for item in items:
            state.apply(item)
        return state

    def draft(self) -> Self:
        """A copy that can change on its own."""
        containers = ("changes", "answers", "malformed", "queued", "waiting", "working", "calls")
        return self.model_copy(update={name: getattr(self, name).copy() for name in containers})

    def trimmed(self) -> Self:
        """A copy without old answers, for when the whole log is sealed."""
        state = self.draft()
        for input_id in list(self.answers)[:-REMEMBERED_INPUTS]:
            if self.answers[input_id].state != "pending":
                del state.answers[input_id]
                state.forgetful = True
        state.malformed = dict(list(self.malformed.items())[-REMEMBERED_INPUTS:])
        return state

    @property
    def busy(self) -> bool:
        """Whether some input wants turns."""
        return bool(self.waiting or self.working)

    @property
    def idle(self) -> bool:
        return not (
            self.busy or self.queued or self.turn or self.calls or self.changes or self.compaction or self.forking
        )

    @property
    def takes_mail(self) -> bool:
        """Inputs behind a stop or fork wait until it is complete."""
        return self.stopping != "now" and self.forking is None

    def requested_with(self, patch: SettingsPatch) -> SettingsPatch:
        """New settings replace those with a wrong name, which no later value could mend."""
        earlier = (self.requested or {}).items()
        return {name: value for name, value in earlier if not patch or name in Settings.model_fields} | patch

    def has_seen(self, input_id: str) -> bool:
        return input_id in self.answers

    def answer(self, input_id: str) -> Answer:
        if input_id in self.malformed and input_id not in self.answers:
            return Answer(state="rejected", text=self.malformed[input_id])
        return self.answers.get(input_id, Answer(state="unknown"))

    def apply(self, item: Item) -> None:
        self.seq, self.at = item.seq, item.at
        match item:
            case log.Opened():
                self.task_queue, self.closed = item.task_queue, None
                self.requested = self.requested_with(item.settings)
                self.changes = {input_id: patch | item.settings for input_id, patch in self.changes.items()}
            case log.Configured():
                self.configuration = item.configuration or self.configuration
                self.host, self.requested = item.host, None
            case log.Received(delivery="queue"):
                self._remember(item.id, PENDING)
                self.queued[item.id] = item.text
            case log.Received() | log.Dequeued():
                self.queued.pop(item.id, None)
                self._admit(item.id, self.waiting)
                self._grow(item.text)
            case log.Crashed():
                self._admit(item.id, self.waiting)
                self._grow(item.reason)
            case log.Controlled():
                self._control(item)
            case log.Rejected():
                if item.id:
                    self.malformed[item.id] = item.reason
            case log.Note():
                self.news = self.news or item.cause != "gap"
                self.corrections += item.cause == "correction"
                self._grow(item.text)
            case log.Turn():
                self._start_turn(item)
            case log.Responded():
                self._respond(item)
            case log.Compacted():
                self.turn, self.tokens, self.just_compacted = None, item.tokens, True
                if item.usage:
                    self.spent = self.spent.add(item.usage, item.cost, 0)
            case log.Aborted():
                self.news = self.news or not (self.turn and self.turn.compaction)
                self.turn = None
                if item.cause == "overflow":
                    self.compaction, self.overflows = "overflow", self.overflows + 1
            case log.Translated():
                jobs = tuple(self._job(operation, held=bool(item.held)) for operation in item.operations or ())
                self._update_call(item.call_id, jobs=jobs)
            case log.OperationChanged():
                self._change_operation(item)
            case log.Cancelling():
                self._update_call(item.call_id, cancelling=True)
            case log.Resulted():
                self.calls.pop(item.call_id, None)
                self.news = True
                self._grow(item.text, len(item.images or ()))
            case log.Answered():
                self._answer(item)
            case log.Forked():
                self._fork(item)
            case log.Closed():
                self.closed, self.stopping, self.compaction = item.reason, None, None
            case _:
                assert_never(item)

    def _remember(self, input_id: str, answer: Answer) -> None:
        self.answers.pop(input_id, None)
        self.answers[input_id] = answer

    def _admit(self, input_id: str, into: list[str]) -> None:
        self._remember(input_id, PENDING)
        into.append(input_id)
        self.task_turns = self.corrections = self.overflows = 0
        self.task_started = self.at

    def _grow(self, text: str, images: int = 0) -> None:
        window = self.configuration.context_window if self.configuration else budget.DEFAULT_CONTEXT_WINDOW
        self.unsent_tokens += budget.tokens(text[: budget.message_limit(window)], images)

    def _control(self, item: log.Controlled) -> None:
        if item.refusal:
            self._remember(item.id, Answer(state="rejected", text=item.refusal))
            return
        answer = Answer(state="answered")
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
                self.changes[item.id], answer = settings, PENDING
            case inbox.ForkAt():
                self.forking, answer = item, PENDING
            case inbox.Move(task_queue=task_queue):
                self.task_queue, self.requested = task_queue, self.requested or {}
        self._remember(item.id, answer)

    def _start_turn(self, item: log.Turn) -> None:
        self.turn, self.turns = item, item.number
        self.tokens, self.unsent_tokens = self.tokens + self.unsent_tokens, 0
        if item.compaction:
            self.compaction = None
        else:
            self.working, self.waiting = self.working + self.waiting, []
            self.news = self.just_compacted = False
            self.task_turns += 1

    def _respond(self, item: log.Responded) -> None:
        for call in item.calls or ():
            self.calls[call.id] = OpenCall(
                tool=call.name, preview=preview(call.arguments), started=item.at, turn=self.turns
            )
            self.calls_made += 1
        self.turn, self.reply, self.quiet_since, self.overflows = None, item.text or "", item.at, 0
        self.tokens = item.tokens
        self.spent = self.spent.add(item.usage, item.cost, item.tokens)

    def _job(self, operation: Operation, *, held: bool = False) -> Job:
        assert self.configuration
        settings = self.configuration.settings
        return Job(
            operation=operation,
            workspace=self.configuration.workspace,
            context=settings.context,
            queue=settings.operations_queue,
            host=None if held else self.host,
            since=self.seq,
        )

    def _update_call(self, call_id: str, **fields: object) -> None:
        self.calls[call_id] = self.calls[call_id].model_copy(update=fields)

    def _change_operation(self, item: log.OperationChanged) -> None:
        self.host = item.host or self.host

        def changed(job: Job) -> Job:
            if item.state == "pending" or item.state == "running":
                self.quiet_since = item.at
                return self._job(job.operation).model_copy(update={"workspace": job.workspace, "context": job.context})
            return job.model_copy(update={"outcome": item.outcome or Outcome(state=item.state)})

        jobs = self.calls[item.call_id].jobs
        self._update_call(item.call_id, jobs=tuple(changed(j) if j.operation.id == item.id else j for j in jobs))

    def _answer(self, item: log.Answered) -> None:
        answer, settled = Answer(state=item.state, text=item.text), set(item.inputs)
        if not settled.isdisjoint(self.waiting + self.working):
            self.last_answer = answer
            # What was left unfinished is there for a `continue` to take up.
            self.news = self.news or item.state != "answered"
        self.waiting = [input_id for input_id in self.waiting if input_id not in settled]
        self.working = [input_id for input_id in self.working if input_id not in settled]
        for input_id in item.inputs:
            self.changes.pop(input_id, None)
            self._remember(input_id, answer)
        if self.forking and self.forking.id in settled:
            self.forking = None

    def _fork(self, item: log.Forked) -> None:
        point = item.point
        self.configuration, self.requested = point.configuration, point.requested
        self.news, self.reply, self.tokens = point.unfinished, point.reply, point.tokens
        self.turn = self.compaction = self.closed = None
        self.just_compacted, self.unsent_tokens = False, 0
        self.calls = {
            call_id: OpenCall(tool=tool, preview="", started=item.at, turn=0)
            for call_id, tool in (item.open_calls or {}).items()
        }
        if item.parent:
            self.lineage, self.spent = Lineage(parent=item.parent, seq=point.seq), Spent()
            self.stopping = None
