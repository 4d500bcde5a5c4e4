"""The executors of Bash, BashOutput and BashInput."""

import asyncio
import math
import os
import shutil
from functools import partial
from pathlib import Path
from typing import IO

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import ToolContext, ToolError
from dawam.activities.operations.claim import LOST, NEVER_STARTED, Claim, ClaimedContext, SubjectContext
from dawam.activities.sandbox.contents import OUTPUT_FOLDER
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.sandbox.failure_hints import explain
from dawam.session.calls.operations import BASH, Assignment, FinalState, Operation, Outcome
from dawam.session.errors import DawamError
from dawam.session.text import one_line
from dawam.store.blobs.disk import read_if_present, write_atomically
from dawam.store.blobs.room import with_room
from dawam.translators.tools.bash import BASH_INPUT, BASH_OUTPUT, Bash, CommandOutput

from .output_buffer import OutputBuffer
from .supervisor.starting import start_supervisor
from .supervisor.supervising import Request

FIRST_SECONDS = 2.0
"""How long a background command without `until` runs before its first output is returned."""
UNTIL_SECONDS = 60.0
# The command is passed on stdin, since Linux limits an argument to 128 KB. The script reads it into the variable that
# `bash -c` would have set.
_SCRIPT = 'IFS= read -rd "" BASH_EXECUTION_STRING; exec {stdin}; eval "$BASH_EXECUTION_STRING"'
_UNATTENDED = {
    "TERM": "dumb",
    "GIT_TERMINAL_PROMPT": "0",
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
}
"""Variables that keep programs from waiting for a person at an editor, a pager or a password prompt."""
_REPLY_SECONDS = 2.0
_ENDED = "The command has ended, or runs on another host."


class BashExecutor:
    """Starts a command under a supervisor, and reads the outcome from its files. It is a `DetachedExecutor`."""

    type = BASH
    versions = (1, 2)

    def __init__(self, credentials: Credentials, sandboxes: Sandboxes) -> None:
        self._credentials = credentials
        self._sandboxes = sandboxes
        # Hundreds of starts at once would take all the threads, and make heartbeats late.
        self._starts = asyncio.Semaphore(4)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        if not isinstance(context, ClaimedContext):
            raise DawamError("Bash needs a claim on disk. Have your operation manager pass it to a LocalManager")
        call, claim = Bash.model_validate(operation.input), context.claim
        try:
            pipe = await with_room(claim.folder, partial(self._start, call, context))
        except asyncio.CancelledError:
            claim.unmark_started()
            raise
        if pipe is None:
            return Outcome(state="cancelled", error=NEVER_STARTED)
        with pipe:
            supervisor_error = await _read_to_end(pipe)
        outcome = await asyncio.to_thread(self.recover, claim)
        if supervisor_error and outcome.state == "lost":
            return outcome.model_copy(
                update={"error": f"{LOST} Cause: {one_line(supervisor_error.splitlines()[-1], 500)}"}
            )
        return outcome

    async def _start(self, call: Bash, context: ClaimedContext) -> IO[bytes] | None:
        """Returns the supervisor's pipe, or None if the call was cancelled. If this raises, nothing has run."""
        async with self._starts:
            request = await asyncio.to_thread(self._request, call, context)
        if context.claim.cancel_marker.exists():
            return None
        return start_supervisor(request, call.command.encode(), context.claim.descriptor)

    def recover(self, claim: Claim) -> Outcome:
        report = claim.path("report")
        line = report.read_text() if report.exists() else ""
        # A power cut may leave a report unfinished.
        match line.split() if line.endswith("\n") else None:
            case ["exited", code, total, _]:
                return self._outcome(claim, "completed", None, int(total), int(code))
            case ["cancelled", _, total, _]:
                return self._outcome(claim, "cancelled", "Cancelled while it ran.", int(total))
            case ["timeout", _, total, seconds]:
                return self._outcome(claim, "failed", f"Timed out after {float(seconds):g} s.", int(total))
            case _:
                return self._outcome(claim, "lost", LOST)

    async def early_outcome(self, assignment: Assignment, claim: Claim) -> Outcome | None:
        operation = assignment.operation
        if operation.version != 2 or not (call := Bash.model_validate(operation.input)).runs_on:
            return None
        # The outcome is stored, since the activity may be cancelled, as by a rollover, before it can return it.
        if stored := read_if_present(claim.path("early")):
            return Outcome.model_validate_json(stored)
        # The model knows the call by its provider's id. Only this text tells it the id that BashOutput takes.
        state = f"still running in the background as {assignment.call_id}"
        output_buffer = OutputBuffer(claim.folder, operation.id)
        while not claim.output.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if not call.until:
            await asyncio.sleep(FIRST_SECONDS)
        elif not await output_buffer.wait_for_text(call.until, UNTIL_SECONDS):
            state = f"the `until` text has not come in {UNTIL_SECONDS:g} s; {state}"
        await output_buffer.wait_until_quiet(FIRST_SECONDS / 4)
        if (text := await output_buffer.take_unseen()) is None:
            return None
        outcome = Outcome(output=CommandOutput(text=text, state=state).model_dump(exclude_none=True), runs_on=True)

        async def store() -> None:
            write_atomically(claim.path("early"), outcome.to_json())

        await with_room(claim.folder, store)
        return outcome

    def _request(self, call: Bash, context: ClaimedContext) -> Request:
        workspace, claim, sandbox = context.workspace, context.claim, self._sandboxes.of(context)
        if not workspace.is_dir():
            raise DawamError(f"the workspace {workspace} is not a folder. Restore it, or give the session another")
        if not shutil.which("bash"):
            raise DawamError("bash is not on the worker's PATH. Install it")
        environment = self._credentials.command_environment() | _UNATTENDED | {"PWD": str(workspace)}
        claim.output.parent.mkdir(exist_ok=True, mode=0o700)
        if call.runs_on:
            environment.setdefault("PYTHONUNBUFFERED", "1")  # Otherwise a server's first line stays in its buffer.
        if call.tty:
            claim.path("keys").unlink(missing_ok=True)  # An earlier worker may have shut down just after making it.
            os.mkfifo(claim.path("keys"), 0o600)
            claim.path("tty").write_text(sandbox.isolation if sandbox else "none")
            if sandbox and sandbox.is_read_only:
                claim.path("read-only").touch()
        if sandbox:
            claim.path("sandboxed").write_text(f"{sandbox.way_out}\n{sandbox.workspace}", "utf-8")
        return Request(
            program=["bash", "-c", _SCRIPT.format(stdin="<&1" if call.tty else "</dev/null")],
            environment=sandbox.environment(environment) if sandbox else environment,
            workspace=workspace,
            output=claim.output,
            latest=claim.path("latest"),
            report=claim.path("report"),
            cancel_marker=claim.cancel_marker,
            timeout=call.timeout or math.inf,
            keys=claim.path("keys") if call.tty else None,
            sandbox=self._sandboxes.launch(sandbox) if sandbox else None,
            left=None if sandbox else self._sandboxes.folder(context.root or context.session),
        )

    def _outcome(
        self, claim: Claim, state: FinalState, error: str | None, total: int = 0, exit_code: int | None = None
    ) -> Outcome:
        output_buffer = OutputBuffer(claim.folder, claim.operation_id)
        shown_path = OUTPUT_FOLDER / claim.output.name if claim.path("sandboxed").exists() else claim.output
        is_in_background = claim.path("early").exists()
        if is_in_background:
            _, text = output_buffer.unseen()
        else:
            text = output_buffer.whole(total, shown_path)
        way_out, _, workspace = (read_if_present(claim.path("sandboxed")) or b"").decode().partition("\n")
        home = str(self._sandboxes.paths.home)
        if way_out and (advice := explain(text, failed=exit_code != 0, home=home, workspace=workspace)):
            text = f"{text.rstrip()}\n[{advice}. {way_out}]"
        output = CommandOutput(text=text, exit_code=exit_code)
        return Outcome(state=state, error=error, output=output.model_dump(exclude_none=True))


