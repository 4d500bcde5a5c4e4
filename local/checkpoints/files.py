"""What a snapshot holds, and reaching a workspace's files without following a link."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NewType, Self

Entry = NewType("Entry", str)
"""A file, a link or a folder, as `MODE BLOB STAMP`. Text loads several times faster than an object for each file.

The mode has its kind and permissions, as `stat` gives them. The blob is the id of its bytes, or of a link's target, and
a folder has none. The stamp is `UID:GID:INODE@VERSION`, where the version stands for its size and times, and tells that
it need not be read again. Releases through c5df38a stored only the version.
"""


def new_entry(mode: int, blob: str = "", stamp: str = "") -> Entry:
    return Entry(f"{mode:o} {blob} {stamp}")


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
    return one == other or (one and one.rpartition(" ")[0]) == (other and other.rpartition(" ")[0])


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(mode_of(entry))


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class Head(NamedTuple):
    """Where a git repository stands. What it lacks is empty text."""

    ref: str
    commit: str
    stash: str
    unfinished: str
    """A merge, rebase or the like that is under way."""


@dataclass
class Snapshot:
    """Paths start from the workspace."""

    entries: dict[str, Entry] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    """What was there but was left out, with all below it, and the mark of each. Such a path is never touched."""
    base: str | None = field(default=None, compare=False)
    """The blob of an earlier snapshot, if this one is stored as what differs from that."""
    only: frozenset[str] | None = None
    """The paths that were looked at, if that was not the whole workspace. They may be ignored ones."""
    heads: dict[str, Head] | None = None
    """By the folder of each repository. The one that holds the workspace has the empty path."""

    def leaves_out(self, path: str) -> bool:
        if self.only is not None:
            return path not in self.only
        while path and path not in self.left:
            path = path.rpartition("/")[0]
        return bool(path)

    def differing(self, other: "Snapshot") -> list[str]:
        paths = self.entries.keys() | other.entries.keys()
        return sorted(path for path in paths if not same(self.entries.get(path), other.entries.get(path)))

    def to_json(self, load: Callable[[str], "Snapshot"]) -> bytes:
        """This drops a base from which too much differs."""
        shared = load(self.base).entries if self.base else {}
        own = {path: entry for path, entry in self.entries.items() if shared.get(path) != entry}
        gone = list(shared.keys() - self.entries.keys())
        if len(own) + len(gone) > len(shared) // 4:
            self.base, own, gone = None, self.entries, []
        # Unlike pydantic, the standard library keeps the lone surrogates of a name that is not UTF-8.
        only = None if self.only is None else sorted(self.only)
        return json.dumps([self.base, own, gone, self.left, only, self.heads], separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: bytes, load: Callable[[str], "Snapshot"]) -> Self:
        base, own, gone, left, *more = json.loads(data)
        only, heads = more or (None, None)  # Releases through c5df38a stored neither.
        entries = (load(base).entries if base else {}) | own
        for path in gone:
            del entries[path]
        heads = heads and {path: Head(*head) for path, head in heads.items()}
        return cls(entries, left, base, None if only is None else frozenset(only), heads)


def named_in(data: bytes) -> tuple[str | None, set[str]]:
    """The base of a stored snapshot, and the content that it needs besides that of its base."""
    base, own, *_ = json.loads(data)
    return base, set(map(blob_of, own.values())) - {""}


@contextmanager
def folder_of(workspace: Path, path: str) -> Iterator[tuple[int, str]]:
    """The open folder that holds a path, and the path's last name.

    A command may still run, and swap a folder for a link that leads out of its sandbox. That raises OSError here.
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
