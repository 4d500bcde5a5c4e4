"""What a call may do during a plan, in which the workspace is read-only. No rule and no approval makes an exception.

A command's text does not show what it will change, so the sandbox enforces a plan, by mounting the workspace read-only.
This file refuses what the sandbox cannot hold: a call that would leave it, a function or an MCP tool that is not
declared read-only, and in a session that has no sandbox, every command but a few that are known only to read.
"""

from dawam.session.calls.operations import BASH, EDIT, OWN_TYPES, WRITE, Work
from dawam.translators.tools.bash import BASH_INPUT, BASH_OUTPUT
from dawam.translators.tools.builtin import READING_TOOLS, TOOL_OF_TYPE

from .call import PlannedCall
from .path_patterns import absolute

_READING = (
    *("cat", "cd", "echo", "grep", "head", "ls", "pwd", "tail", "wc"),
    *("git diff", "git log", "git show", "git status"),
)
"""Those of `common_commands.py` that change nothing."""
_ONLY_READING = (
    "There is no sandbox here, so only these commands run, with common options, paths in the workspace and no "
    f"redirection: {', '.join(_READING)}"
)


def objection(call: PlannedCall, *, has_sandbox: bool) -> str | None:
    """Why a plan refuses the call, as a sentence for the model. None if it does not."""
    return next(filter(None, (_objection(work, call, has_sandbox) for work in call.work)), None)


def _objection(work: Work, call: PlannedCall, has_sandbox: bool) -> str | None:
    if work.unsandboxed:
        return "No command may leave the sandbox"
    if work.type in (BASH, BASH_INPUT):
        return None if has_sandbox or (work.type == BASH and _only_reads(call)) else _ONLY_READING
    if work.type in (EDIT, WRITE):
        # The sandbox judges the other paths, of which only the session's own /tmp and home are writable.
        return None if has_sandbox and _is_elsewhere(call) else f"{call.tool} cannot change this file"
    if work.read_only or work.type in (*OWN_TYPES, BASH_OUTPUT) or TOOL_OF_TYPE.get(work.type) in READING_TOOLS:
        return None
    return f"{call.tool} is not known to change nothing"


def _only_reads(call: PlannedCall) -> bool:
    commands = call.subjects or ()
    return bool(commands) and all(any(one.surely_matches(f"{name} ...") for name in _READING) for one in commands)


def _is_elsewhere(call: PlannedCall) -> bool:
    """Whether the call's path, as it is written, lies outside the workspace."""
    if (path := call.text) is None:
        return False
    return path.startswith("~/") or not absolute(path, call.workspace).startswith(f"{call.workspace}/")
