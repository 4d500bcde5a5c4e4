"""The life of one supervisor."""

import os
import pickle
import resource
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dawam.activities.sandbox import marks
from dawam.activities.sandbox.bubblewrap import Launch
from dawam.activities.sandbox.running import Running, approved

from .command import ENDING_SIGNALS, Command
from .output import Output, once_there_is_room

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_OPEN_FILES = 65536


@dataclass(frozen=True)
class Request:
    program: list[str]
    environment: dict[str, str]
    workspace: Path
    output: Path
    latest: Path
    """Once `output` is full, this has a line with the number of bytes so far, and then the last of them."""
    report: Path
    """Gets one line at the end: `exited|cancelled|timeout EXIT_CODE OUTPUT_BYTES TIMEOUT`."""
    cancel_marker: Path
    timeout: float
    keys: Path | None = None
    """A named pipe. With one, the program writes to a terminal, and what comes down the pipe is typed into that."""
    sandbox: Launch | None = None
    left: Path | None = None
    """The folder of the sandbox that this command has been let out of."""
    pickled: bytes = field(init=False, repr=False)
    """Made with the request, which is done off the event loop: it lists each folder of the workspace."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pickled", pickle.dumps(self))


def supervise(request: Request, lock: int) -> None:
    # What ends the command, such as a shutdown or its own `pkill python`, should still be reported.
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise_file_limit()
    output = Output(request.output, request.latest)
    command = Command(output, request.keys)
    sandbox = None
    with approved(request.left):
        try:
            sandbox = _start(command, request)
        except OSError as error:
            output.add(os.fsencode(f"The command could not be started: {error}\n"))
            command.exit_code, command.writing = 126, False
        ending = _wait(command, request, sandbox)
    command.linger()
    if sandbox:
        if request.keys:
            command.kill()  # A terminal does not tell how long its children stay, so none is left unwatched.
        sandbox.check()
        output.add(sandbox.take_notes())
    output.close()
    report = f"{ending} {command.exit_code} {output.total} {request.timeout}\n"
    once_there_is_room(lambda: request.report.write_text(report))
    # This tells whoever waits that the report is there.
    for descriptor in (lock, 0, 1, 2):
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), descriptor)
    _outlive_children(command, sandbox)


def raise_file_limit() -> None:
    """Each running operation holds a file open, and so does each mount while a sandbox is built."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _start(command: Command, request: Request) -> Running | None:
    environment = request.environment | marks.mark(sandboxed=request.sandbox is not None)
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
        sandbox = Running(request.sandbox)
        command.start(words, outside, ignored)
    return sandbox


def _wait(command: Command, request: Request, sandbox: Running | None) -> str:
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


def _outlive_children(command: Command, sandbox: Running | None) -> None:
    """Children that were started with `&` may stay. In a sandbox they keep its loopback, and need its checks."""
    if not command.drain(0):
        return
    while command.drain(_IDLE_SECONDS):
        if sandbox and sandbox.is_deleted:
            command.stop()
        elif sandbox:
            sandbox.check_if_due()
    if sandbox:
        sandbox.check()
