"""`/attach` in `chat`: the files that go with the user's next message."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dawam.frontends.cli.text import Line
from dawam.local.uploads import check_files
from dawam.session.text import one_line


class Attachments:
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self._folder = folder
        self._files = list(files)

    def add(self, typed: str) -> None:
        """Take one path as it was typed, or else several as a shell quotes them, which a drop on a terminal gives."""
        paths = [self._path(typed)]
        if not os.path.lexists(paths[0]):
            with suppress(ValueError):
                paths = [self._path(word) for word in shlex.split(typed)]
        check_files([*self._files, *paths])
        self._files += paths

    def take(self) -> list[Path]:
        files, self._files = self._files, []
        return files

    def rows(self) -> list[Line]:
        return [Line(f"+ {one_line(path.name)} goes with your next message", "dim") for path in self._files]

    def _path(self, word: str) -> Path:
        """Tab completes a path after an @. `Path.expanduser` would raise for a name such as `~$draft.docx`."""
        return self._folder / os.path.expanduser(word.removeprefix("@"))  # noqa: PTH111
