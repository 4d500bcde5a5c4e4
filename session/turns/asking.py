"""The pure part of the Ask activity: what it needs to know of the state, and what it makes of a provider's error."""

from collections.abc import Sequence
from typing import Literal, Self

from dawam.session.commands import Failure
from dawam.session.context.builder import Context
from dawam.session.context.compaction import Plan, plan_compaction
from dawam.session.log.items import CompactionCause, Item, Remedy
from dawam.session.record import Record
from dawam.session.state import State

from .remedies import remedied, useful_remedies

Kind = Literal["transient", "permanent", "overflow"]
Cause = Literal["setup", "doubtful", "content", "reasoning", "images", "order", "call"]
"""What a provider's error points to.

setup      Nothing that a request's content could cause: a key, a quota, an address, an unknown model.
doubtful   Most likely that, or an outage. But the words leave room for the content.
content    It may lie in the content, and the words do not say where.
reasoning  Opaque reasoning that was sent back.
images     An image.
order      The order of the messages' roles.
call       The model wrote a tool call that the provider could not read.
"""


def failure_of(message: str, kind: Kind, cause: Cause | None, *, was_retried: bool = False) -> Failure:
    """With no cause, a permanent error may lie in the content, and a transient one is an outage."""
    if kind == "overflow":
        return Failure(message=message, overflow=True, cause="size")
    if cause is None and kind == "permanent":
        cause = "content"
    return Failure(message=message, cause=None if cause == "setup" else cause, down=was_retried or None)


def with_remedies(failure: Failure, window: Sequence[Item], refused: Context) -> Failure:
    if failure.cause in (None, "call"):
        return failure
    return failure.model_copy(update={"remedies": useful_remedies(window, refused)})


class Compacting(Record):
    cause: CompactionCause
    tokens: int
    open_calls: tuple[str, ...]
    remedy: Remedy | None = None
    """For a trial."""

    @classmethod
    def of(cls, cause: CompactionCause, state: State) -> Self:
        # A wait may change during the compaction. The next turn tells how it differs from what the model was told.
        calls = tuple(
            f"- {call_id} {call.tool}: {call.preview}{call.told and f' ({call.told})'}"
            for call_id, call in state.calls.open.items()
        )
        calls += tuple(
            f"- {one} {call.tool}: {call.preview} (in the background)" for one, call in state.calls.background.items()
        )
        return cls(cause=cause, tokens=state.context.tokens, open_calls=calls, remedy=state.turns.recovery.shrink)

    def plan(self, window: Sequence[Item]) -> Plan:
        return plan_compaction(remedied(window), self.cause, self.tokens, self.open_calls, self.remedy)


def with_omission(failure: Failure, plan: Plan) -> Failure:
    return failure.model_copy(update={"omission": plan.finish(failure=failure.message)}) if failure.cause else failure
