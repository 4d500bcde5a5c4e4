"""What patterns for commands and for paths have in common.

The pattern is the part of a rule in brackets, such as the `git push*` of `Bash(git push*)`. It is matched against each
subject of a call: each command of a line, or the file of a file tool. The text of a call cannot always show what the
call will do, so there are two tests. An `allow` must surely match, and an `ask` or `deny` holds if it may match. Any
doubt therefore goes against the call.
"""

import fnmatch
import re
from typing import Protocol


class Subject(Protocol):
    """One command or one file."""

    def surely_matches(self, pattern: str) -> bool:
        """The narrow test, for an `allow`."""

    def may_match(self, pattern: str) -> bool:
        """The broad test, for an `ask` or `deny`."""

    def is_within(self, allowed: str, asked: str) -> bool:
        """Whether an `allow` pattern that matches this subject is no wider than an `ask` pattern, and so lifts it."""

    @property
    def is_written_out(self) -> bool:
        """Whether the call's text shows all of this subject, with nothing to be filled in when it runs."""

    @property
    def suggestion(self) -> str | None:
        """The pattern that "always" adds for this subject, or None if no pattern would be safe."""


def matches(text: str, *patterns: str) -> bool:
    """Whether any of the patterns matches the whole text. Only `*` is special."""
    return any(fnmatch.fnmatchcase(text, stars_only(pattern)) for pattern in patterns)


def stars_only(pattern: str) -> str:
    """Escape `?` and `[`, which `fnmatch` would otherwise treat as special too."""
    if "?" not in pattern and "[" not in pattern:
        return pattern
    return re.sub(r"[?\[]", r"[\g<0>]", pattern)
