"""Makes a host's activities, which run operations. The roles `all` and `operations` have them."""

import asyncio
from contextlib import AsyncExitStack, suppress

from dawam.activities.hooks.calling import HookCaller
from dawam.activities.mcp.servers import McpServers
from dawam.activities.operations.base import OperationManager
from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.activities.operations.host import Host, no_host
from dawam.activities.operations.last_seen import LastSeen
from dawam.activities.operations.live_output import LiveOutput
from dawam.activities.operations.manager import LocalManager
from dawam.activities.operations.sanitizing import GuardedManager
from dawam.activities.operations.store_claims import StoreClaims
from dawam.activities.orphans.cleanup import Orphans
from dawam.activities.tools.builtin import builtin_executors
from dawam.activities.workspace.placing import Placer
from dawam.client.presence import host_id
from dawam.session.errors import StoreUnavailableError
from dawam.store.blobs.base import can_keep_claims
from dawam.store.live import keys
from dawam.tools import executors_of

from .activities import Activities
from .setup import Setup

_PROBE_SECONDS = 5


async def open_host(setup: Setup, stack: AsyncExitStack, orphans: Orphans) -> Host:
    """Make the host, with an executor for each type of operation."""
    config, store, credentials = setup.config, setup.connection.store, setup.credentials
    folder, channel = config.folder("operations"), setup.connection.live
    stack.callback(channel.remove, channel.add(keys.idling()))
    executors = builtin_executors(store, credentials, setup.sandboxes)
    executors += executors_of(setup.own_tools, store)
    if servers := mcp_servers(setup, setup.hooks):
        executors.append(servers)
        stack.push_async_callback(servers.aclose)

    claim_cleanup = ClaimCleanup(setup.connection.logs, host_id(config), folder, setup.workspace)
    await stack.enter_async_context(claim_cleanup.working())
    store_claims = StoreClaims(store, host_id(config), config.worker_timeout)
    local = LocalManager(
        folder, executors, credentials, claim_cleanup.note_activity, setup.options.on_tool_error, store_claims
    )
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
        LiveOutput(channel, credentials),
        LastSeen(store, host_id(config)),
        placer=Placer(store, config.folder("uploads")),
        host_timeout=config.host_timeout,
        has_own_manager=manager is not local,
        is_shared=not setup.kind.is_local,
    )


def mcp_servers(setup: Setup, hooks: HookCaller) -> McpServers | None:
    if not setup.has_mcp_servers:
        return None
    return McpServers(
        setup.config.mcp_config,
        setup.connection.store,
        setup.credentials,
        setup.workspace,
        setup.config.mcp_timeout,
        setup.kind.mcp_servers,
        hooks=hooks,
        most_connections=setup.config.mcp_connections,
    )


def host_activities(host: Host | None) -> Activities:
    if host is None:
        return [no_host]
    return [host.locate, host.inspect, host.preview, host.place, host.operate]


async def choose_claims(setup: Setup, stack: AsyncExitStack) -> None:
    """Find out whether new operations can have their claims in the store. Until that is known, they stay on a host.

    They also stay there for a local worker, whose disk lasts, and for an application's own manager: see
    `Configuration.host_keeps_claims`.
    """

    async def probe() -> None:
        while True:
            with suppress(StoreUnavailableError):
                setup.registry.has_store_claims = await can_keep_claims(setup.connection.store)
                return
            await asyncio.sleep(_PROBE_SECONDS)

    if not (setup.kind.is_local or setup.options.operation_manager):
        probing = asyncio.create_task(probe())
        stack.callback(probing.cancel)
        await asyncio.wait([probing], timeout=_PROBE_SECONDS)


async def show_presence(setup: Setup, stack: AsyncExitStack, host: Host | None) -> None:
    """Call this once the worker polls, so that the host is marked as away as soon as the worker begins to stop."""
    if host and setup.kind.is_local:
        stack.callback(asyncio.create_task(host.last_seen.forget_own_host()).cancel)
    elif host:
        await stack.enter_async_context(host.last_seen.present())
