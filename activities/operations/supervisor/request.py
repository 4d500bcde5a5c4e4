"""What a worker tells a supervisor."""

from dataclasses import dataclass
from pathlib import Path

from ...sandbox.bubblewrap import Launch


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
