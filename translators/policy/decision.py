"""Whether a call runs, is held or is refused.

The sources of rules are the host, the hosts that served the session before, settings files in the workspace, and the
session. `leaving.py` has the further rules for a call that would run outside the sandbox.

1. Each source decides alone, and the stricter verdict holds.
2. A `deny` that holds is final. An `ask` holds unless the same source's `allow` lifts it.
3. A rule on all of Bash also holds for the built-in tools that do what a command could, unless an `ask` or `deny` of
   the same source names them. A rule on commands also holds for what is typed into one.
   A rule on Edit also holds for Write, one on Read for ViewImage, and one on Write's paths for Edit.
4. An `ask` or `deny` on arguments holds if any part of the call may match, or if the call cannot be read. Typed text
   that cannot be read is only asked about.
5. An `allow` on arguments lifts an `ask` only for the parts that surely match. It never lifts a narrower `ask`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from dawam.session.calls.operations import Work
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import Policy
from dawam.session.settings.restrictions import BASH, LIKE_BASH, ON_PATHS, CallRules, parse_rule, policy_of, strictest
from dawam.session.settings.rule_checks import impossible_rules

from . import leaving
from .patterns import VIEW_IMAGE, Subject, subject_text, subjects

_MOST_SUGGESTED = 5
_LONGEST_SUGGESTED = 200
_UNDER_THE_NAME_OF = {"Write": "Edit", VIEW_IMAGE: "Read"}
_UNDER_THE_PATTERNS_OF = _UNDER_THE_NAME_OF | {"Edit": "Write", "BashInput": BASH}


@dataclass(frozen=True)
class Use:
    """A call, as the rules see it."""

    tool: str
    is_built_in: bool
    work: Sequence[Work]
    workspace: str

    @cached_property
    def subjects(self) -> list[Subject] | None:
        return subjects(self.tool, self.work, self.workspace) if self.is_built_in else None


@dataclass(frozen=True)
class Source:
    rules: Mapping[str, Policy]
    allow: Collection[str] = ()

    @classmethod
    def of(cls, session: CallRules) -> "Source":
        return cls(session.get("approvals") or {}, session.get("allow") or ())

    def on_every_call(self, use: Use) -> Policy:
        own, of_bash = policy_of(use.tool, self.rules), policy_of(BASH, self.rules)
        if use.is_built_in and use.tool in _UNDER_THE_NAME_OF:
            own = strictest(own, policy_of(_UNDER_THE_NAME_OF[use.tool], self.rules))
        if not use.is_built_in or restrictions.names(self.rules, use.tool):
            return own
        follows_bash = use.tool in LIKE_BASH or (use.tool == "BashOutput" and of_bash == "deny")
        return strictest(own, of_bash) if follows_bash else own

    def verdict(self, use: Use) -> Policy:
        whole = self.on_every_call(use)
        if whole == "deny":
            return "deny"
        if self.denial(use):
            # What is typed is often meant for another program than a shell, so a person is to judge it.
            return "ask" if use.tool == "BashInput" and use.subjects is None else "deny"
        if not self._asks(use, whole) and not self._patterns(use, "ask"):
            return "allow"
        # A line that only redirects or assigns has no part that could be allowed.
        if use.subjects is None or (self._asks(use, whole) and not use.subjects):
            return "ask"
        return "ask" if self.asked_about(use) else "allow"

    def denial(self, use: Use) -> str | None:
        """The pattern for which the call is denied."""
        patterns = self._patterns(use, "deny")
        held = (one for one in patterns if use.subjects is None or any(part.may_be(one) for part in use.subjects))
        return next(held, None)

    def asked_about(self, use: Use) -> list[Subject]:
        asks_all, asks = self._asks(use, self.on_every_call(use)), self._patterns(use, "ask")
        allowed = _patterns_of(self.allow, [use.tool])

        def is_asked(part: Subject) -> bool:
            lifting = [pattern for pattern in allowed if part.is_surely(pattern)]
            holding = [ask for ask in asks if part.may_be(ask)]
            has_unlifted = any(not any(part.is_narrower(one, ask) for one in lifting) for ask in holding)
            return has_unlifted or (asks_all and not lifting)

        return list(filter(is_asked, use.subjects or ()))

    def looks_at_arguments(self, use: Use) -> bool:
        return bool(self._patterns(use, "ask") or self._patterns(use, "deny") or _patterns_of(self.allow, [use.tool]))

    def _asks(self, use: Use, whole: Policy) -> bool:
        """Whether an `ask` on every call holds, which no `allow` of the whole tool lifts."""
        return whole == "ask" and not any(fnmatchcase(use.tool, rule) for rule in self.allow)

    def _patterns(self, use: Use, policy: Policy) -> list[str]:
        tools = [use.tool, _UNDER_THE_PATTERNS_OF.get(use.tool, use.tool)] if use.is_built_in else [use.tool]
        return _patterns_of([rule for rule, its in self.rules.items() if its == policy], tools)


def _patterns_of(rules: Iterable[str], tools: Collection[str]) -> list[str]:
    return [pattern for tool, pattern in map(parse_rule, rules) if pattern and tool in tools]


@dataclass(frozen=True)
class Judge:
    """All the sources together."""

    host: Source
    session: CallRules
    given: RuleLists = field(default_factory=RuleLists)
    """What this host puts in place of the rules of earlier ones."""

    @cached_property
    def _sources(self) -> list[Source]:
        kept = self.given.replacing(self.session.get("worker_rules")), self.session.get("workspace_rules")
        others = [Source(lists.policy, lists.allow or ()) for lists in kept if lists]
        return [self.host, *others, Source.of(self.session)]

    def leaves_sandbox(self, use: Use) -> bool:
        lacks_sandbox = self.session.get("no_sandbox") and leaving.needs_a_sandbox(use.work, use.workspace)
        return bool(self.session.get("sandbox") and use.is_built_in and (lacks_sandbox or leaving.asks_to(use.work)))

    def _on_leaving(self, use: Use) -> Policy:
        if not self.leaves_sandbox(use):
            return "allow"
        if self.session["sandbox"] is True:
            return "deny"
        allows = [leaving.as_allow_for(use.tool, source.allow, use.work) for source in self._sources]
        rules = [leaving.as_rules_for_bash(source.rules, use.work) for source in self._sources]
        if self.session.get("sandboxed_only"):
            named = [rule for rule in self._sources[-1].allow if parse_rule(rule)[0] == restrictions.UNSANDBOXED]
            allows[-1] = leaving.as_allow_for(use.tool, named, use.work)
        # Not the `allow` of an earlier host, or taking a rule away from a worker would not revoke it.
        by_default = Source({use.tool: "ask"}, [*allows[0], *allows[-1]])
        return strictest(*(source.verdict(use) for source in (by_default, *map(Source, rules, allows))))

    def on_every_call(self, use: Use) -> Policy:
        """What holds whatever the arguments are, before any `allow`."""
        return "deny" if self._lacks(use) else strictest(*(source.on_every_call(use) for source in self._sources))

    def verdict(self, use: Use) -> Policy:
        return strictest(self._on_its_tool(use), self._on_leaving(use))

    def _on_its_tool(self, use: Use) -> Policy:
        return "deny" if self._lacks(use) else strictest(*(source.verdict(use) for source in self._sources))

    def why_denied(self, use: Use) -> str:
        if self._on_its_tool(use) != "deny":
            return "this call may not leave the sandbox. Do it inside if you can, or else tell the user what you need."
        pattern = next(filter(None, (source.denial(use) for source in self._sources)), None)
        if pattern is None or self.on_every_call(use) == "deny":
            return f"policy denies the use of {use.tool}."
        if use.subjects is not None and any(part.is_written_out and part.may_be(pattern) for part in use.subjects):
            return f"policy denies the use of {use.tool} for `{pattern}`."
        advice = "Write a shorter, plainer command" if use.tool in (BASH, "BashInput") else "Give the path in full"
        return f"policy denies the use of {use.tool} for `{pattern}`, and cannot tell whether this is that. {advice}."

    def suggestions(self, use: Use) -> tuple[str, ...]:
        """The rules which, added to the session's `allow`, would let this call run. None, if no such rules are safe."""
        own = Source.of(self.session)
        if use.is_built_in and use.tool == "BashInput":
            return ()  # Its name would allow any command to be typed into a shell.
        if use.is_built_in and use.tool in (BASH, *ON_PATHS):
            rules = tuple(dict.fromkeys(f"{use.tool}({part.suggestion or ''})" for part in own.asked_about(use)))
        else:
            rules = (use.tool,)
        if self._on_leaving(use) == "ask":
            rules = (*rules, exact) if (exact := leaving.exact_rule(use.work)) else ()
        is_legible = all(len(rule) <= _LONGEST_SUGGESTED and rule.isprintable() for rule in rules)
        if len(rules) > _MOST_SUGGESTED or not is_legible or impossible_rules(rules):
            return ()
        supposed = Judge(self.host, self.session | {"allow": [*own.allow, *rules]}, self.given)
        return rules if supposed.verdict(use) == "allow" else ()

    def judged_path(self, use: Use) -> str | None:
        """The call's path, if some rule goes by its spelling."""
        has_rules = any(source.looks_at_arguments(use) for source in self._sources)
        has_path = use.is_built_in and use.tool in (*ON_PATHS, VIEW_IMAGE)
        return subject_text(use.tool, use.work) if has_path and has_rules else None

    def _lacks(self, use: Use) -> bool:
        tools = self.session.get("tools")
        return tools is not None and use.tool not in tools
