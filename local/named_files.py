"""The files that a person names in a message, in the form in which the model gets them.

It gets a text file as `Read` would show it, and a picture as an image. Any other file is uploaded. A copy in `uploads/`
would not do for a source file, since the model might edit the copy.
"""

import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.activities.tools.files import access, display
from dawam.client.client import Image
from dawam.session.errors import UsageError
from dawam.session.inputs.content import TextPart

from .uploads import check_files

Attachment = TextPart | Image | Path
"""A path is a file to upload."""

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class NamedFiles:
    def __init__(self, workspace: Path, credentials: Credentials) -> None:
        self._workspace = workspace.resolve()
        self._credentials = credentials

    def path(self, name: str) -> Path:
        # A paste can hold a NUL, at which the search for `~user` would raise.
        return access.named_path(name.replace("\0", "\ufffd"), self._workspace)

    def is_in_workspace(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._workspace)

    def check(self, paths: Sequence[Path]) -> None:
        """A repository, or a command of the model's, can make any name in the workspace a link to a secret."""
        check_files(paths)
        for path in paths:
            if Path(os.path.normpath(path)).is_relative_to(self._workspace) and not self.is_in_workspace(path):
                raise UsageError(f"{path} is a link out of the workspace. To send {path.resolve()}, name that")

    def attachment(self, name: str) -> Attachment:
        path = self.path(name)
        media_type, _ = mimetypes.guess_type(path.name)
        if media_type == "application/pdf" or path.stat().st_size > access.MAX_TEXT_FILE_BYTES:
            return path
        is_in_workspace = self.is_in_workspace(path)
        try:
            with access.open_file(path, self._workspace, access.FileScope(confined=is_in_workspace)) as file:
                data = access.whole_file(file)
        except access.UnusableFileError as error:
            raise UsageError(f"cannot use {path}: {error.cause}") from None
        if media_type in _PICTURES:
            return Image(data, name)
        if (text := access.as_text(data)) is None:
            return path
        shown, unseen = display.page(display.shown_lines(text.encode(), self._credentials))
        # The model can read the rest of a long file only if it is in the workspace.
        if unseen and not is_in_workspace:
            return path
        return attached_file(name, shown)


def attached_file(name: str, text: str) -> TextPart:
    return TextPart(text=f"[The content of {name}]\n{text}\n[End of {name}]", attached=True)
