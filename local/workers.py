"""The two local workers. Each serves one session tree: a session and its descendants."""

import sys
from collections.abc import Collection
from dataclasses import replace

from temporalio.worker import Interceptor

from dawam.activities.hooks.calling import LACKS_HOOKS
from dawam.activities.tools.files.access import FileScope
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.session.errors import NoSandboxError, UsageError
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.restrictions import CallRules, isolation
from dawam.session.settings.rule_checks import misspelt_rules
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.worker import Worker
from dawam.workers.kind import WorkerKind

from .hosting import Hosting
from .session_tree import SessionTreeFilter


class SessionWorker(Worker):
    """Does a session's work, with the workspace, tools and sandbox that its hosting record names."""

    def __init__(self, connection: Connection, hosting: Hosting, queue: str, *interceptors: Interceptor) -> None:
        if (hosting.settings.get("tools") or hosting.settings.get("hooks")) and hosting.folder not in sys.path:
            sys.path.append(hosting.folder)
        self._kind = WorkerKind(
            is_local=True,
            interceptors=[SessionTreeFilter(connection, hosting.session, control_only=False), *interceptors],
            is_attended=bool(hosting.attended),
            mcp_servers=hosting.mcp_servers or {},
            without_sandbox="ask",
            given_rules=hosting.replaced_rules or RuleLists(),
        )
        config = connection.config.changed(**hosting.settings)
        super().__init__(Client(replace(connection, config=config), queue), workspace=hosting.workspace)

    def check_rules(self, rules: Collection[str]) -> None:
        """Refuse a permission rule that names none of this worker's tools."""
        if problem := misspelt_rules(rules, self._setup.known_tools):
            raise UsageError(problem)

    def require_tools(self, state: State) -> None:
        """Refuse a session with a held or running call of a tool that this worker lacks. It would fail that call."""
        for call in calls_of(state):
            if call.waits_for in (None, "approval") and call.tool not in self._setup.known_tools:
                raise UsageError(
                    f"{call.call_id} needs the tool {call.tool[:80]!r}, which this command does not have. Start the "
                    "worker that has it, or give --tools MODULE:ATTRIBUTE. To cancel the call, use dawam stop"
                )

    def require_hooks(self, state: State) -> None:
        """Refuse a session that has hooks, if this worker has none. It would start none of that session's work."""
        if state.hooks.names and self._setup.hooks.names is None:
            raise UsageError(LACKS_HOOKS)

    def require_sandbox(self, rules: CallRules) -> None:
        """Refuse a session whose commands would wait for approval only because there is no sandbox.

        This is for a session that has no person present to approve them.
        """
        problem = self._setup.sandbox_problem
        if problem and self._setup.registry.runs_commands_unasked(rules):
            raise NoSandboxError(problem)

    def file_scope(self, rules: CallRules) -> FileScope:
        """The files that this worker would let a session with these rules reach."""
        sandboxes = self._setup.sandboxes
        sandbox = sandboxes.open(self._setup.workspace, "", sandboxes.confinement(isolation(rules)))
        return FileScope(sandbox, confined=not self._setup.registry.has_shell(rules))


class ControlOnlyWorker(Worker):
    """Applies controls and cancels calls. It starts no work, since it may lack the session's keys and sandbox."""

    def __init__(self, connection: Connection, session: str, queue: str) -> None:
        self._kind = WorkerKind(
            is_local=True,
            interceptors=[SessionTreeFilter(connection, session, control_only=True)],
            given_rules=RuleLists(),
        )
        cleared = {
            "tools": (),
            "hooks": None,
            "expose": None,
            "allow": (),
            "ask": (),
            "deny": (),
            "mcp_config": None,
            "sandbox": False,
            "sandbox_read": (),
            "sandbox_write": (),
        }
        config = connection.config.model_copy(update=cleared)
        super().__init__(Client(replace(connection, config=config), queue), workspace="/")
