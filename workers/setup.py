"""Checks a worker's options, and works out its tools, permission rules and sandbox.

This happens when a `Worker` is constructed, so a wrong option raises UsageError before anything polls. The built-in
tools are not listed here: see translators/tools/builtin.py and activities/tools/builtin.py.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from dawam.activities.credentials import Credentials
from dawam.activities.hooks.base import Hooks
from dawam.activities.hooks.calling import HookCaller
from dawam.activities.llm.base import Adapter
from dawam.activities.operations.base import ErrorHook, OperationManager
from dawam.activities.operations.sanitizing import log_bug
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.workspace.path_names import check_name
from dawam.client.client import Client
from dawam.config import Config
from dawam.session.budget.price import read_prices
from dawam.session.context.builder import ContextBuilder
from dawam.session.context.prompt import DEFAULT_PROMPT
from dawam.session.errors import NoSandboxError, UsageError
from dawam.session.settings.configuration import AgentDefinition, RuleLists
from dawam.session.settings.fields import Policy, Settings
from dawam.session.settings.restrictions import guards_bash
from dawam.session.settings.rule_checks import idle_rules, impossible_rules, misspelt_rules
from dawam.tools import Agent, Tool, check_tools, context_types, define_agents, load_attribute, load_tools
from dawam.translators.base import Translator
from dawam.translators.registry import Registry
from dawam.translators.tools.bash import BashTranslator
from dawam.translators.tools.builtin import Toolbox
from dawam.translators.tools.in_workflow import AgentTranslator, AskUserTranslator

from .kind import WorkerKind

Role = Literal["all", "sessions", "operations"]

_POLICIES_BY_STRICTNESS = ("allow", "ask", "deny")

logger = logging.getLogger("dawam")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Worker`, as they were given. Its docstring describes them."""

    task_queue: str | None
    workspace: str | os.PathLike[str]
    role: Role
    tools: Sequence[Tool]
    expose: Sequence[str] | None
    policy: Mapping[str, Policy] | None
    defaults: Settings | None
    adapters: Mapping[str, Adapter]
    context_builder: ContextBuilder
    operation_manager: Callable[[OperationManager], OperationManager] | None
    agents: Sequence[Agent]
    on_tool_error: ErrorHook | None
    allow: Sequence[str] | None
    prices: Mapping[str, Mapping[str, float]]
    sandbox: bool | None
    hooks: Hooks | None = None


