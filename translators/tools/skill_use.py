"""The SkillUse tool."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from dawam.session.calls.operations import Work
from dawam.translators.base import ModelTranslator

SKILL_USE = "skill-use"
MAX_NAME_CHARACTERS = 255


class SkillUse(BaseModel):
    """Load the instructions of a skill that the system prompt lists. Do so before a task that the skill describes."""

    name: str = Field(min_length=1, max_length=MAX_NAME_CHARACTERS)


class SkillUseTranslator(ModelTranslator[SkillUse]):
    name = "SkillUse"
    arguments = SkillUse

    def plan(self, call: SkillUse) -> Sequence[Work]:
        return [Work(type=SKILL_USE, input=call.model_dump(), retry_safe=True)]
