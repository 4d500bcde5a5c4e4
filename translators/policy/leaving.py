"""Which calls would run outside the sandbox, and what the rules named `Unsandboxed` say of them.

1. A call leaves the sandbox if it asks to. Where no sandbox can be had, every command leaves it, and so does a file
   tool that goes outside the workspace, or to a dotfile, which is where keys and hooks are kept.
2. A call that leaves is held, or refused if the sandbox is strict. The rules on its tool hold as well.
3. Only an `allow` named `Unsandboxed` lifts that, of the host or the session. No glob does. A call that has not asked
   to leave is also let through by a pattern for its own tool, since the person knows that there is no sandbox.
   The setting `sandboxed_only` says that whoever gave the session's patterns had no right to decide that.
"""

import posixpath
from collections.abc import Collection, Mapping, Sequence

from dawam.session.calls.operations import BASH as BASH_OPERATION
from dawam.session.calls.operations import Work
from dawam.session.settings.fields import Policy
from dawam.session.settings.restrictions import BASH, UNSANDBOXED, parse_rule
from dawam.translators.tools.bash import BASH_INPUT
from dawam.translators.tools.files import EDIT, READ, VIEW_IMAGE, WRITE


def asks_to(work: Sequence[Work]) -> bool:
    return any(part.unsandboxed for part in work)


def needs_a_sandbox(work: Sequence[Work], workspace: str) -> bool:
    """Whether it is a built-in tool's work that only a sandbox would make safe."""
    for part in work:
        if part.type in (BASH_OPERATION, BASH_INPUT):
            return True
        if part.type in (READ, EDIT, WRITE, VIEW_IMAGE) and isinstance(part.input, dict):
            path = str(part.input.get("path"))
            inside = posixpath.relpath(posixpath.join(workspace, path), workspace)
            if workspace == "/" or path.startswith("~") or "/." in f"/{inside}":
                return True
    return False


def command_of(work: Sequence[Work]) -> str | None:
    """The whole line of a Bash call."""
    given = work[0].input if len(work) == 1 and work[0].type == BASH_OPERATION else None
    return str(given["command"]).strip() if isinstance(given, dict) else None


def exact_rule(work: Sequence[Work]) -> str | None:
    """The rule that allows this one line outside the sandbox, and no other."""
    command = command_of(work)
    return f"{UNSANDBOXED}({command})" if command and "*" not in command else None


def as_rules_for_bash(rules: Mapping[str, Policy], work: Sequence[Work]) -> dict[str, Policy]:
    """The rules named `Unsandboxed`, so that they can be matched as those on commands are."""
    # The strictest comes last, in case two rules become one.
    ordered = sorted(rules.items(), key=lambda rule: rule[1] == "deny")
    return {renamed: policy for rule, policy in ordered for renamed in _renamed(rule, BASH, work)}


def as_allow_for(tool: str, allow: Collection[str], work: Sequence[Work]) -> list[str]:
    """The entries of an `allow` that let this call leave, as rules for its own tool."""
    own = [] if asks_to(work) else [rule for rule in allow if parse_rule(rule)[1]]
    return own + [renamed for rule in allow for renamed in _renamed(rule, tool, work)]


def _renamed(rule: str, tool: str, work: Sequence[Work]) -> list[str]:
    """A pattern that is the call's whole line holds whatever that line is made of."""
    name, pattern = parse_rule(rule)
    if name != UNSANDBOXED:
        return []
    return [tool] * (not pattern or rule == exact_rule(work)) + [f"{BASH}({pattern})"] * bool(pattern)
