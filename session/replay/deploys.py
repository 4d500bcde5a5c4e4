"""The configuration that a recorded session would have had under another worker.

The log has each configuration whole, and also each setting that a sender gave. So the two kinds of setting can be told
apart: those that the session chose stay, and the new worker's defaults take the place of the others. The worker's own
resolver then does the rest, as it would for a new session.

The workspace may be on another machine, or gone. So what was found there stays as it was recorded: instructions,
skills, agent files, rule files and the sandbox.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from dawam.session.context.messages import ToolDefinition
from dawam.session.context.prompt import closing_parts, opening_parts
from dawam.session.log import items as log
from dawam.session.log.forks import own_items
from dawam.session.log.items import Item
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import AgentDefinition, Configuration, WorkspaceInfo
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.settings.resolving import Configuring, Resolver
from dawam.session.state import State

Chosen = frozenset[str]
"""The names of the settings that a session's senders gave."""


def moments(items: Sequence[Item], inherited: Chosen | None = None) -> Iterator[tuple[Item, State, Chosen]]:
    """Yield each item with the state just before it, which then changes in place.

    A subagent opens with all of its parent's settings, so `inherited` says which of them were chosen.
    """
    state, chosen, ignored = State(), inherited or Chosen(), _rejected(items)
    if inherited is not None:
        ignored.add(1)
    for item in items:
        yield item, state, chosen
        state.apply(item)
        if (patch := log.sent_settings(item)) and item.seq not in ignored:
            chosen = chosen.difference(patch).union(name for name, value in patch.items() if value is not None)


def _rejected(items: Sequence[Item]) -> set[int]:
    """The seqs of the inputs and controls whose settings a worker has refused."""
    seqs, rejected = dict[str | None, int](), set[int]()
    for item in items:
        match item:
            case log.Arrived():
                seqs[item.input.id] = item.seq
            case log.Controlled():
                seqs[item.id] = item.seq
            case log.Rejected():
                rejected.add(seqs.get(item.id, 0))
            case log.Answered(state="rejected"):
                rejected.update(seqs.get(name, 0) for name in item.inputs)
    return rejected


def own_moments(items: Sequence[Item], inherited: Chosen | None) -> Iterator[tuple[Item, State, Chosen]]:
    """Without those that a fork took over from its parent."""
    taken_over = len(items) - len(own_items(items))
    return (moment for moment in moments(items, inherited) if moment[0].seq > taken_over)


def chosen_settings(configuration: Configuration, chosen: Chosen) -> SettingsPatch:
    names = {*chosen, "labels"} - {"system_prompt"} if configuration.default_prompt else {*chosen, "labels"}
    return configuration.session_settings.model_dump(mode="json", include=names, exclude_none=True)


