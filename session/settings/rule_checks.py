"""Finding permission rules that can match no call. Such a rule would silently leave its tool unguarded."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from dawam.session.text import one_line

from .restrictions import BASH, ON_PATHS, UNSANDBOXED, is_glob, parse_rule

_CHOICE = re.compile(r"\[!?\]?[^\]]*\]")
_NAME_OR_GLOB = re.compile(r"[A-Za-z0-9_*?-]+")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_LONGEST = 1000


def split_rules(text: str) -> list[str]:
    """Split a comma-separated list of rules. A comma inside a rule's brackets belongs to that rule."""
    rules: list[str] = []
    for piece in text.split(","):
        last = rules[-1].rstrip() if rules else ""
        is_open = "(" in last and (not last.endswith(")") or last.count("(") > last.count(")"))
        rules.append(f"{rules.pop()},{piece}" if is_open else piece)
    return [rule.strip() for rule in rules if rule.strip()]


def impossible_rules(rules: Iterable[str]) -> str:
    """The error for the first rule that no call of any tool could match, or empty text if there is none."""
    for rule in rules:
        if advice := _why_impossible(rule):
            return f"approvals: the rule {one_line(repr(rule), 200)} cannot hold: {advice}"
    return ""


def _why_impossible(rule: str) -> str | None:
    tool, pattern = parse_rule(rule)
    if len(rule) > _LONGEST:
        return f"it is longer than {_LONGEST} characters"
    if pattern is None and not _NAME_OR_GLOB.fullmatch(_CHOICE.sub("?", rule)):
        return "a rule is one tool's name or a glob, as in 'mcp__files__*' or 'Bash(ls *)'. Give each tool its own"
    if pattern is None or (pattern and tool == UNSANDBOXED):
        return None
    if tool not in (BASH, *ON_PATHS):
        return f"only rules for Bash, {', '.join(ON_PATHS)} can look at arguments. Write {tool!r} for all of its calls"
    if not pattern:
        return f"its brackets are empty. Write {tool!r} for all of its calls"
    if tool == BASH and re.search(r"[;&|<>()\n]|\s\s", _QUOTED.sub("x", pattern)):
        return "a pattern is matched with one command's words, a space apart. Give each command a rule of its own"
    if tool != BASH and pattern.startswith("$"):
        return "variables in a path are not expanded. Write it in full, or from the workspace"
    return None


def misspelt_rules(rules: Collection[str], known: Collection[str]) -> str:
    """The error for rules that are impossible or name no tool.

    A glob passes, as it may be for another worker's tools.
    """
    names = [tool for tool, _ in map(parse_rule, rules) if tool not in (*known, UNSANDBOXED) and not is_glob(tool)]
    if problem := impossible_rules(rules):
        return problem
    if not names:
        return ""
    servers = [name for name in names if any(tool.startswith(f"{name}__") for tool in known)]
    advice = f"For all of a server's tools, write '{servers[0]}__*'" if servers else f"There are: {', '.join(known)}"
    return f"approvals: there is no tool {', '.join(map(repr, names))} for a rule. {advice}"


def idle_rules(rules: Iterable[str], known: Collection[str]) -> list[str]:
    """A warning for each rule that matches none of these tools."""
    return [
        misspelt_rules([rule], known) or f"approvals: the rule {rule!r} matches no tool. There are: {', '.join(known)}"
        for rule in dict.fromkeys(rules)
        if impossible_rules([rule]) or not any(fnmatchcase(tool, parse_rule(rule)[0]) for tool in (*known, UNSANDBOXED))
    ]
