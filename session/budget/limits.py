"""The limits on a session's turns, and on the agents that its whole tree may start. `spending.py` has the budgets."""

from dawam.session.calls.state import OpenCall
from dawam.session.settings.fields import DEFAULT_MAX_AGENTS, DEFAULT_MAX_DEPTH, SettingsPatch
from dawam.session.state import State

from .spending import budget_spent


def limit_reached(state: State) -> str | None:
    """Why the next turn may not start."""
    most = state.settings.restrictions(state.overrides)["max_turns"]
    if state.task.turns >= most and not state.turns.is_retrying:
        return f"the limit of {most} turns for one input (max_turns) is reached"
    return budget_spent(state, state.overrides)


def too_deep(state: State, overrides: SettingsPatch) -> str | None:
    most = state.settings.restrictions(overrides).get("max_depth", DEFAULT_MAX_DEPTH)
    is_reached = (state.tree.parent.depth if state.tree.parent else 0) >= most
    return f"agents may be nested only {most} deep (max_depth). Do the task yourself" if is_reached else None


def too_many(state: State, call: OpenCall) -> str | None:
    """Why one of the root's own calls may lead to no further agent."""
    most = state.settings.restrictions(call.overrides).get("max_agents", DEFAULT_MAX_AGENTS)
    is_reached = state.tree.agents_by_input.get(call.input_id or "", 0) >= most
    return f"all {most} agents for this input (max_agents) are used. Do the task yourself" if is_reached else None
