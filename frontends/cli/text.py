"""Text in and out of the command. What users, models and tools wrote is never acted on by the terminal."""

import re
import shlex
import sys
from enum import IntEnum

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Code(IntEnum):
    ANSWERED = 0
    FAILED = 1
    USAGE = 2
    LIMIT = 3
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def safe(text: str) -> str:
    """Control characters are spelt as JSON spells them, so JSON stays JSON."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def out(text: str) -> None:
    sys.stdout.buffer.write(safe(text).encode() + b"\n")
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def command(*words: str) -> str:
    """A `dawam` command that can be pasted into a shell."""
    return shlex.join(["dawam", *words])


def resuming(session: str) -> str:
    return command("run", "--session", session)
