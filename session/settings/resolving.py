"""Resolving settings into a configuration, without I/O.

The Configure activity calls `Resolver.choose` to merge the settings. It then gathers what needs I/O, which is the
provider, the model's price and the workspace info, and passes that to `Resolver.resolve`.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, Self

from pydantic import Field, ValidationError

from dawam.session.budget.price import Price
from dawam.session.calls.operations import WITH_BASH
from dawam.session.commands import Configure, Resolution
from dawam.session.context.messages import ToolDefinition
from dawam.session.context.prompt import system_prompt
from dawam.session.context.sizes import DEFAULT_CONTEXT_WINDOW
from dawam.session.errors import UsageError
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.record import Versioned, explain
from dawam.session.state import State
from dawam.session.subagents import inheritance
from dawam.session.subagents.protocol import AGENT_TOOL

from . import restrictions
from .configuration import AgentDefinition, AgentSummary, Configuration, RuleLists, WorkspaceInfo
from .fields import Settings, SettingsPatch
from .rule_checks import idle_rules, impossible_rules, misspelt_rules


class Configuring(Versioned):
    """The argument of the Configure activity."""

    current: Settings | None = None
    """The session's own settings so far."""
    patch: SettingsPatch
    overrides: SettingsPatch | None = None
    default_prompt: bool | None = None
    keep: Literal[True] | None = None
    """Nobody asked for a change, as after a deploy. So the worker's new defaults do not fill unset settings."""
    host: str | None = None
    workspace_info: WorkspaceInfo | None = Field(None, alias="site")
    """None until the workspace has been inspected."""
    bounds: SettingsPatch | None = None
    agent: str | None = None
    """For a new child: the name of the agent that it runs as."""
    host_description: dict[str, str] | None = Field(None, alias="surroundings")
    """The description of the host that the prompt already has, by the workspace that it is for."""
    date: str | None = None
    worker_rules: RuleLists | None = None
    has_hooks: Literal[True] | None = None
    headers_for: SessionInfo | None = None
    """If the session has the hook `mcp_headers`: what it is told, apart from the settings that are being resolved."""
    root: str | None = None
    workspace: str | None = None
    workspace_rules: RuleLists | None = None
    """These three are as in the last configuration. A new child has its parent's rules."""

    @property
    def inherits(self) -> bool:
        """Whether these are a child's first settings, which its parent's worker has already accepted."""
        return self.bounds is not None and self.current is None

    @classmethod
    def of(cls, command: Configure, state: State, session: str = "") -> Self:
        info = SessionInfo(id=session, root=state.tree.root or session, input_id=command.input_id)
        request = cls(
            has_hooks=bool(state.hooks.names) or None,
            headers_for=info if "mcp_headers" in state.hooks.names else None,
            patch=command.patch,
            overrides=command.overrides or None,
            host=state.host,
            worker_rules=state.settings.worker_rules,
            bounds=state.settings.bounds or None,
        )
        configuration = state.configuration
        if configuration is None:
            agent = state.tree.parent.agent if state.tree.parent else None
            first = {"default_prompt": True, "agent": agent, "workspace_rules": state.tree.workspace_rules}
            return request.model_copy(update=first)
        is_unasked = not command.patch and state.settings.requested is None
        description = configuration.host_description
        so_far = {
            "current": configuration.session_settings,
            "default_prompt": configuration.default_prompt,
            "keep": is_unasked or None,
            "date": configuration.date,
            "root": configuration.root,
            "workspace": configuration.workspace,
            "workspace_rules": configuration.workspace_rules,
            "host_description": {configuration.workspace: description} if description else None,
        }
        return request.model_copy(update=so_far)


@dataclass(frozen=True)
class Choice:
    """The merged settings, before the workspace is known."""

    base: Settings
    """The session's own settings."""
    settings: Settings
    """The same settings with the overrides applied."""
    default_prompt: bool
    warnings: Sequence[str]


