"""Text in and out of the command. What users, models and tools wrote is never acted on by the terminal."""

import re
import shlex
import sys
from enum import IntEnum

from ..session.errors import UsageError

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


def read_text(argument: str, limit: int) -> str:
    """The argument, or for `-` stdin up to just past the limit."""
    text = _read_stdin(limit) if argument == "-" else argument
    if not text.strip():
        raise UsageError("stdin is empty" if argument == "-" else "the text to send is empty")
    return text


def _read_stdin(limit: int) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note("Type the text, then Ctrl-D.")
    data = sys.stdin.buffer.read(limit + 1)
    try:
        return data.decode("utf-8-sig", "strict" if len(data) <= limit else "replace")
    except UnicodeDecodeError as error:
        raise UsageError(f"stdin is not UTF-8 text: byte {error.start} is {data[error.start]:#x}") from None
