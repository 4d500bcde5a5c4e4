"""Matching text with a pattern in which only `*` is special."""

import fnmatch
import re


def matches(text: str, *patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(text, stars_only(pattern)) for pattern in patterns)


def stars_only(pattern: str) -> str:
    """The pattern for `fnmatch`, which also gives `?` and `[` a meaning."""
    return re.sub(r"[?\[]", r"[\g<0>]", pattern) if "?" in pattern or "[" in pattern else pattern
