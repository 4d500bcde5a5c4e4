"""Interim replies: what a sender is told while its answer must wait for a person, a result or a timer.

An approval can take days, and a chat interface cannot keep a request open that long. So an input may ask for an interim
reply. Its sender then gets the model's reply so far, with the state `waiting`, once only held or waiting calls are
left. The input stays open, and gets its real answer later.

The workflow completes Updates by these functions, so replay depends on them: see docs/versions.md.
"""

from dawam.session.commands import pending_change
from dawam.session.state import State

from . import queue
from .state import Answer


def is_at_rest(state: State) -> bool:
    """Whether calls are held or wait, and nothing will happen until one of them ends."""
    calls = state.calls.open.values()
    if any(call.running for call in calls) or not any(call.held or call.waits for call in calls):
        return False
    if state.is_reviewing_calls:
        return False
    return not (state.turns.current or state.wants_turn or pending_change(state) or queue.next_to_join(state))


def interim_answer(state: State, input_id: str) -> Answer | None:
    if input_id in state.inputs.suspended:
        return Answer(state="waiting", text=state.inputs.suspended_replies.get(input_id, ""))
    if input_id in state.inputs.queued:
        return Answer(state="waiting") if is_at_rest(state) else None
    if input_id not in state.inputs.working or state.turns.current or state.wants_turn or state.is_reviewing_calls:
        return None
    # Wait for the running calls of this task, which may change the reply. An older call may run for hours.
    has_fresh_work = any(call.running and call.started >= state.task.started for call in state.own_calls)
    is_blocked = any(call.held or call.waits for call in state.own_calls)
    return Answer(state="waiting", text=state.turns.reply) if is_blocked and not has_fresh_work else None
