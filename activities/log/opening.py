"""What the Open activity carries over from earlier runs, besides their items: resets, settings and gaps."""

from dawam.session.budget.spent import Spent
from dawam.session.coordinator import Opening
from dawam.session.inputs import inbox
from dawam.session.log.gaps import Loss, last_settings
from dawam.session.log.items import Opened, Received
from dawam.session.settings.fields import SettingsPatch
from dawam.session.subagents.protocol import TASK
from dawam.store.log.reader import Logs, SessionView


async def controls_for_resets(logs: Logs, view: SessionView) -> list[str]:
    """The controls, as JSON, that record each Temporal reset as a fork.

    They must come before all other pending inputs, so that nothing starts before the fork.
    """
    if not view.state.seq:
        return []
    controls: list[tuple[str, inbox.Control]] = []
    for reset in view.resets:
        seq = reset.seq or sum(item.at < reset.began for item in await logs.read(view))
        # The present settings stay, since those at the reset point may lack a restriction.
        fork = inbox.ForkAt(at=min(max(seq, 1), view.state.seq), keep_settings=True, recap=True)
        # An earlier reset's fork stops the child's task, and so closes it.
        closes_before = bool(controls) and view.state.tree.answers_to_parent
        controls.append((f"reset-{reset.run}", fork))
        if closes_before or await _is_finished_child(logs, view):
            # The fork reopens the child, and nothing else would close it again.
            controls.append((f"stop-after-reset-{reset.run}", inbox.StopWhenIdle()))
    return [inbox.ControlInput(id=name, payload=control).to_json().decode() for name, control in controls]


async def _is_finished_child(logs: Logs, view: SessionView) -> bool:
    """Whether the session is a subagent that would be closed but for a reset."""
    state = view.state
    if not state.tree.parent:
        return False
    # A child that is stopping closes before it reads the fork.
    if state.closed or state.stopping:
        return True
    if not state.tree.has_returned:
        return False
    # It has answered its parent and is open again. That is deliberate only if someone has sent it another input.
    return not any(isinstance(item, Received) and item.id != TASK for item in await logs.read(view))


def merged_opening(opening: Opening, view: SessionView, saved_settings: SettingsPatch, saved_spent: Spent) -> Opening:
    """Add to this run's opening what earlier runs were opened with but never logged, and what is known of a gap.

    The saved values come from `store/log/settings_and_spend.py`, and are empty unless the log has a gap.
    """
    settings = saved_settings | view.settings | last_settings(view.items_after_gap) | opening.settings
    gap, child_arguments, loss = view.gap, opening.child_arguments, None
    if gap:
        maybe_taken_ids = [incoming.id for incoming in map(inbox.read, view.maybe_taken) if incoming.id]
        loss = Loss.of(view.items_after_gap, maybe_taken_ids)

    head = view.head
    has_logged_opening = any(isinstance(item, Opened) for item in view.items)
    if head and (earlier := head.run_start.opening) and not has_logged_opening:
        gap = gap or earlier.gap
        child_arguments = child_arguments or earlier.child_arguments
        if earlier.loss:
            loss = earlier.loss.followed_by(loss) if loss else earlier.loss
        # A run that got only a duplicate input leaves a closed session closed. Its settings must not apply later.
        was_only_a_duplicate = head.sealed and view.state.closed and not head.run_start.pending
        if not was_only_a_duplicate:
            settings = earlier.settings | settings

    if loss:
        loss = loss.reaching(saved_spent, view.state.budget.spent)
    return Opening(settings=settings, gap=gap, child_arguments=child_arguments, loss=loss)
