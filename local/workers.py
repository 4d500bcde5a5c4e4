"""The two workers that serve a single session, together with its descendants."""

import sys
from collections.abc import Collection
from dataclasses import replace

from temporalio.worker import Interceptor

from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.session.errors import NoSandboxError, UsageError
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.restrictions import CallRules
from dawam.session.settings.rule_checks import misspelt_rules
from dawam.worker import Worker

from .hosting import Hosting
from .session_tree import SessionTreeFilter


class SessionWorker(Worker):
    """Does a session's work, in the workspace and with the tools and sandbox of its hosting record."""

    _without_sandbox = "ask"

    def __init__(self, connection: Connection, hosting: Hosting, queue: str, *interceptors: Interceptor) -> None:
        if hosting.settings.get("tools") and hosting.folder not in sys.path:
            sys.path.append(hosting.folder)
        hosted = replace(connection, config=connection.config.changed(**hosting.settings))
        self._is_attended = bool(hosting.attended)
        self._mcp_servers = hosting.mcp_servers or {}
        self._given_rules = hosting.replaced_rules or RuleLists()
        super().__init__(Client(hosted, queue), workspace=hosting.workspace)
        self._filters += [SessionTreeFilter(connection, hosting.session, paused=False), *interceptors]

    def check_rules(self, rules: Collection[str]) -> None:
        """Refuse an approval rule that names none of this worker's tools."""
        if problem := misspelt_rules(rules, self._known):
            raise UsageError(problem)

    def require_sandbox(self, rules: CallRules) -> None:
        """Where nobody is there to approve, refuse a session whose commands would run if they had a sandbox."""
        if self._no_sandbox and self._registry.runs_commands_unasked(rules):
            raise NoSandboxError(self._no_sandbox)


class ControlOnlyWorker(Worker):
    """Takes controls and cancels calls. It starts nothing, since it may lack the session's keys and sandbox."""

    _given_rules = RuleLists()

    def __init__(self, connection: Connection, session: str, queue: str) -> None:
        nothing = {
            "tools": (),
            "expose": None,
            "allow": (),
            "ask": (),
            "deny": (),
            "mcp_config": None,
            "sandbox": False,
            "sandbox_read": (),
            "sandbox_write": (),
        }
        bare = connection.config.model_copy(update=nothing)
        super().__init__(Client(replace(connection, config=bare), queue), workspace="/")
        self._filters.append(SessionTreeFilter(connection, session, paused=True))
