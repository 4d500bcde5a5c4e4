"""The reply so far to an input whose answer must wait for a person, a result or a timer."""

from dawam.session.commands import pending_change
from dawam.session.state import State

from . import queue
from .state import Answer


def is_at_rest(state: State) -> bool:
    """Whether calls are held or wait, and nothing will happen until one of them ends."""
    calls = state.calls.open.values()
    is_blocked = any(call.held or call.waits for call in calls) and not any(call.running for call in calls)
    return is_blocked and not (
        state.turns.current or state.wants_turn or pending_change(state) or queue.next_to_join(state)
    )


def interim_answer(state: State, input_id: str) -> Answer | None:
    if input_id in state.inputs.suspended:
        return Answer(state="waiting", text=state.inputs.suspended_replies.get(input_id, ""))
    if input_id in state.inputs.queued:
        return Answer(state="waiting") if is_at_rest(state) else None
    if input_id not in state.inputs.working or state.turns.current or state.wants_turn:
        return None
    # A call that the model has just made may yet change its reply. An older one may run for hours.
    has_fresh_work = any(call.running and call.started >= state.task.started for call in state.own_calls)
    is_blocked = any(call.held or call.waits for call in state.own_calls)
    return Answer(state="waiting", text=state.turns.reply) if is_blocked and not has_fresh_work else None
