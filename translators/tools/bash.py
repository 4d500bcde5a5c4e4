"""The translators of Bash, and of BashOutput and BashInput, which read from and type into a running command."""

from collections.abc import Sequence

from pydantic import BaseModel, Field, field_validator

from dawam.session.calls.operations import BASH, Outcome, Result, Work
from dawam.translators.base import ModelTranslator

BASH_OUTPUT = "dawam/bash-output"
BASH_INPUT = "dawam/bash-input"
MAX_COMMAND_BYTES = 2 * 1024 * 1024
MAX_INPUT_BYTES = 4000
"""A terminal would truncate a longer line."""


class Bash(BaseModel):
    """Run a command in a new bash shell, in the workspace.

    Calls run side by side, and each result reaches you when its command ends, so never poll or use `&` for slow work.
    Join steps that depend on each other in one command. `cd` and variables do not carry over. For a server, a watcher
    or anything else that does not end by itself, set `background`.
    """

    command: str = Field(min_length=1)
    timeout: float | None = Field(None, gt=0, le=1e9, description="Seconds until it is killed. No limit by default")
    background: bool | None = Field(None, description="Return its first output, and leave it running")
    until: str | None = Field(
        None, max_length=1000, description="With background: return once the output has this text, as in 'Listening'"
    )
    tty: bool | None = Field(None, description="Give it a terminal for BashInput. Otherwise it has no stdin")
    unsandboxed: bool | None = Field(
        None, description="Ask the user to let it run outside the sandbox, if there is one"
    )

    @property
    def runs_on(self) -> bool:
        return bool(self.background or self.until)

    @field_validator("command")
    @classmethod
    def _check(cls, command: str) -> str:
        if len(command.encode()) > MAX_COMMAND_BYTES:
            raise ValueError(f"longer than {MAX_COMMAND_BYTES} bytes. Split it into several commands")
        if "\0" in command:
            raise ValueError("bash cannot take a NUL character. Write it as an escape, as in printf '\\0'")
        return command


class BashOutput(BaseModel):
    """Read what a running command has printed since you last looked. Its end is told to you without this."""

    call_id: str = Field(description="The id that the Bash call's result gives")


class BashInput(BaseModel):
    """Type into a running command that has a `tty`, and read what it prints in reply."""

    call_id: str = Field(description="The id that the Bash call's result gives")
    text: str = Field(min_length=1, description="End it with a newline to press Enter. U+0003 is Ctrl-C, U+0004 Ctrl-D")
    unsandboxed: bool | None = Field(None, description="Needed for a command that runs outside the sandbox")

    @field_validator("text")
    @classmethod
    def _check(cls, text: str) -> str:
        if len(text.encode()) > MAX_INPUT_BYTES:
            raise ValueError(f"longer than {MAX_INPUT_BYTES} bytes. Type it in parts, or put it in a file")
        if "\0" in text:
            raise ValueError("a NUL character cannot be typed")
        return text


class CommandOutput(BaseModel):
    """The output of an operation that ran a command."""

    text: str
    exit_code: int | None = None
    """None unless the shell ended by itself."""
    state: str | None = None
    """For a command that has not ended: a few words for the model on how it is running."""


class BashTranslator(ModelTranslator[Bash]):
    name = "Bash"
    arguments = Bash

    def plan(self, call: Bash) -> Sequence[Work]:
        # A worker that knows only version 1 must refuse the call, and not run it as a plain one.
        version = 2 if call.runs_on or call.tty else 1
        given = call.model_dump(exclude_none=True, exclude={"unsandboxed"})
        return [Work(type=BASH, version=version, input=given, unsandboxed=call.unsandboxed or None)]

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        (outcome,) = outcomes
        output = CommandOutput.model_validate(outcome.output or {"text": ""})
        if output.state:
            ending = output.state
        elif outcome.state == "completed":
            ending = f"exit code {output.exit_code}"
        else:
            ending = outcome.error or outcome.state
        gap = "\n" if output.text and not output.text.endswith("\n") else ""
        return Result(text=f"{output.text}{gap}[{ending}]", is_error=output.exit_code != 0 and not output.state)


class BashOutputTranslator(ModelTranslator[BashOutput]):
    name = "BashOutput"
    arguments = BashOutput

    def plan(self, call: BashOutput) -> Sequence[Work]:
        return [Work(type=BASH_OUTPUT, about=call.call_id, in_order=True)]


class BashInputTranslator(ModelTranslator[BashInput]):
    name = "BashInput"
    arguments = BashInput

    def plan(self, call: BashInput) -> Sequence[Work]:
        return [
            Work(
                type=BASH_INPUT,
                input=call.text,
                about=call.call_id,
                in_order=True,
                unsandboxed=call.unsandboxed or None,
            )
        ]
