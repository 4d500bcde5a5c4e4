"""The command's output and exit codes.

Text from users, models and tools may hold escape sequences, which a terminal would obey. So all output passes through
`safe`. This module is imported by `dawam --help`, and so must import nothing slow.
"""

import shlex
import sys
from dataclasses import dataclass
from enum import IntEnum

from dawam.session.text import safe as safe


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    LIMIT = 3
    INTERRUPTED = 130
    CLOSED_PIPE = 141


@dataclass(frozen=True)
class Line:
    """Text to print, with its style. It may take several rows of the terminal."""

    text: str
    style: str = ""
    """A style of rich's, or `markdown`."""
    clipped: bool = False
    """Whether a terminal shows only as much of it as fits in one row."""
    label: str = ""
    """Goes before the text, as a column of its own. The text wraps beside it, or below it on a narrow terminal."""

    def __str__(self) -> str:
        return self.label + self.text


def out(text: str) -> None:
    """Print a result, on stdout."""
    sys.stdout.buffer.write(safe(text).encode() + b"\n")
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    """Print a message for the user, on stderr."""
    print(safe(text), file=sys.stderr, flush=True)


def command(*words: str) -> str:
    """A `dawam` command that can be pasted into a shell."""
    return shlex.join(["dawam", *words])


def resume_command(session: str) -> str:
    return command("run", "--session", session)
