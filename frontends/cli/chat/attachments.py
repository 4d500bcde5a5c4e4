"""The files that go with a message in `chat`: those that it names as `@PATH`, and those that `/attach` has added.

The model gets a named text file as `Read` would show it, and a named picture as an image. Any other file is uploaded. A
copy in `uploads/` would not do for a source file, since the model might edit the copy.
"""

import mimetypes
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.activities.tools.files import display
from dawam.activities.tools.files.access import (
    MAX_TEXT_FILE_BYTES,
    FileScope,
    UnusableFileError,
    as_text,
    named_path,
    open_file,
    whole_file,
)
from dawam.client.client import Image
from dawam.frontends.cli.text import Line
from dawam.local.uploads import check_files
from dawam.session.errors import UsageError
from dawam.session.text import one_line

Attachment = str | Image | Path
"""A path is a file to upload."""

_MENTION = re.compile(r'(?<![^\s(])@(?:"(?P<quoted>[^"\n]+)"|(?P<bare>\S+))')
_PUNCTUATION = ".,;:!?)'\"`"
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def mention_of(path: str) -> str:
    """How to write a path in a message. A folder's quote stays open, so that the rest of a path can follow."""
    if " " not in path:
        return f"@{path}"
    return f'@"{path}' if path.endswith("/") else f'@"{path}"'


class Attachments:
    def __init__(self, folder: Path, files: Sequence[Path], credentials: Credentials) -> None:
        self._folder = folder.resolve()
        self._added = list(files)
        self._credentials = credentials

    def add(self, typed: str) -> None:
        """Take one path as it was typed, or else several as a shell quotes them, which a drop on a terminal gives."""
        paths = [self._path(typed)]
        if not os.path.lexists(paths[0]):
            with suppress(ValueError):
                paths = [self._path(word) for word in shlex.split(typed)]
        self._check([*self._added, *paths])
        self._added += paths

    def drop(self) -> None:
        self._added = []

    def take(self, message: str, *, outside: bool = True) -> list[Attachment]:
        """What goes with this message. Without `outside`, a name of a file outside the workspace is only text.

        If a file cannot be sent, this raises UsageError and keeps the added ones.
        """
        named = {name: path for name, path in self._named_in(message).items() if outside or self._is_inside(path)}
        self._check([*named.values(), *self._added])
        attachments = [*(self._read(name, path) for name, path in named.items()), *self._added]
        self.drop()
        return attachments

    def rows(self, message: str) -> list[Line]:
        """What would go with the message that is being typed."""
        names = [*self._named_in(message), *(path.name for path in self._added)]
        return [Line(f"+ {one_line(name)} goes with your next message", "dim") for name in names]

    def _named_in(self, message: str) -> dict[str, Path]:
        """A word such as `@ann` or `@dataclass` names no file, and is only text. So is a folder."""
        named = {}
        for mention in _MENTION.finditer(message):
            written = mention["quoted"] or mention["bare"]
            for name in (written, written.rstrip(_PUNCTUATION)):
                if os.path.isfile(path := named_path(name, self._folder)):  # noqa: PTH113
                    named[name] = path
                    break
        return named

    def _check(self, paths: Sequence[Path]) -> None:
        """A repository, or a command of the model's, can make any name in the workspace a link to a secret."""
        check_files(paths)
        for path in paths:
            if Path(os.path.normpath(path)).is_relative_to(self._folder) and not self._is_inside(path):
                raise UsageError(f"{path} is a link out of the workspace. To send {path.resolve()}, name that")

    def _is_inside(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._folder)

    def _read(self, name: str, path: Path) -> Attachment:
        media_type, _ = mimetypes.guess_type(path.name)
        if media_type == "application/pdf" or path.stat().st_size > MAX_TEXT_FILE_BYTES:
            return path
        is_in_workspace = self._is_inside(path)
        try:
            with open_file(path, self._folder, FileScope(confined=is_in_workspace)) as file:
                data = whole_file(file)
        except UnusableFileError as error:
            raise UsageError(f"cannot use {path}: {error.cause}") from None
        if media_type in _PICTURES:
            return Image(data, name)
        if (text := as_text(data)) is None:
            return path
        shown, unseen = display.page(display.shown_lines(text.encode(), self._credentials))
        # The model can read the rest of a long file only if it is in the workspace.
        if unseen and not is_in_workspace:
            return path
        return f"[The content of {name}]\n{shown}\n[End of {name}]"

    def _path(self, word: str) -> Path:
        """Tab completes a path after an @, and may quote it."""
        return named_path(word.removeprefix("@"), self._folder)
