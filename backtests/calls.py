"""The free part of a backtest: each recorded call goes through the new tools, rules and `before_call`, and stops there.

The steps are those of `Calls.start` in `session/calls/lifecycle.py`, with the state as it was when the call was judged.
"""

from collections.abc import AsyncIterator
from typing import Literal

from dawam.activities.hooks.base import Hold, Refuse
from dawam.session.calls.background import missing_subject
from dawam.session.calls.operations import AGENT
from dawam.session.calls.tools import CallInfo, Plan
from dawam.session.context.messages import ToolCall
from dawam.session.hooks.asking import session_info
from dawam.session.hooks.protocol import Call
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.replay.deploys import Chosen, own_moments
from dawam.session.replay.differences import Difference, recorded_status
from dawam.session.settings.configuration import Configuration
from dawam.session.state import State
from dawam.session.text import clean, parse_arguments
from dawam.translators.registry import Registry

from .deploy import NewWorker
from .recordings import Recording

Verdict = tuple[Literal["invalid", "denied", "held", "unasked"], str | None]
"""What would become of a call, and why."""

_STATUS = {"invalid": "refused", "denied": "refused", "held": "held", "unasked": "runs"}
_CANCELLING = (inbox.Stop, inbox.Interrupt, inbox.CancelCall, inbox.ForkAt)


async def judge_calls(recording: Recording, worker: NewWorker) -> AsyncIterator[Difference | None]:
    """Yield a value for each call, which is None if the call would go as it did. Raises DawamError."""
    unjudged: dict[str, ToolCall] = {}
    was_cancelled = False
    for item, state, chosen in own_moments(recording.items, recording.inherited):
        if isinstance(item, log.Responded) and not item.stop:
            unjudged |= {call.id: call for call in item.calls or ()}
            was_cancelled = False
        elif isinstance(item, log.Controlled):
            was_cancelled |= isinstance(item.control, _CANCELLING)
        elif isinstance(item, log.Translated) and (call := unjudged.pop(item.call_id, None)):
            before = recorded_status(item)
            if before == "refused" and was_cancelled:
                continue  # It was cancelled while a hook reviewed it, so nothing had judged it.
            kind, why = await _verdict(call, recording, state, chosen, worker)
            if _STATUS[kind] == before:
                yield None
                continue
            yield Difference(
                session=recording.session,
                turn=state.calls.open[call.id].turn,
                kind=kind,
                before=_with_reason(before, item.error or item.why_held),
                after=_with_reason("runs" if kind == "unasked" else kind, why),
                call=call,
                export=recording.export,
            )


async def _verdict(call: ToolCall, recording: Recording, recorded: State, chosen: Chosen, worker: NewWorker) -> Verdict:
    worker.require_hook(recorded, "before_call")
    state, tools = worker.under(recording, recorded, chosen)
    session = recording.session
    assert recorded.configuration and state.configuration
    old, new, open_call = recorded.configuration, state.configuration, state.calls.open[call.id]

    # A tool's new version says that the recorded arguments have changed their meaning.
    versions = {tool.name: tool.version for tool in recorded.turns.shown_tools or old.tools}
    shown = [tool.model_copy(update={"version": versions.get(tool.name, tool.version)}) for tool in new.tools]
    plan = tools.translate(call, shown, state.settings.rules_on_calls(open_call.overrides), new.workspace)
    if isinstance(plan, str):
        return "invalid" if isinstance(tools.work_of(call, shown), str) else "denied", plan
    if problem := _problem(plan, state, old, new, tools):
        return "invalid", problem

    seen = Call(call_id=call.id, tool=call.name, arguments=parse_arguments(call.arguments))
    info = session_info(state, session, open_call).model_copy(update={"backtest": True})
    try:
        await worker.hooks.call("before_call", seen, session=info, returns=None)
    except (Refuse, Hold) as objection:
        return "denied" if isinstance(objection, Refuse) else "held", worker.hooks.reason(objection)
    circumstances = CallInfo(session, new.workspace, new.settings.context, call.id, open_call.input_id or "")
    return "held" if plan.needs_approval or tools.holds(call, circumstances) else "unasked", None


def _problem(plan: Plan, state: State, old: Configuration, new: Configuration, tools: Registry) -> str | None:
    removed = {agent.name for agent in old.agents or ()} - {agent.name for agent in new.agents or ()}
    for work in plan.work:
        if work.type == AGENT and isinstance(work.input, dict) and work.input.get("agent") in removed:
            return f"there is no agent {work.input['agent']!r}"
    return missing_subject(state, plan.work) or tools.context_problem(new.settings.context)


def _with_reason(status: str, reason: str | None) -> str:
    return f"{status}: {clean(reason)}" if reason else status
