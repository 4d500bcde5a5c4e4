"""What a supervisor does, from the worker's request to its report."""

import os
import pickle
import resource
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dawam.activities.sandbox.bubblewrap import Launch
from dawam.activities.sandbox.process_setup import mark_as_model_command
from dawam.activities.sandbox.supervision import Supervision, outside_sandbox

from .command import ENDING_SIGNALS, Command
from .output import OutputWriter, retry_while_disk_is_full

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_OPEN_FILES = 65536


@dataclass(frozen=True)
class Request:
    """What a worker tells a supervisor."""

    program: list[str]
    environment: dict[str, str]
    workspace: Path
    output: Path
    latest: Path
    """Once `output` is full, this file has a line with the number of bytes so far, and then the newest output."""
    report: Path
    """Gets one line at the end: `exited|cancelled|timeout EXIT_CODE OUTPUT_BYTES TIMEOUT`."""
    cancel_marker: Path
    timeout: float
    keys: Path | None = None
    """A named pipe. If it is given, the program gets a terminal, and what is written to the pipe is typed into it."""
    sandbox: Launch | None = None
    left: Path | None = None
    """For a command that runs outside the sandbox: the folder of its session's sandbox."""
    pickled: bytes = field(init=False, repr=False)
    """Made when the request is, off the event loop. It can be large, since it lists each folder of the workspace."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pickled", pickle.dumps(self))


def supervise(request: Request, lock: int) -> None:
    # Survive whatever ends the command, such as a shutdown or its own `pkill python`, in order to report it.
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise_file_limit()
    output = OutputWriter(request.output, request.latest)
    command = Command(output, request.keys)
    sandbox = None
    with outside_sandbox(request.left):
        try:
            sandbox = _start(command, request)
        except OSError as error:
            output.add(os.fsencode(f"The command could not be started: {error}\n"))
            command.exit_code, command.may_write = 126, False
        ending = _wait(command, request, sandbox)
    command.read_remaining()
    if sandbox:
        if request.keys:
            # A terminal cannot show whether children remain, and none may stay in the sandbox unchecked.
            command.kill()
        sandbox.check()
        output.add(sandbox.take_notes())
    output.close()
    report = f"{ending} {command.exit_code} {output.total} {request.timeout}\n"
    retry_while_disk_is_full(lambda: request.report.write_text(report))
    # Closing the lock and the pipe tells the workers that the report is there.
    for descriptor in (lock, 0, 1, 2):
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), descriptor)
    _outlive_children(command, sandbox)


def raise_file_limit() -> None:
    """Raise the limit on open files. Each running operation holds one, and so does each mount of a new sandbox."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _start(command: Command, request: Request) -> Supervision | None:
    environment = request.environment | mark_as_model_command(sandboxed=request.sandbox is not None)
    name, *arguments = request.program
    if request.sandbox is None:
        os.chdir(request.workspace)
        command.start([shutil.which(name, path=environment.get("PATH")) or name, *arguments], environment)
        return None
    # Ctrl-C is for the command. It would also reach bubblewrap, and end the whole sandbox.
    ignored = (signal.SIGINT, signal.SIGQUIT) if request.keys else ()
    program = ["env", "--default-signal=INT,QUIT", *request.program] if ignored else request.program
    with request.sandbox.command_line(program, environment) as (words, outside, descriptors):
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        sandbox = Supervision(request.sandbox)
        command.start(words, outside, ignored)
    return sandbox


def _wait(command: Command, request: Request, sandbox: Supervision | None) -> str:
    """Wait for the command to end, and return how it did, as the report spells it."""
    deadline = time.monotonic() + request.timeout
    while command.exit_code is None:
        left = deadline - time.monotonic()
        if left <= 0 or request.cancel_marker.exists():
            command.stop()
            return "timeout" if left <= 0 else "cancelled"
        command.wait(min(left, _POLL_SECONDS))
        if sandbox:
            sandbox.check_if_due()
    return "exited"


def _outlive_children(command: Command, sandbox: Supervision | None) -> None:
    """Stay for as long as children started with `&` do. In a sandbox, they need its loopback and its checks."""
    if not command.drain(0):
        return
    while command.drain(_IDLE_SECONDS):
        if sandbox and sandbox.is_deleted:
            command.stop()
        elif sandbox:
            sandbox.check_if_due()
    if sandbox:
        sandbox.check()
