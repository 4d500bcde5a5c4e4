"""Commands, the work that a state wants done, and events, which tell the coordinator how it went."""

from dataclasses import dataclass

from .inbox import ForkAt, SettingsPatch
from .items import Compacted, CompactionCause, ForkPoint, Responded
from .operations import Outcome
from .record import Record
from .settings import Configuration
from .state import Job, State

MAX_RUNNING_OPERATIONS = 500
"""The rest wait their turn. Temporal allows a workflow 2,000 pending activities."""


@dataclass(frozen=True)
class Configure:
    input_id: str | None
    patch: SettingsPatch


@dataclass(frozen=True)
class Ask:
    turn: int
    compaction: CompactionCause | None


@dataclass(frozen=True)
class Operate:
    call_id: str
    job: Job
    cancel: bool
    summary: str


@dataclass(frozen=True)
class Rewind:
    seq: int


Command = Configure | Ask | Operate | Rewind


class Resolution(Record):
    configuration: Configuration
    host: str
    warnings: tuple[str, ...]


class Failure(Record):
    message: str
    overflow: bool = False


class Rewound(Record):
    point: ForkPoint
    open_calls: dict[str, str]
    """The tool of each call that had no result yet."""


@dataclass(frozen=True)
class HostAway:
    """The host of an operation stayed away, and `successor` answered in its place."""

    successor: str
    may_have_started: bool


@dataclass(frozen=True)
class Event:
    command: Command
    result: Resolution | Responded | Compacted | Outcome | HostAway | Rewound | Failure


def commands(state: State) -> dict[str, Command]:
    """All that should be under way now, by a key that stays the same for the same work.

    It follows from the state alone, so whoever takes a session over carries on by the same path.
    """
    wanted: dict[str, Command] = {}
    if configure := pending_change(state):
        wanted[f"settings {configure}"] = configure
    if state.turn:
        wanted[f"turn {state.turn.number}"] = Ask(state.turn.number, state.turn.compaction)
    if state.forking and isinstance(state.forking.control, ForkAt) and not state.calls:
        wanted[f"fork {state.forking.seq}"] = Rewind(state.forking.control.at)
    jobs = [
        Operate(call_id, job, call.cancelling, f"{call.tool}: {call.preview}")
        for call_id, call in state.calls.items()
        for job in call.jobs
        if job.host and not job.outcome
    ]
    for operate in jobs[:MAX_RUNNING_OPERATIONS]:
        wanted[f"operation {operate.job.operation.id} {operate.job.since} {operate.cancel}"] = operate
    return wanted


def pending_change(state: State) -> Configure | None:
    """The settings to resolve next. A session that is only being stopped or forked resolves none."""
    if state.closed or not state.takes_mail:
        return None
    # A change waits for a worker on its operations queue. If that was mistyped, only a later change can mend it.
    queue = {name: patch[name] for patch in state.changes.values() for name in patch.keys() & {"operations_queue"}}
    for input_id, patch in state.changes.items():
        return Configure(input_id, state.requested_with(patch | queue))
    if state.requested is not None and (state.busy or state.compaction):
        return Configure(None, state.requested)
    return None
