"""Decides whether a call runs (`allow`), is held for approval (`ask`) or is refused (`deny`).

Rules come from four sources: this worker, the workers that served the session before, settings files in the workspace,
and the session. These belong to different people, and none of them may undo another's restriction. So the lists are
never merged. Each `Source` reaches a verdict from its own rules, and the `Judge` takes the strictest.

Within one source:

1. A call that no rule matches runs. A `deny` is final. An `ask` holds unless the source's own `allow` lifts it.
2. A rule on all of Bash also holds for the built-in tools that do what a command could, unless the source has an `ask`
   or `deny` with exactly that tool's name. A pattern for Bash also holds for the text that BashInput types.
3. An `ask` or `deny` on Edit also holds for Write, one on Read for ViewImage and Attach, and one on a path of Write
   for Edit.
4. An `ask` or `deny` with a pattern holds if any subject of the call may match, or if the call is unreadable. Typed
   text that is unreadable is only asked about.
5. An `allow` with a pattern lifts an `ask` only for the subjects that surely match. It never lifts a narrower `ask`.

A call that would run outside the sandbox must pass those rules, and also these:

6. A call leaves the sandbox if it asks to. On a host that has no sandbox, so does every call that needs one.
7. A call that leaves is refused if the sandbox is strict, and is otherwise held. Rules named `Unsandboxed` apply to it.
8. Only an `allow` named `Unsandboxed`, of this worker or of the session, lets it run. A glob such as `*` does not.
9. If the call did not ask to leave, an `allow` with a pattern for its own tool also lets it run, since whoever wrote
   the pattern knows that there is no sandbox. The setting `sandboxed_only` turns this off for the session's patterns.
   It says that their author had no right to let anything run outside the sandbox.

During a plan, a call must also pass `plan.py`.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from dawam.session.context.prompt import PRESENT_THE_PLAN
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import Policy
from dawam.session.settings.restrictions import (
    BASH,
    LIKE_BASH,
    ON_PATHS,
    UNSANDBOXED,
    CallRules,
    parse_rule,
    policy_of,
    strictest,
)
from dawam.session.settings.rule_checks import impossible_rules

from . import plan
from .call import TOOLS_WITH_A_PATH, VIEW_IMAGE_TOOL, PlannedCall
from .patterns import Subject

_MOST_SUGGESTED = 5
_LONGEST_SUGGESTED = 200
_INHERITS_RULES_OF = {"Write": "Edit", VIEW_IMAGE_TOOL: "Read", "Attach": "Read"}
"""An `ask` or `deny` on all calls of the second tool also holds for the first."""
_INHERITS_PATTERNS_OF = _INHERITS_RULES_OF | {"Edit": "Write", "BashInput": BASH}
"""An `ask` or `deny` with a pattern for the second tool also holds for the first."""


@dataclass(frozen=True)
class Source:
    """The rules of one source. This class applies points 1 to 5."""

    rules: Mapping[str, Policy]
    """The `ask` and `deny` rules. The value `allow` in here lifts nothing."""
    allow: Collection[str] = ()

    @classmethod
    def of(cls, session: CallRules) -> "Source":
        return cls(session.get("approvals") or {}, session.get("allow") or ())

    def on_every_call(self, call: PlannedCall) -> Policy:
        """The verdict of the rules that have no pattern, before any `allow`."""
        policy = policy_of(call.tool, self.rules)
        if not call.is_built_in:
            return policy
        if call.tool in _INHERITS_RULES_OF:
            policy = strictest(policy, policy_of(_INHERITS_RULES_OF[call.tool], self.rules))
        if restrictions.names(self.rules, call.tool):
            return policy
        of_bash = policy_of(BASH, self.rules)
        follows_bash = call.tool in LIKE_BASH or (call.tool == "BashOutput" and of_bash == "deny")
        return strictest(policy, of_bash) if follows_bash else policy

    def verdict(self, call: PlannedCall) -> Policy:
        if self.on_every_call(call) == "deny":
            return "deny"
        if self.denying_pattern(call):
            # Typed text is often meant for another program than a shell, so a person judges what is unreadable.
            is_unreadable_typing = call.tool == "BashInput" and call.subjects is None
            return "ask" if is_unreadable_typing else "deny"
        asks_every_call = self._asks_every_call(call)
        if not asks_every_call and not self._patterns(call, "ask"):
            return "allow"
        if call.subjects is None:
            return "ask"
        if asks_every_call and not call.subjects:
            return "ask"  # A line that only redirects or assigns has no command that a pattern could allow.
        return "ask" if self.asked_subjects(call) else "allow"

    def denying_pattern(self, call: PlannedCall) -> str | None:
        """The first pattern of a `deny` that holds for the call."""
        for pattern in self._patterns(call, "deny"):
            if call.subjects is None or any(subject.may_match(pattern) for subject in call.subjects):
                return pattern
        return None

    def asked_subjects(self, call: PlannedCall) -> list[Subject]:
        """The call's subjects for which an `ask` holds that no `allow` lifts."""
        asks_every_call = self._asks_every_call(call)
        ask_patterns = self._patterns(call, "ask")
        allow_patterns = _patterns_for([call.tool], self.allow)

        def is_asked(subject: Subject) -> bool:
            allows = [pattern for pattern in allow_patterns if subject.surely_matches(pattern)]
            if asks_every_call and not allows:
                return True
            asks = [pattern for pattern in ask_patterns if subject.may_match(pattern)]
            return not all(any(subject.is_within(allow, ask) for allow in allows) for ask in asks)

        return list(filter(is_asked, call.subjects or ()))

    def has_patterns_for(self, call: PlannedCall) -> bool:
        return any((self._patterns(call, "ask"), self._patterns(call, "deny"), _patterns_for([call.tool], self.allow)))

    def _asks_every_call(self, call: PlannedCall) -> bool:
        """Whether an `ask` on the whole tool holds, and no `allow` of the whole tool lifts it."""
        return self.on_every_call(call) == "ask" and not any(fnmatchcase(call.tool, rule) for rule in self.allow)

    def _patterns(self, call: PlannedCall, policy: Policy) -> list[str]:
        """The patterns of the `ask` rules, or of the `deny` rules, that apply to the call's tool."""
        tools = [call.tool]
        if call.is_built_in and call.tool in _INHERITS_PATTERNS_OF:
            tools.append(_INHERITS_PATTERNS_OF[call.tool])
        return _patterns_for(tools, [rule for rule, its_policy in self.rules.items() if its_policy == policy])


