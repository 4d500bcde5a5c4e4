"""When a front end may stop waiting for an input. No I/O.

An answer is not always the end. `run` may be the session's only worker, so it stays for the work that others have sent
meanwhile. An editor's user cannot type while a prompt is open, so a prompt must also end when the model asks something.
"""

from collections.abc import Iterable

from dawam.session.inputs import queue
from dawam.session.state import State
from dawam.store.log.follower import UNSETTLED


def are_settled(state: State, input_ids: Iterable[str]) -> bool:
    """Whether each of these inputs has its answer."""
    return all(state.inputs.answer(one).state not in UNSETTLED for one in input_ids)


def has_run_out_of_work(state: State, input_id: str) -> bool:
    """Whether the input has its answer, and the session has nothing more to do for anyone."""
    if not state.inputs.has_seen(input_id):
        return False
    answer = state.inputs.answer(input_id)
    if answer.state == "pending" or state.stopping == "now" or state.closed:
        return False
    # After a failure or a limit, calls may run on though no input waits for them. They are not waited for.
    more_is_coming = (
        state.inputs.unanswered
        or state.inputs.queued
        or state.turns.current
        or state.forking
        or answer.state == "stopped"
    )
    return state.idle or not more_is_coming


def has_finished_speaking(state: State, input_id: str) -> bool:
    """Whether the session has received the input, and the model will say no more until one of its calls ends."""
    is_taken = state.inputs.answer(input_id).state != "unknown"
    has_more_to_say = state.turns.current or state.wants_turn or queue.next_to_join(state)
    return is_taken and not has_more_to_say
