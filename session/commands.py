"""Commands, which are the work that a state calls for, and events, which tell the coordinator how that work ended.

The coordinator never starts anything. It only appends items, and `commands` derives from the resulting state all the
work that should be under way. After each step, the step loop compares that with what is under way: it starts each
command whose key is new, and cancels each whose key has gone.

That is why no special code is needed to recover. A run that follows a rollover, a crash or a fork has only the state,
and starts the same work by the same path. It is also how work is cancelled: an `aborted` item clears the current turn,
so its key disappears, and its activity is cancelled.

A key must change exactly when the work must start again. The key of an operation, for example, has the seq at which it
was sent to its host, and whether it is being cancelled.
"""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, Self

from .calls.files_read import ALL_LINES, FileUse
from .calls.instructions import instructions_text
from .calls.operations import Outcome, Result, ResultCause
from .calls.state import OpenOperation
from .files import LoggedFile, Placed
from .hooks.protocol import Decision
from .inputs import queue
from .inputs.inbox import ForkAt
from .log.items import Compacted, CompactionCause, ForkPoint, Remedy, Responded
from .record import Record
from .settings.configuration import Configuration
from .settings.fields import SettingsPatch
from .state import State
from .subagents.protocol import Diff

MAX_RUNNING_OPERATIONS = 500
"""Further operations wait until some end. Temporal allows a workflow 2,000 pending activities."""
_MOST_RESULT_REVIEWS = 20
_MOST_PREVIEWS = 10
"""Each preview carries its call's text, and the commands of one workflow task must stay under Temporal's 4 MB."""


@dataclass(frozen=True)
class Configure:
    """Have a worker resolve settings into a configuration."""

    input_id: str | None
    """The `settings` control or the queued input that this is for."""
    patch: SettingsPatch
    overrides: SettingsPatch


@dataclass(frozen=True)
class Ask:
    """Send a request to the model, for its next response or for a summary."""

    turn: int
    compaction: CompactionCause | None


class Check(Record):
    """Check a reply against the output schema."""

    reply: str
    output_schema: dict[str, Any]


@dataclass(frozen=True)
class Operate:
    """Have a host run an operation, or attach to it if it has started, or cancel it."""

    call_id: str
    open_operation: OpenOperation
    cancel: bool
    summary: str
    in_background: bool = False


@dataclass(frozen=True)
class Preview:
    """Ask the host how a held call would change its file."""

    call_id: str
    open_operation: OpenOperation


@dataclass(frozen=True)
class PlaceUploads:
    """Have the host put new uploads in the workspace, and say where they are."""

    files: tuple[LoggedFile, ...]


@dataclass(frozen=True)
class Rewind:
    """Read the log through `seq`, for a fork."""

    seq: int


@dataclass(frozen=True)
class Spawn:
    """Start the child session of an `Agent` call."""

    call_id: str
    operation: str


@dataclass(frozen=True)
class MonitorChild:
    """Make up for bulletins that did not get through, and notice a child that was terminated."""

    call_id: str
    operation: str
    session: str


@dataclass(frozen=True)
class ReviewInput:
    """Ask the hooks about the first pending input."""

    input_id: str


@dataclass(frozen=True)
class ReviewCalls:
    """Ask the hooks about the calls of the last response."""

    call_ids: tuple[str, ...]


@dataclass(frozen=True)
class ReviewResult:
    """Show a call's result to the hook `after_call`."""

    call_id: str


@dataclass(frozen=True)
class FetchInstructions:
    """Ask the hook `instructions`, which has been due since the item `seq`."""

    seq: int


HookCommand = ReviewInput | ReviewCalls | ReviewResult | FetchInstructions
Command = Configure | Ask | Check | Operate | Preview | PlaceUploads | Rewind | Spawn | MonitorChild | HookCommand


class Resolution(Record):
    """The result of `Configure`."""

    configuration: Configuration
    host: str
    warnings: tuple[str, ...]


class Failure(Record):
    """The result of any command that failed. All but `message` is about a request to the model."""

    message: str
    overflow: bool = False
    cause: Literal["size", "reasoning", "documents", "images", "order", "content", "doubtful", "call"] | None = None
    """What in the request may have caused a provider's error, as `turns/asking.py` lists. None if nothing can have."""
    down: Literal[True] | None = None
    """The error was retried for as long as `retry_for` allows."""
    remedies: tuple[Remedy, ...] | None = None
    """The remedies that would change the refused request."""
    omission: Compacted | None = None
    """If a request for a summary was refused: the same compaction without a summary."""
    attempts: int | None = None
    cut_off: int | None = None
    """How many of the attempts broke off, and so were paid for."""
    text: str | None = None
    """What the model had written when the last of those attempts broke off."""
    may_retry: Literal[True] | None = None
    """The activity stopped retrying only because the room reserved in the budget was used up."""
    by_hook: Literal["refused", "failed"] | None = None
    """A hook ended the work, so no other model is asked."""
    digest: str | None = None