def _patterns_for(tools: Collection[str], rules: Iterable[str]) -> list[str]:
    return [pattern for tool, pattern in map(parse_rule, rules) if pattern and tool in tools]


@dataclass(frozen=True)
class Judge:
    """All the sources together."""

    worker: Source
    session: CallRules
    """The session's own rules, with those of its workspace and of its earlier workers."""
    given: RuleLists = field(default_factory=RuleLists)
    """The lists that this worker puts in place of those of earlier workers."""

    @cached_property
    def _sources(self) -> list[Source]:
        """This worker comes first, and the session last."""
        of_earlier_workers = self.given.replacing(self.session.get("worker_rules"))
        of_workspace = self.session.get("workspace_rules")
        others = [Source(lists.policy, lists.allow or ()) for lists in (of_earlier_workers, of_workspace) if lists]
        return [self.worker, *others, Source.of(self.session)]

    def verdict(self, call: PlannedCall) -> Policy:
        if self._objection_of_plan(call):
            return "deny"
        return strictest(self._verdict_on_tool(call), self._verdict_on_leaving(call))

    def on_every_call(self, call: PlannedCall) -> Policy:
        """The verdict that holds whatever the arguments are, before any `allow`."""
        if self._is_left_out(call):
            return "deny"
        return strictest(*(source.on_every_call(call) for source in self._sources))

    def leaves_sandbox(self, call: PlannedCall) -> bool:
        if not (self.session.get("sandbox") and call.is_built_in):
            return False
        host_has_none = bool(self.session.get("no_sandbox"))
        return call.asks_to_leave_sandbox or (host_has_none and call.needs_sandbox)

    def why_denied(self, call: PlannedCall) -> str:
        """What the model is told about a call whose verdict is `deny`."""
        if objection := self._objection_of_plan(call):
            return f"the workspace is read-only while you plan. {objection}. {PRESENT_THE_PLAN}."
        if self._verdict_on_tool(call) != "deny":
            return "this call may not leave the sandbox. Do it inside if you can, or else tell the user what you need."
        pattern = next(filter(None, (source.denying_pattern(call) for source in self._sources)), None)
        if pattern is None or self.on_every_call(call) == "deny":
            return f"policy denies the use of {call.tool}."
        if any(subject.is_written_out and subject.may_match(pattern) for subject in call.subjects or ()):
            return f"policy denies the use of {call.tool} for `{pattern}`."
        advice = "Write a shorter, plainer command" if call.tool in (BASH, "BashInput") else "Give the path in full"
        return f"policy denies the use of {call.tool} for `{pattern}`, and cannot tell whether this is that. {advice}."

    def suggestions(self, call: PlannedCall) -> tuple[str, ...]:
        """The rules that "always" would add to the session's `allow`. Empty if no safe rules would let the call run."""
        own = Source.of(self.session)
        if call.is_built_in and call.tool == "BashInput":
            return ()  # To allow the tool would allow any command to be typed into a shell.
        if call.is_built_in and call.tool in (BASH, *ON_PATHS):
            # A subject with no suggestion gives empty brackets, which `impossible_rules` refuses below.
            patterns = (subject.suggestion or "" for subject in own.asked_subjects(call))
            rules = tuple(dict.fromkeys(f"{call.tool}({pattern})" for pattern in patterns))
        else:
            rules = (call.tool,)
        if self._verdict_on_leaving(call) == "ask":
            if (exact := _exact_unsandboxed_rule(call)) is None:
                return ()
            rules = (*rules, exact)
        is_legible = all(len(rule) <= _LONGEST_SUGGESTED and rule.isprintable() for rule in rules)
        if len(rules) > _MOST_SUGGESTED or not is_legible or impossible_rules(rules):
            return ()
        # The rules are of no use if the call would still be held, as it is if another source asks.
        with_rules = Judge(self.worker, self.session | {"allow": [*own.allow, *rules]}, self.given)
        return rules if with_rules.verdict(call) == "allow" else ()

    def judged_path(self, call: PlannedCall) -> str | None:
        """The call's path, if any pattern applies to it. The host must then check that no link leads it elsewhere."""
        if call.tool in TOOLS_WITH_A_PATH and any(source.has_patterns_for(call) for source in self._sources):
            return call.text
        return None

    def _is_left_out(self, call: PlannedCall) -> bool:
        """Whether the session's setting `tools` leaves out the call's tool."""
        tools = self.session.get("tools")
        return tools is not None and call.tool not in tools

    def _objection_of_plan(self, call: PlannedCall) -> str | None:
        if not self.session.get("plan"):
            return None
        return plan.objection(call, has_sandbox=restrictions.has_sandbox(self.session))

    def _verdict_on_tool(self, call: PlannedCall) -> Policy:
        if self._is_left_out(call):
            return "deny"
        return strictest(*(source.verdict(call) for source in self._sources))

    def _verdict_on_leaving(self, call: PlannedCall) -> Policy:
        """Points 6 to 9. Rules named `Unsandboxed` are rewritten as ordinary rules, so that `Source` can apply them."""
        if not self.leaves_sandbox(call):
            return "allow"
        if self.session["sandbox"] is True:
            return "deny"
        *others, of_session = self._sources
        if self.session.get("sandboxed_only"):
            unsandboxed_rules = [rule for rule in of_session.allow if parse_rule(rule)[0] == UNSANDBOXED]
            of_session = Source(of_session.rules, unsandboxed_rules)
        sources = [_source_for_leaving(source, call) for source in (*others, of_session)]
        # Only this worker and the session can lift the default. If an earlier worker's `allow` could, then taking a
        # rule away from a worker would not revoke it.
        default = Source({call.tool: "ask"}, [*sources[0].allow, *sources[-1].allow])
        return strictest(*(source.verdict(call) for source in (default, *sources)))


