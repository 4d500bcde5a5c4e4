"""Assembles and runs a worker. `python worker.py` is `dawam worker`."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, get_args

from temporalio.worker import Interceptor, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from dawam.activities import search_attributes
from dawam.activities.bell import Bell
from dawam.activities.checker import Checker
from dawam.activities.children import Finder
from dawam.activities.configure import Configurator
from dawam.activities.credentials import Credentials
from dawam.activities.llm.activity import Model
from dawam.activities.llm.base import Adapter
from dawam.activities.llm.providers import Providers
from dawam.activities.log.journal import Journal
from dawam.activities.log.probe import Probe
from dawam.activities.log.restores import Restores
from dawam.activities.mcp.servers import McpServers
from dawam.activities.names import check_name
from dawam.activities.operations.base import ErrorHook, OperationManager
from dawam.activities.operations.bugs import log_bug
from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.activities.operations.guard import GuardedManager
from dawam.activities.operations.host import Host, no_host
from dawam.activities.operations.manager import LocalManager
from dawam.activities.orphans import RUNNING, Orphans
from dawam.activities.sandbox.sandboxes import Sandboxes
from dawam.activities.tools.bash.supervisor.supervising import raise_file_limit
from dawam.activities.tools.builtin import builtin_executors
from dawam.client.client import Client
from dawam.client.connection import keyring_of
from dawam.client.delivery import Deliverer
from dawam.client.firing import FiringSender
from dawam.client.presence import announced, host_id
from dawam.client.takeover import ActivityTracker, take_over_from_the_dead
from dawam.config import Config
from dawam.session.budget.price import read_prices
from dawam.session.context.builder import ContextBuilder, build_context
from dawam.session.context.prompt import DEFAULT_PROMPT
from dawam.session.errors import NoSandboxError, UsageError
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import Policy, Settings
from dawam.session.settings.resolving import Resolver
from dawam.session.settings.restrictions import guards_bash
from dawam.session.settings.rule_checks import idle_rules, impossible_rules, misspelt_rules
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.tools import Agent, Tool, check_tools, context_types, define_agents, executors_of, load_tools
from dawam.translators.base import Translator
from dawam.translators.registry import Registry
from dawam.translators.tools.agent import AgentTranslator
from dawam.translators.tools.bash import BashTranslator
from dawam.translators.tools.builtin import Toolbox
from dawam.translators.tools.skill_use import SkillUseTranslator
from dawam.translators.tools.waiting import AskUserTranslator
from dawam.workflows.interceptor import SessionInterceptor
from dawam.workflows.payloads import Limits, host_queue
from dawam.workflows.relay import Relay
from dawam.workflows.session import Session

Role = Literal["all", "sessions", "operations"]

# Watchers hold a slot for as long as their command runs, and must never keep a turn from one.
_ACTIVITY_SLOTS = 100_000
_CACHED_SESSIONS = 600
# A task's timeout runs from when it is taken, so under load the rest are better left to wait on the server.
_TASK_SLOTS = 16
_WORKFLOWS = (Session, Relay)

logger = logging.getLogger("dawam")


class Worker:
    """Serves a queue: `async with Worker(client): ...`, or `await Worker(client).run()`."""

    _is_attended = False
    """Whether a person is there to answer questions, and their agent files count without being asked for."""
    _reads_home = True
    """Whether the skills and agent files in the user's home count."""
    _mcp_servers: Mapping[str, Any] = {}
    """An editor's, beside those of the MCP file."""
    _without_sandbox: Literal["stop", "ask", "run"] = "stop"
    """What it does where the default sandbox cannot be had. With `ask`, a person is there to approve each command."""
    _given_rules: RuleLists | None = None
    """The lists that replace those which a session has kept of earlier workers. By default, this worker's own."""

    def __init__(
        self,
        client: Client,
        *,
        task_queue: str | None = None,
        workspace: str | os.PathLike[str] = ".",
        role: Role = "all",
        tools: Sequence[Tool] = (),
        expose: Sequence[str] | None = None,
        policy: Mapping[str, Policy] | None = None,
        defaults: Settings | None = None,
        adapters: Mapping[str, Adapter] = {},
        context_builder: ContextBuilder = build_context,
        operation_manager: Callable[[OperationManager], OperationManager] | None = None,
        agents: Sequence[Agent] = (),
        on_tool_error: ErrorHook | None = None,
        allow: Sequence[str] | None = None,
        prices: Mapping[str, Mapping[str, float]] = {},
        sandbox: bool | None = None,
    ) -> None:
        """See docs/python.md. `operation_manager` is given the local manager, and returns the one to use."""
        self._connection = client._connection
        config = self._connection.config
        self._config = config = config if sandbox is None else config.model_copy(update={"sandbox": sandbox})
        self._queue = task_queue or client._task_queue
        self._root = Path(workspace).expanduser().resolve()
        check_name(self._root, "the workspace")
        if not self._root.is_dir():
            raise UsageError(f"the workspace {self._root} is not a folder")
        if role not in get_args(Role):
            raise UsageError(f"a role is all, sessions or operations, not {role!r}")
        self._role = role
        self._tools = [*tools, *(tool for reference in config.tools for tool in load_tools(reference))]
        check_tools(self._tools)
        self._expose = config.expose if expose is None else expose
        toolbox = Toolbox([tool.translator for tool in self._tools], has_own_manager=operation_manager is not None)
        self._known = toolbox.known
        if isinstance(allow, str):
            raise UsageError(f"allow is a list of rules. Write [{allow!r}]")
        given_rules = self._given_rules or _rule_lists(config, policy, allow)
        policy, allow = self._policy(policy or {}), [*(allow or ()), *config.allow]
        self._rules = [*policy, *allow]
        given = defaults.model_dump(exclude_none=True) if defaults else {}
        self._defaults = Settings.model_validate({"system_prompt": DEFAULT_PROMPT} | config.session_defaults() | given)
        exposed = self._exposed(toolbox, has_agents=bool(agents))
        delegates = any(isinstance(one, AgentTranslator) for one in exposed)
        self._has_idle_agents = bool(agents) and not delegates
        self._agents = define_agents(agents, self._known if self._knows_every_tool else None) if delegates else None
        self._outputs = [agent.output for agent in agents if agent.output] if delegates else []
        offered = [tool for tool in self._tools if tool.translator in exposed]
        self._sandboxes = Sandboxes(config, self._root, personal_skills=self._reads_home)
        self._no_sandbox = self._check_sandbox(exposed, policy)
        self._registry = Registry(
            exposed,
            policy,
            self._defaults.system_prompt,
            self._agents or (),
            allow=allow,
            own=[tool.translator.definition.name for tool in self._tools],
            predicates={tool.translator.definition.name: tool.holds for tool in offered if tool.holds},
            context_types=context_types(offered),
            default_context=self._defaults.context,
            given_rules=given_rules,
            sandbox=[self._sandboxes.setting, config.sandbox_network, self._no_sandbox],
            on_bug=lambda place, error: log_bug(self._credentials, place, error),
        )
        self._on_tool_error = on_tool_error
        if problem := impossible_rules(
            [*self._rules, *(self._defaults.approvals or ()), *(self._defaults.allow or ())]
        ):
            raise UsageError(problem)
        self._adapters = adapters
        try:
            self._prices = config.prices | read_prices(prices)
        except ValueError as error:
            raise UsageError(f"prices: {error}") from None
        self._context_builder = context_builder
        self._wrap_manager = operation_manager
        self._credentials = Credentials(config.pass_env, config.encryption_keys)
        self._filters: list[Interceptor] = []
        self._stack = AsyncExitStack()

    async def run(self) -> None:
        """Serve until cancelled. Then hand over: commands run on, and other work gets `shutdown_timeout` to end."""
        async with self:
            await asyncio.Event().wait()

    async def __aenter__(self) -> Self:
        self._check_rules()
        raise_file_limit()
        async with AsyncExitStack() as stack:
            identity, lock = stack.enter_context(announced(self._config, whole_queue=not self._filters))
            bell = Bell(self._connection.store)
            stack.push_async_callback(bell.aclose)
            stack.callback(asyncio.create_task(take_over_from_the_dead(self._connection)).cancel)
            interceptors = [
                *self._filters,
                ActivityTracker(self._connection, lock),
                SessionInterceptor(self._registry, self._config.worker_timeout, bell.ring),
            ]
            make = partial(self._temporal_worker, identity, interceptors)
            running, keyring = self._config.folder(RUNNING), keyring_of(self._config)
            orphans = Orphans(self._connection.temporal, self._connection.logs, running, keyring)
            host = None if self._role == "sessions" else await self._host(stack, bell, orphans)
            await stack.enter_async_context(orphans.working())
            held: list[Callable[..., Any]] = (
                [host.locate, host.inspect, host.preview, host.operate] if host else [no_host]
            )
            workers = [make(host_queue(self._queue, host.id), held)] if host else []
            if self._role == "operations":
                workers.append(make(self._queue, held))
            else:
                of_sessions = self._session_activities(stack, host, bell, orphans)
                workers.append(make(self._queue, held + of_sessions, _WORKFLOWS))
            await stack.enter_async_context(_running(workers))
            stack.callback(bell.ring_all, self._config.shutdown_timeout)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    @property
    def _knows_every_tool(self) -> bool:
        """The tools of MCP servers are not known yet, and may be on another worker."""
        return not (self._config.mcp_config or self._mcp_servers) and self._role != "sessions"

    def _exposed(self, toolbox: Toolbox, *, has_agents: bool) -> list[Translator]:
        if (unknown := toolbox.unknown(self._expose or ())) and self._knows_every_tool:
            raise UsageError(
                f"there is no tool {', '.join(map(repr, unknown))} to expose. There are: {', '.join(self._known)}"
            )
        if has_agents and not isinstance(self._known[AgentTranslator.name], AgentTranslator):
            raise UsageError("agents need the built-in tool Agent, but one of your tools has that name. Rename it")
        also = [AgentTranslator.name] if has_agents or self._is_attended else []
        return toolbox.exposed(self._expose, [*also, AskUserTranslator.name] if self._is_attended else also)

    def _check_sandbox(self, exposed: Sequence[Translator], policy: Mapping[str, Policy]) -> str | None:
        """Refuse to start if commands would run unconfined and unasked. Returns why there is no sandbox, if so."""
        sandboxes = self._sandboxes
        if self._role == "sessions":
            if sandboxes.setting:
                raise UsageError("--sandbox belongs to the worker that runs the operations")
            return None
        has_bash = any(isinstance(one, BashTranslator) for one in exposed)
        if not (sandboxes.setting or (sandboxes.setting is None and has_bash)):
            return None
        if (problem := sandboxes.problem(self._root)) is None:
            if sandboxes.isolation == "online" and self._connection.is_open_to_all:
                raise UsageError(
                    "--sandbox-network would let commands reach the embedded server, which cannot be closed to them on "
                    "this machine. Leave it off, or set TEMPORAL_ADDRESS to a server that authenticates"
                )
            return None
        if sandboxes.setting:
            raise UsageError(f"--sandbox cannot be had here: {problem}")
        # An operations worker's rules have no effect.
        is_asked = self._role == "all" and any(map(guards_bash, (policy, self._defaults.approvals or {})))
        if self._without_sandbox == "stop" and not is_asked:
            raise NoSandboxError(problem)
        if self._without_sandbox == "run":
            logger.warning("commands run with your rights, since no sandbox can be had here: %s", problem)
            sandboxes.setting = False
        return problem

    def _check_rules(self) -> None:
        if self._has_idle_agents:
            logger.warning("no agent can be called, since expose leaves out the tool Agent. Add it there")
        if self._role == "operations":
            if self._config.ask or self._config.allow or self._config.deny or self._expose is not None:
                logger.warning(
                    "allow, ask, deny and expose have no effect on an operations worker: give them to the session's"
                )
        # A worker of one session must start even so, to stop or fork it. That session gets a warning.
        elif self._knows_every_tool and not self._filters:
            if problem := misspelt_rules(self._rules, self._known):
                raise UsageError(problem)
            for warning in idle_rules(self._rules, self._known):
                logger.warning("%s", warning)

    def _policy(self, given: Mapping[str, Policy]) -> dict[str, Policy]:
        """Where rules meet, the strictest holds."""
        asked = [*self._config.ask, *(tool.translator.definition.name for tool in self._tools if tool.needs_approval)]
        rules = [*given.items(), *((name, "ask") for name in asked), *((name, "deny") for name in self._config.deny)]
        order = ["allow", "ask", "deny"]
        if wrong := [policy for _, policy in rules if policy not in order]:
            raise UsageError(f"a policy is allow, ask or deny, not {wrong[0]!r}")
        return dict(sorted(rules, key=lambda rule: order.index(rule[1])))

    async def _host(self, stack: AsyncExitStack, bell: Bell, orphans: Orphans) -> Host:
        config, store, folder = self._config, self._connection.store, self._config.folder("operations")
        executors = builtin_executors(store, self._credentials, self._sandboxes)
        executors += executors_of(self._tools, store)
        servers = None
        if config.mcp_config or self._mcp_servers:
            servers = McpServers(
                config.mcp_config, store, self._credentials, folder, self._root, config.mcp_timeout, self._mcp_servers
            )
            executors.append(servers)
            stack.push_async_callback(servers.aclose)
        claim_cleanup = ClaimCleanup(self._connection.logs, host_id(config), folder)
        await stack.enter_async_context(claim_cleanup.working())
        local = LocalManager(folder, executors, self._credentials, claim_cleanup.note_activity, self._on_tool_error)
        stack.push_async_callback(local.aclose)
        manager = GuardedManager(self._wrap_manager(local), self._credentials) if self._wrap_manager else local
        return Host(
            host_id(config),
            self._root,
            orphans.recording(manager),
            local,
            self._sandboxes,
            servers,
            self._credentials,
            store,
            bell,
            is_shared=not self._filters,
        )

    def _session_activities(
        self, stack: AsyncExitStack, host: Host | None, bell: Bell, orphans: Orphans
    ) -> list[Callable[..., Any]]:
        config, connection = self._config, self._connection
        providers = Providers(
            self._adapters, prices=self._prices, stall_timeout=config.stall_timeout, is_local=bool(self._filters)
        )
        stack.push_async_callback(providers.aclose)
        limits = Limits(
            rollover_events=config.rollover_events, host_timeout=config.host_timeout, workflow_version=WORKFLOW_VERSION
        )
        probe = Probe(partial(search_attributes.problem, connection.temporal))
        restores = Restores(connection.temporal, connection.logs)
        restores.payloads.listeners.append(restores.payload_is_missing)
        stack.callback(restores.payloads.listeners.remove, restores.payload_is_missing)
        journal = Journal(connection.logs, limits, bell, probe, restores)
        model = Model(
            journal, connection.store, providers, self._context_builder, self._credentials, bell, config.stream_interval
        )
        registry = self._registry
        resolver = Resolver(
            self._defaults,
            registry.definitions,
            registry.deploy,
            self._expose,
            self._known,
            self._rules,
            self._agents,
            config.agent_models,
            needs_agents=AgentTranslator.name not in (self._expose or ()),
            needs_skills=isinstance(self._known[SkillUseTranslator.name], SkillUseTranslator),
            given_rules=registry.given_rules,
        )
        checker = Checker(self._outputs)
        stack.push_async_callback(checker.aclose)
        configurator = Configurator(resolver, providers, host, connection.logs, checker, registry)
        keeping: list[Callable[..., Any]] = [
            journal.open,
            journal.register,
            journal.record,
            journal.prefetch,
            journal.seal,
            journal.rewind,
            probe.allows,
            Finder(connection.logs, orphans).find,
        ]
        sending: list[Callable[..., Any]] = [Deliverer(connection).deliver, FiringSender(connection).fire]
        return [*keeping, *sending, model.ask, checker.check, configurator.configure]

    def _temporal_worker(
        self,
        identity: str,
        interceptors: Sequence[Interceptor],
        queue: str,
        activities: Sequence[Callable[..., Any]],
        workflows: Sequence[type] = (),
    ) -> TemporalWorker:
        return TemporalWorker(
            self._connection.temporal,
            task_queue=queue,
            identity=identity,
            # The default hashes every loaded module.
            build_id="dawam",
            workflows=workflows,
            activities=activities,
            # Temporal's sandbox would import Dawam anew for each session. Tests run and replay the workflow in it.
            workflow_runner=UnsandboxedWorkflowRunner(),
            interceptors=interceptors,
            max_cached_workflows=_CACHED_SESSIONS,
            max_concurrent_activities=_ACTIVITY_SLOTS,
            max_concurrent_workflow_tasks=_TASK_SLOTS,
            # A task that waits longer goes to any worker, with the whole history.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1 if self._filters else 5),
            max_heartbeat_throttle_interval=timedelta(seconds=self._config.stream_interval),
            graceful_shutdown_timeout=timedelta(seconds=self._config.shutdown_timeout),
        )


