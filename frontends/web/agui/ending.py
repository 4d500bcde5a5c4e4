"""Decides when a run ends, and with which event. The session's work goes on whether or not a run is open."""

from collections.abc import Collection, Sequence

from ag_ui import core as ag

from dawam.frontends.web import redaction
from dawam.frontends.web.caller import Caller
from dawam.local import approval_card
from dawam.session.inputs import inbox
from dawam.session.inputs.interim import interim_answer
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import CallStatus

from .resuming import Verdict

Ending = ag.RunFinishedEvent | ag.RunErrorEvent


def ending(
    run: ag.RunAgentInput,
    state: State,
    awaited: Collection[str],
    sent: Sequence[inbox.Input],
    caller: Caller,
    diff_wait: approval_card.DiffWait,
) -> Ending | None:
    """The run's last event. It is None until each `awaited` input is settled, or waits for this caller."""
    calls, details = calls_of(state), caller.access.details
    waiting = {call.call_id for call in calls if call.waits_for}
    for one in sent:
        if isinstance(one.payload, inbox.CallControl):
            verdict = state.inputs.answer(one.id)
            if verdict.state == "pending":
                return None
            # If the call no longer waits, someone else decided it first. The run then goes on to show what followed.
            if verdict.state == "rejected" and one.payload.call_id in waiting:
                return ag.RunErrorEvent(message=redaction.answer(verdict, details=details).text, code=verdict.state)

    interrupts = [_interrupt(call) for call in calls if _is_interrupt(call, caller)]
    pending = [call.call_id for call in calls if call.waits_for == "client" and caller.may_answer(call)]
    answers = [interim_answer(state, input_id) or state.inputs.answer(input_id) for input_id in awaited]
    states = {answer.state for answer in answers}
    awaiting_diff = [call for call in calls if _is_interrupt(call, caller) and diff_wait.holds_back(call)]
    waits_for_others = "waiting" in states and not (interrupts or pending)
    if awaiting_diff or "pending" in states or waits_for_others:
        return None

    last = redaction.answer(answers[-1], details=details) if answers else None
    if last and last.state in ("failed", "limit", "rejected"):
        return ag.RunErrorEvent(message=last.text, code=last.state)
    outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)
    if interrupts:
        outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
    elif last and last.state == "stopped":
        outcome = ag.RunFinishedCancelledOutcome()
    result = last.text if last and last.state == "answered" else None
    return ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id, outcome=outcome, result=result)


def _is_interrupt(call: CallStatus, caller: Caller) -> bool:
    """A client must answer every interrupt before it can go on, so it gets none that it may not answer."""
    may_decide = {"approve", "deny"} <= set(caller.access.grants)
    return call.waits_for == "question" or (call.waits_for == "approval" and may_decide)


def _interrupt(call: CallStatus) -> ag.Interrupt:
    is_question = call.waits_for == "question"
    return ag.Interrupt(
        id=call.call_id,
        tool_call_id=call.call_id,
        subagent_run_id=call.call_id.rpartition("/")[0] or None,
        reason="input_required" if is_question else "tool_call",
        message=call.detail if is_question else _card(call),
        response_schema={"type": "string"} if is_question else Verdict.model_json_schema(),
        metadata=call.model_dump(mode="json", include={"unsandboxed", "diff"}, exclude_none=True) or None,
    )


def _card(call: CallStatus) -> str:
    """The whole approval request as text, for a client that shows only an interrupt's message."""
    rows = [*approval_card.argument_rows(call, call.arguments, "the tool call"), *approval_card.diff_rows(call)]
    warning = [approval_card.UNSANDBOXED] if call.unsandboxed else []
    return "\n".join([f"Approve {call.tool}?", *warning, *rows])
