"""The message to send, made of an argument, stdin and the images and files that flags name.

Stdin is read only on request, since reading it would break a shell's `while read` loop. Images and files are
checked before anything is sent, so a bad one creates no session.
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
from dawam.local.uploads import check_files, with_file_names
from dawam.session.errors import UsageError
from dawam.session.inputs.content import Parts
from dawam.session.inputs.inbox import MAX_INPUT_BYTES


def message_text(argument: str | None, *, stdin: bool) -> str | None:
    """The argument, followed by stdin if `--stdin` was given. The argument `-` means stdin alone."""
    if argument == "-" or (stdin and argument is None):
        return _read_stdin()
    if argument is not None and not argument.strip():
        raise UsageError("the text to send is empty")
    if stdin:
        return f"{argument}\n\n{_read_stdin()}"
    if _is_piped_in():
        note("What is piped in is not sent. Add --stdin to send it, or </dev/null to silence this message.")
    return argument


def _read_stdin() -> str:
    """Read at most one byte past the limit, which is enough for the input to be refused as too large."""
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
    """Whether stdin has unread bytes, or is a pipe whose writer may still write some. Nothing is read from it."""
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        # A pipe is readable once it has bytes or its writer has closed it.
        is_open_pipe = stat.S_ISFIFO(status.st_mode) and not select.select([descriptor], [], [], 0)[0]
        if is_open_pipe:
            return True
        if sys.stdin.isatty():
            return False
        unread_count = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
        return any(unread_count)
    except (AttributeError, OSError, ValueError):  # Stdin is closed, or is a device such as /dev/null.
        return False


def with_attachments(text: str | None, image_paths: Sequence[Path], files: Sequence[Path]) -> str | Parts | None:
    """The files are only named so far. `local/uploads.py` says why."""
    if not (image_paths or files):
        return text
    check_files(files)
    images = [_read_image(path) for path in image_paths]
    return with_file_names(asyncio.run(as_parts(images if text is None else [text, *images])), files)


def _read_image(path: Path) -> Image:
    """Read at most one byte past the limit, which is enough for the image to be refused as too large."""
    from dawam.activities.tools.images.scaling import MAX_FILE_BYTES

    try:
        with path.open("rb") as file:
            return Image(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}") from None
