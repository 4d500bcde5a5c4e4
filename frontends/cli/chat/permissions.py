"""The chat's commands that change what the model may do: `/plan` and `/permissions`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from dawam.frontends.cli.sessions.checkpoints import Show
from dawam.frontends.cli.text import Line
from dawam.local.approval_card import visible
from dawam.local.attached import AttachedSession
from dawam.local.kept_rules import NOT_KEPT
from dawam.session.errors import UsageError
from dawam.session.log import items as log
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import MOST_ALLOWED, Policy, SettingsPatch
from dawam.session.settings.rule_checks import split_rules

COMMANDS = {
    "/plan": ("[on|off]", "make the workspace read-only, so that the model plans first, or lift that"),
    "/permissions": ("[allow|ask|deny|keep|remove RULE]", "show or change the rules. keep allows for this workspace"),
}
_HOW_TO_CHANGE = "To change them: /permissions allow|ask|deny|keep|remove RULE"

Change = tuple[SettingsPatch, list[Line]]
"""What to send to the session, and what to tell the user."""


def action(attached: AttachedSession, line: str, show: Show) -> Callable[[], Awaitable[None]]:
    """Parse one of COMMANDS, and return a function that finishes it and prints with `show`. That may be retried."""
    words = line.strip().split(maxsplit=2)  # Spaces within a rule's quotes belong to it.
    rules = split_rules(_unquoted("".join(words[2:])))
    match words:
        case ["/permissions"]:
            return partial(_show_rules, attached, show)
        case ["/plan"]:
            patch, lines = _plan(attached, is_on=not attached.is_planning)
        case ["/plan", "on" | "off" as switch]:
            patch, lines = _plan(attached, is_on=switch == "on")
        case ["/permissions", "allow" | "keep" as verb, *_] if rules:
            patch, lines = _allow(attached, rules, keep=verb == "keep")
        case ["/permissions", "ask" | "deny" as verb, *_] if rules:
            patch, lines = _restrict(attached, rules, "ask" if verb == "ask" else "deny")
        case ["/permissions", "remove", *_] if rules:
            patch, lines = _remove(attached, rules)
        case _:
            raise UsageError(f"write {words[0]} {COMMANDS[words[0]][0]}")
    # Build it now, or a prompt that is typed before it is sent would carry the old settings, and undo it.
    change = attached.change_of_settings(patch) if patch else None

    async def act() -> None:
        if change:
            await attached.send(change)
        show(*lines)

    return act


def _unquoted(text: str) -> str:
    """A rule may be pasted with the quotes that a shell needs."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _plan(attached: AttachedSession, *, is_on: bool) -> Change:
    if not is_on:
        return {"plan": False}, [Line("· Planning is off: the model may change the workspace", "dim")]
    lines = [Line("· Planning: the workspace is read-only until you type /plan again", "dim")]
    calls = attached.state.calls
    # Which commands a subagent runs is not known here.
    running = [*calls.running_commands, *(call_id for call_id, call in calls.open.items() if call.child)]
    if running and not attached.is_planning:
        lines.append(Line(f"! Begun earlier, and perhaps still writing: {', '.join(running)}. See /cancel", "yellow"))
    return {"plan": True}, lines


def _allow(attached: AttachedSession, rules: Sequence[str], *, keep: bool) -> Change:
    attached.target.check_rules(rules)
    settings = attached.next_settings
    if denied := [rule for rule in rules if (settings.approvals or {}).get(rule) == "deny"]:
        raise UsageError(f"no allow lifts a deny. First type /permissions remove {denied[0]}")
    allow = list(dict.fromkeys([*(settings.allow or ()), *rules]))
    if len(allow) > MOST_ALLOWED:
        raise UsageError(f"the session's allow is full, at {MOST_ALLOWED} rules")
    if keep:
        if not attached.target.kept_rules:
            raise UsageError(NOT_KEPT)
        attached.target.kept_rules.add(rules)
    return {"allow": allow}, [_row("· Allowed in this workspace:" if keep else "· Allowed in this session:", rules)]


