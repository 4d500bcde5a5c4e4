"""What a session tells of itself."""

from typing import Literal, Self

from .items import AnswerState, StopReason
from .record import Record
from .state import Lineage, State


class CallStatus(Record):
    call_id: str
    tool: str
    preview: str
    """The arguments in one line. The log has them whole."""
    started: float


class UsageStatus(Record):
    turns: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None
    """In US dollars. None if the price of any turn is unknown."""


class Status(Record):
    public = True

    state: Literal["idle", "running", "stopping", "closed"]
    seq: int
    model: str | None
    workspace: str | None
    task_queue: str | None
    turn: int | None
    """The request in flight."""
    running_calls: tuple[CallStatus, ...]
    pending_approvals: tuple[CallStatus, ...]
    usage: UsageStatus
    lineage: Lineage | None
    waiting_for: str | None = None
    """A worker that the session cannot go on without."""

    @classmethod
    def of(cls, state: State, waiting_for: str | None = None) -> Self:
        def calls(held: bool) -> tuple[CallStatus, ...]:
            return tuple(
                CallStatus(call_id=call_id, tool=call.tool, preview=call.preview, started=call.started)
                for call_id, call in state.calls.items()
                if call.held == held
            )

        spent, configuration = state.spent, state.configuration
        return cls(
            state="closed"
            if state.closed
            else "stopping"
            if state.stopping == "now"
            else "idle"
            if state.idle
            else "running",
            seq=state.seq,
            model=configuration.model if configuration else None,
            workspace=configuration.workspace if configuration else None,
            task_queue=state.task_queue,
            turn=state.turn.number if state.turn else None,
            running_calls=calls(held=False),
            pending_approvals=calls(held=True),
            usage=UsageStatus(
                turns=state.turns,
                input_tokens=spent.input_tokens,
                output_tokens=spent.output_tokens,
                cache_read_tokens=spent.cache_read_tokens,
                cache_write_tokens=spent.cache_write_tokens,
                cost=None if spent.unpriced_turns else spent.known_cost,
            ),
            lineage=state.lineage,
            waiting_for=waiting_for,
        )


class Ending(Record):
    """The workflow's result: the last answer, and why the session stopped."""

    public = True

    state: AnswerState
    answer: str
    reason: StopReason
