"""What `find` tells of a session. A run keeps it in its memo, so it can only gain fields: see docs/versions.md."""

from typing import Self

from .labels import labels_of
from .record import Record
from .state import State
from .status import Phase, Status, UsageStatus, calls_of, phase_of
from .tree import CallStatus

# A page carries each summary whole, and Temporal limits the size of a memo.
_MOST_CALLS = 10
_QUESTION_CHARACTERS = 300


class Summary(Record):
    """A session as it stood when its labels, state or held calls last changed."""

    public = True

    session: str
    state: Phase
    labels: dict[str, str]
    parent: str | None
    held: tuple[CallStatus, ...]
    """The first calls of its tree that await approval or an answer, in short. The status has them all, and whole."""
    usage: UsageStatus
    updated: float
    """The time of that change."""

    @classmethod
    def of(cls, session: str, state: State) -> Self:
        status = Status.of(state)
        held = tuple(
            call.model_copy(
                update={"arguments": None, "diff": None, "detail": call.detail and call.detail[:_QUESTION_CHARACTERS]}
            )
            for call in _held(state)[:_MOST_CALLS]
        )
        return cls(
            session=session,
            state=status.state,
            labels=status.labels,
            parent=status.parent,
            held=held,
            usage=status.usage,
            updated=state.at,
        )


def gist(state: State) -> object:
    """The part of a summary whose change is worth a write to Temporal's visibility."""
    return labels_of(state), phase_of(state), [(call.call_id, call.waits_for) for call in _held(state)]


def _held(state: State) -> list[CallStatus]:
    return [call for call in calls_of(state) if call.waits_for in ("approval", "question")]