# Rules named `Unsandboxed`


def _source_for_leaving(source: Source, call: PlannedCall) -> Source:
    """What one source says about leaving the sandbox, written as rules for Bash or for the call's own tool."""
    # A `deny` comes last, so that it wins if two rules are rewritten to the same text.
    ordered = sorted(source.rules.items(), key=lambda entry: entry[1] == "deny")
    rules = {rewritten: policy for rule, policy in ordered for rewritten in _rewrite_unsandboxed(rule, BASH, call)}
    allow = [rewritten for rule in source.allow for rewritten in _rewrite_unsandboxed(rule, call.tool, call)]
    if not call.asks_to_leave_sandbox:
        allow += [rule for rule in source.allow if parse_rule(rule)[1]]  # Point 9: any rule that has a pattern.
    return Source(rules, allow)


def _rewrite_unsandboxed(rule: str, tool: str, call: PlannedCall) -> list[str]:
    """`Unsandboxed` becomes a rule on all of `tool`, and `Unsandboxed(X)` becomes `Bash(X)`. Others are dropped."""
    name, pattern = parse_rule(rule)
    if name != UNSANDBOXED:
        return []
    if not pattern:
        return [tool]
    if rule == _exact_unsandboxed_rule(call):
        # This pattern is the call's whole line, so it holds even if the line has several commands or is not plain.
        return [tool, f"{BASH}({pattern})"]
    return [f"{BASH}({pattern})"]


def _exact_unsandboxed_rule(call: PlannedCall) -> str | None:
    """The rule that names this one line and no other. A line with a `*` has none, since that would be a wildcard."""
    line = call.command_line
    return f"{UNSANDBOXED}({line})" if line and "*" not in line else None
