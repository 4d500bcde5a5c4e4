"""Makes a host's activities, which run operations. The roles `all` and `operations` have them."""

from contextlib import AsyncExitStack

from dawam.activities.mcp.servers import McpServers
from dawam.activities.operations.base import OperationManager
from dawam.activities.operations.cleanup import ClaimCleanup
from dawam.activities.operations.host import Host, no_host
from dawam.activities.operations.live_output import LiveOutput
from dawam.activities.operations.manager import LocalManager
from dawam.activities.operations.sanitizing import GuardedManager
from dawam.activities.orphans.cleanup import Orphans
from dawam.activities.tools.builtin import builtin_executors
from dawam.client.presence import host_id
from dawam.tools import executors_of

from .activities import Activities
from .setup import Setup


async def open_host(setup: Setup, stack: AsyncExitStack, orphans: Orphans) -> Host:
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
        LiveOutput(setup.connection.live, credentials),
        is_shared=not setup.kind.is_local,
    )


def host_activities(host: Host | None) -> Activities:
    if host is None:
        return [no_host]
    return [host.locate, host.inspect, host.preview, host.operate]
