"""The last event of a run. `chats/ending.py` decides when that comes."""

from ag_ui import core as ag

from dawam.frontends.web.chats.decisions import card, card_fields
from dawam.frontends.web.chats.ending import Ending
from dawam.session.subagents.protocol import CallStatus

from .resuming import Verdict


def last_event(run: ag.RunAgentInput, ending: Ending) -> ag.RunFinishedEvent | ag.RunErrorEvent:
    answer = ending.answer
    if ending.is_error:
        return ag.RunErrorEvent(message=answer.text, code=answer.state)
    pending = [call.call_id for call in ending.calls if call.waits_for == "client"]
    outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)
    if interrupts := [_interrupt(call) for call in ending.calls if call.waits_for != "client"]:
        outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
    elif answer.state == "stopped":
        outcome = ag.RunFinishedCancelledOutcome()
    result = answer.text if answer.state == "answered" else None
    return ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id, outcome=outcome, result=result)


def _interrupt(call: CallStatus) -> ag.Interrupt:
    is_question = call.waits_for == "question"
    return ag.Interrupt(
        id=call.call_id,
        tool_call_id=call.call_id,
        subagent_run_id=call.call_id.rpartition("/")[0] or None,
        reason="input_required" if is_question else "tool_call",
        message=call.detail if is_question else card(call),
        response_schema={"type": "string"} if is_question else Verdict.model_json_schema(),
        metadata=None if is_question else card_fields(call),
    )