class Setup:
    """A worker's options, checked and merged with its client's `Config`."""

    def __init__(self, client: Client, kind: WorkerKind, options: Options) -> None:
        self.kind = kind
        self.options = options
        self.connection = client._connection
        self.queue = options.task_queue or client._task_queue
        config = self.connection.config
        if options.sandbox is not None:
            config = config.model_copy(update={"sandbox": options.sandbox})
        self.config = config
        self.workspace = _checked_workspace(options.workspace)
        if options.role not in get_args(Role):
            raise UsageError(f"a role is all, sessions or operations, not {options.role!r}")
        self.role = options.role

        self.own_tools = [*options.tools, *(tool for reference in config.tools for tool in load_tools(reference))]
        """The application's tools, as opposed to the built-in ones."""
        check_tools(self.own_tools)
        own_translators = [tool.translator for tool in self.own_tools]
        toolbox = Toolbox(own_translators, has_own_manager=options.operation_manager is not None)
        self.known_tools = toolbox.known
        """Every tool by its name, whether it is exposed or not."""

        if isinstance(options.allow, str):
            raise UsageError(f"allow is a list of rules. Write [{options.allow!r}]")
        self._policy = self._merged_policy()
        self._allow = [*(options.allow or ()), *config.allow]
        self.rules = [*self._policy, *self._allow]
        """The text of every permission rule of the worker."""
        self.defaults = _session_defaults(config, options.defaults)

        self.expose = config.expose if options.expose is None else options.expose
        self._exposed = self._exposed_tools(toolbox)
        self.agents: list[AgentDefinition] | None = None
        """None if the built-in tool `Agent` is not exposed."""
        if self._exposes(AgentTranslator):
            self.agents = define_agents(options.agents, self.known_tools if self._knows_every_tool else None)

        self.sandboxes = Sandboxes(config, self.workspace, personal_skills=kind.reads_home)
        self.sandbox_problem = self._check_sandbox()
        """Why the default sandbox is unavailable, if the worker wanted it and may start without it."""
        self.credentials = Credentials(config.pass_env, config.encryption_keys)
        self.hooks = HookCaller(
            options.hooks or (_load_hooks(config.hooks) if config.hooks else None), self.credentials
        )
        self.registry = self._build_registry()
        if problem := impossible_rules([*self.rules, *(self.defaults.approvals or ()), *(self.defaults.allow or ())]):
            raise UsageError(problem)
        try:
            self.prices = config.prices | read_prices(options.prices)
        except ValueError as error:
            raise UsageError(f"prices: {error}") from None

    def check_at_start(self) -> None:
        """Refuse a rule that names no tool, and warn of options that have no effect."""
        if self.options.agents and self.agents is None:
            logger.warning("no agent can be called, since expose leaves out the tool Agent. Add it there")
        if self.role == "operations":
            if self.config.ask or self.config.allow or self.config.deny or self.expose is not None:
                logger.warning(
                    "allow, ask, deny and expose have no effect on an operations worker. "
                    "Give them to the worker that runs the sessions"
                )
        # A local worker must start despite a misspelt rule, so that its session can be stopped or forked. That session
        # gets a warning instead.
        elif self._knows_every_tool and not self.kind.is_local:
            if problem := misspelt_rules(self.rules, self.known_tools):
                raise UsageError(problem)
            for warning in idle_rules(self.rules, self.known_tools):
                logger.warning("%s", warning)

    @property
    def has_mcp_servers(self) -> bool:
        return bool(self.config.mcp_config or self.kind.mcp_servers)

    @property
    def _knows_every_tool(self) -> bool:
        """MCP servers list their tools only later, and a sessions worker cannot tell whether its host has any."""
        return not self.has_mcp_servers and self.role != "sessions"

    def _exposes(self, translator_type: type) -> bool:
        return any(isinstance(translator, translator_type) for translator in self._exposed)

    def _exposed_tools(self, toolbox: Toolbox) -> list[Translator]:
        """The tools that are offered to the model."""
        if (unknown := toolbox.unknown(self.expose or ())) and self._knows_every_tool:
            names = ", ".join(map(repr, unknown))
            raise UsageError(f"there is no tool {names} to expose. There are: {', '.join(self.known_tools)}")
        if self.options.agents and not isinstance(self.known_tools[AgentTranslator.name], AgentTranslator):
            raise UsageError("agents need the built-in tool Agent, but one of your tools has that name. Rename it")
        added_to_defaults = []
        if self.options.agents or self.kind.is_attended:
            added_to_defaults.append(AgentTranslator.name)
        if self.kind.is_attended:
            added_to_defaults.append(AskUserTranslator.name)
        return toolbox.exposed(self.expose, added_to_defaults)

    def _merged_policy(self) -> dict[str, Policy]:
        """The rules of `policy`, of the config, and of tools that need approval. Of duplicates the strictest wins."""
        needing_approval = [tool.translator.definition.name for tool in self.own_tools if tool.needs_approval]
        rules: list[tuple[str, Policy]] = list((self.options.policy or {}).items())
        rules += [(rule, "ask") for rule in (*self.config.ask, *needing_approval)]
        rules += [(rule, "deny") for rule in self.config.deny]
        for _, policy in rules:
            if policy not in _POLICIES_BY_STRICTNESS:
                raise UsageError(f"a policy is allow, ask or deny, not {policy!r}")
        return dict(sorted(rules, key=lambda rule: _POLICIES_BY_STRICTNESS.index(rule[1])))

    def _given_rules(self) -> RuleLists:
        """The rule lists that this worker was given. Even an empty one replaces the list that a session has kept."""
        if self.kind.given_rules is not None:
            return self.kind.given_rules
        lists = self.config.model_dump(include={"ask", "deny", "allow"}, exclude_unset=True)
        if self.options.policy is not None:
            for verdict in ("ask", "deny"):
                from_policy = [rule for rule, policy in self.options.policy.items() if policy == verdict]
                lists[verdict] = [*lists.get(verdict, ()), *from_policy]
        if self.options.allow is not None:
            lists["allow"] = self._allow
        return RuleLists(**lists)

    def _check_sandbox(self) -> str | None:
        """Refuse to start if commands would run with neither a sandbox nor approval. Returns `sandbox_problem`."""
        sandboxes = self.sandboxes
        is_required = bool(sandboxes.setting)
        if self.role == "sessions":
            if is_required:
                raise UsageError("--sandbox belongs to the worker that runs the operations")
            return None
        is_used_by_default = sandboxes.setting is None and self._exposes(BashTranslator)
        if not (is_required or is_used_by_default):
            return None

        problem = sandboxes.problem(self.workspace)
        if problem is None:
            if sandboxes.isolation == "online" and self.connection.is_open_to_all:
                raise UsageError(
                    "--sandbox-network would let commands reach the embedded server, which cannot be kept private on "
                    "this machine. Leave it off, or set TEMPORAL_ADDRESS to a server that authenticates"
                )
            return None
        if is_required:
            raise UsageError(f"--sandbox requires a sandbox, but none is available here: {problem}")
        # An operations worker's rules have no effect, so they cannot make up for the sandbox.
        rules_guard_bash = self.role == "all" and any(map(guards_bash, (self._policy, self.defaults.approvals or {})))
        if self.kind.without_sandbox == "stop" and not rules_guard_bash:
            raise NoSandboxError(problem)
        if self.kind.without_sandbox == "run":
            logger.warning("commands run with your rights, since no sandbox is available here: %s", problem)
            sandboxes.setting = False
        return problem

    def _build_registry(self) -> Registry:
        offered = [tool for tool in self.own_tools if tool.translator in self._exposed]
        return self.kind.registry_type(
            self._exposed,
            self._policy,
            self.defaults.system_prompt,
            self.agents or (),
            allow=self._allow,
            own=[tool.translator.definition.name for tool in self.own_tools],
            predicates={tool.translator.definition.name: tool.holds for tool in offered if tool.holds},
            context_types=context_types(offered),
            default_context=self.defaults.context,
            given_rules=self._given_rules(),
            sandbox=[self.sandboxes.setting, self.config.sandbox_network, self.sandbox_problem],
            hooks=self.hooks.names,
            on_bug=partial(log_bug, self.credentials),
        )


def _load_hooks(reference: str) -> Hooks:
    found = load_attribute(reference, "hooks")
    if isinstance(found, type) and issubclass(found, Hooks):
        try:
            return found()
        except TypeError as error:
            raise UsageError(f"cannot make the hooks {reference!r}: {error}. Name an instance instead") from None
    if not isinstance(found, Hooks):
        raise UsageError(f"{reference!r} is not a dawam.Hooks. Name a subclass or an instance as module:attribute")
    return found


def _checked_workspace(given: str | os.PathLike[str]) -> Path:
    workspace = Path(given).expanduser().resolve()
    check_name(workspace, "the workspace")
    if not workspace.is_dir():
        raise UsageError(f"the workspace {workspace} is not a folder")
    return workspace


def _session_defaults(config: Config, defaults: Settings | None) -> Settings:
    """The option `defaults` wins over the config, and the config over the built-in prompt."""
    given = defaults.model_dump(exclude_none=True) if defaults else {}
    return Settings.model_validate({"system_prompt": DEFAULT_PROMPT} | config.session_defaults() | given)
