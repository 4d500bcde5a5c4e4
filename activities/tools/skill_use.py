"""The executor of SkillUse, which loads a skill's instructions for the model."""

import asyncio

from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.workspace.skills import find_skills, skill_search_paths
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.text import clean, one_line
from dawam.translators.tools.files import SKILL_USE, SkillUse

from .files.access import FileScope


class SkillUseExecutor:
    type = SKILL_USE
    versions = (1,)

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        name = SkillUse.model_validate(operation.input).name
        scope = FileScope(self._sandboxes.of(context), context.confined, self._sandboxes.paths.personal_skills)
        search = skill_search_paths(context.workspace, scope)
        found = await asyncio.to_thread(find_skills, search)
        if skill := found.get(name):
            return Outcome(output=skill.text(scope))
        names = one_line(", ".join(sorted(found)), 4000) or "none"
        causes = [warning for warning in search.warnings if f"/{name}/" in warning or f"/{name} " in warning]
        return Outcome(
            state="failed", error=clean("\n".join([f"No skill is named {name!r}. Skills: {names}", *causes]))
        )
