"""What a child gets from its parent: its settings, and the bounds that it can never leave."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from dawam.session.errors import UsageError
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import AgentDefinition
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State

from .protocol import ChildArguments, Parent, child_id

_LONG_AGO = 1.0
"""For a parent that an earlier release began, and that does not know when."""
_FIXED = ("context", "workspace", "operations_queue")


def inheritance(state: State, session: str, call_id: str) -> tuple[SettingsPatch, ChildArguments]:
    """The settings and the brief of a call's child. They follow the turn that made the call, however long ago."""
    call, configuration = state.calls.open[call_id], state.configuration
    assert configuration
    operation, (task, agent) = call.operations[0], call.subagent_task
    bounds: SettingsPatch = dict(state.settings.restrictions(call.overrides))
    # A budget that is spent keeps a call from being granted, and has a granted one stopped.
    for name, used, least in (
        ("max_tokens", state.budget.spent.tokens, 1),
        ("max_cost", state.budget.spent.known_cost, 1e-9),
    ):
        if bounds.get(name):
            bounds[name] = max(bounds[name] - used, least)
    bounds |= {"context": operation.context, "workspace": operation.workspace, "operations_queue": operation.queue}
    unwanted = {"output_schema", "system_prompt"} if configuration.default_prompt else {"output_schema"}
    own = configuration.session_settings.model_dump(mode="json", exclude=unwanted, exclude_none=True)
    overrides = {name: value for name, value in call.overrides.items() if name != "output_schema"}
    parent = Parent(
        session=session,
        call_id=call_id,
        operation=operation.id,
        child=child_id(session, call_id),
        agent=agent,
        depth=1 + (state.tree.parent.depth if state.tree.parent else 0),
        root=state.tree.root,
    )
    # A client's tools act on what its user sees, so they are for the agent that the user talks to.
    settings = {name: value for name, value in (own | overrides).items() if name != "client_tools"}
    return settings | bounds, ChildArguments(
        parent=parent,
        bounds=bounds,
        host=operation.host,
        worker_rules=state.settings.worker_rules,
        began=state.calls.files.since or _LONG_AGO,
        task=task,
    )


def within(bounds: SettingsPatch, settings: SettingsPatch) -> SettingsPatch:
    """The settings, made to keep the bounds."""
    inherited = restrictions.within(bounds)
    kept = restrictions.both(inherited, {name: settings.get(name) for name in inherited})
    return settings | kept | {name: bounds[name] for name in _FIXED if name in bounds}


def check_bounds(bounds: SettingsPatch, patch: SettingsPatch, overrides: SettingsPatch) -> None:
    """Overrides need no check for loosening, which they can never do."""
    fixed = [name for name in _FIXED if name in bounds]
    changed = [name for name in fixed if any(one.get(name, bounds[name]) != bounds[name] for one in (patch, overrides))]
    if bounds and (names := [*restrictions.loosened(bounds, patch), *changed]):
        raise UsageError(
            f"{', '.join(names)}: a subagent inherits this from its parent, and cannot loosen or change it"
        )


def as_agent(
    agent: AgentDefinition, settings: SettingsPatch, tools: Collection[str], models: Sequence[str]
) -> tuple[SettingsPatch, list[str]]:
    """A child's settings as an agent, and any warnings. `tools` are the worker's, and `models` those that it allows."""
    warnings, model = [], agent.model
    if model and agent.file:
        wish = model.lower()
        model = next((one for one in sorted(models, key=lambda one: one.lower() != wish) if wish in one.lower()), None)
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


def _is_in(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
