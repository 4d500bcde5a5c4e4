"""The worker that a backtest tries. Its options are checked as any worker's are, but it never starts."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dawam.activities.hooks.base import Hooks
from dawam.activities.hooks.calling import HookCaller
from dawam.activities.llm import prices
from dawam.activities.mcp.servers import ToolListing
from dawam.client import building
from dawam.client.client import Client
from dawam.session.errors import UsageError
from dawam.session.log.items import sent_settings
from dawam.session.replay.deploys import Chosen, Deploy
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import AGENT_TOOL
from dawam.session.text import digest
from dawam.translators.registry import Registry
from dawam.worker import Worker
from dawam.workers.activities import resolver_of
from dawam.workers.host import mcp_servers
from dawam.workers.kind import WorkerKind
from dawam.workers.setup import Setup
from dawam.workflows.payloads import OWN_QUEUE

from .recordings import Recording

_IN_REQUESTS = {"model", "system_prompt", "tools", "effort", "max_output_tokens", "context_window", "output_schema"}
_LACKS_HOOKS = (
    "it has the hook {name}, and this backtest has no hooks. Give it the application's (--hooks MODULE:ATTRIBUTE), or "
    "do without on purpose with --hooks dawam:Hooks"
)


class _ChatWorker(Worker):
    _kind = WorkerKind(is_attended=True)


@dataclass(frozen=True)
class _Variant:
    tools: Registry
    deploy: Deploy


class NewWorker:
    def __init__(self, client: Client, imposed: SettingsPatch, options: dict[str, Any]) -> None:
        self.imposed = imposed
        self.given = {
            name: one for name, one in building.patch(options.get("defaults")).items() if name in _IN_REQUESTS
        }
        """The defaults that shape a request, and that were given as flags or arguments and not by the environment."""
        given = options.get("sandbox")
        self._sandbox = client._connection.config.sandbox if given is None else given
        # Nothing runs here, so this machine needs no sandbox, and need not have the workspace.
        workspace = options.get("workspace") or os.curdir
        options = options | {
            "sandbox": False,
            "role": "all",
            "workspace": workspace if Path(workspace).is_dir() else os.curdir,
        }
        worker = Worker(client, **options)
        self.setup: Setup = worker._setup
        self.max_requests = worker._requests.limit
        # Only the tools of the second are used, so the application's hooks are not made again for it.
        options["hooks"] = Hooks()
        self._setups = [self.setup, _ChatWorker(client, **options)._setup]
        self._variants: list[_Variant] = []
        self.setup.check_at_start()

    @property
    def hooks(self) -> HookCaller:
        return self.setup.hooks

    @property
    def digest(self) -> str:
        """It covers only what shapes a request, so a run may go on under other rules, limits or retries."""
        defaults = self.setup.defaults.model_dump(mode="json", include=_IN_REQUESTS)
        offered = [
            one.model_dump(mode="json") for one in (*self.setup.registry.definitions, *(self.setup.agents or ()))
        ]
        return digest(json.dumps([defaults, self.imposed, offered], sort_keys=True))

    async def list_tools(self) -> tuple[str, ...]:
        """Ask the MCP servers for their tools, with no user's headers, and return any warnings. Call this first."""
        listing, unlisted = ToolListing(), set[str]()
        if servers := mcp_servers(self.setup, HookCaller(None, self.setup.credentials)):
            try:
                listing = await servers.list_tools()
            finally:
                await servers.aclose()
            unlisted = set(servers.names) - {tool.route[0] for tool in listing.tools if tool.route}
        for setup in self._setups:
            deploy = Deploy(
                resolver_of(setup), self.imposed, self._sandbox, listing.tools, unlisted, prices.context_window
            )
            self._variants.append(_Variant(setup.registry, deploy))
        kept = [f"the tools of the MCP server {name!r} are taken as they were recorded" for name in sorted(unlisted)]
        return *listing.warnings, *kept

    def under(self, recording: Recording, state: State, chosen: Chosen) -> tuple[State, Registry]:
        """The state as it would be under this worker, and the worker's tools. Raises UsageError."""
        assert state.configuration
        # The worker of `chat` has two more default tools, which no flag names.
        has_them = any(tool.name in ("AskUser", AGENT_TOOL) for tool in state.configuration.tools)
        is_local = (state.task_queue or "").startswith(OWN_QUEUE)
        variant = self._variants[has_them and is_local]
        if is_local:
            chosen = chosen.difference(self.given)  # The flags of `run` or `chat` were its worker's too.
        return variant.deploy.state_under(state, chosen, sent_settings(recording.items[0])), variant.tools

    def require_hook(self, state: State, name: str) -> None:
        """Without the hook, calls would seem to run unasked, or a tenant's data would go out under another's key."""
        if name in state.hooks.names and self.hooks.names is None:
            raise UsageError(_LACKS_HOOKS.format(name=name))
