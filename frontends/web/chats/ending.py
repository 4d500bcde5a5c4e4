"""Decides when a run ends, and how. The session's work goes on whether or not a run is open."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dawam.frontends.web import redaction
from dawam.frontends.web.caller import Caller
from dawam.local.approval_card import DiffWait
from dawam.session.inputs import inbox
from dawam.session.inputs.interim import interim_answer
from dawam.session.inputs.state import Answer
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import CallStatus


@dataclass(frozen=True)
class Ending:
    answer: Answer
    """The redacted answer to the last awaited input, or to a refused control. With neither, its state is `unknown`."""
    calls: Sequence[CallStatus]
    """The calls that wait for this caller."""

    @property
    def is_error(self) -> bool:
        return self.answer.state in ("failed", "limit", "rejected")


def ending(
    state: State, awaited: Collection[str], sent: Sequence[inbox.Input], caller: Caller, diff_wait: DiffWait
) -> Ending | None:
    """None until each `awaited` input is settled, or waits for this caller."""
    details, own_calls = caller.access.details, calls_for(caller, state)
    waiting = {call.call_id for call in calls_of(state) if call.waits_for}
    for one in sent:
        if isinstance(one.payload, inbox.CallControl):
            verdict = state.inputs.answer(one.id)
            if verdict.state == "pending":
                return None
            # If the call no longer waits, someone else decided it first. The run then goes on to show what followed.
            if verdict.state == "rejected" and one.payload.call_id in waiting:
                return Ending(redaction.answer(verdict, details=details), own_calls)

    answers = [interim_answer(state, input_id) or state.inputs.answer(input_id) for input_id in awaited]
    states = {answer.state for answer in answers}
    awaiting_diff = [call for call in own_calls if diff_wait.holds_back(call)]
    waits_for_others = "waiting" in states and not own_calls
    if awaiting_diff or "pending" in states or waits_for_others:
        return None
    last = answers[-1] if answers else Answer(state="unknown")
    return Ending(redaction.answer(last, details=details), own_calls)


def calls_for(caller: Caller, state: State) -> list[CallStatus]:
    """The calls that wait for this caller. A client must answer them all, so it gets none that it may not answer."""
    may_decide = {"approve", "deny"} <= set(caller.access.grants)
    return [
        call for call in calls_of(state) if caller.may_answer(call) or (call.waits_for == "approval" and may_decide)
    ]
