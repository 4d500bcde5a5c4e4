"""Text that every store and provider accepts."""

import re
from typing import Any

_INVALID = re.compile("[\x00\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace NUL and lone surrogates with U+FFFD."""
    return _INVALID.sub("\ufffd", text)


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


def shorten(text: str, limit: int) -> str:
    """Keep the head and tail, `limit` characters in all, and say how much lies between."""
    if len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}\n[{len(text) - limit} characters omitted]\n{text[len(text) - (limit - head) :]}"


def one_line(text: str, limit: int = 80) -> str:
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"