@dataclass(frozen=True)
class Resolver:
    """One worker's defaults, tools and agents, against which it resolves a session's settings."""

    defaults: Settings
    tools: Sequence[ToolDefinition]
    """The tools that the worker exposes. Those of MCP servers come with the workspace info."""
    deploy: str
    expose: Sequence[str] | None = None
    """Patterns that limit the tools of MCP servers."""
    known: Collection[str] = ()
    """The names of the worker's tools, exposed or not."""
    rules: Collection[str] = ()
    """The patterns of the worker's policy."""
    agents: Sequence[AgentDefinition] | None = None
    """The worker's own agents. None if it does not expose the built-in `Agent` tool."""
    agent_models: Sequence[str] = ()
    needs_agents: bool = False
    """Whether `Agent` is left out where no agent is defined."""
    needs_skills: bool = False
    """Whether `SkillUse` is left out where there is no skill."""
    given_rules: RuleLists = field(default_factory=RuleLists)
    """The lists of permission rules that replace those which a session has kept from earlier workers."""
    checks_names: bool = True
    """Whether settings that name a missing tool are refused. A backtest reports that tool's calls instead."""

    def as_agent(self, request: Configuring, workspace_info: WorkspaceInfo) -> tuple[Configuring, list[str]]:
        """Apply the definition of a child's agent to the request, and return it with any warnings.

        Raises UsageError.
        """
        agent = self._agents(workspace_info).get(request.agent or "")
        if agent is None:
            raise UsageError(f"the agent {request.agent!r} is no longer defined")
        patch, warnings = inheritance.as_agent(agent, request.patch, self._exposed(workspace_info), self.agent_models)
        return request.model_copy(update={"patch": patch}), warnings

    def choose(self, request: Configuring) -> Choice:
        """Merge the defaults, the session's settings, the patch and the overrides, within the bounds.

        Raises UsageError.
        """
        defaults = self.defaults.model_dump(mode="json", exclude_none=True)
        own = request.current.model_dump(mode="json") if request.current else {}
        if request.default_prompt:
            own["system_prompt"] = None
        own = {name: value for name, value in (own | request.patch).items() if value is not None}
        fill = {"system_prompt": self.defaults.system_prompt} if request.keep else defaults
        overrides, bounds = request.overrides or {}, request.bounds or {}
        if not request.inherits:
            inheritance.check_bounds(bounds, request.patch, overrides)
        base = _validated(inheritance.within(bounds, _validated(fill | own).model_dump(mode="json")))
        held = restrictions.of(base)
        for name, value in base.model_dump(mode="json", include={"operations_queue", "expire_after"}).items():
            if overrides.get(name, value) != value:
                raise UsageError(f"wrong overrides: {name}: it belongs to the whole session. Use settings")
        if "labels" in overrides:
            raise UsageError("wrong overrides: labels: they belong to the whole session. Use settings")
        chosen = {name: defaults.get(name) if value is None else value for name, value in overrides.items()}
        settings = _validated(base.model_dump(mode="json") | chosen | restrictions.both(held, overrides))
        # A session's approval rules and an input's add up, so leaving one out is no attempt to lift it.
        loosened = [name for name in restrictions.loosened(held, overrides) if name != "approvals"]
        warnings = [f"overrides cannot loosen {name}, so the session's own value holds too" for name in loosened]
        return Choice(base, settings, "system_prompt" not in own, warnings)

    def resolve(
        self,
        request: Configuring,
        choice: Choice,
        workspace_info: WorkspaceInfo,
        context_window: int | None,
        price: Price | None = None,
    ) -> Resolution:
        """Build the configuration. `context_window` and `price` are the model's, if known. Raises UsageError."""
        settings, base = _at_workspace(request, choice, workspace_info)
        assert settings.model and settings.max_turns and settings.retry_for is not None
        tools, tool_warnings = self._offered_tools(request, settings, workspace_info)
        agents = self._offered_agents(tools, workspace_info)
        host_description, date = _host_description(request, workspace_info)
        configuration = Configuration(
            settings=settings,
            model=settings.model,
            system=system_prompt(settings, workspace_info, tools, agents, host_description),
            tools=tools,
            workspace=workspace_info.workspace,
            context_window=settings.context_window or context_window or DEFAULT_CONTEXT_WINDOW,
            max_turns=settings.max_turns,
            retry_for=settings.retry_for,
            overrides=request.overrides,
            base=base if request.overrides else None,
            default_prompt=choice.default_prompt,
            # Without a digest, the next input resolves the settings again, by when what is missing may be back.
            deploy=None if workspace_info.absence == "brief" or workspace_info.incomplete else self.deploy,
            agents=agents or None,
            host_description=host_description,
            date=date,
            price=price,
            worker_rules=self.given_rules.replacing(request.worker_rules),
            workspace_rules=_workspace_rules(request, workspace_info),
            no_sandbox=workspace_info.no_sandbox,
            root=workspace_info.root,
            host_keeps_claims=workspace_info.keeps_claims,
        )
        warnings = [*workspace_info.warnings, *choice.warnings, *tool_warnings]
        if workspace_info.no_sandbox:
            warnings.append(f"no sandbox can be had, so each command is asked about: {workspace_info.no_sandbox}")
        return Resolution(configuration=configuration, host=workspace_info.host, warnings=tuple(warnings))

    def _offered_tools(
        self, request: Configuring, settings: Settings, workspace_info: WorkspaceInfo
    ) -> tuple[tuple[ToolDefinition, ...], list[str]]:
        """The tools that the model gets, and any warnings.

        A tool or a rule that the request newly names must exist. An older one only causes a warning, since a deploy
        that removes a tool must not stop the session.
        """
        exposed = self._exposed(workspace_info)
        known = [*self.known, *(tool.name for tool in workspace_info.tools), *exposed]
        of_client, client_warnings = _client_tools(request, settings, known)
        exposed |= of_client
        known = list(dict.fromkeys([*known, *of_client]))
        if self.checks_names:
            _check_new_names(request, exposed, known)

        rules = [*self.rules, *_rules_in(restrictions.of(settings))]
        warnings = [*client_warnings, *idle_rules(rules, known)]
        if missing := _missing_tools(settings.tools, exposed):
            warnings.insert(0, missing)
        if self.needs_skills and not workspace_info.skills:
            exposed.pop("SkillUse", None)
        tools = tuple(tool for name, tool in exposed.items() if settings.tools is None or name in settings.tools)
        return tools, warnings

    def _offered_agents(
        self, tools: Sequence[ToolDefinition], workspace_info: WorkspaceInfo
    ) -> tuple[AgentSummary, ...]:
        if self.agents is None or all(tool.name != AGENT_TOOL for tool in tools):
            return ()
        agents = self._agents(workspace_info).values()
        return tuple(AgentSummary(name=agent.name, description=agent.description, file=agent.file) for agent in agents)

    def _exposed(self, workspace_info: WorkspaceInfo) -> dict[str, ToolDefinition]:
        exposed = {tool.name: tool for tool in self.tools}
        if self.agents is not None and self.needs_agents and not self._agents(workspace_info):
            exposed.pop(AGENT_TOOL, None)
        for tool in workspace_info.tools:
            if self.expose is None or any(fnmatchcase(tool.name, pattern) for pattern in self.expose):
                exposed.setdefault(tool.name, tool)
        return exposed

    def _agents(self, workspace_info: WorkspaceInfo) -> dict[str, AgentDefinition]:
        """All agents by name. One that the worker defines wins over an agent file of the same name."""
        return {one.name: one for one in (*(workspace_info.agents or ()), *(self.agents or ()))}


