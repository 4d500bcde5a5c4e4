"""Makes a worker's activities, together with the objects behind them.

There are two groups. A host's activities touch the workspace, and the roles `all` and `operations` have them. A
session's activities keep its log, ask the model and deliver inputs, and the roles `all` and `sessions` have them.
Whatever must be closed when the worker stops is pushed on the `stack` that the functions here are given.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from dawam.activities import search_attributes
from dawam.activities.bell import Bell
from dawam.activities.configure import Configurator
from dawam.activities.find_child import Finder
from dawam.activities.llm.activity import Model
from dawam.activities.llm.providers import Providers
from dawam.activities.log.journal import Journal
from dawam.activities.log.prefetch import Prefetcher
from dawam.activities.log.restores import Restores
from dawam.activities.mcp.servers import McpServers
from dawam.activities.operations.base import OperationManager
from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.activities.operations.host import Host, no_host
from dawam.activities.operations.manager import LocalManager
from dawam.activities.operations.sanitizing import GuardedManager
from dawam.activities.orphans.cleanup import Orphans
from dawam.activities.output_schema.checker import Checker
from dawam.activities.search_attributes import Probe
from dawam.activities.tools.builtin import builtin_executors
from dawam.client.presence import host_id
from dawam.session.settings.resolving import Resolver
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.tools import executors_of
from dawam.translators.tools.files import SkillUseTranslator
from dawam.translators.tools.in_workflow import AgentTranslator
from dawam.workflows.payloads import Limits

from .delivery import Deliverer
from .firing import FiringSender
from .setup import Setup

Activities = list[Callable[..., Any]]


async def open_host(setup: Setup, stack: AsyncExitStack, bell: Bell, orphans: Orphans) -> Host:
    """Make the host, with an executor for each type of operation."""
    config, store, credentials = setup.config, setup.connection.store, setup.credentials
    folder = config.folder("operations")
    executors = builtin_executors(store, credentials, setup.sandboxes)
    executors += executors_of(setup.own_tools, store)
    servers = None
    if setup.has_mcp_servers:
        servers = McpServers(
            config.mcp_config, store, credentials, folder, setup.workspace, config.mcp_timeout, setup.kind.mcp_servers
        )
        executors.append(servers)
        stack.push_async_callback(servers.aclose)

    claim_cleanup = ClaimCleanup(setup.connection.logs, host_id(config), folder)
    await stack.enter_async_context(claim_cleanup.working())
    local = LocalManager(folder, executors, credentials, claim_cleanup.note_activity, setup.options.on_tool_error)
    stack.push_async_callback(local.aclose)
    manager: OperationManager = local
    if make_manager := setup.options.operation_manager:
        manager = GuardedManager(make_manager(local), credentials)

    return Host(
        host_id(config),
        setup.workspace,
        orphans.recording(manager),
        local,
        setup.sandboxes,
        servers,
        credentials,
        store,
        bell,
        is_shared=not setup.kind.is_local,
    )


def host_activities(host: Host | None) -> Activities:
    if host is None:
        return [no_host]
    return [host.locate, host.inspect, host.preview, host.operate]


def session_activities(
    setup: Setup, stack: AsyncExitStack, bell: Bell, orphans: Orphans, host: Host | None
) -> Activities:
    config, connection = setup.config, setup.connection
    providers = Providers(
        setup.options.adapters, prices=setup.prices, stall_timeout=config.stall_timeout, is_local=setup.kind.is_local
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

    context_builder = setup.options.context_builder
    model = Model(
        journal, connection.store, providers, context_builder, setup.credentials, bell, config.stream_interval
    )

    callable_agents = setup.options.agents if setup.agents is not None else ()
    checker = Checker([agent.output for agent in callable_agents if agent.output])
    stack.push_async_callback(checker.aclose)
    configurator = Configurator(_resolver(setup), providers, host, connection.logs, checker, setup.registry)

    return [
        journal.open,
        journal.register,
        journal.record,
        Prefetcher(connection.logs, restores).prefetch,
        journal.seal,
        journal.rewind,
        probe.allows,
        Finder(connection.logs, orphans).find,
        Deliverer(connection).deliver,
        FiringSender(connection).fire,
        model.ask,
        checker.check,
        configurator.configure,
    ]


def _resolver(setup: Setup) -> Resolver:
    return Resolver(
        setup.defaults,
        setup.registry.definitions,
        setup.registry.deploy,
        setup.expose,
        setup.known_tools,
        setup.rules,
        setup.agents,
        setup.config.agent_models,
        needs_agents=AgentTranslator.name not in (setup.expose or ()),
        needs_skills=isinstance(setup.known_tools[SkillUseTranslator.name], SkillUseTranslator),
        given_rules=setup.registry.given_rules,
    )
