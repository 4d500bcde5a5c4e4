"""Commands, the work that a state wants done, and events, which tell the coordinator how it went."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from .calls.operations import Outcome
from .calls.state import OpenOperation
from .inputs import queue
from .inputs.inbox import ForkAt
from .log.items import Compacted, CompactionCause, ForkPoint, Remedy, Responded
from .record import Record
from .settings.configuration import Configuration
from .settings.fields import SettingsPatch
from .state import State
from .subagents.protocol import Diff

MAX_RUNNING_OPERATIONS = 500
"""The rest wait their turn. Temporal allows a workflow 2,000 pending activities."""
_MOST_PREVIEWS = 10
"""Each carries its call's text, and the commands of one workflow task must stay under Temporal's 4 MB."""


@dataclass(frozen=True)
class Configure:
    input_id: str | None
    """The `settings` control or the queued input that this is for."""
    patch: SettingsPatch
    overrides: SettingsPatch


@dataclass(frozen=True)
class Ask:
    turn: int
    compaction: CompactionCause | None


class Check(Record):
    reply: str
    output_schema: dict[str, Any]


@dataclass(frozen=True)
class Operate:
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
class Rewind:
    seq: int


@dataclass(frozen=True)
class Spawn:
    call_id: str
    operation: str


@dataclass(frozen=True)
class MonitorChild:
    """Make up for bulletins that did not get through, and notice a child that was terminated."""

    call_id: str
    operation: str
    session: str


Command = Configure | Ask | Check | Operate | Preview | Rewind | Spawn | MonitorChild


class Resolution(Record):
    configuration: Configuration
    host: str
    warnings: tuple[str, ...]


class Failure(Record):
    message: str
    overflow: bool = False
    cause: Literal["size", "reasoning", "images", "order", "content", "doubtful", "call"] | None = None
    """What in the request may be to blame for a provider's error. None if its content cannot be."""
    down: Literal[True] | None = None
    """The error was retried for as long as `retry_for` allows."""
    remedies: tuple[Remedy, ...] | None = None
    """Those that would change the refused request."""
    omission: Compacted | None = None
    """For a summary that was refused: the compaction as it would be without one."""
    attempts: int | None = None
    cut_off: int | None = None
    """How many of the attempts broke off, and so were paid for."""
    text: str | None = None
    """What the last of them had written."""
    may_retry: Literal[True] | None = None
    """Only the budget kept the turn from another attempt."""


class Verdict(Record):
    """Of a reply, against the output schema."""

    answer: str
    problem: str | None = None


class Rewound(Record):
    point: ForkPoint
    open_calls: dict[str, str]
    """The tool of each call that had no result yet."""
    background: tuple[str, ...] | None = None
    """The calls whose commands ran in the background."""
    recap: str | None = None
    """What the model is to be told of the items after the point."""


@dataclass(frozen=True)
class HostAway:
    """The host of an operation stayed away, and `successor` answered in its place."""

    successor: str
    may_have_started: bool


@dataclass(frozen=True)
class Started:
    session: str


CommandResult = Resolution | Responded | Compacted | Verdict | Outcome | HostAway | Diff | Rewound | Started | Failure


@dataclass(frozen=True)
class Event:
    command: Command
    result: CommandResult


def commands(state: State) -> dict[str, Command]:
    """All that should be under way now, by a key that stays the same for the same work.

    It follows from the state alone, so whoever takes a session over carries on by the same path. Replay calls this
    again, so it must give the same for every state that an earlier release could reach: see docs/versions.md.
    """
    wanted: dict[str, Command] = {}
    if configure := pending_change(state):
        wanted[f"settings {configure}"] = configure
    if state.turns.current:
        wanted[f"turn {state.turns.current.number}"] = Ask(state.turns.current.number, state.turns.current.compaction)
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
    return wanted


def _operations(state: State) -> list[Operate]:
    """Those to watch or cancel now."""
    sent = [
        Operate(
            call_id, open_operation, call.cancelling, f"{call.tool}: {call.preview}", calls is state.calls.background
        )
        for calls in (state.calls.open, state.calls.background)
        for call_id, call in calls.items()
        for open_operation in call.operations
        if open_operation.host
        and not (open_operation.outcome or open_operation.wait)
        and not _follows_a_change(state, call_id, open_operation)
    ]
    first_in_order = min(
        (one.open_operation.since for one in sent if one.open_operation.operation.in_order), default=math.inf
    )
    return [one for one in sent if one.open_operation.since <= first_in_order or one.cancel or one.in_background]


def _follows_a_change(state: State, call_id: str, open_operation: OpenOperation) -> bool:
    """Whether an earlier call of the same response has yet to change the same file."""
    if not open_operation.operation.file or state.calls.open[call_id].cancelling:
        return False
    earlier = [state.calls.open[other] for other in takewhile(lambda other: other != call_id, state.calls.open)]
    operations = [
        one
        for call in earlier
        if call.turn == state.calls.open[call_id].turn and not call.ended
        for one in call.operations
    ]
    return any(one.operation.file == open_operation.operation.file and not one.outcome for one in operations)


def pending_check(state: State) -> Check | None:
    schema = state.configuration.settings.output_schema if state.configuration else None
    return Check(reply=state.turns.reply, output_schema=schema) if state.turns.checking and schema is not None else None


def pending_change(state: State) -> Configure | None:
    """The settings to resolve next. A session that is only being stopped or forked resolves none.

    A control goes first, since it may correct what the others would fail on. Then comes what the inputs in the
    conversation need, then a queued or parked input, and last a deploy, which any of those would take up on the way.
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