class Verdict(Record):
    """The result of `Check`."""

    answer: str
    problem: str | None = None


class Rewound(Record):
    """The result of `Rewind`: what a fork needs to know of the session at its fork point."""

    point: ForkPoint
    open_calls: dict[str, str]
    """The tool of each call that had no result yet."""
    background: tuple[str, ...] | None = None
    """The calls whose commands ran in the background."""
    recap: str | None = None
    """What the model is to be told of the items after the point."""


class HostStatus(Record):
    """What a worker knows of the host that it was asked about."""

    answered_by: str
    """The worker's own host."""
    unseen: float = 0
    """The seconds since the other host was last seen."""
    is_away: bool = False
    """The other host has stopped or fallen silent. It may still come back."""


@dataclass(frozen=True)
class HostAway:
    """The host of an operation stayed away, and `successor` answered in its place."""

    successor: str
    may_have_started: bool


@dataclass(frozen=True)
class Started:
    """The result of `Spawn`."""

    session: str


class Decisions(Record):
    """The result of `ReviewInput` and `ReviewCalls`."""

    by_id: dict[str, Decision]


class ReviewedResult(Record):
    """The result of `ReviewResult`."""

    result: Result
    cause: ResultCause | None = None
    file: FileUse | None = None

    @property
    def for_hook(self) -> Result:
        """All that the model would get: the result, and then the instructions of subfolders that come with it."""
        return self.result.model_copy(update={"text": self.result.text + self._instructions})

    def replaced_by(self, other: Result) -> Self:
        """A change to a file stays on record, for undo. Lines that were read no longer count as seen.

        Instructions that the hook has left as they were go on apart from the text. Those that it has changed are now a
        part of the text, and count as given. Those that it has cut off, heading and all, come with a later call.
        """
        if not (file := self.file):
            return self.model_copy(update={"result": other})
        if self._instructions and self._instructions in other.text:
            other = other.model_copy(update={"text": other.text.replace(self._instructions, "")})
        else:
            given = tuple(
                one.model_copy(update={"text": None})
                for one in file.instructions or ()
                if (one.text or "").partition("\n")[0] in other.text
            )
            file = file.model_copy(update={"instructions": given or None})
        if not file.changed:
            file = file.model_copy(update={"unseen": ALL_LINES})
        return self.model_copy(update={"result": other, "file": file})

    @property
    def _instructions(self) -> str:
        text = instructions_text(self.file.instructions if self.file else None)
        return text and f"\n\n{text}"


def withheld(why: str) -> Result:
    # Say that the call ran, so that the model does not repeat it.
    return Result(text=f"The call ran, but its result is withheld: {why}", is_error=True)


class Instructions(Record):
    """The result of `FetchInstructions`."""

    text: str | None = None


CommandResult = (
    Resolution | Responded | Compacted | Verdict | Outcome | HostAway | Diff | Placed | Rewound | Started | Failure
    | Decisions | ReviewedResult | Instructions
)  # fmt: skip


@dataclass(frozen=True)
class Event:
    command: Command
    result: CommandResult


def commands(state: State) -> dict[str, Command]:
    """All the work that should be under way now, by a key that stays the same for the same work.

    Replay calls this again. So for every state that an earlier release could reach, it must return the same keys in the
    same order: see docs/versions.md.
    """
    wanted: dict[str, Command] = {}
    if configure := pending_change(state):
        wanted[f"settings {configure}"] = configure
    if state.turns.current:
        wanted[f"turn {state.turns.current.number}"] = Ask(state.turns.current.number, state.turns.current.compaction)
    if placing := pending_uploads(state):
        wanted[f"uploads {placing.files[-1].seq}"] = placing
    if check := pending_check(state):
        wanted[f"check {state.turns.checking}"] = check
    if state.forking and isinstance(state.forking.control, ForkAt) and not state.calls.are_ending:
        wanted[f"fork {state.forking.seq}"] = Rewind(state.forking.control.at)
    for operate in _operations(state)[:MAX_RUNNING_OPERATIONS]:
        wanted[f"operation {operate.open_operation.id} {operate.open_operation.since} {operate.cancel}"] = operate
    for call_id in [call_id for call_id, call in state.calls.open.items() if call.awaits_diff][:_MOST_PREVIEWS]:
        open_operation = state.calls.open[call_id].operations[0]
        wanted[f"diff {open_operation.id}"] = Preview(call_id, open_operation)
    for call_id, call in state.calls.open.items():
        if call.child and call.child.granted and call.waiting_operation:
            operation = call.waiting_operation.id
            if call.child.session:
                wanted[f"attend {operation}"] = MonitorChild(call_id, operation, call.child.session)
            else:
                wanted[f"spawn {operation}"] = Spawn(call_id, operation)
    return wanted | _for_hooks(state)


