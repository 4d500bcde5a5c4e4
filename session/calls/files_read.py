"""What the model knows of the files that it has read or written, so that it cannot overwrite unseen content.

1. After a `Read`, the model knows the lines that were shown, from the turn that carries the result. Several reads of
   the same content add up.
2. After a `Write`, the model knows the whole file at once.
3. An `Edit` keeps a file known only if the model knew all of it just before. Otherwise none of it counts as seen.
4. A change is judged by what the model knew in the turn in which it made the call, however late the call runs.

The host compares this with the file as it is. See activities/tools/files/write.py.
"""

import posixpath
from typing import Literal, Self

from dawam.session.record import Record
from dawam.session.text import digest as text_digest

from .instructions import InstructionFile

Lines = tuple[tuple[int, int], ...]
"""Ranges of line numbers, in order. Each has its first and its last line."""

ALL_LINES: Lines = ((1, 2**31),)
NO_FILE = "0" * 40
"""The digest of a file that does not exist, as in git."""
_MOST_FILES = 200
_MOST_RANGES = 8
_LATEST_FILES = 3


class FileUse(Record):
    """What one call of a file tool read from a file, or wrote to it."""

    path: str
    """The real path on the host."""
    digest: str
    """The git blob id of the content after the call."""
    changed: Literal[True] | None = None
    before: str | None = None
    """For a change: the digest that the file had, unless the file is new."""
    replaced: str | None = None
    """For a `Write` over a file: the text that the file had, unless that is long."""
    link: str | None = None
    """The file's name in the call, if that is not its real name."""
    unseen: Lines | None = None
    """The lines that the call did not show whole. For an `Edit`, that is all of them."""
    verbatim: Literal[True] | None = None
    """The content is exactly the text of a `Write`, so the model knows its line ends too."""
    instructions: tuple[InstructionFile, ...] | None = None
    """Those of the folders above the file that the model did not have: see `instructions.py`."""


class KnownFile(Record):
    """What the model knows of one file."""

    digest: str
    first_turn: int
    """The first turn in which the model knew anything of this file."""
    turn: int
    """The first turn in which it knew as much as it does now."""
    link: str | None = None
    unseen: Lines | None = None
    verbatim: Literal[True] | None = None


class FilesRead(Record):
    """The files that the model has most recently read or written."""

    since: float | None = None
    """When the session began."""
    files: dict[str, KnownFile] = {}
    """By path, the least recently used first."""
    lacks_read: Literal[True] | None = None
    """The model has no `Read` tool. This is set only in a request to the host."""
    instructions: dict[str, int] | None = None
    """The seq of the result that brought a subfolder's instructions, by a digest of the folder's path."""

    def has_instructions(self, workspace: str, path: str) -> bool:
        """Whether the model has this instruction file, or the other one of its folder."""
        return _folder_key(workspace, path) in (self.instructions or ())

    def without_known_instructions(self, use: FileUse, workspace: str) -> FileUse:
        new = tuple(one for one in use.instructions or () if not self.has_instructions(workspace, one.path))
        return use.model_copy(update={"instructions": new or None})

    def after_instructions(self, use: FileUse, workspace: str, seq: int) -> Self:
        new = {_folder_key(workspace, one.path): seq for one in use.instructions or ()}
        known = [*(self.instructions or {}).items(), *new.items()][-_MOST_FILES:]
        return self.model_copy(update={"instructions": dict(known) or None})

    def forgetting_instructions(self, before: int) -> Self:
        kept = {key: seq for key, seq in (self.instructions or {}).items() if seq >= before}
        return self.model_copy(update={"instructions": kept or None})

    def opened(self, at: float) -> Self:
        return self if self.since else self.model_copy(update={"since": at})

    def after(self, use: FileUse, *, made_in: int, shown_in: int, is_cut: bool) -> Self:
        """Add a call that was made in turn `made_in`.

        Its result is first shown in turn `shown_in`, in part if `is_cut`.
        """
        earlier = self.files.get(use.path)
        if use.digest == NO_FILE and not earlier:
            return self
        if use.changed:
            known = _after_change(earlier, use, made_in)
        else:
            known = _after_read(earlier, use.digest, ALL_LINES if is_cut else use.unseen, shown_in)
        if earlier:
            known = known.model_copy(update={"first_turn": min(earlier.first_turn, known.turn), "link": earlier.link})
        if use.link:
            known = known.model_copy(update={"link": use.link})
        others = [(path, one) for path, one in self.files.items() if path != use.path]
        return self.model_copy(update={"files": dict([*others, (use.path, known)][-_MOST_FILES:])})

    def for_change(self, name: str, turn: int) -> Self:
        """What the model knew in this turn, for the host to judge a change to a file of this name.

        Only the host can tell where a link leads, so the latest few files are included whatever their names are.
        """
        latest = list(self.files)[-_LATEST_FILES:]
        files = {
            path: one if one.turn <= turn else one.model_copy(update={"unseen": ALL_LINES})
            for path, one in self.files.items()
            if one.first_turn <= turn and (path in latest or name in (posixpath.basename(path), one.link))
        }
        return self.model_copy(update={"files": files, "instructions": None})


def _folder_key(workspace: str, path: str) -> str:
    return text_digest(posixpath.join(workspace, posixpath.dirname(path)))


def _after_change(earlier: KnownFile | None, use: FileUse, turn: int) -> KnownFile:
    is_edit = use.unseen is not None
    if is_edit and earlier and earlier.digest == use.before and not earlier.unseen:
        return earlier.model_copy(update={"digest": use.digest, "turn": max(earlier.turn, turn)})
    return KnownFile(digest=use.digest, first_turn=turn, turn=turn, unseen=use.unseen, verbatim=use.verbatim)


def _after_read(earlier: KnownFile | None, digest: str, unseen: Lines | None, turn: int) -> KnownFile:
    if earlier and earlier.digest == digest:
        if not earlier.unseen:
            return earlier
        unseen = _in_both(earlier.unseen, unseen or ())
    return KnownFile(digest=digest, first_turn=turn, turn=turn, unseen=few_ranges(unseen or ()))


def _in_both(these: Lines, those: Lines) -> Lines:
    overlaps = ((max(one[0], other[0]), min(one[1], other[1])) for one in these for other in those)
    return tuple((first, last) for first, last in overlaps if first <= last)


def few_ranges(unseen: Lines) -> Lines | None:
    """Join the last ranges if there are many, so that a record stays small."""
    if len(unseen) > _MOST_RANGES:
        return (*unseen[: _MOST_RANGES - 1], (unseen[_MOST_RANGES - 1][0], unseen[-1][1]))
    return unseen or None
