"""Assembles and runs a worker. `python worker.py` is `dawam worker`."""

import asyncio
import logging
import os
import resource
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self, get_args

from temporalio.worker import Interceptor, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from dawam.activities.configure import Configurator, misspelt_rules
from dawam.activities.credentials import Credentials
from dawam.activities.host import Host, no_host
from dawam.activities.journal import Journal
from dawam.activities.llm.base import Adapter
from dawam.activities.llm.providers import Providers
from dawam.activities.model import Model
from dawam.activities.operations.base import OperationManager
from dawam.activities.operations.builtin import builtin_executors
from dawam.activities.operations.guard import GuardedManager
from dawam.activities.operations.local import LocalManager
from dawam.activities.operations.mcp import McpServers
from dawam.activities.operations.sandbox import Sandbox
from dawam.client import Client
from dawam.presence import announced, host_id
from dawam.session.context import ContextBuilder, build_context
from dawam.session.errors import UsageError
from dawam.session.prompt import DEFAULT_PROMPT
from dawam.session.settings import Policy, Settings
from dawam.tools import Tool, check_tools, load_tools
from dawam.translators.base import Translator
from dawam.translators.bash import BashTranslator
from dawam.translators.cancel import CancelTranslator
from dawam.translators.registry import Registry
from dawam.translators.skill_use import SkillUseTranslator
from dawam.translators.view_image import ViewImageTranslator
from dawam.workflows.equip import Equip
from dawam.workflows.payloads import Limits, host_queue
from dawam.workflows.session import Session

Role = Literal["all", "sessions", "operations"]

# Watchers hold a slot for as long as their command runs, and must never keep a turn from one.
_ACTIVITY_SLOTS = 100_000
_CACHED_SESSIONS = 500
_STICKY_PATIENCE = timedelta(seconds=1)
_OPEN_FILES = 65536

logger = logging.getLogger("dawam")


