"""Finding Agent Skills, and loading one for the model."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from ...session.operations import Operation, Outcome
from ...session.settings import Skill
from ...session.text import clean, one_line
from ...translators.skill_use import MAX_NAME_CHARACTERS, SKILL_USE, SkillUse
from .base import ToolContext
from .files import UnusableFileError, check_visible, read_text
from .sandbox import Sandbox
from .skill_file import SkillFile, parse_skill

MAX_SKILLS = 200
MAX_FILE_CHARACTERS = 256_000
MAX_DESCRIPTION_CHARACTERS = 2048


@dataclass(frozen=True, slots=True)
class _Found:
    path: Path
    file: SkillFile


def discover(workspace: Path, sandbox: Sandbox | None) -> tuple[tuple[Skill, ...], tuple[str, ...]]:
    """The skills for the system prompt, by name, and warnings."""
    found, warnings = _scan(workspace, sandbox)
    if len(found) > MAX_SKILLS:
        warnings.append(f"only {MAX_SKILLS} of {len(found)} skills are listed for the model. Remove some")
    skills = []
    for name in sorted(list(found)[:MAX_SKILLS]):
        description = found[name].file.description
        if len(description) > MAX_DESCRIPTION_CHARACTERS:
            warnings.append(f"{found[name].path}: its description was cut to {MAX_DESCRIPTION_CHARACTERS} characters")
        skills.append(Skill(name=name, description=clean(description[:MAX_DESCRIPTION_CHARACTERS])))
    return tuple(skills), tuple(map(clean, warnings))


class SkillUseExecutor:
    type = SKILL_USE
    versions = (1,)

    def __init__(self, sandbox: Sandbox | None = None) -> None:
        self._sandbox = sandbox

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        name = SkillUse.model_validate(operation.input).name
        found, warnings = await asyncio.to_thread(_scan, context.workspace, self._sandbox)
        if skill := found.get(name):
            folder = skill.path.parent.resolve() if self._sandbox else skill.path.parent
            return Outcome(output=clean(f"Paths in this skill are relative to {folder}\n\n{skill.file.body}"))
        names = one_line(", ".join(sorted(found)), 4000) or "none"
        causes = [warning for warning in warnings if f"/{name}/" in warning]
        return Outcome(
            state="failed", error=clean("\n".join([f"No skill is named {name!r}. Skills: {names}", *causes]))
        )


def _scan(workspace: Path, sandbox: Sandbox | None) -> tuple[dict[str, _Found], list[str]]:
    """Each usable skill by its name. The first to have a name keeps it."""
    shelves = [workspace / client / "skills" for client in (".agents", ".claude", ".harness")]
    if not sandbox:
        shelves += [Path.home() / client / "skills" for client in (".agents", ".claude")]
    found: dict[str, _Found] = {}
    warnings: list[str] = []

    def entries(folder: Path) -> list[Path]:
        try:
            check_visible(folder, workspace, sandbox)
            return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except UnusableFileError as error:
            warnings.append(f"{folder} was left out: {error}")
        except OSError as error:
            warnings.append(f"{folder} was left out: {error.strerror}")
        return []

    folders = [folder for shelf in dict.fromkeys(shelves) for folder in entries(shelf)]
    for path in [path for folder in folders for path in entries(folder) if path.name.lower() == "skill.md"]:
        try:
            file = _load(path, workspace, sandbox)
        except UnusableFileError as error:
            warnings.append(f"{path} was left out: {error}")
            continue
        # One skill is often linked or copied into each client's folder.
        if (first := found.setdefault(file.name, _Found(path, file))).file != file:
            warnings.append(f"{path} was left out: {first.path} has the same name, {file.name!r}")
    return found, warnings


def _load(path: Path, workspace: Path, sandbox: Sandbox | None) -> SkillFile:
    text = read_text(path, workspace, sandbox, MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS:
        raise UnusableFileError(f"it is over {MAX_FILE_CHARACTERS} characters. Move parts into files beside it")
    file = parse_skill(text)
    if len(file.name) > MAX_NAME_CHARACTERS:
        raise UnusableFileError(f"its name is over {MAX_NAME_CHARACTERS} characters. Shorten it")
    return replace(file, name=clean(file.name or path.parent.name))
