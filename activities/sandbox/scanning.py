"""Finding the git repositories under a folder, quickly enough to do so before and after each command.

A folder's ctime changes whenever it gains or loses an entry, and no command can set it back. So a scan lists only the
folders whose ctime has changed since the last one, and needs one `stat` for each of the rest. Paths are plain strings
here, since `pathlib` would take most of the time.
"""

import os
import time
from collections.abc import Collection, Iterable

Listing = dict[str, tuple[int, list[str], list[str]]]
"""For each folder: its ctime, its subfolders, and those of its entries that git gives a meaning to."""

_MEANINGFUL = {".git", "head", "objects", "refs", "commondir"}
_SETTLED_NANOSECONDS = 2 * 10**9
"""A ctime is coarse, so a folder that has only just changed may change again without getting a new one."""


def scan(tops: Iterable[str], skipped: Collection[str], earlier: Listing) -> Listing:
    listing: Listing = {}
    settled, waiting = time.time_ns() - _SETTLED_NANOSECONDS, list(tops)
    while waiting:
        if (folder := waiting.pop()) in skipped or folder.endswith("/.git/objects"):
            continue
        try:
            changed = os.lstat(folder).st_ctime_ns
        except OSError:
            continue
        entry = earlier.get(folder)
        if entry is None or entry[0] != changed:
            entry = (changed if changed < settled else 0, *list_folder(folder))
        listing[folder] = entry
        waiting += entry[1]
    return listing


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    subfolders, names = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry.path)
                if (name := entry.name.lower()) in _MEANINGFUL:  # Some file systems ignore case.
                    names.append(name)
    except OSError:
        # Git can enter a folder that cannot be listed.
        if os.path.lexists(f"{folder}/.git"):
            return [f"{folder}/.git"], [".git"]
    return subfolders, names


def is_git_folder(folder: str, names: Collection[str]) -> bool:
    """Whether git would take it for a repository's own folder, which a bare repository may call anything."""
    has_data = "commondir" in names or ("objects" in names and "refs" in names)
    return folder.lower().endswith("/.git") or ("head" in names and has_data)