def _restrict(attached: AttachedSession, rules: Sequence[str], policy: Policy) -> Change:
    attached.target.check_rules(rules)
    # An `allow` with the same text would undo an `ask`, and a kept one would come back with the next resume.
    if policy == "ask" and (kept := [rule for rule in _kept(attached) if rule in rules]):
        raise UsageError(f"that rule is kept for this workspace. First type /permissions remove {kept[0]}")
    patch = _without(attached, rules)
    patch["approvals"] = (attached.next_settings.approvals or {}) | dict.fromkeys(rules, policy)
    return patch, [_row("· Asked about in this session:" if policy == "ask" else "· Denied in this session:", rules)]


def _remove(attached: AttachedSession, rules: Sequence[str]) -> Change:
    kept_rules, kept = attached.target.kept_rules, _kept(attached)
    if others := [rule for rule in rules if rule not in kept and not _without(attached, [rule])]:
        raise UsageError(
            f"{others[0]!r} is neither the session's rule nor a kept one. A rule of the host or of a workspace's file "
            "is changed there"
        )
    if kept_rules and set(kept) & set(rules):
        kept_rules.remove(rules)
    return _without(attached, rules), [_row("· Removed:", rules)]


def _kept(attached: AttachedSession) -> tuple[str, ...]:
    return attached.target.kept_rules.read() if attached.target.kept_rules else ()


def _without(attached: AttachedSession, rules: Sequence[str]) -> SettingsPatch:
    """The change that takes these rules out of the session's settings. It is empty if those have none of them."""
    settings, gone = attached.next_settings, set(rules)
    patch: SettingsPatch = {}
    if settings.allow and gone & set(settings.allow):
        patch["allow"] = [rule for rule in settings.allow if rule not in gone]
    if settings.approvals and gone & set(settings.approvals):
        patch["approvals"] = {rule: policy for rule, policy in settings.approvals.items() if rule not in gone}
    return patch


async def _show_rules(attached: AttachedSession, show: Show) -> None:
    target, state, settings = attached.target, attached.state, attached.next_settings
    kept, given = _kept(attached), settings.allow or ()
    always = _added_by_always(await target.client.log(target.session, abandoned=True) if state.seq else [])
    allow = [rule for rule in given if rule not in kept]
    approvals = settings.approvals or {}
    sources = {
        "The host": target.host_rules(state),
        "The workspace's files": state.configuration and state.configuration.workspace_rules,
        "This session": RuleLists(
            ask=tuple(rule for rule in approvals if approvals[rule] == "ask"),
            deny=tuple(rule for rule in approvals if approvals[rule] == "deny"),
            allow=tuple(rule for rule in allow if rule not in always),
        ),
        '"Always", in this session': RuleLists(allow=tuple(rule for rule in allow if rule in always)),
        "Kept for this workspace": RuleLists(allow=tuple(rule for rule in kept if rule in given)),
        "Kept, but not given to this session": RuleLists(allow=tuple(rule for rule in kept if rule not in given)),
    }
    lines = []
    for source, lists in sources.items():
        if rows := [_row(f"  {policy:<5}", [rule]) for policy, rules in lists or () for rule in rules or ()]:
            lines += [Line(source, "bold"), *rows]
    lines = lines or [Line("There are no rules yet.", "dim")]
    if not state.configuration:
        lines.append(Line("The workspace's files are read with the first message.", "dim"))
    show(*lines, Line(_HOW_TO_CHANGE, "dim"))


def _added_by_always(items: Sequence[log.Item]) -> set[str]:
    offered = {item.call_id: item.always or () for item in items if isinstance(item, log.Translated)}
    approvals = (item.control for item in items if isinstance(item, log.Controlled) and item.allow)
    return {rule for one in approvals if one.action == "approve" for rule in offered.get(one.call_id, ())}


def _row(head: str, rules: Iterable[str]) -> Line:
    return Line(f"{head} {visible(', '.join(rules))}", "dim")