async def _read_to_end(pipe: IO[bytes]) -> str:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    try:
        return (await reader.read()).decode(errors="replace")
    finally:
        transport.close()


class BashOutputExecutor:
    type = BASH_OUTPUT
    versions = (1,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        return await _new_output(OutputBuffer(*_target_command(context)))


class BashInputExecutor:
    type = BASH_INPUT
    versions = (1,)

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        folder, command = _target_command(context)
        started_in = read_if_present(folder / f"{command}.tty")
        if started_in is None:
            raise ToolError("Not typed: the command has no terminal. Start it with `tty`.")
        # A shell that runs outside the sandbox would be a way out of it.
        sandbox = self._sandboxes.of(context)
        if sandbox and sandbox.is_read_only and not (folder / f"{command}.read-only").exists():
            raise ToolError("Not typed: the command began before the planning, and could change files. Start another.")
        if sandbox and started_in.decode() not in (sandbox.isolation, "offline"):
            advice = "Start it again" if sandbox.is_strict else "Set `unsandboxed`, and the user will be asked"
            raise ToolError(f"Not typed: the command began outside the sandbox that now holds. {advice}.")
        _send_keys(folder / f"{command}.keys", str(operation.input))
        output_buffer = OutputBuffer(folder, command)
        await output_buffer.wait_until_quiet(_REPLY_SECONDS)
        return await _new_output(output_buffer)


def _target_command(context: ToolContext) -> tuple[Path, str]:
    """The folder of claims, and the operation id, of the command that this call reads or types into."""
    if not isinstance(context, SubjectContext):
        raise ToolError(_ENDED)
    if not (context.folder / f"{context.subject}.claim").exists():
        raise ToolError(f"{_ENDED} If you have only just started it, try again.")
    return context.folder, context.subject


def _send_keys(keys: Path, text: str) -> None:
    try:
        pipe = os.open(keys, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:  # A named pipe with no reader cannot be opened.
        raise ToolError(f"Not typed: the command has ended, or has yet to start ({error.strerror}).") from None
    try:
        # The Enter key sends CR. A terminal turns that into LF, unless the program reads the keys itself.
        os.write(pipe, text.replace("\r\n", "\r").replace("\n", "\r").encode())
    finally:
        os.close(pipe)


async def _new_output(output_buffer: OutputBuffer) -> Outcome:
    if (text := await output_buffer.take_unseen()) is None:
        return Outcome(output="[It has ended. Its last output follows]")
    if not text:
        return Outcome(output="[still running, with no new output]")
    gap = "" if text.endswith("\n") else "\n"
    return Outcome(output=f"{text}{gap}[still running]")