def _at_workspace(request: Configuring, choice: Choice, workspace_info: WorkspaceInfo) -> tuple[Settings, Settings]:
    """The chosen settings with and without overrides, each with the real workspace and its sandbox filled in."""
    sandbox = _sandbox_at(workspace_info, choice.settings)
    if workspace_info.no_sandbox and sandbox.get("sandbox") is True:
        raise UsageError(
            "this session runs its commands only in a sandbox, which cannot be had here: "
            f"{workspace_info.no_sandbox}. To do without, use --no-sandbox, or the setting sandbox: false"
        )
    workspace = {"workspace": workspace_info.workspace}
    for_base = _sandbox_at(workspace_info, choice.base)
    if "workspace" not in (request.overrides or {}):
        for_base |= workspace
    return choice.settings.model_copy(update=sandbox | workspace), choice.base.model_copy(update=for_base)


def _sandbox_at(workspace_info: WorkspaceInfo, settings: Settings) -> SettingsPatch:
    """The stricter of the worker's sandbox and the session's, as settings, which the session then keeps."""
    of_worker: SettingsPatch = {}
    if workspace_info.sandbox:
        of_worker = {"sandbox": workspace_info.sandbox_level, "sandbox_network": workspace_info.sandbox == "online"}
    stricter = restrictions.both(restrictions.of(settings), of_worker)
    return stricter if stricter.get("sandbox") else {}


