"""Finding Agent Skills, and loading one for the model."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.sandbox import Sandbox
from dawam.activities.sandbox.sandboxes import Sandboxes
from dawam.activities.tools.files.reading import Bounds, UnusableFileError
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.settings.configuration import Skill
from dawam.session.text import clean, one_line
from dawam.translators.tools.skill_use import SKILL_USE, SkillUse

from .search_paths import SearchPaths, checked_name
from .skill_file import SkillFile, parse_skill


@dataclass(frozen=True, slots=True)
class _Found:
    path: Path
    file: SkillFile


def discover(
    workspace: Path, sandbox: Sandbox | None, *, confined: bool = False, personal: bool = True
) -> tuple[tuple[Skill, ...], tuple[str, ...]]:
    """The skills for the system prompt, by name, and warnings."""
    shelves = _shelves(workspace, Bounds(sandbox, confined, personal))
    found = _scan(shelves)
    skills = tuple(
        Skill(name=name, description=shelves.fit_description(found[name].path, found[name].file.description))
        for name in sorted(shelves.listed(list(found)))
    )
    return skills, tuple(shelves.warnings)


class SkillUseExecutor:
    type = SKILL_USE
    versions = (1,)

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        name = SkillUse.model_validate(operation.input).name
        bounds = Bounds(self._sandboxes.of(context), context.confined, self._sandboxes.paths.personal_skills)
        shelves = _shelves(context.workspace, bounds)
        found = await asyncio.to_thread(_scan, shelves)
        if skill := found.get(name):
            folder = skill.path.parent.resolve() if bounds.sandbox else skill.path.parent
            return Outcome(output=clean(f"Paths in this skill are relative to {folder}\n\n{skill.file.body}"))
        names = one_line(", ".join(sorted(found)), 4000) or "none"
        causes = [warning for warning in shelves.warnings if f"/{name}/" in warning or f"/{name} " in warning]
        return Outcome(
            state="failed", error=clean("\n".join([f"No skill is named {name!r}. Skills: {names}", *causes]))
        )


def _shelves(workspace: Path, bounds: Bounds) -> SearchPaths:
    return SearchPaths("skills", workspace, bounds, more_clients=[".harness"])


def _scan(shelves: SearchPaths) -> dict[str, _Found]:
    """Each skill that the model may use, by its name. The first to have a name keeps it, even if it is not one."""
    found = {}
    for path, bounds in shelves.files(lambda path: path.name.lower() == "skill.md"):
        try:
            file = parse_skill(shelves.read(path, bounds))
            file = replace(file, name=checked_name(file.name, path.parent.name))
        except UnusableFileError as error:
            shelves.leave_out(path, error)
            continue
        if shelves.claim(file.name, path, file) and file.for_model:
            found[file.name] = _Found(path, file)
    return found
