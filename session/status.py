"""What a session tells of itself."""

from typing import Literal, Self

from .calls.state import OpenCall
from .log.items import AnswerState, StopReason
from .record import Record
from .state import Lineage, State
from .subagents.protocol import CallStatus, WaitsFor
from .text import parse_arguments

Phase = Literal["idle", "running", "stopping", "closed"]


class UsageStatus(Record):
    """Of the session and all its descendants."""

    turns: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None
    """In US dollars. None if the price of any turn is unknown."""


class Status(Record):
    public = True

    state: Phase
    seq: int
    model: str | None
    workspace: str | None
    task_queue: str | None
    turn: int | None
    """The request in flight."""
    running_calls: tuple[CallStatus, ...]
    """With those that wait, here or in a descendant."""
    pending_approvals: tuple[CallStatus, ...]
    usage: UsageStatus
    lineage: Lineage | None
    retries: int = 0
    """Attempts beyond the first of each turn. They are not in `usage`, which is not known for them."""
    waiting_for: str | None = None
    """A worker that the session cannot go on without."""
    parent: str | None = None
    """The session whose `Agent` call started this one."""
    agents: int = 0
    """How many descendants it has had."""
    labels: dict[str, str] = {}

    @classmethod
    def of(cls, state: State, waiting_for: str | None = None) -> Self:
        calls = calls_of(state)
        spent, configuration = state.budget.spent, state.configuration
        settings = configuration and (configuration.settings if state.busy else state.settings.now)
        upcoming = settings if state.busy else state.settings.upcoming
        return cls(
            state=phase_of(state),
            seq=state.seq,
            model=upcoming.model if settings and upcoming else None,
            workspace=settings.workspace if settings else None,
            task_queue=state.task_queue,
            turn=state.turns.current.number if state.turns.current else None,
            running_calls=tuple(call for call in calls if call.waits_for != "approval"),
            pending_approvals=tuple(call for call in calls if call.waits_for == "approval"),
            usage=UsageStatus(
                turns=state.turns.count + state.tree.descendants_turns,
                input_tokens=spent.input_tokens,
                output_tokens=spent.output_tokens,
                cache_read_tokens=spent.cache_read_tokens,
                cache_write_tokens=spent.cache_write_tokens,
                cost=None if spent.unpriced_turns else spent.known_cost,
            ),
            lineage=state.lineage,
            retries=state.turns.retries,
            waiting_for=waiting_for,
            parent=state.tree.parent.session if state.tree.parent else None,
            agents=state.tree.agents,
            labels=state.settings.labels(),
        )


def calls_of(state: State) -> list[CallStatus]:
    """The open calls, each followed by those of its descendants that are held or wait, and then the background."""
    calls = []
    for call_id, call in state.calls.open.items():
        child, operation = call.child, call.waiting_operation
        bulletin = child.bulletin if child else None
        calls.append(
            CallStatus(
                call_id=call_id,
                tool=call.tool,
                preview=call.preview,
                started=call.started,
                waits_for=_waits_for(call),
                detail=_progress(call) if child else (operation and operation.wait and operation.wait.what) or None,
                doing=bulletin.doing if bulletin else None,
                until=operation.until if operation else None,
                child=child.session if child else None,
                arguments=parse_arguments(call.arguments) if call.held and call.arguments is not None else None,
                always=call.always if call.held else None,
                unsandboxed=call.unsandboxed if call.held else None,
                diff=call.diff if call.held else None,
            )
        )
        # Nothing can be approved or answered any more in a child that is being stopped.
        if bulletin and operation and not call.cancelling:
            calls += [
                one.model_copy(
                    update={"call_id": f"{call_id}/{one.call_id}", "session": one.session or bulletin.session}
                )
                for one in bulletin.calls or ()
            ]
    return calls + [
        CallStatus(call_id=call_id, tool=call.tool, preview=call.preview, started=call.started, background=True)
        for call_id, call in state.calls.background.items()
        if call_id not in state.calls.open
    ]


def _waits_for(call: OpenCall) -> WaitsFor | None:
    operation = call.waiting_operation
    if call.held:
        return "approval"
    if operation and call.child and not call.child.granted:
        return "slot"
    return operation.wait.on if operation and operation.wait else None


def _progress(call: OpenCall) -> str | None:
    if not (call.child and (bulletin := call.child.bulletin)):
        return None
    turns = f"{bulletin.turns} {'turn' if bulletin.turns == 1 else 'turns'}"
    return f"{turns}, last {bulletin.doing}" if bulletin.doing else turns


def phase_of(state: State) -> Phase:
    if state.closed:
        return "closed"
    if state.stopping == "now":
        return "stopping"
    return "idle" if state.idle else "running"


class Ending(Record):
    """The workflow's result: the last answer, and why the session stopped."""

    public = True

    state: AnswerState
    answer: str
    reason: StopReason
