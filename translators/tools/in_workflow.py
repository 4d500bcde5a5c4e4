"""The translators of the tools that have no executor: Sleep, AskUser, Cancel, Agent, and those that a client runs.

The session's workflow carries out their operations itself: see `session/calls/` and, for Agent,
`session/subagents/children.py`.
"""

from typing import Any

from pydantic import BaseModel, Field

from dawam.session.calls.operations import AGENT, CANCEL, LONGEST_WAIT, WAIT, Wait, Work
from dawam.session.subagents.protocol import AGENT_TOOL
from dawam.translators.base import InvalidCallError, ModelTranslator

MAX_TASK_CHARACTERS = 200_000
MAX_QUESTION_CHARACTERS = 4000


class Sleep(BaseModel):
    """Let time pass, be it seconds or weeks. It costs nothing. Do not use it to wait for another call."""

    seconds: float = Field(ge=0, le=LONGEST_WAIT)


class SleepTranslator(ModelTranslator[Sleep]):
    name = "Sleep"
    arguments = Sleep

    def plan(self, call: Sleep) -> list[Work]:
        return _waiting(Wait(on="timer", seconds=call.seconds))


class AskUser(BaseModel):
    """Ask the user a question that you cannot settle yourself. The result is their answer, which may take long."""

    question: str = Field(min_length=1, max_length=MAX_QUESTION_CHARACTERS)


class AskUserTranslator(ModelTranslator[AskUser]):
    name = "AskUser"
    arguments = AskUser

    def plan(self, call: AskUser) -> list[Work]:
        return _waiting(Wait(on="question", what=call.question))


class ClientTranslator:
    """For a tool that a client runs. The client reads the arguments from the log, and checks them itself."""

    def translate(self, arguments: dict[str, Any]) -> list[Work]:
        return _waiting(Wait(on="client", what="the user's application to run it"))


class CancelCall(BaseModel):
    """End a call that is still running in the background."""

    call_id: str = Field(description="The id that its placeholder result gave")


class CancelTranslator(ModelTranslator[CancelCall]):
    name = "Cancel"
    arguments = CancelCall

    def plan(self, call: CancelCall) -> list[Work]:
        return [Work(type=CANCEL, input=call.call_id)]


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


def _waiting(wait: Wait) -> list[Work]:
    return [Work(type=WAIT, input=wait.model_dump(exclude_none=True))]
