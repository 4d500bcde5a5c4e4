"""What skills and agent files share: YAML front matter, then Markdown.

People write the front matter as prose, so what YAML would refuse or cut short is taken as it was typed.
"""

import json
import re
import textwrap

from dawam.activities.tools.files.access import UnusableFileError

ON, OFF = {"true", "yes", "on", "1"}, {"false", "no", "off", "0"}
COMMENT = re.compile(r"(?<!\S)#.*")
BLOCK_MARK = re.compile(r"\A\s*[>|][+-]?[^\S\n]*\n")
"""What begins a YAML value that is written on the lines below its key."""
_FRONT_MATTER = re.compile(r"\s*---+[^\S\n]*\n(.*?)^(?:---+|\.\.\.)[^\S\n]*$", re.DOTALL | re.MULTILINE)
NO_DESCRIPTION = "it has no description. Add `description: ...` to its front matter"


_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*(?s:.*?)\*/)")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")


def split(text: str) -> tuple[str, str]:
    """The front matter and the body."""
    match = _FRONT_MATTER.match(text)
    if not match:
        raise UnusableFileError("it has no front matter. Begin it with `description: ...` between two `---` lines")
    return textwrap.dedent(match[1]), text[match.end() :].lstrip("\n").rstrip()


def value_of(entry: str) -> str:
    """What follows a key's colon, in one line. It is read alone, so a fault in another entry does not matter."""
    fields = strings(f"key: {entry}")
    return " ".join(fields["key"].split()) if "key" in fields else _as_typed(entry)


def prose_of(entry: str, value: str) -> str:
    """The value with what YAML took for a comment, as in `Fixes issue #12`."""
    typed = _as_typed(entry)
    return typed if value and typed.startswith(f"{value} #") else value


def strings(source: str) -> dict[str, str]:
    """The fields whose values are text, or none if YAML refuses the source."""
    import yaml

    try:
        # BaseLoader builds no objects, and leaves `no` and `1.10` as text.
        fields = yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return {key: value for key, value in fields.items() if isinstance(value, str)} if isinstance(fields, dict) else {}


def _as_typed(entry: str) -> str:
    return " ".join(BLOCK_MARK.sub("", entry).split())


def plain_json(data: bytes) -> str:
    """Blanks take the place of what is left out, which keeps an error's line and column true."""
    return _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, data.decode(json.detect_encoding(data))))


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]