def _workspace_rules(request: Configuring, workspace_info: WorkspaceInfo) -> RuleLists | None:
    """While the host is away, its rules stay, since the other host's copy of the workspace may lack them."""
    if workspace_info.absence and request.workspace_rules:
        return request.workspace_rules.with_restrictions_of(workspace_info.rules)
    return workspace_info.rules


def _host_description(request: Configuring, workspace_info: WorkspaceInfo) -> tuple[str | None, str | None]:
    """The description and its date. One that the prompt already has is kept, so that the provider's cache lasts."""
    if earlier := (request.host_description or {}).get(workspace_info.workspace):
        return earlier, request.date
    return workspace_info.host_description, workspace_info.date


def _check_new_names(request: Configuring, exposed: Collection[str], known: Collection[str]) -> None:
    """Raise UsageError if the patch or the overrides name a tool that does not exist."""
    # A patch that tightens the rules repeats those that the session has, which must not get it refused.
    old_rules = _rules_in(restrictions.of(request.current)) if request.current else []
    for patch in ({} if request.inherits else request.patch, request.overrides or {}):
        new_rules = [rule for rule in _rules_in(patch) if rule not in old_rules]
        # An `allow` of a missing tool leaves nothing unguarded. A workspace may keep one for a server that is not on.
        guards = [rule for rule in new_rules if rule in (patch.get("approvals") or ())]
        problem = _missing_tools(patch.get("tools"), exposed) or impossible_rules(new_rules)
        if problem := problem or misspelt_rules(guards, known):
            raise UsageError(problem)


def _client_tools(
    request: Configuring, settings: Settings, known: Collection[str]
) -> tuple[dict[str, ToolDefinition], list[str]]:
    """The client's tools, and any warnings. None may take the name of a worker's tool, even one that is not exposed."""
    is_new = "client_tools" in request.patch or "client_tools" in (request.overrides or {})
    definitions, warnings = {}, []
    for tool in settings.client_tools or ():
        if tool.name in known:
            warnings.append(f"client_tools: the worker has a tool named {tool.name!r}. Give yours another name")
            if is_new:
                raise UsageError(warnings[-1])
            continue
        definitions[tool.name] = ToolDefinition(**dict(tool), client=True)
        if settings.tools is not None and tool.name not in settings.tools:
            warnings.append(f"client_tools: {tool.name!r} is not offered, since the setting tools leaves it out")
    return definitions, warnings


def _validated(fields: SettingsPatch) -> Settings:
    try:
        return Settings.model_validate(fields)
    except ValidationError as error:
        raise UsageError(f"wrong settings: {explain(error)}") from None


def _rules_in(patch: SettingsPatch) -> list[str]:
    return [*(patch.get("approvals") or ()), *(patch.get("allow") or ())]


def _missing_tools(names: Iterable[str] | None, exposed: Collection[str]) -> str:
    missing = ", ".join(repr(name) for name in names or () if name not in (*exposed, *WITH_BASH))
    if not missing:
        return ""
    return f"tools: this worker exposes no tool {missing}. It has: {', '.join(exposed) or 'none'}"
