"""Runs a command under supervisor.py, and reads what that leaves on disk."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO, cast

from ...session.errors import DawamError
from ...session.operations import FinalState, Operation, Outcome
from ...session.text import clean, one_line
from ...translators.bash import BASH, Bash, BashOutput
from ..credentials import Credentials
from .base import ToolContext
from .claim import LOST, NEVER_STARTED, Claim, ClaimedContext
from .sandbox import OUTPUT_FOLDER, Sandbox

SHOWN_BYTES = 30_000
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
# The command comes on stdin, since Linux limits an argument to 128 KB. It goes where `bash -c` would put it.
_SHELL = ("bash", "-c", 'IFS= read -rd "" BASH_EXECUTION_STRING; exec </dev/null; eval "$BASH_EXECUTION_STRING"')
_UNATTENDED = {
    "TERM": "dumb",
    "GIT_TERMINAL_PROMPT": "0",
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
}


class BashExecutor:
    type = BASH
    versions = (1,)

    def __init__(self, credentials: Credentials, sandbox: Sandbox | None = None) -> None:
        self._credentials = credentials
        self._sandbox = sandbox
        # Each start blocks the event loop for a moment, and hundreds in a row would make heartbeats late.
        self._starts = asyncio.Semaphore(4)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        if not isinstance(context, ClaimedContext):
            raise DawamError("Bash needs a claim on disk. Have your operation manager pass it to a LocalManager")
        with ExitStack() as stack:
            async with self._turn_to_start(context.claim):
                if context.claim.cancel_marker.exists():
                    return Outcome(state="cancelled", error=NEVER_STARTED)
                supervisor = self._start(Bash.model_validate(operation.input), context.workspace, context.claim)
                pipe = stack.enter_context(cast(IO[bytes], supervisor.stdout))
                await asyncio.to_thread(supervisor.wait)  # It forks and exits at once.
            complaint = await _read_to_end(pipe)
        outcome = self.recover(context.claim)
        if complaint and outcome.state == "lost":
            return outcome.model_copy(update={"error": f"{LOST} Cause: {one_line(complaint.splitlines()[-1], 500)}"})
        return outcome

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

    @asynccontextmanager
    async def _turn_to_start(self, claim: Claim) -> AsyncIterator[None]:
        try:
            await self._starts.acquire()
        except asyncio.CancelledError:
            claim.unmark_started()
            raise
        try:
            yield
        finally:
            self._starts.release()

    def _start(self, call: Bash, workspace: Path, claim: Claim) -> subprocess.Popen[bytes]:
        if not workspace.is_dir():
            raise DawamError(f"the workspace {workspace} is not a folder. Restore it, or give the session another")
        environment = self._credentials.command_environment() | _UNATTENDED | {"PWD": str(workspace)}
        if not shutil.which("bash"):
            raise DawamError("bash is not on the worker's PATH. Install it")
        output = _output_path(claim)
        output.parent.mkdir(exist_ok=True, mode=0o700)
        program = self._sandbox.wrap(_SHELL, workspace, output.parent) if self._sandbox else _SHELL
        arguments = claim.descriptor, output, claim.path("report"), claim.cancel_marker, call.timeout or "inf"
        with tempfile.TemporaryFile(dir=claim.folder) as script:
            script.write(call.command.encode())
            script.seek(0)
            return subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR, *map(str, arguments), *program],
                stdin=script,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[claim.descriptor],
                cwd=workspace,
                env=environment,
                start_new_session=True,
            )

    def _outcome(
        self, claim: Claim, state: FinalState, error: str | None, total: int = 0, exit_code: int | None = None
    ) -> Outcome:
        path = _output_path(claim)
        shown_path = OUTPUT_FOLDER / path.name if self._sandbox else path
        try:
            with path.open("rb") as file:
                text = _excerpt(file, total, SHOWN_BYTES, shown_path)
                if len(text.encode()) > SHOWN_BYTES * 1.1:  # An invalid byte takes three once it is replaced.
                    text = _excerpt(file, total, SHOWN_BYTES // 3, shown_path)
        except FileNotFoundError:
            text = f"[{total} bytes of output were deleted]" if total else ""
        output = BashOutput(text=text, exit_code=exit_code)
        return Outcome(state=state, error=error, output=output.model_dump(exclude_none=True))


def _output_path(claim: Claim) -> Path:
    # In a folder of its own, which a sandbox can show without the claims.
    return claim.folder / "output" / f"{claim.operation_id}.txt"


def _excerpt(file: IO[bytes], total: int, limit: int, path: Path) -> str:
    """All of the file if it is within the limit, or else its head and tail."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= limit:
        return clean(file.read().decode(errors="replace"))
    head = file.read(limit // 2)
    file.seek(size - limit // 2)
    tail = file.read(limit // 2)
    # Whole lines where they are short: half of a credential would escape redaction.
    head = head[: head.rfind(b"\n", -1000) + 1 or None]
    tail = tail[tail.find(b"\n", 0, 1000) + 1 :]
    total = total or size
    kept = "All of it is" if total == size else "More of its start and end is"
    note = f"[{total - len(head) - len(tail)} of {total} bytes omitted. {kept} in {path}]"
    return clean("\n".join([head.decode(errors="replace").removesuffix("\n"), note, tail.decode(errors="replace")]))


async def _read_to_end(pipe: IO[bytes]) -> str:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    try:
        return (await reader.read()).decode(errors="replace")
    finally:
        transport.close()
