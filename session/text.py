"""Cleaning, parsing and shortening text, so that every store and provider accepts it."""

import hashlib
import json
import math
import re
from typing import Any

_INVALID = re.compile("[\x00\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CONTROL_OR_REORDERING = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DEEPEST = 64
_MANNER = ("background", "until", "tty", "unsandboxed")
"""Arguments that say how a command runs, and not what it does."""


def clean(text: str) -> str:
    """Replace NUL and lone surrogates with U+FFFD."""
    return _INVALID.sub("\ufffd", text)


def safe(text: str) -> str:
    """Escape control characters, which a terminal would obey. The escapes are JSON's, so JSON stays valid."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def clean_json(value: Any) -> Any:
    """`clean` every string of a JSON value."""
    match value:
        case str():
            return clean(value)
        case list():
            return [clean_json(element) for element in value]
        case dict():
            return {clean_json(key): clean_json(element) for key, element in value.items()}
        case _:
            return value


def parse_json(text: str) -> Any:
    """Read JSON from outside into a value that can be stored and sent again, or raise ValueError."""
    return clean_json(_load(text))


def _load(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"nested more than {_DEEPEST} deep") from None
    _check(value, _DEEPEST)
    return value


def _check(value: Any, room: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    if isinstance(value, dict | list):
        if not room:
            raise ValueError(f"nested more than {_DEEPEST} deep")
        for element in value.values() if isinstance(value, dict) else value:
            _check(element, room - 1)


def parse_arguments(arguments: str) -> dict[str, Any]:
    """A call's arguments with their text cleaned, or ValueError."""
    cleaned: dict[str, Any] = clean_json(written_arguments(arguments))
    return cleaned


def written_arguments(arguments: str) -> dict[str, Any]:
    """A call's arguments as they were written, or ValueError. Some models write nothing for a tool that takes none."""
    value = _load(arguments.strip() or "{}")
    if not isinstance(value, dict):
        raise ValueError("they are not an object")
    return value


def shorten(text: str, limit: int) -> str:
    """Keep the head and tail, `limit` characters in all, and say how much lies between."""
    if len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}\n[{len(text) - limit} characters omitted]\n{text[len(text) - (limit - head) :]}"


def one_line(text: str, limit: int = 80) -> str:
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"


def title_of(prompt: str) -> str | None:
    """The start of a prompt in one short line, which cannot steer a terminal or reorder the text beside it."""
    return one_line(_CONTROL_OR_REORDERING.sub(" ", prompt).strip()) or None


def preview(arguments: str) -> str:
    """A call's arguments in one short line. If one string says what the call does, the line is just that string."""
    try:
        values = [value for name, value in parse_arguments(arguments).items() if name not in _MANNER]
    except ValueError:
        values = []
    return one_line(values[0] if len(values) == 1 and isinstance(values[0], str) else arguments)


def digest(text: str) -> str:
    """A short hash of a text, to tell later whether another text is the same."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
