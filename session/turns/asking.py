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
Cause = Literal["setup", "doubtful", "content", "reasoning", "documents", "images", "order", "call"]
"""What a provider's error points to.

setup      Nothing that a request's content could cause: a key, a quota, an address, an unknown model.
doubtful   Most likely the setup or an outage, but the message does not rule out the content.
content    The cause may lie in the content, and the message does not say where.
reasoning  Opaque reasoning that was sent back.
documents  A PDF.
images     An image.
order      The order of the messages' roles.
call       The model wrote a tool call that the provider could not read.
"""


def failure_of(message: str, kind: Kind, cause: Cause | None, *, was_retried: bool = False) -> Failure:
    """If the adapter gives no cause, a permanent error is blamed on the content, and a transient one on an outage."""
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
    """What the Ask activity needs in order to plan a compaction."""

    cause: CompactionCause
    tokens: int
    open_calls: tuple[str, ...]
    remedy: Remedy | None = None
    """The remedy that asks for this compaction, if it is a trial."""

    @classmethod
    def of(cls, cause: CompactionCause, state: State) -> Self:
        lines = []
        for call_id, call in state.calls.open.items():
            # Use what the model was last told. If the wait has changed since, the next turn says so.
            awaits = f" ({call.told})" if call.told else ""
            lines.append(f"- {call_id} {call.tool}: {call.preview}{awaits}")
        for call_id, call in state.calls.background.items():
            lines.append(f"- {call_id} {call.tool}: {call.preview} (in the background)")
        return cls(
            cause=cause, tokens=state.context.tokens, open_calls=tuple(lines), remedy=state.turns.recovery.shrink
        )

    def plan(self, window: Sequence[Item]) -> Plan:
        return plan_compaction(remedied(window), self.cause, self.tokens, self.open_calls, self.remedy)


def with_omission(failure: Failure, plan: Plan) -> Failure:
    return failure.model_copy(update={"omission": plan.finish(failure=failure.message)}) if failure.cause else failure
