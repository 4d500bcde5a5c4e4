"""Finding Agent Skills, and parsing their SKILL.md files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from dawam.activities.sandbox.contents import Sandbox
from dawam.activities.tools.files.access import FileScope, UnusableFileError
from dawam.session.settings.configuration import Skill

from .file_formats import NO_DESCRIPTION, OFF, ON, prose_of, split_front_matter, text_fields, value_of
from .search_paths import SearchPaths, checked_name

_NEXT_ENTRY = r"(?=^[\w-]+[ \t]*:|^#|\Z)"


@dataclass(frozen=True, slots=True)
class SkillFile:
    name: str
    """Empty if the file gives none."""
    description: str
    body: str
    is_offered: bool = True
    """False if its author allows only people to invoke it, and not the model."""


@dataclass(frozen=True, slots=True)
class FoundSkill:
    path: Path
    file: SkillFile


def discover_skills(
    workspace: Path, sandbox: Sandbox | None, *, confined: bool = False, personal: bool = True
) -> tuple[tuple[Skill, ...], tuple[str, ...]]:
    """The skills for the system prompt, sorted by name, and warnings."""
    search = skill_search_paths(workspace, FileScope(sandbox, confined, personal))
    found = find_skills(search)
    skills = tuple(
        Skill(name=name, description=search.fit_description(found[name].path, found[name].file.description))
        for name in sorted(search.listed(list(found)))
    )
    return skills, tuple(search.warnings)


def skill_search_paths(workspace: Path, scope: FileScope) -> SearchPaths:
    return SearchPaths("skills", workspace, scope, more_clients=[".harness"])


def find_skills(search: SearchPaths) -> dict[str, FoundSkill]:
    """The skills that the model may use, by name. The first file with a name wins it, even if it is not offered."""
    found = {}
    for path, scope in search.files(lambda path: path.name.lower() == "skill.md"):
        try:
            file = parse_skill(search.read(path, scope))
            file = replace(file, name=checked_name(file.name, path.parent.name))
        except UnusableFileError as error:
            search.leave_out(path, error)
            continue
        if search.reserve_name(file.name, path, file) and file.is_offered:
            found[file.name] = FoundSkill(path, file)
    return found


def parse_skill(text: str) -> SkillFile:
    header, body = split_front_matter(text)
    fields = text_fields(header)
    is_offered = not _is_on("disable-model-invocation", header, fields)
    description = prose_of(_entry("description", header), _field("description", header, fields))
    if is_offered and not description:
        raise UnusableFileError(NO_DESCRIPTION)
    return SkillFile(_field("name", header, fields), description, body, is_offered)


def _is_on(key: str, header: str, fields: dict[str, str]) -> bool:
    """Read a boolean that restricts. Any spelling of the key counts, and an unknown value is an error."""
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
