"""The configuration that a worker resolves a session's settings into, and what it finds in the workspace."""

from typing import Any, Literal

from pydantic import Field, FiniteFloat, PositiveInt

from dawam.session.budget.price import Price
from dawam.session.context.messages import ToolDefinition
from dawam.session.record import Record

from .fields import Policy, SandboxLevel, Settings, SettingsPatch

Isolation = Literal["offline", "online"]
"""A sandbox without the network, or with it."""


class Skill(Record):
    name: str
    description: str


class AgentSummary(Record):
    """What a model is told of an agent that it may start."""

    name: str
    description: str
    file: str | None = None
    """The file that defines the agent, which the model is not told. Earlier releases did not record it."""


class AgentDefinition(AgentSummary):
    """How a child session differs from its parent. Whatever is None stays as the parent has it."""

    system_prompt: str | None = None
    tools: tuple[str, ...] | None = None
    """Names or globs. The child gets those of its parent's tools that match one of these and none of `without`."""
    without: tuple[str, ...] | None = None
    model: str | None = None
    """That of an agent file is used only if the worker allows it."""
    max_turns: PositiveInt | None = None
    output_schema: dict[str, Any] | None = None


class RuleLists(Record):
    """Permission rules, as the flags `--ask`, `--deny` and `--allow` give them. A list that was not given is null."""

    ask: tuple[str, ...] | None = None
    deny: tuple[str, ...] | None = None
    allow: tuple[str, ...] | None = None

    @property
    def policy(self) -> dict[str, Policy]:
        policy: dict[str, Policy] = dict.fromkeys(self.ask or (), "ask")
        policy.update(dict.fromkeys(self.deny or (), "deny"))
        return policy

    def with_restrictions_of(self, other: "RuleLists | None") -> "RuleLists":
        """These rules, with the other's `ask` and `deny` added."""
        other = other or RuleLists()
        ask, deny = [*(self.ask or ()), *(other.ask or ())], [*(self.deny or ()), *(other.deny or ())]
        return RuleLists(ask=tuple(dict.fromkeys(ask)) or None, deny=tuple(dict.fromkeys(deny)) or None)

    def replacing(self, earlier: "RuleLists | None") -> "RuleLists | None":
        """The earlier rules, with each list that is given here in place of the earlier one."""
        lists = earlier.model_dump() if earlier else {}
        if self.ask is not None:
            lists["allow"] = None  # An `allow` lists exceptions to the `ask` that it came with.
        lists |= self.model_dump(exclude_none=True)
        if not any(lists.values()):
            return None
        return RuleLists(**{name: rules or None for name, rules in lists.items()})


class WorkspaceInfo(Record):
    """What the worker that holds a workspace finds there."""

    host: str
    workspace: str
    instructions: str = ""
    """The text of AGENTS.md and similar files."""
    host_description: str | None = Field(None, alias="surroundings")
    """The date, the system and the repository's state, if the inspection asked for them."""
    date: str | None = None
    """The date that the description names."""
    skills: tuple[Skill, ...] = ()
    tools: tuple[ToolDefinition, ...] = ()
    """The tools of MCP servers."""
    warnings: tuple[str, ...] = ()
    sandbox: Isolation | None = None
    """The sandbox that the worker provides, if the worker or the session wants one."""
    sandbox_level: SandboxLevel = True
    """The worker's own setting `sandbox`."""
    sandbox_facts: str | None = None
    """What the model must know of this sandbox, beyond what is true of every sandbox."""
    no_sandbox: str | None = None
    """Why that sandbox is not available on this host."""
    rules: RuleLists | None = None
    """The permission rules of settings files in the workspace."""
    server_instructions: dict[str, str] | None = None
    """What MCP servers say of how to use their tools, by the server's name."""
    agents: tuple[AgentDefinition, ...] | None = None
    """The agents that files in the workspace define, if the inspection asked for them."""
    absence: Literal["brief", "long"] | None = None
    """`host` is away, so another host has inspected its own folder of the same path. `long` is past `host_timeout`."""
    root: str | None = None
    """The worker's own folder, which is the workspace or holds it."""
    keeps_claims: Literal[True] | None = None
    """As in `Configuration.host_keeps_claims`."""
    incomplete: Literal[True] | None = None
    """An MCP server did not list this user's tools, and may do so at the next input."""


class Configuration(Record):
    """Settings as a worker has resolved them. They are recorded, so that a deploy cannot change a session's past."""

    settings: Settings
    """The settings in effect, overrides included."""
    model: str
    system: str
    tools: tuple[ToolDefinition, ...]
    workspace: str
    context_window: int
    max_turns: int
    retry_for: FiniteFloat
    overrides: SettingsPatch | None = None
    base: Settings | None = None
    """The session's own settings, if there are overrides."""
    default_prompt: bool | None = None
    """Whether the prompt is the worker's default, and so follows a deploy. The first release did not record it."""
    deploy: str | None = None
    """A digest of the tools and default prompt of the worker that resolved this."""
    agents: tuple[AgentSummary, ...] | None = None
    host_description: str | None = Field(None, alias="surroundings")
    """What the default prompt says of the host. It is found once, so that the provider's cache lasts."""
    date: str | None = None
    """The date that the description names. A note tells the model of a later one."""
    price: Price | None = None
    """The model's price, by which requests are estimated."""
    worker_rules: RuleLists | None = None
    """The permission rules of the workers so far. They hold under any later worker, until its flags replace them."""
    workspace_rules: RuleLists | None = None
    no_sandbox: str | None = None
    """Why the session's sandbox is not available. A person is then asked about each call that would need it."""
    root: str | None = None
    """The folder of the host's worker. On a host with another folder, functions get the same place below that one."""
    host_keeps_claims: Literal[True] | None = None
    """The host has an application's own manager, which may rely on each operation coming back to the same machine."""
    instructions: str | None = None
    """What the hook `instructions` last returned. `system` ends with it."""

    def with_instructions(self, text: str | None) -> "Configuration":
        own = self.system.removesuffix(self.instructions).removesuffix("\n\n") if self.instructions else self.system
        return self.model_copy(update={"system": "\n\n".join(filter(None, (own, text))), "instructions": text})

    @property
    def comparable_tools(self) -> list[ToolDefinition]:
        """The tools without `read_only`, which changes no request, and which earlier releases did not record."""
        return [tool.model_copy(update={"read_only": None}) if tool.read_only else tool for tool in self.tools]

    @property
    def session_settings(self) -> Settings:
        return self.base or self.settings
