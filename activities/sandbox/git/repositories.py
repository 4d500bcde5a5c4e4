"""Finds git repositories: the one that holds a workspace, and all those inside a folder.

A working tree holds the project's files. Its git folder holds git's own, and is usually `.git`. A pointer is a file
that names another folder instead: a `.git` file names the git folder, and a `commondir` file names the git folder
that a worktree shares with the main tree.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from .config import read_settings

Listing = dict[str, tuple[int, list[str], list[str]]]
"""For each folder: its ctime, the paths of its subfolders, and which of `_GIT_NAMES` it holds."""

_GIT_NAMES = {".git", "head", "objects", "refs", "commondir"}
"""The names by which git recognizes a repository, in lower case."""
_CTIME_RESOLUTION_NANOSECONDS = 2 * 10**9


def repository_of(workspace: Path) -> Path | None:
    """The top of the working tree that holds the workspace."""
    return next((folder for folder in (workspace, *workspace.parents) if os.path.lexists(folder / ".git")), None)


def git_folders_of(tree: Path, git: str | None) -> tuple[Path, Path] | None:
    """A working tree's own git folder, and the common one that holds its objects. They differ only in a worktree.

    A command could write a `.git` file that names any repository, to have the sandbox show that repository. So a
    pointer is believed only if the repository points back at this tree.
    """
    dot_git = tree / ".git"
    if dot_git.is_dir() and not dot_git.is_symlink():
        return dot_git, dot_git
    if (target := read_pointer(dot_git)) is None:
        return None
    git_folder = Path(os.path.realpath(target))
    if git_folder.parent.name == "worktrees":
        back = read_pointer(git_folder / "gitdir")
        if back and Path(os.path.realpath(back)) == dot_git:
            return git_folder, git_folder.parent.parent
    elif git and (git_folder / "config").is_file():
        # A submodule points back by a setting.
        settings = dict(read_settings(git, "--file", str(git_folder / "config")) or ())
        named_tree = settings.get("core.worktree")
        if named_tree and Path(os.path.realpath(git_folder / named_tree)) == tree:
            return git_folder, git_folder
    return None


def read_pointer(pointer: Path) -> Path | None:
    """The path that is written in a `.git` file, a `commondir` or a worktree's `gitdir`."""
    prefix = "gitdir: " if pointer.name == ".git" else ""
    with suppress(OSError), os.fdopen(os.open(pointer, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and b"\0" not in (text := file.read(8192)):
            return pointer.parent / os.fsdecode(text).removeprefix(prefix).rstrip("\r\n")
    return None


def hook_folders(tree: Path, hooks_path: str) -> list[Path]:
    """The folders whose scripts run as hooks in this working tree, given a value of `core.hooksPath`."""
    hooks = Path(os.path.realpath(tree / os.path.expanduser(hooks_path)))  # noqa: PTH111
    # Husky's hooks are in a folder named `_`, and only call the scripts one folder up.
    return [hooks, hooks.parent] if hooks.name == "_" else [hooks]


def scan(tops: Iterable[str], skipped: Collection[str], earlier: Listing) -> Listing:
    """List every folder under `tops`, quickly enough to do so before and after each command.

    A folder's ctime changes whenever it gains or loses an entry, and no command can set it back. So only a folder whose
    ctime differs from that in `earlier` is listed again, and each of the others costs one `stat`. Paths are plain
    strings here, since `pathlib` would take most of the time.
    """
    listing: Listing = {}
    recently = time.time_ns() - _CTIME_RESOLUTION_NANOSECONDS
    waiting = list(tops)
    while waiting:
        folder = waiting.pop()
        if folder in skipped or folder.endswith("/.git/objects"):
            continue
        try:
            ctime = os.lstat(folder).st_ctime_ns
        except OSError:
            continue
        entry = earlier.get(folder)
        if entry is None or entry[0] != ctime:
            # A ctime is coarse, so a folder that has just changed may change again and keep it. Recording 0 makes the
            # next scan list the folder again.
            entry = (ctime if ctime < recently else 0, *list_folder(folder))
        listing[folder] = entry
        waiting += entry[1]
    return listing


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the folder's subfolders, and which of `_GIT_NAMES` it holds."""
    subfolders, names = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry.path)
                if (name := entry.name.lower()) in _GIT_NAMES:  # Some file systems ignore case.
                    names.append(name)
    except OSError:
        # Git can still enter a folder that cannot be listed.
        if os.path.lexists(f"{folder}/.git"):
            return [f"{folder}/.git"], [".git"]
    return subfolders, names


def is_git_folder(folder: str, names: Collection[str]) -> bool:
    """Whether git would take a folder that holds these names for a git folder. A bare repository may have any name."""
    has_data = "commondir" in names or ("objects" in names and "refs" in names)
    return folder.lower().endswith("/.git") or ("head" in names and has_data)
