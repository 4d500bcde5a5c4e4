"""Resolving settings into a configuration. The Configure activity adds what takes I/O: providers, prices, the site."""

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
from dawam.session.record import Record, explain
from dawam.session.state import State
from dawam.session.subagents import inheritance
from dawam.session.subagents.protocol import AGENT_TOOL

from . import restrictions
from .configuration import AgentDefinition, AgentSummary, Configuration, RuleLists, WorkspaceInfo
from .fields import Settings, SettingsPatch
from .rule_checks import idle_rules, misspelt_rules


class Configuring(Record):
    """The argument of the Configure activity."""

    current: Settings | None = None
    """The session's own settings so far."""
    patch: SettingsPatch
    overrides: SettingsPatch | None = None
    default_prompt: bool | None = None
    keep: Literal[True] | None = None
    """Nobody asked for a change, so a default that the worker has gained does not fill what is unset."""
    host: str | None = None
    workspace_info: WorkspaceInfo | None = Field(None, alias="site")
    bounds: SettingsPatch | None = None
    agent: str | None = None
    """The agent that a new child is to be."""
    host_description: dict[str, str] | None = Field(None, alias="surroundings")
    """What the prompt has said of the host so far, by the workspace."""
    date: str | None = None
    worker_rules: RuleLists | None = None

    @property
    def inherits(self) -> bool:
        """Whether these are the first settings of a child, which its parent's worker has accepted before."""
        return self.bounds is not None and self.current is None

    @classmethod
    def of(cls, command: Configure, state: State) -> Self:
        configuration = state.configuration
        is_unasked = configuration and not command.patch and state.settings.requested is None
        return cls(
            current=configuration.session_settings if configuration else None,
            patch=command.patch,
            overrides=command.overrides or None,
            default_prompt=configuration.default_prompt if configuration else True,
            keep=True if is_unasked else None,
            date=configuration.date if configuration else None,
            host=state.host,
            worker_rules=state.settings.worker_rules,
            bounds=state.settings.bounds or None,
            agent=state.tree.parent.agent if state.tree.parent and not configuration else None,
            host_description={configuration.workspace: told}
            if configuration and (told := configuration.host_description)
            else None,
        )


@dataclass(frozen=True)
class Choice:
    base: Settings
    """The session's own settings."""
    settings: Settings
    """Those with the overrides."""
    default_prompt: bool
    warnings: Sequence[str]


