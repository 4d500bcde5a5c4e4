"""Makes the activities that keep a session's log, ask the model and deliver inputs, with the objects behind them.

The roles `all` and `sessions` have them. Whatever must be closed when the worker stops is pushed on the given `stack`.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from dawam.activities import search_attributes
from dawam.activities.configure import Configurator
from dawam.activities.find_child import Finder
from dawam.activities.hooks.events import Notifier
from dawam.activities.hooks.reviews import Reviewer
from dawam.activities.llm.activity import Model
from dawam.activities.llm.providers import Providers
from dawam.activities.log.journal import Journal
from dawam.activities.log.prefetch import Prefetcher
from dawam.activities.log.restores import Restores
from dawam.activities.operations.host import Host
from dawam.activities.orphans.cleanup import Orphans
from dawam.activities.output_schema.checker import Checker
from dawam.activities.search_attributes import Probe
from dawam.session.settings.resolving import Resolver
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.store.live import keys
from dawam.translators.tools.files import SkillUseTranslator
from dawam.translators.tools.in_workflow import AgentTranslator
from dawam.workflows.payloads import Limits

from .delivery import Deliverer
from .firing import FiringSender
from .setup import Setup

Activities = list[Callable[..., Any]]


def session_activities(setup: Setup, stack: AsyncExitStack, orphans: Orphans, host: Host | None) -> Activities:
    config, connection = setup.config, setup.connection
    channel = connection.live
    stack.callback(channel.remove, channel.add(keys.idling()))
    providers = providers_of(setup, is_local=setup.kind.is_local)
    stack.push_async_callback(providers.aclose)

    limits = Limits(
        rollover_events=config.rollover_events, host_timeout=config.host_timeout, workflow_version=WORKFLOW_VERSION
    )
    probe = Probe(partial(search_attributes.problem, connection.temporal))
    restores = Restores(connection.temporal, connection.logs)
    restores.payloads.listeners.append(restores.payload_is_missing)
    stack.callback(restores.payloads.listeners.remove, restores.payload_is_missing)
    journal = Journal(connection.logs, limits, channel, probe, restores)

    context_builder = setup.options.context_builder
    model = Model(journal, connection.store, providers, context_builder, setup.credentials, channel, setup.hooks)
    reviewer = Reviewer(setup.hooks, connection.store, setup.registry, setup.defaults)

    callable_agents = setup.options.agents if setup.agents is not None else ()
    checker = Checker([agent.output for agent in callable_agents if agent.output])
    stack.push_async_callback(checker.aclose)
    configurator = Configurator(
        resolver_of(setup), providers, host, connection.logs, checker, setup.registry, setup.hooks
    )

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
        reviewer.review,
        reviewer.review_result,
        reviewer.instructions,
        Notifier(setup.hooks, connection.store).notify,
    ]


def providers_of(setup: Setup, *, is_local: bool) -> Providers:
    return Providers(
        setup.options.adapters,
        prices=setup.prices,
        stall_timeout=setup.config.stall_timeout,
        is_local=is_local,
        needs_keys=not setup.hooks.has("around_request"),
    )


def resolver_of(setup: Setup) -> Resolver:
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
