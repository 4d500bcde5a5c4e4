"""Lenient readers for two formats that people write by hand.

Skills and agent files are Markdown with YAML front matter. People write the front matter as prose, so a value that YAML
would refuse or cut short is taken as it was typed. Settings files and MCP files are JSON, in which editors allow
comments and trailing commas.
"""

import json
import re
import textwrap

from dawam.activities.tools.files.access import UnusableFileError

ON, OFF = {"true", "yes", "on", "1"}, {"false", "no", "off", "0"}
COMMENT = re.compile(r"(?<!\S)#.*")
BLOCK_MARK = re.compile(r"\A\s*[>|][+-]?[^\S\n]*\n")
"""The `>` or `|` that begins a YAML value written on the lines below its key."""
_FRONT_MATTER = re.compile(r"\s*---+[^\S\n]*\n(.*?)^(?:---+|\.\.\.)[^\S\n]*$", re.DOTALL | re.MULTILINE)
NO_DESCRIPTION = "it has no description. Add `description: ...` to its front matter"


_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*(?s:.*?)\*/)")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")


def split_front_matter(text: str) -> tuple[str, str]:
    """The front matter and the body."""
    match = _FRONT_MATTER.match(text)
    if not match:
        raise UnusableFileError("it has no front matter. Begin it with `description: ...` between two `---` lines")
    return textwrap.dedent(match[1]), text[match.end() :].lstrip("\n").rstrip()


def value_of(entry: str) -> str:
    """The value after a key's colon, as one line. It is parsed alone, so a fault in another entry does not matter."""
    fields = text_fields(f"key: {entry}")
    return " ".join(fields["key"].split()) if "key" in fields else _as_typed(entry)


def prose_of(entry: str, value: str) -> str:
    """The value, including what YAML mistook for a comment, as in `Fixes issue #12`."""
    typed = _as_typed(entry)
    return typed if value and typed.startswith(f"{value} #") else value


def text_fields(source: str) -> dict[str, str]:
    """The fields whose values are text. It is empty if the source is not valid YAML."""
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
    """Replace comments and trailing commas with spaces, so that an error's line and column stay right."""
    return _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, data.decode(json.detect_encoding(data))))


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]