def _for_hooks(state: State) -> dict[str, Command]:
    wanted: dict[str, Command] = {}
    if state.hooks.input and state.reads_inputs:
        wanted[f"review input {state.hooks.input.seq}"] = ReviewInput(state.hooks.input.id)
    if instructions := pending_instructions(state):
        wanted[f"instructions {instructions.seq}"] = instructions
    if call_ids := tuple(call_id for call_id, call in state.calls.open.items() if call.unreviewed):
        wanted[f"review calls {state.turns.count}"] = ReviewCalls(call_ids)
    for call_id in state.results_under_review[:_MOST_RESULT_REVIEWS]:
        wanted[f"review result {call_id} {call_id in state.calls.open}"] = ReviewResult(call_id)
    return wanted


def pending_instructions(state: State) -> FetchInstructions | None:
    """The hook is asked just before a turn, when the settings that the turn will have are in effect."""
    if state.hooks.instructions_due and state.wants_turn and not (state.turns.current or pending_change(state)):
        return FetchInstructions(state.hooks.instructions_due) if state.configuration and state.reads_inputs else None
    return None


def _operations(state: State) -> list[Operate]:
    """The operations that need an activity now, to run them or to cancel them."""
    sent = []
    for calls, in_background in ((state.calls.open, False), (state.calls.background, True)):
        for call_id, call in calls.items():
            summary = f"{call.tool}: {call.preview}"
            for operation in call.operations:
                is_with_host = operation.host and not (operation.outcome or operation.wait)
                if is_with_host and not _follows_a_change(state, call_id, operation):
                    sent.append(Operate(call_id, operation, call.cancelling, summary, in_background))
    # An `in_order` operation holds back those sent after it, but not a cancel or a command in the background.
    barrier = min((one.open_operation.since for one in sent if one.open_operation.operation.in_order), default=math.inf)
    return [one for one in sent if one.open_operation.since <= barrier or one.cancel or one.in_background]


def _follows_a_change(state: State, call_id: str, open_operation: OpenOperation) -> bool:
    """Whether an earlier call of the same response has yet to change the same file."""
    file, calls = open_operation.operation.file, state.calls.open
    if not file or calls[call_id].cancelling:
        return False
    earlier = [calls[other] for other in takewhile(lambda other: other != call_id, calls)]
    unfinished = [call for call in earlier if call.turn == calls[call_id].turn and not call.ended]
    return any(one.operation.file == file and not one.outcome for call in unfinished for one in call.operations)


def pending_uploads(state: State) -> PlaceUploads | None:
    """Uploads are placed only once the settings are resolved, since those name the workspace."""
    if state.files.unplaced and state.configuration and state.busy and state.reads_inputs and not pending_change(state):
        return PlaceUploads(state.files.unplaced)
    return None


def pending_check(state: State) -> Check | None:
    if not (state.turns.checking and state.configuration):
        return None
    schema = state.configuration.settings.output_schema
    return None if schema is None else Check(reply=state.turns.reply, output_schema=schema)


def pending_change(state: State) -> Configure | None:
    """The settings to resolve next. A session that is closed, or is being stopped or forked, resolves none.

    A `settings` control goes first, since it may correct what the others would fail on. Then come the settings that the
    inputs in the conversation need, and then those of a queued or suspended input. A deploy comes last, because
    resolving any of the others takes it up too.
    """
    if state.closed or not state.reads_inputs:
        return None
    settings = state.settings
    if change := settings.first_change():
        return Configure(*change, state.overrides)
    if settings.requested is not None and (state.busy or state.context.compaction):
        return Configure(None, settings.requested, state.overrides)
    if queued := queue.to_resolve(state):
        patch = settings.to_resolve(settings.sent_with(queued.input))
        return Configure(queued.input.id, patch, queue.overrides_of(state, queued.input))
    if (overrides := queue.to_unsuspend(state)) is not None:
        return Configure(None, settings.requested or {}, overrides)
    if state.has_old_deploy and state.busy:
        return Configure(None, {}, state.overrides)
    return None
