"""JSON as editors let people write it, with comments and trailing commas."""

import json
import re

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*(?s:.*?)\*/)")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")


def plain_json(data: bytes) -> str:
    """Blanks take the place of what is left out, which keeps an error's line and column true."""
    return _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, data.decode(json.detect_encoding(data))))


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]