@asynccontextmanager
async def _running(workers: Sequence[TemporalWorker]) -> AsyncIterator[None]:
    """A worker that fails ends the block with its error. All of them shut down at once."""
    owner = asyncio.current_task()
    assert owner
    tasks = [asyncio.create_task(worker.run()) for worker in workers]

    def interrupt(_: object) -> None:
        owner.cancel()

    for task in tasks:
        task.add_done_callback(interrupt)
    try:
        yield
    finally:
        for task in tasks:
            task.remove_done_callback(interrupt)
        stopping = [asyncio.create_task(worker.shutdown()) for worker in workers]
        results = await asyncio.gather(*tasks, return_exceptions=True)
        for task in stopping:
            task.cancel()
        if failures := [result for result in results if isinstance(result, Exception)]:
            raise UsageError(f"the worker cannot go on: {failures[0]}") from failures[0]


def _rule_lists(config: Config, policy: Mapping[str, Policy] | None, allow: Sequence[str] | None) -> RuleLists:
    """The lists that a worker was given, even if they are empty."""
    lists = config.model_dump(include={"ask", "deny", "allow"}, exclude_unset=True)
    if policy is not None:
        for verdict in ("ask", "deny"):
            lists[verdict] = [*lists.get(verdict, ()), *(rule for rule, its in policy.items() if its == verdict)]
    if allow is not None:
        lists["allow"] = [*allow, *config.allow]
    return RuleLists(**lists)


if __name__ == "__main__":
    import sys

    from dawam.frontends.cli.main import main

    main(["worker", *sys.argv[1:]])
