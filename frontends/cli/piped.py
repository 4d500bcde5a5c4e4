"""A message made of an argument and of stdin. Stdin is never read unasked, which would break a `while read` loop."""

import fcntl
import os
import select
import stat
import sys
import termios

from dawam.session.errors import UsageError
from dawam.session.inputs.inbox import MAX_INPUT_BYTES

from .text import note


def message_text(argument: str | None, *, stdin: bool) -> str | None:
    """The argument, and after it stdin if that is asked for. The argument `-` is stdin alone."""
    if argument == "-" or (stdin and argument is None):
        return _read_stdin()
    if argument is not None and not argument.strip():
        raise UsageError("the text to send is empty")
    if stdin:
        return f"{argument}\n\n{_read_stdin()}"
    if _is_piped_in():
        note("What is piped in is not sent. Add --stdin to send it, or </dev/null to be rid of this line.")
    return argument


def _read_stdin() -> str:
    """Up to just past the limit, for the sender to refuse."""
    if sys.stdin and sys.stdin.isatty():
        note("Type the text, then Ctrl-D.")
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    try:
        text = data.decode("utf-8-sig", "strict" if len(data) <= MAX_INPUT_BYTES else "replace")
    except UnicodeDecodeError as error:
        raise UsageError(f"stdin is not UTF-8 text: byte {error.start} is {data[error.start]:#x}") from None
    if not text.strip():
        raise UsageError("stdin is empty")
    return text


def _is_piped_in() -> bool:
    """Whether stdin has bytes that wait, or is a pipe whose writer may yet write some. This takes none of them."""
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        is_open_pipe = stat.S_ISFIFO(status.st_mode) and not select.select([descriptor], [], [], 0)[0]
        return is_open_pipe or (not sys.stdin.isatty() and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))))
    except (AttributeError, OSError, ValueError):  # It is closed, or is a device such as /dev/null.
        return False
