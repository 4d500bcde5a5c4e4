"""The format of SKILL.md."""

import re
from dataclasses import dataclass

from dawam.activities.tools.files.reading import UnusableFileError

from .front_matter import NO_DESCRIPTION, OFF, ON, prose_of, split, strings, value_of

_NEXT_ENTRY = r"(?=^[\w-]+[ \t]*:|^#|\Z)"


@dataclass(frozen=True, slots=True)
class SkillFile:
    name: str
    """Empty if the file gives none."""
    description: str
    body: str
    for_model: bool = True
    """False if its author keeps it for people to invoke."""


def parse_skill(text: str) -> SkillFile:
    header, body = split(text)
    fields = strings(header)
    for_model = not _is_on("disable-model-invocation", header, fields)
    description = prose_of(_entry("description", header), _field("description", header, fields))
    if for_model and not description:
        raise UnusableFileError(NO_DESCRIPTION)
    return SkillFile(_field("name", header, fields), description, body, for_model)


def _is_on(key: str, header: str, fields: dict[str, str]) -> bool:
    """A switch that restricts must not be missed for its spelling, so an unknown value is a fault."""
    written = re.search(rf"^{key.replace('-', '[-_]?')}(?=[ \t]*:)", header, re.MULTILINE | re.IGNORECASE)
    value = _field(written[0] if written else key, header, fields) if written or key in fields else ""
    if value.lower() not in ON | OFF | {"", "null", "~"}:
        raise UnusableFileError(f"its {key} is {value[:40]!r}. Write true or false")
    return value.lower() in ON


def _field(key: str, header: str, fields: dict[str, str]) -> str:
    return " ".join(fields[key].split()) if key in fields else value_of(_entry(key, header))


def _entry(key: str, header: str) -> str:
    match = re.search(rf"^{key}[ \t]*:(.*?){_NEXT_ENTRY}", header, re.DOTALL | re.MULTILINE | re.IGNORECASE)
    return match[1] if match else ""
