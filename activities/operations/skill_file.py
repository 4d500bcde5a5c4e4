"""The format of SKILL.md: YAML front matter, then Markdown.

People write the front matter as prose, so what YAML would refuse or cut short is taken as it was typed.
"""

import re
import textwrap
from dataclasses import dataclass

from .files import UnusableFileError

_FRONT_MATTER = re.compile(r"\s*---+[^\S\n]*\n(.*?)^(?:---+|\.\.\.)[^\S\n]*$", re.DOTALL | re.MULTILINE)
_NEXT_ENTRY = r"(?=^[\w-]+[ \t]*:|^#|\Z)"


@dataclass(frozen=True, slots=True)
class SkillFile:
    name: str
    """Empty if the file gives none."""
    description: str
    body: str


def parse_skill(text: str) -> SkillFile:
    match = _FRONT_MATTER.match(text)
    if not match:
        raise UnusableFileError("it has no front matter. Begin it with `description: ...` between two `---` lines")
    header = textwrap.dedent(match[1])
    fields = _strings(header)
    description = _field("description", header, fields)
    # To YAML, `Fixes issue #12` ends in a comment.
    if description and (typed := _as_typed("description", header)).startswith(f"{description} #"):
        description = typed
    if not description:
        raise UnusableFileError("it has no description. Add `description: ...` to its front matter")
    return SkillFile(_field("name", header, fields), description, text[match.end() :].lstrip("\n").rstrip())


def _field(key: str, header: str, fields: dict[str, str]) -> str:
    if key not in fields:  # The fault may lie in another entry.
        fields = _strings(f"{key}: {_entry(key, header)}")
    return " ".join(fields[key].split()) if key in fields else _as_typed(key, header)


def _as_typed(key: str, header: str) -> str:
    return " ".join(re.sub(r"\A\s*[>|][+-]?\s*\n", "", _entry(key, header)).split())


def _entry(key: str, header: str) -> str:
    match = re.search(rf"^{key}[ \t]*:(.*?){_NEXT_ENTRY}", header, re.DOTALL | re.MULTILINE | re.IGNORECASE)
    return match[1] if match else ""


def _strings(source: str) -> dict[str, str]:
    import yaml

    try:
        # BaseLoader builds no objects, and leaves `no` and `1.10` as text.
        fields = yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return {key: value for key, value in fields.items() if isinstance(value, str)} if isinstance(fields, dict) else {}
