"""What the model knows of the files that it has read or written, so that it replaces none that it has not seen."""

import posixpath
from typing import Literal, Self

from .record import Record

_MOST_FILES = 200


class FileUse(Record):
    """What one call of a file tool saw of a file, or made of it."""

    path: str
    """The real path on the host."""
    digest: str
    """Of the content after the call."""
    changed: Literal[True] | None = None
    before: str | None = None
    """For a change: the digest that it had, unless it is new."""
    replaced: str | None = None
    """For a `Write` over a file: the text that it had, unless that is long."""


class KnownFile(Record):
    digest: str
    turn: int
    """The first turn in which the model knew this content."""


class FilesRead(Record):
    since: float | None = None
    """When the session began."""
    files: dict[str, KnownFile] = {}
    """By path, the least recently used first."""

    def opened(self, at: float) -> Self:
        return self if self.since else self.model_copy(update={"since": at})

    def after(self, use: FileUse, *, made_in: int, shown_in: int, is_cut: bool) -> Self:
        """The call was made in one turn, and its result is first shown in another, in part if `is_cut`."""
        known = KnownFile(digest=use.digest, turn=made_in if use.changed else shown_in)
        others = [(path, one) for path, one in self.files.items() if path != use.path]
        return self.model_copy(update={"files": dict([*others, (use.path, known)][-_MOST_FILES:])})

    def for_change(self, name: str, turn: int) -> Self:
        """What the host needs for a change that was asked for in this turn, to a file of this name."""
        files = {path: one for path, one in self.files.items() if posixpath.basename(path) == name}
        return self.model_copy(update={"files": files})
