"""Going on without a part of the past: after a part of the log was lost, or after a reset in Temporal.

A run's items are only in Temporal's history until the run seals them into the store. If that history is deleted first,
or the store is restored from an old backup, the log has a gap. The work of the lost items has still happened: files
were changed and messages sent. A model that simply went on from the last item would do it all again.

So after a gap:

1. The task under way is stopped, and no turn starts until a new input arrives.
2. Running calls are cancelled, since their hosts know what became of them. Other open calls end as lost.
3. A note tells the model that something is missing, and lists what can still be read of it.
4. The ids of lost inputs stay used, as far as they are known, so that a redelivery does not run again.
5. New calls skip many numbers, so that a late approval of a lost call cannot reach a new one.

A reset loses nothing. It is recorded as a fork, with a note that lists what happened after the fork point.
"""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Annotated

from pydantic import Field

from dawam.session.budget.spent import Estimate, Spent
from dawam.session.calls.lifecycle import Calls
from dawam.session.calls.operations import Outcome
from dawam.session.inputs.inbox import ExternalInput
from dawam.session.inputs.state import Answer
from dawam.session.record import Record
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.text import shorten

from . import items as log
from .draft import Draft
from .items import Item, used_ids

_MISSING = (
    "Part of this session is missing, since neither Temporal nor the store has it any more. Inputs and work from that "
    "time are not shown, though the work may have taken effect. Check before you repeat any of it."
)
_STILL_KNOWN = "This much is known of it:"
_TAKEN_BACK = "The session was reset to this point. What happened afterwards was not undone, so do not repeat it:"
_STOPPED = Answer(state="stopped", text="part of the session's log was lost, so this may have been done in part")
_UNKNOWN = Outcome(
    state="lost",
    error="Outcome unknown: this call was waiting when a part of the log was lost. It may have run and taken effect.",
)
_RECAP_CHARACTERS = 30_000
_ENTRY_CHARACTERS = 400
_SKIPPED_CALLS = 1000
"""New calls skip at least this many numbers. Lost calls used the next ones, as do their subagents' ids."""


class Loss(Record):
    """What is still known of the lost part of a log, from the items that can be read beyond the gap."""

    answers: dict[str, Answer] = {}
    recap: str = ""
    spent: Estimate | None = None
    replies: tuple[Annotated[log.ReplyOwed | log.Replied, Field(discriminator="kind")], ...] = ()
    earlier_gaps: int | None = None
    """How many runs have already gone on from this same gap, and were then lost too."""

    @classmethod
    def of(cls, items: Sequence[Item], maybe_taken: Iterable[str]) -> "Loss":
        """`maybe_taken` has the ids of inputs that a lost step may have taken."""
        answers = dict.fromkeys([*maybe_taken, *used_ids(items), *_never_joined(items)], _STOPPED)
        for item in items:
            if isinstance(item, log.Answered):
                answers |= dict.fromkeys(item.inputs, Answer.of(item))
        paid = [Estimate(tokens=one.tokens, cost=one.cost or 0) for one in items if isinstance(one, log.Responded)]
        replies = tuple(item for item in items if isinstance(item, log.ReplyOwed | log.Replied))
        return cls(answers=answers, recap=_recap(items), spent=sum(paid, Estimate()) if paid else None, replies=replies)

    def reaching(self, total: Spent, logged: Spent) -> "Loss":
        """Count as lost whatever the session is known to have spent beyond what its log accounts for."""
        lost = Estimate(tokens=total.tokens - logged.tokens, cost=max(total.known_cost - logged.known_cost, 0))
        return self.model_copy(update={"spent": lost.or_more(self.spent)}) if lost.tokens > 0 else self

    def followed_by(self, later: "Loss") -> "Loss":
        """Add the loss of the run that was to record this one."""
        more = {"answers": later.answers | self.answers, "earlier_gaps": (self.earlier_gaps or 0) + 1}
        return self.model_copy(update=more)


def last_settings(items: Sequence[Item]) -> SettingsPatch:
    """The last settings among lost items. They are kept, so that a gap lifts no restriction."""
    for item in reversed(items):
        if isinstance(item, log.Configured) and item.configuration:
            return State.of([item]).settings.to_keep
    return {}


def record_gap(draft: Draft, calls: Calls, loss: Loss) -> None:
    state = draft.state
    draft.abort_turn()
    for call_id in [one for one in state.calls.open if one not in state.calls.background]:
        call = state.calls.open[call_id]
        if call.running or (call.child and call.child.granted):
            calls.cancel(call_id)  # Its host or its child knows what became of it.
            continue
        for operation in call.operations:
            calls.end(call_id, operation.id, _UNKNOWN)
    for input_id, answer in loss.answers.items():
        is_waiting = input_id in (*state.inputs.unanswered, *state.inputs.queued)
        if is_waiting or not state.inputs.has_seen(input_id):
            draft.answer([input_id], answer.state, answer.text)
    draft.abandon_inputs(_STOPPED.text)
    for item in loss.replies:
        draft.add(item)
    text = f"{_MISSING} {_STILL_KNOWN}\n{loss.recap}" if loss.recap else _MISSING
    thousands = math.ceil(state.calls.made / _SKIPPED_CALLS) + 1 + (loss.earlier_gaps or 0)
    draft.add(log.Note(cause="gap", text=text, calls_made=thousands * _SKIPPED_CALLS))


def recap_after(items: Sequence[Item], seq: int, open_calls: Container[str]) -> str | None:
    """What to tell the model of the items that a fork at `seq` leaves behind, if anything happened in them."""
    recap = _recap(items, seq, open_calls)
    return f"{_TAKEN_BACK}\n{recap}" if recap else None


def _never_joined(items: Sequence[Item]) -> dict[str, log.Arrived]:
    """By id, the inputs that were queued, and that neither joined the conversation nor were rejected by a worker."""
    queued: dict[str, log.Arrived] = {}
    for item in items:
        if isinstance(item, log.Arrived):
            queued[item.input.id] = item
        elif isinstance(item, log.Rejected) and item.id and item.digest is None:
            queued.pop(item.id, None)
        elif joined := log.input_id(item):
            queued.pop(joined, None)
    return queued


def _recap(items: Sequence[Item], after: int = 0, open_calls: Container[str] = ()) -> str:
    entries: list[tuple[str, str]] = []
    never_joined = _never_joined(items)
    for item in items:
        match item:
            case log.Responded():
                calls = [call for call in item.calls or () if item.seq > after or call.id in open_calls]
                entries += [(f"You called {call.name} as {call.id}", call.arguments) for call in calls]
                if item.seq > after and item.text:
                    entries.append(("You said", item.text))
            case log.Received() if item.seq > after:
                entries.append(("The user said", item.text))
            # The model must not see text whose settings never took effect.
            case log.Arrived(input=ExternalInput(settings=None, overrides=None) as plain) if item.seq > after:
                if never_joined.get(plain.id) is item:
                    entries.append(("The user said", plain.text))
            case log.Resulted() | log.Exited() if item.seq > after:
                entries.append((f"The result of {item.call_id}", item.text))
    lines = (f"- {what}: {shorten(text, _ENTRY_CHARACTERS)}" for what, text in entries)
    return shorten("\n".join(lines), _RECAP_CHARACTERS)
