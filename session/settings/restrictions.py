"""The settings that restrict a session, and how two values of one such setting compare.

Several parts of Dawam must ask whether a change gives the model more rights. Overrides may never do so, a subagent may
not go beyond its bounds, and a change that takes rights away must hold before a worker has even resolved it. For a
number, stricter is just smaller. But two lists of tools or of rules may each allow something that the other forbids,
and then neither is the stricter.

So each restriction defines only its meet: the loosest value that is at least as strict as both of two values. For
limits that is the minimum, and for tools the intersection. Everything else follows from it. An input runs under the
meet of its overrides and the session's settings, and a change loosens a restriction unless the meet equals the new
value. To add a restriction, give it an entry in `_MEET` and in `Restrictions`.

Values are in their JSON form, where None means no restriction. Only `allow` is the other way round: it lists
exceptions, so None is its strictest value.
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
"""The name by which permission rules refer to a command that runs outside the sandbox."""
ON_PATHS = ("Read", "Edit", "Write")
LIKE_BASH = (*ON_PATHS, "Attach", "BashInput")
"""The built-in tools that do what a command could, and so fall under the rules for Bash."""


class Restrictions(TypedDict, total=False):
    approvals: dict[str, Policy] | None
    allow: list[str] | None
    sandboxed_only: bool | None
    plan: bool | None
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
    """The restrictions, with the other things that a call is judged by, which no sender can set."""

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
    """Whether these rules hold or deny every command, apart from those that an `allow` names."""
    return policy_of(BASH, rules) != "allow"


def names(rules: Mapping[str, Policy], tool: str) -> bool:
    """Whether an `ask` or `deny` rule is exactly this tool's name. The rules for Bash then do not apply to the tool."""
    return rules.get(tool, "allow") != "allow"


def is_glob(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def _meet_approvals(old: dict[str, Policy], new: dict[str, Policy]) -> dict[str, Policy]:
    """The new rules, plus each old rule that is stricter than what the new rules say of the same calls."""

    def under_new(rule: str) -> Policy:
        tool, pattern = parse_rule(rule)
        wider = new.get("*", "allow") if is_glob(tool) else policy_of(tool, new)
        # A wider rule cannot replace a rule on arguments, which may still hold where an `allow` lifts the wider one.
        return new.get(rule, "allow") if pattern else strictest(new.get(rule, "allow"), wider)

    def is_denied_with_bash(tool: str, rules: Mapping[str, Policy]) -> bool:
        return policy_of(BASH, rules) == "deny" and not names(rules, tool)

    stricter = {rule: policy for rule, policy in old.items() if strictest(policy, under_new(rule)) != under_new(rule)}
    met = new | stricter
    for tool in (*LIKE_BASH, "BashOutput"):
        must_stay_denied = is_denied_with_bash(tool, old) or is_denied_with_bash(tool, new)
        if must_stay_denied and met.get(tool) == "ask":
            # An `ask` with the tool's exact name would exempt it from the denial of Bash. Spelt as a glob, it does not.
            met[f"[{tool[0]}]{tool[1:]}"] = met.pop(tool)
        elif not must_stay_denied and is_denied_with_bash(tool, met):
            met[tool] = old[tool]
    return met


_MEET: dict[str, Callable[[Any, Any], Any]] = {
    "approvals": _meet_approvals,
    "allow": lambda old, new: new and [rule for rule in new if rule in (old or ())],
    "sandboxed_only": max,
    "plan": max,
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
RIGHTS = frozenset({"approvals", "allow", "sandboxed_only", "plan", "tools", "sandbox", "sandbox_network"})
"""The restrictions on what the model may do. The others limit how much of it."""


def _meet(name: str, old: Any, new: Any) -> Any:
    if name != "allow" and (old is None or new is None):
        return new if old is None else old
    return _MEET[name](old, new)


def of(settings: Settings) -> SettingsPatch:
    """The restrictions among these settings. `allow` is always there, since having none is a restriction to inherit."""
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
    """The meet of the old and the new value, for each restriction that `new` names."""
    return {name: _meet(name, old.get(name), value) for name, value in within(new).items()}


def keeping(change: SettingsPatch, settings: SettingsPatch) -> SettingsPatch:
    """The settings, tightened so that they do not undo the restrictions that `change` names."""
    return settings | both({"allow": settings.get("allow")} | within(change), settings)


def loosened(old: SettingsPatch, new: SettingsPatch) -> list[str]:
    """The restrictions for which `new` names a value that allows something that the old one did not."""
    return sorted(name for name, value in both(old, new).items() if value != new[name])


def tightening(old: Mapping[str, Any], new: SettingsPatch) -> SettingsPatch:
    """The part of a change that takes rights away, and so holds at once, before a worker has resolved the change."""
    tighter = both(old, new)
    if "tools" in tighter and tighter["tools"] != new["tools"]:
        # The new list adds tools too, so it is meant for another task. The tools in both lists may suit neither.
        del tighter["tools"]
    return {name: value for name, value in tighter.items() if value != old.get(name)}


def has_sandbox(rules: CallRules) -> bool:
    """Whether the session's commands really run in a sandbox."""
    return bool(rules.get("sandbox")) and not rules.get("no_sandbox")


def isolation(restrictions: Mapping[str, Any]) -> Isolation | None:
    """The loosest sandbox in which commands may run, if they need one."""
    if not restrictions.get("sandbox"):
        return None
    return "offline" if restrictions.get("sandbox_network") is False else "online"
