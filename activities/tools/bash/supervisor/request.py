"""What a worker tells a supervisor."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from dawam.activities.sandbox.bubblewrap import Launch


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