@dataclass(frozen=True)
class Deploy:
    resolver: Resolver
    imposed: SettingsPatch
    """Settings that replace even those which a session chose."""
    sandbox: bool | None
    """The worker's setting. With None, each session's sandbox stays as it was."""
    mcp_tools: Sequence[ToolDefinition]
    unlisted_servers: Collection[str]
    """The MCP servers that did not list their tools, which therefore stay as they were."""
    context_window: Callable[[str], int | None]

    def state_under(self, state: State, chosen: Chosen, opening: SettingsPatch) -> State:
        """A copy of the state with the new worker's configuration and rules. Raises UsageError.

        `opening` has the settings that the session was opened with.
        """
        bounds = {name: value for name, value in state.settings.bounds.items() if name in chosen}
        new = self._configuration(state, chosen, bounds, opening)
        settings = state.settings.changed(configuration=new, worker_rules=new.worker_rules, bounds=bounds)
        return state.model_copy(update={"settings": settings})

    def _configuration(
        self, state: State, chosen: Chosen, bounds: SettingsPatch, opening: SettingsPatch
    ) -> Configuration:
        old = state.configuration
        assert old
        had_skills = any(tool.name == "SkillUse" for tool in old.tools)
        resolver = replace(
            self.resolver, needs_skills=self.resolver.needs_skills and not had_skills, checks_names=False
        )
        # A worker need not have these two, and no turn can do without them.
        lacking = {name for name in ("model", "context") if getattr(resolver.defaults, name) is None}
        request = Configuring(
            patch=chosen_settings(old, chosen | lacking) | self.imposed,
            overrides={name: value for name, value in (old.overrides or {}).items() if name not in self.imposed},
            bounds=bounds,
            agent=state.tree.parent.agent if state.tree.parent else None,
        )
        found = self._workspace_info(old)
        if request.agent:
            as_recorded = (_recorded_agent(request.agent, old, opening),)  # One that the worker defines goes first.
            request, _ = resolver.as_agent(request, found.model_copy(update={"agents": as_recorded}))
        choice = resolver.choose(request)
        model = choice.settings.model or ""
        window = old.context_window if model == old.model else self.context_window(model)
        new = resolver.resolve(request, choice, found, window)
        return with_prompt_of(old, new.configuration)

    def _workspace_info(self, old: Configuration) -> WorkspaceInfo:
        sandbox = old.settings if self.sandbox is None else old.settings.model_copy(update={"sandbox": self.sandbox})
        unlisted = [tool for tool in old.tools if tool.route and tool.route[0] in self.unlisted_servers]
        files = [agent for agent in old.agents or () if agent.file]
        if not (files or self.resolver.agents):
            files = list(old.agents or ())  # An earlier release did not record which agents came from files.
        return WorkspaceInfo(
            host="",
            workspace=old.workspace,
            tools=(*self.mcp_tools, *unlisted),
            sandbox=restrictions.isolation(restrictions.of(sandbox)),
            sandbox_level=sandbox.sandbox or True,
            no_sandbox=old.no_sandbox if self.sandbox is None else None,
            rules=old.workspace_rules,
            agents=tuple(AgentDefinition(**dict(agent)) for agent in files),
        )


def _recorded_agent(name: str, old: Configuration, opening: SettingsPatch) -> AgentDefinition:
    """A subagent opens with its parent's settings, so its agent has defined those that then differ."""
    names = {"model", "tools", "output_schema"} | (set() if old.default_prompt else {"system_prompt"})
    settings = old.session_settings.model_dump(mode="json", include=names)
    return AgentDefinition(
        name=name, description="", **{key: one for key, one in settings.items() if one != opening.get(key)}
    )


def with_prompt_of(old: Configuration, new: Configuration) -> Configuration:
    """Give `new` the old system prompt, with those parts replaced that follow from the settings and the tools.

    Those parts open and close the prompt, and the workspace's text lies between. A part that today's code would not
    have written for the old configuration, such as one in another release's words, stays.
    """
    rest = f"\n\n{old.with_instructions(None).system}\n\n"
    before, after = (_outer_parts(one.settings, one, old.host_description) for one in (old, new))
    opening: list[str | None] = []
    for was, now in zip(before[0], after[0], strict=True):
        if not was or rest.startswith(f"\n\n{was}\n\n"):
            rest = rest.removeprefix(f"\n\n{was}") if was else rest
            opening.append(now)
    closing: list[str | None] = []
    for was, now in zip(reversed(before[1]), reversed(after[1]), strict=True):
        if not was or rest.endswith(f"\n\n{was}\n\n"):
            rest = rest.removesuffix(f"{was}\n\n") if was else rest
            closing.insert(0, now)
    system = "\n\n".join(filter(None, (*opening, rest[2:-2], *closing)))
    return new.model_copy(update={"system": system}).with_instructions(old.instructions)


def _outer_parts(
    settings: Settings, configuration: Configuration, host_description: str | None
) -> tuple[list[str | None], list[str | None]]:
    found = WorkspaceInfo(host="", workspace=configuration.workspace, no_sandbox=configuration.no_sandbox)
    return (
        opening_parts(settings, found, configuration.tools),
        closing_parts(settings, configuration.agents or (), host_description),
    )
