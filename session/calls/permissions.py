"""What an operation may do, judged at the moment when it is sent to its host.

A call is judged once when the model makes it. But its operation may be sent long afterwards, and more than once, and
the permission rules or the sandbox may have been tightened in between. So every request to a host carries a fresh
judgement, and the host starts the operation only if that allows it. An operation that has already started goes on.

This judgement may use what is not recorded, such as the worker's present policy and inputs that no step has read. It
shapes only an activity's argument, which replay does not compare.
"""

from collections.abc import Iterable

from dawam.session.commands import Operate, Preview
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import Isolation
from dawam.session.settings.fields import Policy, SettingsPatch
from dawam.session.state import State

from .instructions import WantedInstructions, possible_files
from .operations import EDIT, READ, WRITE, Work
from .state import OpenCall
from .tools import Tools


class Permissions:
    def __init__(self, command: Operate | Preview, state: State, tools: Tools, unread: Iterable[SettingsPatch]) -> None:
        """`unread` has the settings of pending inputs, which count as far as they tighten."""
        self._tools = tools
        self._call = state.calls.open.get(command.call_id)
        self._files = state.calls.files
        self._operation = command.open_operation.operation
        self._workspace = command.open_operation.workspace
        self._rules = state.settings.rules_on_calls(self._call.overrides if self._call else {}, unread)

    @property
    def may_start(self) -> bool:
        """Whether the operation may still start, in case it has not yet."""
        call = self._call
        if call is None or not self._tools.offers(call.tool, self._operation):
            return False
        policy = self._policy(call)
        return policy == "allow" or (policy == "ask" and call.approved is not False)

    @property
    def may_leave_sandbox(self) -> bool:
        """Whether the operation would run outside the sandbox, and a rule or its approver has allowed that."""
        call = self._call
        if call is None or not self._tools.leaves_sandbox(call.tool, [self._operation], self._workspace, self._rules):
            return False
        # An approval counts only if the approver was told that the call would leave the sandbox.
        return bool(call.unsandboxed) or self._policy(call) == "allow"

    @property
    def judged_path(self) -> str | None:
        """The operation's path, if a permission rule depends on how that path is spelt."""
        if self._call is None:
            return None
        return self._tools.judged_path(self._call.tool, self._operation, self._rules)

    @property
    def wanted_instructions(self) -> WantedInstructions | None:
        """For a file tool: the instruction files above its path that the model lacks, and that `Read` may read."""
        call, given, workspace = self._call, self._operation.input, self._workspace
        if not (call and self._operation.type in (READ, EDIT, WRITE) and isinstance(given, dict)):
            return None
        passing = ("allow", "ask") if call.approved else ("allow",)
        paths = [
            path
            for path in possible_files(str(given.get("path")), workspace)
            if not self._files.has_instructions(workspace, path)
            and self._tools.policy("Read", [_reading(path)], workspace, self._rules) in passing
        ]
        if not paths:
            return None
        is_judged = self._tools.judged_path("Read", _reading(paths[0]), self._rules) is not None
        return WantedInstructions(paths=tuple(paths), follows_no_links=is_judged or None)

    @property
    def has_shell(self) -> bool:
        return self._tools.has_shell(self._rules)

    @property
    def isolation(self) -> Isolation | None:
        """The loosest sandbox in which the operation may run, if it needs one."""
        return restrictions.isolation(self._rules)

    @property
    def has_strict_sandbox(self) -> bool:
        return self._rules.get("sandbox") is True

    @property
    def is_read_only(self) -> bool:
        return bool(self._rules.get("plan"))

    def _policy(self, call: OpenCall) -> Policy:
        return self._tools.policy(call.tool, [self._operation], self._workspace, self._rules)


def _reading(path: str) -> Work:
    return Work(type=READ, input={"path": path})
