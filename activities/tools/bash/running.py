"""The executors that read a running command's output, and type into its terminal."""

import os
from pathlib import Path

from dawam.activities.operations.base import ToolContext, ToolError
from dawam.activities.operations.claim import SubjectContext
from dawam.activities.sandbox.sandboxes import Sandboxes
from dawam.session.calls.operations import Operation, Outcome
from dawam.store.blobs.disk import read_if_present
from dawam.translators.tools.bash import BASH_INPUT, BASH_OUTPUT

from .output_buffer import OutputBuffer

_REPLY_SECONDS = 2.0
_ENDED = "The command has ended, or runs on another host."


class BashOutputExecutor:
    type = BASH_OUTPUT
    versions = (1,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        return await _look(OutputBuffer(*_subject(context)))


class BashInputExecutor:
    type = BASH_INPUT
    versions = (1,)

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        folder, command = _subject(context)
        started_in = read_if_present(folder / f"{command}.tty")
        if started_in is None:
            raise ToolError("Not typed: the command has no terminal. Start it with `tty`.")
        # A shell that runs outside the sandbox would be a way out of it.
        sandbox = self._sandboxes.of(context)
        if sandbox and started_in.decode() not in (sandbox.isolation, "offline"):
            way_on = "Start it again" if sandbox.is_strict else "Set `unsandboxed`, and the user will be asked"
            raise ToolError(f"Not typed: the command began outside the sandbox that now holds. {way_on}.")
        _type(folder / f"{command}.keys", str(operation.input))
        printout = OutputBuffer(folder, command)
        await printout.pauses(_REPLY_SECONDS)
        return await _look(printout)


def _subject(context: ToolContext) -> tuple[Path, str]:
    if not isinstance(context, SubjectContext):
        raise ToolError(_ENDED)
    if not (context.folder / f"{context.subject}.claim").exists():
        raise ToolError(f"{_ENDED} If you have only just started it, try again.")
    return context.folder, context.subject


def _type(keys: Path, text: str) -> None:
    try:
        pipe = os.open(keys, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:  # A named pipe that nobody reads cannot be opened.
        raise ToolError(f"Not typed: the command has ended, or has yet to start ({error.strerror}).") from None
    try:
        # The Enter key sends CR. A terminal turns that into LF, unless the program reads the keys itself.
        os.write(pipe, text.replace("\r\n", "\r").replace("\n", "\r").encode())
    finally:
        os.close(pipe)


async def _look(printout: OutputBuffer) -> Outcome:
    if (text := await printout.look()) is None:
        return Outcome(output="[It has ended. Its last output follows]")
    gap = "" if text.endswith("\n") else "\n"
    return Outcome(output=f"{text}{gap}[still running]" if text else "[still running, with no new output]")
