"""`Snapshot`, its entries and its stored form, with the helpers for paths that scanning and restoring share."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NewType, Self

Entry = NewType("Entry", str)
"""A file, link or folder, as `MODE BLOB METADATA`. Text loads several times faster than an object for each file.

MODE is the kind and permissions, as `stat` gives them. BLOB is the id of the file's bytes or of the link's target, and
is empty for a folder. METADATA is `UID:GID:INODE@VERSION`. VERSION is made from the size and times, so a file with an
unchanged version need not be read again. Releases through c5df38a stored only the version.
"""


def new_entry(mode: int, blob: str = "", metadata: str = "") -> Entry:
    return Entry(f"{mode:o} {blob} {metadata}")


def mode_of(entry: Entry) -> int:
    return int(entry.partition(" ")[0], 8)


def blob_of(entry: Entry) -> str:
    return entry.split(" ")[1]


class Identity(NamedTuple):
    uid: int
    gid: int
    inode: int


def identity_of(entry: Entry | None) -> Identity | None:
    numbers, is_known, _ = (entry or "").rpartition(" ")[2].partition("@")
    return Identity(*map(int, numbers.split(":"))) if is_known else None


def same(one: Entry | None, other: Entry | None) -> bool:
    """Whether two entries have the same mode and content. None stands for no file."""
    if one == other:
        return True
    if one is None or other is None:
        return False
    return one.rpartition(" ")[0] == other.rpartition(" ")[0]


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(mode_of(entry))


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class GitState(NamedTuple):
    """The state of one of the user's git repositories. A field that does not apply is empty."""

    ref: str
    commit: str
    stash: str
    unfinished: str
    """The name of any merge, rebase, cherry-pick or revert that is in progress."""


@dataclass
class Snapshot:
    """A workspace's files at one moment. Paths are relative to the workspace."""

    entries: dict[str, Entry] = field(default_factory=dict)
    excluded: dict[str, int] = field(default_factory=dict)
    """The paths that existed but were not saved, each with its fingerprint (see `scan.py`).

    Everything below such a path is excluded too. An undo leaves these alone, unless a partial snapshot covers them.
    """
    base: str | None = field(default=None, compare=False)
    """The id of an earlier snapshot, if this one is stored as its differences from that one."""
    only: frozenset[str] | None = None
    """For a partial snapshot, the paths that it covers, which may be ignored files. None for a whole snapshot."""
    git_states: dict[str, GitState] | None = None
    """The state of each repository, by its folder. The repository that holds the workspace has the empty path."""

    def excludes(self, path: str) -> bool:
        if self.only is not None:
            return path not in self.only
        while path and path not in self.excluded:
            path = path.rpartition("/")[0]
        return bool(path)

    def differing(self, other: "Snapshot") -> list[str]:
        paths = self.entries.keys() | other.entries.keys()
        return sorted(path for path in paths if not same(self.entries.get(path), other.entries.get(path)))

    def to_json(self, load: Callable[[str], "Snapshot"]) -> bytes:
        """The stored form. If too much differs from the base, this clears `base` and stores every entry."""
        shared = load(self.base).entries if self.base else {}
        own = {path: entry for path, entry in self.entries.items() if shared.get(path) != entry}
        gone = list(shared.keys() - self.entries.keys())
        if len(own) + len(gone) > len(shared) // 4:
            self.base, own, gone = None, self.entries, []
        only = None if self.only is None else sorted(self.only)
        # Unlike pydantic, the standard library keeps the lone surrogates of a name that is not UTF-8.
        return json.dumps([self.base, own, gone, self.excluded, only, self.git_states], separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: bytes, load: Callable[[str], "Snapshot"]) -> Self:
        base, own, gone, excluded, *more = json.loads(data)
        only, git_states = more or (None, None)  # Releases through c5df38a stored neither.
        entries = (load(base).entries if base else {}) | own
        for path in gone:
            del entries[path]
        if git_states:
            git_states = {path: GitState(*state) for path, state in git_states.items()}
        return cls(entries, excluded, base, None if only is None else frozenset(only), git_states)


def references_in(data: bytes) -> tuple[str | None, set[str]]:
    """The ids that a stored snapshot refers to: its base, and the content of its own entries."""
    base, own, *_ = json.loads(data)
    return base, set(map(blob_of, own.values())) - {""}


@contextmanager
def folder_of(workspace: Path, path: str) -> Iterator[tuple[int, str]]:
    """Open the folder that holds a path, without following links. Yields its descriptor and the path's base name.

    A command that is still running may replace a folder with a link that leads out of its sandbox. This then raises
    OSError.
    """
    *folders, name = path.split("/")
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(workspace, flags)
    try:
        for folder in folders:
            outer, descriptor = descriptor, os.open(folder, flags, dir_fd=descriptor)
            os.close(outer)
        yield descriptor, name
    finally:
        os.close(descriptor)
