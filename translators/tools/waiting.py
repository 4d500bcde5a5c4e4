"""Sleep, AskUser and clients' tools. Each only waits, so the coordinator carries it out with no activity."""

from typing import Any

from pydantic import BaseModel, Field

from dawam.session.calls.operations import LONGEST_WAIT, WAIT, Wait, Work
from dawam.translators.base import ModelTranslator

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
    """For a tool that a sender runs. The sender also checks the arguments, which it reads in the log."""

    def translate(self, arguments: dict[str, Any]) -> list[Work]:
        return _waiting(Wait(on="client", what="the user's application to run it"))


def _waiting(wait: Wait) -> list[Work]:
    return [Work(type=WAIT, input=wait.model_dump(exclude_none=True))]
