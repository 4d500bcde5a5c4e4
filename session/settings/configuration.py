"""The configuration that a worker resolves a session's settings into, and the site that it finds for them."""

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


class AgentDefinition(AgentSummary):
    """How a child session differs from its parent. Whatever is None stays as the parent has it."""

    system_prompt: str | None = None
    tools: tuple[str, ...] | None = None
    """Names or globs. The child gets those of its parent's tools that match one of these and none of `without`."""
    without: tuple[str, ...] | None = None
    model: str | None = None
    max_turns: PositiveInt | None = None
    output_schema: dict[str, Any] | None = None
    file: str | None = None
    """The file that defines it. Its `model` is then only a wish, which the host may not allow."""


class RuleLists(Record):
    """Rules on calls, as the flags `--ask`, `--deny` and `--allow` give them. None is a list that was not given."""

    ask: tuple[str, ...] | None = None
    deny: tuple[str, ...] | None = None
    allow: tuple[str, ...] | None = None

    @property
    def policy(self) -> dict[str, Policy]:
        policy: dict[str, Policy] = dict.fromkeys(self.ask or (), "ask")
        policy.update(dict.fromkeys(self.deny or (), "deny"))
        return policy

    def replacing(self, earlier: "RuleLists | None") -> "RuleLists | None":
        """The earlier rules, with each list that is given here in place of its own. An `allow` goes with its `ask`."""
        given = {"allow": None} if self.ask is not None else {}
        lists = (earlier.model_dump() if earlier else {}) | given | self.model_dump(exclude_none=True)
        return RuleLists(**{name: rules or None for name, rules in lists.items()}) if any(lists.values()) else None


class WorkspaceInfo(Record):
    """What the worker that holds a workspace finds there."""

    host: str
    workspace: str
    instructions: str = ""
    """Those of AGENTS.md and its like."""
    host_description: str | None = Field(None, alias="surroundings")
    """The date, the system and the repository's state, if the survey asked for them."""
    date: str | None = None
    """The date that they name."""
    skills: tuple[Skill, ...] = ()
    tools: tuple[ToolDefinition, ...] = ()
    """Those of MCP servers."""
    warnings: tuple[str, ...] = ()
    sandbox: Isolation | None = None
    """The sandbox that the host gives, if it or the session wants one."""
    sandbox_level: SandboxLevel = True
    """The host's own setting."""
    sandbox_facts: str | None = None
    """What the model must know of it, beyond what holds on every host."""
    no_sandbox: str | None = None
    """Why that sandbox cannot be had."""
    rules: RuleLists | None = None
    """Those of settings files in the workspace."""
    server_instructions: dict[str, str] | None = None
    """What MCP servers say of how to use their tools, by the server's name."""
    agents: tuple[AgentDefinition, ...] | None = None
    """Those of agent files, if the survey asked for them."""


class Configuration(Record):
    """All that shapes a request. It is recorded, so that a deploy cannot change a session's past."""

    settings: Settings
    """Those in effect, overrides included."""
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
    """The date that it names. The model hears of a later one in a note."""
    price: Price | None = None
    """The model's, to estimate requests by."""
    worker_rules: RuleLists | None = None
    """Those of the workers that have served the session. They hold under any other, until its flags replace them."""
    workspace_rules: RuleLists | None = None
    no_sandbox: str | None = None
    """Why the session's sandbox cannot be had. A person is then asked about each call that would need it."""

    @property
    def session_settings(self) -> Settings:
        return self.base or self.settings