@dataclass(frozen=True)
class Resolver:
    """What one worker has to offer a session."""

    defaults: Settings
    tools: Sequence[ToolDefinition]
    """Those that it exposes, but for the tools of MCP servers, which only a site can name."""
    deploy: str
    expose: Sequence[str] | None = None
    """Patterns that limit the tools of MCP servers."""
    known: Collection[str] = ()
    """The names of the worker's tools, exposed or not."""
    rules: Collection[str] = ()
    """The patterns of the worker's policy."""
    agents: Sequence[AgentDefinition] | None = None
    """The worker's own. None if it does not expose the built-in `Agent`."""
    agent_models: Sequence[str] = ()
    needs_agents: bool = False
    """Whether `Agent` is left out where no agent is defined."""
    needs_skills: bool = False
    """Whether `SkillUse` is left out where there is no skill."""
    given_rules: RuleLists = field(default_factory=RuleLists)
    """The lists that replace those which a session has kept of earlier workers."""

    def as_agent(self, request: Configuring, workspace_info: WorkspaceInfo) -> tuple[Configuring, list[str]]:
        """The request with the settings of its agent, and any warnings. Raises UsageError."""
        agent = self._agents(workspace_info).get(request.agent or "")
        if agent is None:
            raise UsageError(f"the agent {request.agent!r} is no longer defined")
        patch, warnings = inheritance.as_agent(agent, request.patch, self._exposed(workspace_info), self.agent_models)
        return request.model_copy(update={"patch": patch}), warnings

    def choose(self, request: Configuring) -> Choice:
        """Merge the settings, or raise UsageError."""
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
        if overrides.get("operations_queue", base.operations_queue) != base.operations_queue:
            raise UsageError("wrong overrides: operations_queue: it belongs to the whole session. Use settings")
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
        """`context_window` and `price` are the model's, if they are known. Raises UsageError."""
        found = _sandbox_at(workspace_info, choice.settings)
        if workspace_info.no_sandbox and found.get("sandbox") is True:
            raise UsageError(
                "this session runs its commands only in a sandbox, which cannot be had here: "
                f"{workspace_info.no_sandbox}. "
                "To do without, use --no-sandbox, or the setting sandbox: false"
            )
        settings = choice.settings.model_copy(update=found | {"workspace": workspace_info.workspace})
        own_workspace = {} if "workspace" in (request.overrides or {}) else {"workspace": workspace_info.workspace}
        base = choice.base.model_copy(update=_sandbox_at(workspace_info, choice.base) | own_workspace)
        assert settings.model and settings.max_turns and settings.retry_for is not None
        exposed, agents = self._exposed(workspace_info), self._agents(workspace_info)
        known = [*self.known, *(tool.name for tool in workspace_info.tools), *exposed]
        of_client, unusable = _client_tools(request, settings, known)
        exposed, known = exposed | of_client, list(dict.fromkeys([*known, *of_client]))
        # A patch that tightens the rules repeats those that the session has, which must not get it refused.
        old_rules = _rules_in(restrictions.of(request.current)) if request.current else []
        for patch in ({} if request.inherits else request.patch, request.overrides or {}):
            new_rules = [rule for rule in _rules_in(patch) if rule not in old_rules]
            if problem := _missing_tools(patch.get("tools"), exposed) or misspelt_rules(new_rules, known):
                raise UsageError(problem)
        # What was right when it was chosen, and has gone with a deploy, must not stop the session.
        gone = (
            _missing_tools(settings.tools, exposed),
            *unusable,
            *idle_rules([*self.rules, *_rules_in(restrictions.of(settings))], known),
        )
        if self.needs_skills and not workspace_info.skills:
            exposed.pop("SkillUse", None)
        told = (request.host_description or {}).get(workspace_info.workspace)
        host_description, date = (
            (told, request.date) if told else (workspace_info.host_description, workspace_info.date)
        )
        tools = tuple(tool for name, tool in exposed.items() if settings.tools is None or name in settings.tools)
        delegates = self.agents is not None and any(tool.name == AGENT_TOOL for tool in tools)
        listed = [AgentSummary(name=one.name, description=one.description) for one in agents.values() if delegates]
        configuration = Configuration(
            settings=settings,
            model=settings.model,
            system=system_prompt(settings, workspace_info, tools, listed, host_description),
            tools=tools,
            workspace=workspace_info.workspace,
            context_window=settings.context_window or context_window or DEFAULT_CONTEXT_WINDOW,
            max_turns=settings.max_turns,
            retry_for=settings.retry_for,
            overrides=request.overrides,
            base=base if request.overrides else None,
            default_prompt=choice.default_prompt,
            deploy=self.deploy,
            agents=tuple(listed) or None,
            host_description=host_description,
            date=date,
            price=price,
            worker_rules=self.given_rules.replacing(request.worker_rules),
            workspace_rules=workspace_info.rules,
            no_sandbox=workspace_info.no_sandbox,
        )
        unprotected = (
            workspace_info.no_sandbox
            and f"no sandbox can be had, so each command is asked about: {workspace_info.no_sandbox}"
        )
        warnings = (*workspace_info.warnings, *choice.warnings, *filter(None, (*gone, unprotected)))
        return Resolution(configuration=configuration, host=workspace_info.host, warnings=warnings)

    def _exposed(self, workspace_info: WorkspaceInfo) -> dict[str, ToolDefinition]:
        exposed = {tool.name: tool for tool in self.tools}
        if self.agents is not None and self.needs_agents and not self._agents(workspace_info):
            exposed.pop(AGENT_TOOL, None)
        for tool in workspace_info.tools:
            if self.expose is None or any(fnmatchcase(tool.name, pattern) for pattern in self.expose):
                exposed.setdefault(tool.name, tool)
        return exposed

    def _agents(self, workspace_info: WorkspaceInfo) -> dict[str, AgentDefinition]:
        """A file cannot take the name of an agent that the host defines."""
        return {one.name: one for one in (*(workspace_info.agents or ()), *(self.agents or ()))}


def _sandbox_at(workspace_info: WorkspaceInfo, settings: Settings) -> SettingsPatch:
    """The stricter of the host's sandbox and the session's, as settings, which the session then keeps."""
    of_host = (
        {"sandbox": workspace_info.sandbox_level, "sandbox_network": workspace_info.sandbox == "online"}
        if workspace_info.sandbox
        else {}
    )
    found = restrictions.both(restrictions.of(settings), of_host)
    return found if found.get("sandbox") else {}


def _client_tools(
    request: Configuring, settings: Settings, known: Collection[str]
) -> tuple[dict[str, ToolDefinition], list[str]]:
    """Their definitions, and any warnings. A name of the host's is never a client's, even if it is not exposed."""
    is_new = "client_tools" in request.patch or "client_tools" in (request.overrides or {})
    definitions, warnings = {}, []
    for tool in settings.client_tools or ():
        if tool.name in known:
            warnings.append(f"client_tools: the host has a tool named {tool.name!r}. Give yours another name")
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
    return missing and f"tools: this worker exposes no tool {missing}. It has: {', '.join(exposed) or 'none'}"
