"""The message to send, made of an argument, stdin and the images that `--image` names.

Stdin is never read unasked, which would break a `while read` loop. Images are checked before anything is sent, so a
wrong one makes no session.
"""

import asyncio
import fcntl
import os
import select
import stat
import sys
import termios
from collections.abc import Sequence
from pathlib import Path

from dawam.client.client import Image, as_parts
from dawam.frontends.cli.text import note
from dawam.session.errors import UsageError
from dawam.session.inputs.content import Parts
from dawam.session.inputs.inbox import MAX_INPUT_BYTES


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


def with_images(text: str | None, paths: Sequence[Path] | None) -> str | Parts | None:
    if not paths:
        return text
    images = [_read_image(path) for path in paths]
    return asyncio.run(as_parts(images if text is None else [text, *images]))


def _read_image(path: Path) -> Image:
    """Up to just past the limit, for the check to refuse."""
    from dawam.activities.tools.images.scaling import MAX_FILE_BYTES

    try:
        with path.open("rb") as file:
            return Image(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}") from None
