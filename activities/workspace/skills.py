"""Finding Agent Skills, and parsing their SKILL.md files."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from dawam.activities.sandbox.contents import Sandbox
from dawam.activities.tools.files.access import FileScope, UnusableFileError
from dawam.session.settings.configuration import Skill
from dawam.session.text import clean

from .file_formats import NO_DESCRIPTION, OFF, ON, prose_of, split_front_matter, text_fields, value_of
from .search_paths import SearchPaths, checked_name

_NEXT_ENTRY = r"(?=^[\w-]+[ \t]*:|^#|\Z)"
_ARGUMENTS = re.compile(r"\$ARGUMENTS(?:\[(\d{1,4})\]|(?![A-Za-z0-9_]))")


@dataclass(frozen=True, slots=True)
class SkillFile:
    name: str
    """Empty if the file gives none."""
    description: str
    body: str
    for_model: bool = True
    for_user: bool = True
    """Who may call it. Its author can withhold it from either."""


@dataclass(frozen=True, slots=True)
class FoundSkill:
    path: Path
    file: SkillFile

    def text(self, scope: FileScope, arguments: str | None = None) -> str:
        """What the model is given. `arguments` are what a user typed after the skill's name."""
        folder = self.path.parent.resolve() if scope.sandbox else self.path.parent
        body = self.file.body if arguments is None else with_arguments(self.file.body, arguments)
        return clean(f"Paths in this skill are relative to {folder}\n\n{body}")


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


def find_skills(search: SearchPaths, *, for_user: bool = False) -> dict[str, FoundSkill]:
    """The skills that the model, or else a user, may call. The first file with a name wins it, whoever may call it."""
    found = {}
    for path, scope in search.files(lambda path: path.name.lower() == "skill.md"):
        try:
            file = parse_skill(search.read(path, scope))
            file = replace(file, name=checked_name(file.name, path.parent.name))
        except UnusableFileError as error:
            search.leave_out(path, error)
            continue
        if search.reserve_name(file.name, path, file) and (file.for_user if for_user else file.for_model):
            found[file.name] = FoundSkill(path, file)
    return found


def parse_skill(text: str) -> SkillFile:
    header, body = split_front_matter(text)
    fields = text_fields(header)
    for_model = not _is_on("disable-model-invocation", header, fields)
    for_user = _switch("user-invocable", header, fields).lower() not in OFF
    description = prose_of(_entry("description", header), _field("description", header, fields))
    if for_model and not description:
        raise UnusableFileError(NO_DESCRIPTION)
    return SkillFile(_field("name", header, fields), description, body, for_model, for_user)


def with_arguments(body: str, arguments: str) -> str:
    """Put the arguments for `$ARGUMENTS`, and their first word for `$ARGUMENTS[0]`. Quotes join words."""
    try:
        words = shlex.split(arguments)
    except ValueError:  # Prose, with an apostrophe.
        words = arguments.split()
    by_index = dict(enumerate(words))
    return _ARGUMENTS.sub(lambda found: by_index.get(int(found[1]), "") if found[1] else arguments, body)


def _is_on(key: str, header: str, fields: dict[str, str]) -> bool:
    """Read a boolean that restricts the model, so an unknown value is an error."""
    value = _switch(key, header, fields)
    if value.lower() not in ON | OFF | {"", "null", "~"}:
        raise UnusableFileError(f"its {key} is {value[:40]!r}. Write true or false")
    return value.lower() in ON


def _switch(key: str, header: str, fields: dict[str, str]) -> str:
    """A boolean as it is written. Any spelling of the key counts."""
    written = re.search(rf"^{key.replace('-', '[-_]?')}(?=[ \t]*:)", header, re.MULTILINE | re.IGNORECASE)
    return _field(written[0] if written else key, header, fields) if written or key in fields else ""


def _field(key: str, header: str, fields: dict[str, str]) -> str:
    return " ".join(fields[key].split()) if key in fields else value_of(_entry(key, header))


def _entry(key: str, header: str) -> str:
    match = re.search(rf"^{key}[ \t]*:(.*?){_NEXT_ENTRY}", header, re.DOTALL | re.MULTILINE | re.IGNORECASE)
    return match[1] if match else ""
