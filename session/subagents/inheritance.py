"""What a child inherits from its parent: its settings, and its bounds.

Settings are only where the child starts, and an agent's definition may change them. Bounds are the parent's
restrictions, with its context, workspace and operations queue, and nothing can loosen or change them. Without bounds, a
model could escape a restriction by handing the work to a subagent.
"""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from dawam.session.calls.state import OpenCall
from dawam.session.errors import UsageError
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import AgentDefinition
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State

from .protocol import ChildArguments, Parent, child_id

_LONG_AGO = 1.0
"""Stands in for the start time of a parent that an earlier release began, which did not record that time."""
_FIXED = ("context", "workspace", "operations_queue")


def inheritance(state: State, session: str, call_id: str) -> tuple[SettingsPatch, ChildArguments]:
    """The settings and arguments of a call's child. The overrides are those of the turn that made the call."""
    call = state.calls.open[call_id]
    operation = call.operations[0]
    task, agent = call.subagent_task
    bounds = _bounds(state, call)
    parent = Parent(
        uploads=state.files.listing,
        session=session,
        call_id=call_id,
        operation=operation.id,
        child=child_id(session, call_id),
        agent=agent,
        depth=1 + (state.tree.parent.depth if state.tree.parent else 0),
        root=state.tree.root,
    )
    return _settings(state, call) | bounds, ChildArguments(
        parent=parent,
        bounds=bounds,
        host=operation.host,
        worker_rules=state.settings.worker_rules,
        workspace_rules=state.configuration.workspace_rules if state.configuration else None,
        hooks=state.hooks.names or None,
        began=state.calls.files.since or _LONG_AGO,
        task=task,
    )


def _bounds(state: State, call: OpenCall) -> SettingsPatch:
    bounds: SettingsPatch = dict(state.settings.restrictions(call.overrides))
    # The child gets what is left of each budget. That must be positive to be a valid setting. If nothing is really
    # left, the parent stops the child.
    spent = state.budget.spent
    for name, used, least in (("max_tokens", spent.tokens, 1), ("max_cost", spent.known_cost, 1e-9)):
        if bounds.get(name):
            bounds[name] = max(bounds[name] - used, least)
    operation = call.operations[0]
    return bounds | {
        "context": operation.context,
        "workspace": operation.workspace,
        "operations_queue": operation.queue,
    }


def _settings(state: State, call: OpenCall) -> SettingsPatch:
    assert state.configuration
    own = state.configuration.session_settings.model_dump(mode="json", exclude_none=True)
    if state.configuration.default_prompt:
        own.pop("system_prompt", None)
    # The output schema is for the parent's answer. A client's tools are for the agent that the user talks to.
    not_inherited = ("output_schema", "client_tools")
    return {name: value for name, value in (own | call.overrides).items() if name not in not_inherited}


def within(bounds: SettingsPatch, settings: SettingsPatch) -> SettingsPatch:
    """The settings, tightened where they would go beyond the bounds."""
    inherited = restrictions.within(bounds)
    kept = restrictions.both(inherited, {name: settings.get(name) for name in inherited})
    return settings | kept | {name: bounds[name] for name in _FIXED if name in bounds}


def check_bounds(bounds: SettingsPatch, patch: SettingsPatch, overrides: SettingsPatch) -> None:
    """Raise UsageError if a change would leave the bounds. Overrides never loosen, so that is not checked of them."""
    fixed = [name for name in _FIXED if name in bounds]
    changed = [name for name in fixed if any(one.get(name, bounds[name]) != bounds[name] for one in (patch, overrides))]
    if bounds and (names := [*restrictions.loosened(bounds, patch), *changed]):
        raise UsageError(
            f"{', '.join(names)}: a subagent inherits this from its parent, and cannot loosen or change it"
        )


def as_agent(
    agent: AgentDefinition, settings: SettingsPatch, tools: Collection[str], models: Sequence[str]
) -> tuple[SettingsPatch, list[str]]:
    """Apply an agent's definition to a child's settings, and return them with any warnings.

    `tools` are the worker's tools, and `models` are those that the worker lets an agent file choose.
    """
    warnings = []
    model = agent.model
    if model and agent.file:
        model = _allowed_model(model, models)
        if model is None:
            warnings.append(f"{agent.file}: agent_models has no model {agent.model!r}, so the parent's is used")
    own = {"system_prompt": agent.system_prompt, "model": model, "output_schema": agent.output_schema}
    chosen: SettingsPatch = {name: value for name, value in own.items() if value is not None}
    if model and model != settings.get("model"):
        # These were chosen to suit the parent's model.
        chosen |= dict.fromkeys(("context_window", "max_output_tokens", "effort"))
    if agent.max_turns:
        chosen |= restrictions.both(settings, {"max_turns": agent.max_turns})
    if agent.tools is not None or agent.without:
        inherited = [name for name in tools if settings.get("tools") is None or name in settings["tools"]]
        wanted = ("*",) if agent.tools is None else agent.tools
        unwanted = [pattern.lower() for pattern in agent.without or ()]
        chosen["tools"] = [name for name in inherited if _is_in(name, wanted) and not _is_in(name.lower(), unwanted)]
        if agent.tools and not chosen["tools"]:
            warnings.append(f"the agent {agent.name} has no tools: its parent has none of {', '.join(agent.tools)}")
    return settings | chosen, warnings


def _allowed_model(wanted: str, models: Sequence[str]) -> str | None:
    """The model with just this name, or else the first whose name contains it. Case is ignored."""
    exact = [model for model in models if model.lower() == wanted.lower()]
    partial = [model for model in models if wanted.lower() in model.lower()]
    return next(iter(exact + partial), None)


def _is_in(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
