"""The settings that restrict a session, and how two values of one compare.

Each restriction has a `meet`: the loosest value that is at least as strict as both of two. All else follows from it.
Overrides get the meet of their value and the session's, and a change loosens unless the meet is the new value.
Values are in their JSON form, where None is no restriction. Only `allow` is the other way round: it lists exceptions,
so None is its strictest value.
"""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypedDict, cast

from pydantic import ValidationError

from .configuration import Isolation, RuleLists
from .fields import Policy, SandboxLevel, Settings, SettingsPatch

_STRICTNESS: tuple[Policy, ...] = ("allow", "ask", "deny")
BASH = "Bash"
UNSANDBOXED = "Unsandboxed"
"""What rules call a command that runs outside the sandbox."""
ON_PATHS = ("Read", "Edit", "Write")
LIKE_BASH = (*ON_PATHS, "BashInput")
"""The built-in tools that do what a command could, and so fall under the rules for Bash."""


class Restrictions(TypedDict, total=False):
    approvals: dict[str, Policy] | None
    allow: list[str] | None
    sandboxed_only: bool | None
    tools: list[str] | None
    sandbox: SandboxLevel | None
    sandbox_network: bool | None
    max_turns: int
    max_seconds: float | None
    max_tokens: int | None
    max_cost: float | None
    max_agents: int
    max_depth: int


class CallRules(Restrictions, total=False):
    """The restrictions, and what else a call is judged by, which no sender can set."""

    worker_rules: RuleLists | None
    workspace_rules: RuleLists | None
    no_sandbox: str | None


def strictest(*policies: Policy) -> Policy:
    return max(policies, key=_STRICTNESS.index, default="allow")


def parse_rule(rule: str) -> tuple[str, str | None]:
    """The tool's name or glob, and the pattern for its arguments if the rule has one."""
    on_arguments = re.fullmatch(r"([\w-]+)\((.*)\)", rule, re.DOTALL)
    return (on_arguments[1], on_arguments[2].strip()) if on_arguments else (rule, None)


def policy_of(tool: str, rules: Mapping[str, Policy]) -> Policy:
    """What these rules say of every call of the tool."""
    return strictest(*(policy for rule, policy in rules.items() if fnmatchcase(tool, rule.removesuffix("(*)"))))


def guards_bash(rules: Mapping[str, Policy]) -> bool:
    """Whether no command runs unasked under these rules, unless an `allow` names it."""
    return policy_of(BASH, rules) != "allow"


def names(rules: Mapping[str, Policy], tool: str) -> bool:
    """Whether an `ask` or `deny` has just this tool's name, which takes it out from under the rules for Bash."""
    return rules.get(tool, "allow") != "allow"


def is_glob(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def _meet_approvals(old: dict[str, Policy], new: dict[str, Policy]) -> dict[str, Policy]:
    def now(rule: str) -> Policy:
        tool, pattern = parse_rule(rule)
        wider = new.get("*", "allow") if is_glob(tool) else policy_of(tool, new)
        # A wider rule cannot stand in for one on arguments, which may hold where an `allow` lifts the wider one.
        return new.get(rule, "allow") if pattern else strictest(new.get(rule, "allow"), wider)

    def is_denied_with_bash(tool: str, rules: Mapping[str, Policy]) -> bool:
        return policy_of(BASH, rules) == "deny" and not names(rules, tool)

    met = new | {rule: policy for rule, policy in old.items() if strictest(policy, now(rule)) != now(rule)}
    for tool in (*LIKE_BASH, "BashOutput"):
        must_stay_denied = is_denied_with_bash(tool, old) or is_denied_with_bash(tool, new)
        if must_stay_denied and met.get(tool) == "ask":
            # By its name, this rule would lift the other side's denial. As a glob it only asks.
            met[f"[{tool[0]}]{tool[1:]}"] = met.pop(tool)
        elif not must_stay_denied and is_denied_with_bash(tool, met):
            met[tool] = old[tool]
    return met


_MEET: dict[str, Callable[[Any, Any], Any]] = {
    "approvals": _meet_approvals,
    "allow": lambda old, new: new and [rule for rule in new if rule in (old or ())],
    "sandboxed_only": max,
    "tools": lambda old, new: [name for name in new if name in old],
    "sandbox": lambda old, new: max(old, new, key=(False, "default", True).index),
    "sandbox_network": min,
    "max_turns": min,
    "max_seconds": min,
    "max_tokens": min,
    "max_cost": min,
    "max_agents": min,
    "max_depth": min,
}
NAMES = frozenset(_MEET)
RIGHTS = frozenset({"approvals", "allow", "sandboxed_only", "tools", "sandbox", "sandbox_network"})
"""The restrictions on what the model may do. The others limit how much of it."""


def _meet(name: str, old: Any, new: Any) -> Any:
    if name != "allow" and (old is None or new is None):
        return new if old is None else old
    return _MEET[name](old, new)


def of(settings: Settings) -> SettingsPatch:
    """`allow` is always named, since to have none is a restriction that a child must inherit."""
    return {"allow": None} | settings.model_dump(mode="json", include=set(NAMES), exclude_none=True)


def on_calls(settings: Settings, worker_rules: RuleLists | None) -> CallRules:
    return cast("CallRules", of(settings) | {"worker_rules": worker_rules})


def within(patch: SettingsPatch) -> SettingsPatch:
    """The restrictions that a patch names. A wrong value is left out: resolving the patch will report it."""
    found: SettingsPatch = {}
    for name in NAMES & patch.keys():
        try:
            found[name] = of(Settings.model_validate({name: patch[name]})).get(name)
        except ValidationError:
            continue
    return found


def both(old: Mapping[str, Any], new: SettingsPatch) -> SettingsPatch:
    """For each restriction that `new` names, the value that keeps the old one too."""
    return {name: _meet(name, old.get(name), value) for name, value in within(new).items()}


def keeping(change: SettingsPatch, settings: SettingsPatch) -> SettingsPatch:
    """The settings, made to keep the restrictions that a change names."""
    return settings | both({"allow": settings.get("allow")} | within(change), settings)


def loosened(old: SettingsPatch, new: SettingsPatch) -> list[str]:
    """The restrictions for which `new` names a value that allows something that the old one did not."""
    return sorted(name for name, value in both(old, new).items() if value != new[name])


def tightening(old: Mapping[str, Any], new: SettingsPatch) -> SettingsPatch:
    """What a change of settings does at once, before it is resolved."""
    tighter = both(old, new)
    if "tools" in tighter and tighter["tools"] != new["tools"]:
        # This list is meant for another task. The tools that both lists name may suit neither.
        del tighter["tools"]
    return {name: value for name, value in tighter.items() if value != old.get(name)}


def isolation(restrictions: Mapping[str, Any]) -> Isolation | None:
    """The loosest sandbox in which commands may run, if they need one."""
    if not restrictions.get("sandbox"):
        return None
    return "offline" if restrictions.get("sandbox_network") is False else "online"
