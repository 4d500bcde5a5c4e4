"""The summary that `find` returns. A run keeps it in its memo, so it can only gain fields: see docs/versions.md."""

import math
from typing import Self

from .inputs.interim import is_at_rest
from .record import Record
from .state import State
from .status import Phase, Status, TaskFailure, UsageStatus, calls_of, failure_of, phase_of
from .subagents.protocol import CallStatus

# A page carries each summary whole, and Temporal limits the size of a memo.
_MOST_CALLS = 10
_QUESTION_CHARACTERS = 300


class Summary(Record):
    """A session as it stood when its title, labels, state or held calls last changed, or its cost last doubled."""

    public = True

    session: str
    state: Phase
    labels: dict[str, str]
    parent: str | None
    held: tuple[CallStatus, ...]
    """The first calls of the tree that await approval or an answer, shortened. The status has all of them in full."""
    usage: UsageStatus
    updated: float
    """The time of that change."""
    title: str | None = None
    """The start of the first prompt, in one line of at most 80 characters."""
    failure: TaskFailure | None = None
    """Whether the last task failed or reached a limit. None once another has begun."""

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
            title=status.title,
            failure=status.failure,
        )


def summary_key(state: State) -> object:
    """The part of a summary whose change is worth a write to Temporal's visibility."""
    held = [(call.call_id, call.waits_for) for call in _held(state)]
    return state.title, state.settings.labels(), phase_of(state), failure_of(state), held, _usage(state)


def _usage(state: State) -> object:
    """The exact figures of a session at rest. While it works, only a doubling of its cost counts as a change."""
    spent = state.budget.spent
    if state.idle or is_at_rest(state):
        return spent
    if spent.unpriced_turns:
        return None
    if not spent.known_cost:
        return 0
    _, exponent = math.frexp(spent.known_cost)
    return (exponent,)  # In a tuple, so that an exponent of 0 differs from no cost.


def _held(state: State) -> list[CallStatus]:
    return [call for call in calls_of(state) if call.waits_for in ("approval", "question")]
