"""Finds the paths of a workspace that its git repositories ignore.

Git matches the patterns, but it runs in Dawam's own repository. From the workspace's repositories, only the patterns
and the lists of tracked files are read, as data. An outer repository's patterns apply inside a nested one too.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .git import Git, SnapshotError, joined, split


class IgnoreMatcher:
    """Reads nothing until it is asked about a path, since most snapshots have no new path."""

    def __init__(self, git: Git, workspace: Path) -> None:
        self._git = git
        self._workspace = workspace
        self._top: Path | None = None
        self._unread: list[Path] = []
        self._patterns: list[str] = []
        self._tracked: set[str] = set()
        """The tracked files and their folders, relative to `_top`. A tracked file is never ignored."""

    def add_repository(self, root: Path) -> None:
        self._unread.append(root)

    def among(self, paths: Collection[str]) -> set[str]:
        """The ignored ones among these paths, which are relative to the workspace."""
        if not paths:
            return set()
        if self._top is None:
            self._top = self._find_top()
        top = self._top
        while self._unread:
            self._read(self._unread.pop(0), top)
        return self._ask(paths, top)

    def _find_top(self) -> Path:
        """The root of the repository that the workspace belongs to, or else the workspace. Loads the first patterns."""
        workspace, own = self._workspace, _lines(_users_patterns(self._git))
        outer = next((one for one in (workspace, *workspace.parents) if os.path.lexists(one / ".git")), workspace)
        if outer != workspace:
            self._patterns = list(own)
            self._read(outer, outer)
            # A home folder that is a repository may ignore nearly everything. If the outer repository ignores the
            # workspace itself, its patterns do not apply.
            if _prefix(workspace, outer)[:-1] in self._tracked or not self._ask(["."], outer):
                return outer
        self._patterns, self._tracked = own, set()
        return workspace

    def _read(self, root: Path, top: Path) -> None:
        (folder, shared), prefix = git_folders(root), _prefix(root, top)
        self._patterns += [_under(prefix, line) for line in _lines(shared / "info" / "exclude")]
        # If the index cannot be read from outside its repository, as with a split index, only the patterns decide.
        with suppress(SnapshotError, OSError):
            if (folder / "index").is_file():
                listed = split(self._git.run("ls-files", "-z", GIT_INDEX_FILE=str(folder / "index")))
                paths = {prefix + path for path in listed}
                while paths:
                    self._tracked |= paths
                    paths = {path.rpartition("/")[0] for path in paths} - {""}

    def _ask(self, paths: Collection[str], top: Path) -> set[str]:
        prefix = _prefix(self._workspace, top)
        # The leading dot keeps git from reading a name that begins with a colon as pathspec magic.
        asked = [f"./{path}" for path in paths if prefix + path not in self._tracked]
        if not asked:
            return set()
        (self._git.folder / "info" / "exclude").write_bytes(os.fsencode("\n".join(self._patterns)))
        arguments = ("check-ignore", "--no-index", "--stdin", "-z")
        found = self._git.run(*arguments, feed=joined(asked), cwd=self._workspace, GIT_WORK_TREE=str(top))
        return {path.removeprefix("./") for path in split(found)}


def git_folders(root: Path) -> tuple[Path, Path]:
    """A working tree's own git folder, which holds HEAD, and the one that it shares with other worktrees."""
    folder = _pointed_to(root / ".git")
    if os.path.lexists(folder / "commondir"):
        return folder, _pointed_to(folder / "commondir")
    return folder, folder


def _prefix(folder: Path, top: Path) -> str:
    return "".join(f"{part}/" for part in folder.relative_to(top).parts)


def _under(prefix: str, line: str) -> str:
    """Rewrite a nested repository's pattern so that it is relative to the top."""
    if not prefix:
        return line
    sign, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
    between = "" if "/" in pattern.rstrip(" /") else "**/"
    folder = re.sub(r"[\\*?\[]", r"\\\g<0>", prefix).replace("\n", "?")
    return f"{sign}/{folder}{between}{pattern.removeprefix('/')}"


def _pointed_to(path: Path) -> Path:
    """The folder that a pointer file names, such as a worktree's `.git`. Otherwise the path itself."""
    return next((path.parent / line.removeprefix("gitdir: ") for line in _lines(path)), path)


def _users_patterns(git: Git) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git"
    for settings in (Path.home() / ".gitconfig", folder / "config"):
        with suppress(SnapshotError):
            if settings.is_file() and (named := git.run("config", "-z", "--file", str(settings), "core.excludesFile")):
                return Path(split(named)[0]).expanduser()
    return folder / "ignore"


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                lines = file.read(2**20).removeprefix(b"\xef\xbb\xbf").splitlines()
            return [os.fsdecode(line) for line in lines if line.strip() and not line.startswith(b"#")]
    return []
