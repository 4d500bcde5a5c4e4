"""The Cancel tool."""

from pydantic import BaseModel, Field

from dawam.session.calls.operations import CANCEL, Work
from dawam.translators.base import ModelTranslator


class CancelCall(BaseModel):
    """End a call that is still running in the background."""

    call_id: str = Field(description="The id that its placeholder result gave")


class CancelTranslator(ModelTranslator[CancelCall]):
    name = "Cancel"
    arguments = CancelCall

    def plan(self, call: CancelCall) -> list[Work]:
        return [Work(type=CANCEL, input=call.call_id)]
