"""Reading the files that a model or a workspace names, within the sandbox's bounds and without ever blocking."""

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

from ...session.errors import DawamError
from .sandbox import Sandbox


class UnusableFileError(DawamError):
    """Says why, and leaves it to the caller to name the file."""


def check_visible(path: Path, workspace: Path, sandbox: Sandbox | None) -> None:
    if sandbox and not sandbox.shows(Path(os.path.realpath(path)), workspace):
        raise UnusableFileError("it is outside the sandbox. Keep the file itself in the workspace")


def open_file(path: Path, workspace: Path, sandbox: Sandbox | None) -> BinaryIO:
    try:
        check_visible(path, workspace, sandbox)
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnusableFileError("it is not a regular file")
        # A running command may swap the path after those checks, for a FIFO or for a link that leads outside.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    try:
        check_visible(Path(f"/proc/self/fd/{descriptor}"), workspace, sandbox)
        return os.fdopen(descriptor, "rb")
    except BaseException:
        os.close(descriptor)
        raise


def read_text(path: Path, workspace: Path, sandbox: Sandbox | None, characters: int) -> str:
    """The start of a UTF-8 file, with any kind of line end as a newline."""
    try:
        with io.TextIOWrapper(open_file(path, workspace, sandbox), encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError:
        raise UnusableFileError("it is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    if "\0" in text:
        raise UnusableFileError("it has NUL bytes, which text does not. Save it as UTF-8")
    return text
