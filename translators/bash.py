"""The Bash tool."""

from collections.abc import Sequence

from pydantic import BaseModel, Field, field_validator

from ..session.operations import Outcome, Result, Work
from .base import ModelTranslator

BASH = "bash"
MAX_COMMAND_BYTES = 2 * 1024 * 1024


class Bash(BaseModel):
    """Run a command in a new bash shell, in the workspace, with no stdin or terminal.

    Calls run side by side in the background, and each result reaches you when its command ends, so never poll or
    use `&` for slow work. Join steps that depend on each other in one command. `cd` and variables do not carry over.
    """

    command: str = Field(min_length=1)
    timeout: float | None = Field(None, gt=0, le=1e9, description="Seconds until it is killed. No limit by default")

    @field_validator("command")
    @classmethod
    def _check(cls, command: str) -> str:
        if len(command.encode()) > MAX_COMMAND_BYTES:
            raise ValueError(f"longer than {MAX_COMMAND_BYTES} bytes. Split it into several commands")
        if "\0" in command:
            raise ValueError("bash cannot take a NUL character. Write it as an escape, as in printf '\\0'")
        return command


class BashOutput(BaseModel):
    text: str
    exit_code: int | None = None
    """None unless the shell ended by itself."""


class BashTranslator(ModelTranslator[Bash]):
    name = "Bash"
    arguments = Bash

    def plan(self, call: Bash) -> Sequence[Work]:
        return [Work(type=BASH, input=call.model_dump(exclude_none=True))]

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        (outcome,) = outcomes
        output = BashOutput.model_validate(outcome.output or {"text": ""})
        ending = f"exit code {output.exit_code}" if outcome.state == "completed" else outcome.error or outcome.state
        gap = "\n" if output.text and not output.text.endswith("\n") else ""
        return Result(text=f"{output.text}{gap}[{ending}]", is_error=output.exit_code != 0)