class Worker:
    """Serves a queue: `async with Worker(client): ...`, or `await Worker(client).run()`."""

    def __init__(
        self,
        client: Client,
        *,
        task_queue: str | None = None,
        workspace: str | os.PathLike[str] = ".",
        role: Role = "all",
        tools: Sequence[Tool] = (),
        expose: Sequence[str] | None = None,
        policy: Mapping[str, Policy] = {},
        defaults: Settings | None = None,
        adapters: Mapping[str, Adapter] = {},
        context_builder: ContextBuilder = build_context,
        operation_manager: Callable[[OperationManager], OperationManager] | None = None,
    ) -> None:
        """See docs/python.md. `operation_manager` is given the local manager, and returns the one to use."""
        self._connection = client._connection
        self._config = config = self._connection.config
        self._queue = task_queue or client._task_queue
        self._root = Path(workspace).expanduser().resolve()
        if not self._root.is_dir():
            raise UsageError(f"the workspace {self._root} is not a folder")
        if role not in get_args(Role):
            raise UsageError(f"a role is all, sessions or operations, not {role!r}")
        self._role = role
        self._tools = [*tools, *(tool for reference in config.tools for tool in load_tools(reference))]
        check_tools(self._tools)
        self._expose = config.expose if expose is None else expose
        builtin: list[Translator] = [BashTranslator(), ViewImageTranslator(), SkillUseTranslator(), CancelTranslator()]
        own = [tool.translator for tool in self._tools]
        self._known = {one.definition.name: one for one in builtin + own}
        self._rules = self._policy(policy)
        self._registry = Registry((own or builtin) if self._expose is None else self._match(self._expose), self._rules)
        from_config = config.model_dump(include=set(Settings.model_fields) - {"tools"}, exclude_none=True)
        given = defaults.model_dump(exclude_none=True) if defaults else {}
        self._defaults = Settings.model_validate({"system_prompt": DEFAULT_PROMPT} | from_config | given)
        self._adapters = adapters
        self._context_builder = context_builder
        self._wrap_manager = operation_manager
        self._credentials = Credentials(config.pass_env, config.encryption_keys)
        self._sandbox = None if role == "sessions" else Sandbox.create(config, self._root)
        if role == "sessions" and config.sandbox:
            raise UsageError("--sandbox belongs to the worker that runs the operations")
        self._filters: list[Interceptor] = []
        self._stack = AsyncExitStack()

    async def run(self) -> None:
        """Serve until cancelled. Then hand over: commands run on, and other work gets `shutdown_timeout` to end."""
        async with self:
            await asyncio.Event().wait()

    async def __aenter__(self) -> Self:
        self._check_rules()
        _raise_file_limit()
        async with AsyncExitStack() as stack:
            identity = stack.enter_context(announced(self._config, whole_queue=not self._filters))
            host = None if self._role == "sessions" else self._host(stack)
            held: list[Callable[..., Any]] = [host.locate, host.survey, host.operate] if host else [no_host]
            workers = []
            if host:
                workers.append(self._temporal_worker(host_queue(self._queue, host.id), identity, held))
            if self._role == "operations":
                workers.append(self._temporal_worker(self._queue, identity, held))
            else:
                activities = held + self._session_activities(stack, host)
                workers.append(self._temporal_worker(self._queue, identity, activities, [Session]))
            await stack.enter_async_context(_running(workers))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    @property
    def _knows_every_tool(self) -> bool:
        """The tools of MCP servers are not known yet, and may be on another worker."""
        return not self._config.mcp_config and self._role != "sessions"

    def _match(self, patterns: Sequence[str]) -> list[Translator]:
        unknown = [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in self._known)]
        if unknown and self._knows_every_tool:
            raise UsageError(
                f"there is no tool {', '.join(map(repr, unknown))} to expose. There are: {', '.join(self._known)}"
            )
        return [one for name, one in self._known.items() if any(fnmatchcase(name, pattern) for pattern in patterns)]

    def _check_rules(self) -> None:
        if self._role == "operations":
            if self._config.ask or self._config.deny or self._expose is not None:
                logger.warning(
                    "ask, deny and expose have no effect on an operations worker: give them to the session's"
                )
        # A worker of one session must start even so, to stop or fork it. That session gets a warning.
        elif self._knows_every_tool and not self._filters and (problem := misspelt_rules(self._rules, self._known)):
            raise UsageError(problem)

    def _policy(self, given: Mapping[str, Policy]) -> dict[str, Policy]:
        """Where rules meet, the strictest holds."""
        asked = [*self._config.ask, *(tool.translator.definition.name for tool in self._tools if tool.needs_approval)]
        rules = [*given.items(), *((name, "ask") for name in asked), *((name, "deny") for name in self._config.deny)]
        order = ["allow", "ask", "deny"]
        if wrong := [policy for _, policy in rules if policy not in order]:
            raise UsageError(f"a policy is allow, ask or deny, not {wrong[0]!r}")
        return dict(sorted(rules, key=lambda rule: order.index(rule[1])))

    def _host(self, stack: AsyncExitStack) -> Host:
        config, store, folder = self._config, self._connection.store, self._config.folder("operations")
        executors = builtin_executors(store, self._credentials, self._sandbox)
        executors += [executor for tool in self._tools for executor in tool.executors]
        servers = McpServers(config.mcp_config, store, self._credentials, folder) if config.mcp_config else None
        if servers:
            executors.append(servers)
            stack.push_async_callback(servers.aclose)
        local = LocalManager(folder, executors, self._credentials)
        stack.push_async_callback(local.aclose)
        return Host(
            host_id(config),
            self._root,
            GuardedManager(self._wrap_manager(local), self._credentials) if self._wrap_manager else local,
            local.outlives_worker,
            self._sandbox,
            servers.tools if servers else None,
            self._credentials,
            store,
        )

    def _session_activities(self, stack: AsyncExitStack, host: Host | None) -> list[Callable[..., Any]]:
        config, connection = self._config, self._connection
        providers = Providers(self._adapters, stall_timeout=config.stall_timeout)
        stack.push_async_callback(providers.aclose)
        limits = Limits(rollover_events=config.rollover_events, host_timeout=config.host_timeout)
        journal = Journal(connection.logs, limits)
        model = Model(
            journal, connection.store, providers, self._context_builder, self._credentials, config.stream_interval
        )
        configurator = Configurator(
            self._defaults,
            self._registry.definitions,
            self._expose,
            self._known,
            self._rules,
            providers,
            host,
            connection.store,
        )
        keeping: list[Callable[..., Any]] = [
            journal.open,
            journal.register,
            journal.record,
            journal.screen,
            journal.seal,
            journal.rewind,
        ]
        return [*keeping, model.ask, configurator.configure]

    def _temporal_worker(
        self, queue: str, identity: str, activities: Sequence[Callable[..., Any]], workflows: Sequence[type] = ()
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
            interceptors=[*self._filters, Equip(self._registry)],
            max_cached_workflows=_CACHED_SESSIONS,
            max_concurrent_activities=_ACTIVITY_SLOTS,
            sticky_queue_schedule_to_start_timeout=_STICKY_PATIENCE,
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


def _raise_file_limit() -> None:
    """Each running operation holds a file open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


if __name__ == "__main__":
    import sys

    from dawam.cli.main import main

    main(["worker", *sys.argv[1:]])
