"""Finding and opening the files that a model or a workspace names, within what the session may reach.

The file tools run in the worker, and not in the sandbox. So `locate` applies the sandbox's view of the disk itself, and
a tool finds the same file under a name as a command would. Opening never blocks, even on a FIFO.
"""

import errno
import io
import json
import os
import stat
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dawam.activities.sandbox.contents import Sandbox
from dawam.session.errors import DawamError

MAX_TEXT_FILE_BYTES = 16 * 1024 * 1024


class UnusableFileError(DawamError):
    """The message says why the file cannot be used. The caller adds the file's name."""

    def __init__(self, cause: str | None, advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause = str(cause)


class MissingFileError(UnusableFileError):
    def __init__(self) -> None:
        super().__init__(os.strerror(errno.ENOENT))


class OutsideWorkspaceError(UnusableFileError):
    def __init__(self) -> None:
        super().__init__("it is outside the session's workspace", "Keep the file itself there")


@dataclass(frozen=True)
class FileScope:
    """Which files the built-in tools may reach for a session."""

    sandbox: Sandbox | None = None
    confined: bool = False
    """Only the workspace. This is for a session with no shell, since a command could read the rest anyway."""
    personal: bool = True
    """Whether to read the skills, agent files and rules in the user's home."""
    top: Path | None = None
    """If `confined`: a folder above the workspace that is the limit in its place."""


def named_path(name: str, workspace: Path) -> Path:
    """The absolute path for a name that a model gave."""
    # Path.expanduser would raise for a file such as `~draft.png`.
    return workspace / os.path.expanduser(name)  # noqa: PTH111


def locate(path: Path, workspace: Path, scope: FileScope, *, to_write: bool = False) -> Path:
    """The real path on the host of the file that a command would find at `path`. Raises UnusableFileError."""
    sandbox = scope.sandbox
    try:
        resolved = sandbox.view.resolve(path) if sandbox else Path(os.path.realpath(path))
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    if scope.confined and not resolved.is_relative_to((scope.top or workspace).resolve()):
        raise OutsideWorkspaceError
    if sandbox is None:
        return resolved
    access, source, is_own = sandbox.view.at(resolved)
    # The session's own home is mounted over the user's. A model that looks there for one of the user's files must be
    # told that it is hidden, and not that it is missing.
    if source is None or (is_own and not to_write and not source.exists() and resolved.is_relative_to(sandbox.home)):
        raise UnusableFileError("it is outside the sandbox, which hides the user's own files", sandbox.way_out)
    if to_write and access != "write":
        raise UnusableFileError("the sandbox makes it read-only", sandbox.way_out)
    if to_write and not is_own and sandbox.guards(source):
        raise UnusableFileError(
            "the sandbox makes hooks, git's own files, Claude Code's settings and personal instructions read-only",
            sandbox.way_out,
        )
    return source


def folders_down_to(workspace: Path, top: Path | None, scope: FileScope) -> list[tuple[Path, FileScope]]:
    """Each folder from `top` down to the workspace, with the scope in which to read it.

    A sandbox may hide the upper folders, so they are read without it, and confined to `top` instead.
    """
    upper = FileScope(confined=scope.confined or scope.sandbox is not None, top=top)
    above = [folder for folder in reversed(workspace.parents) if top and folder.is_relative_to(top)]
    return [*((folder, upper) for folder in above), (workspace, scope)]


def open_file(path: Path, workspace: Path, scope: FileScope) -> BinaryIO:
    real_path = locate(path, workspace, scope)
    try:
        if not stat.S_ISREG(real_path.stat().st_mode):
            raise UnusableFileError("it is not a regular file")
        # A running command may swap the path after those checks, for a FIFO or for a link that leads outside.
        descriptor = os.open(real_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except FileNotFoundError:
        raise MissingFileError from None
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    opened = os.readlink(f"/proc/self/fd/{descriptor}") if sys.platform == "linux" else os.path.realpath(real_path)  # noqa: PTH115
    # An editor may have replaced the file since it was opened.
    if (scope.sandbox or scope.confined) and opened not in (str(real_path), f"{real_path} (deleted)"):
        os.close(descriptor)
        raise UnusableFileError("it was moved while it was being opened", "Try again")
    return os.fdopen(descriptor, "rb")


def whole_file(file: BinaryIO) -> bytes:
    """Raises UnusableFileError if the file is too large."""
    data = file.read(MAX_TEXT_FILE_BYTES + 1) or b""
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise UnusableFileError(f"it is larger than {MAX_TEXT_FILE_BYTES} bytes", "Use Bash")
    return data


def whole_text(file: BinaryIO) -> bytes:
    """The bytes of a text file that can be edited. Raises UnusableFileError if it is binary or too large."""
    if b"\0" in (data := whole_file(file)):
        raise UnusableFileError("it has NUL bytes, so it is binary or UTF-16", "Use Bash")
    return data


def as_text(data: bytes) -> str | None:
    """Decode UTF-8, UTF-16 or UTF-32 for a model to read. Other bytes become U+FFFD, and binary data gives None."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return None if "\0" in text else text


def upload_marker(name: str) -> str:
    """The empty file beside an uploaded Markdown file. Another workspace or a link may lead to the folder."""
    return f".{name}.upload"


def read_text(path: Path, workspace: Path, scope: FileScope, characters: int) -> str:
    """The first `characters` of a file that configures a session, with every kind of line end turned into a newline."""
    real_path = locate(path, workspace, scope)
    if os.path.lexists(real_path.parent / upload_marker(real_path.name)):
        raise UnusableFileError("it was uploaded to a session", "Copy it elsewhere if you trust it")
    try:
        with io.TextIOWrapper(open_file(path, workspace, scope), encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError:
        raise UnusableFileError("it is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise UnusableFileError(error.strerror) from None
    if "\0" in text:
        raise UnusableFileError("it has NUL bytes, which text does not. Save it as UTF-8")
    return text
