"""The Agent tool. `session/subagents/children.py` carries it out."""

from pydantic import BaseModel, Field

from dawam.session.calls.operations import AGENT, Work
from dawam.session.subagents.protocol import AGENT_TOOL
from dawam.translators.base import InvalidCallError, ModelTranslator

MAX_TASK_CHARACTERS = 200_000


class AgentCall(BaseModel):
    """Hand a task to a subagent, which works in the background. Its final answer is the result.

    It sees nothing of this conversation, so say all that it needs to know. Several calls run side by side.
    """

    task: str = Field(min_length=1, max_length=MAX_TASK_CHARACTERS)
    agent: str | None = Field(None, description="One that the system prompt lists. By default, one like yourself")


class AgentTranslator(ModelTranslator[AgentCall]):
    name = AGENT_TOOL
    arguments = AgentCall

    def plan(self, call: AgentCall) -> list[Work]:
        if not call.task.strip():
            raise InvalidCallError("task: it is empty")
        return [Work(type=AGENT, input=call.model_dump(exclude_none=True))]
