"""Which paths of a workspace its repositories ignore.

Git judges the patterns, but as Dawam's own repository: of the workspace's, only the lists of patterns and of tracked
files are read, as data. The patterns of an outer repository hold inside a nested one too.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .git import Git, SnapshotError, joined, split


class Ignoring:
    """It reads nothing until it is asked about a path, since after most inputs there is no new one."""

    def __init__(self, git: Git, workspace: Path) -> None:
        self._git = git
        self._workspace = workspace
        self._top: Path | None = None
        self._unread: list[Path] = []
        self._patterns: list[str] = []
        self._tracked: set[str] = set()
        """With their folders, and from the top. A file that a repository tracks is not ignored, whatever it matches."""

    def add_repository(self, root: Path) -> None:
        self._unread.append(root)

    def among(self, paths: Collection[str]) -> set[str]:
        """Those of these paths, which start from the workspace, that are ignored."""
        if not paths:
            return set()
        top = self._top = self._top or self._find_top()
        while self._unread:
            self._read(self._unread.pop(0), top)
        return self._ask(paths, top)

    def _find_top(self) -> Path:
        workspace, own = self._workspace, _lines(_users_patterns(self._git))
        outer = next((one for one in (workspace, *workspace.parents) if os.path.lexists(one / ".git")), workspace)
        if outer != workspace:
            self._patterns = list(own)
            self._read(outer, outer)
            # A home that is a repository may ignore all but a few files, which says nothing of a project inside it.
            if _prefix(workspace, outer)[:-1] in self._tracked or not self._ask(["."], outer):
                return outer
        self._patterns, self._tracked = own, set()
        return workspace

    def _read(self, root: Path, top: Path) -> None:
        (folder, shared), prefix = git_folders(root), _prefix(root, top)
        self._patterns += [_under(prefix, line) for line in _lines(shared / "info" / "exclude")]
        # An index that only its own repository can read, such as a split one, leaves the patterns to decide alone.
        with suppress(SnapshotError, OSError):
            if (folder / "index").is_file():
                listed = split(self._git.run("ls-files", "-z", GIT_INDEX_FILE=str(folder / "index")))
                paths = {prefix + path for path in listed}
                while paths:
                    self._tracked |= paths
                    paths = {path.rpartition("/")[0] for path in paths} - {""}

    def _ask(self, paths: Collection[str], top: Path) -> set[str]:
        prefix = _prefix(self._workspace, top)
        # The dot keeps git from reading a name that begins with a colon as an instruction.
        asked = [f"./{path}" for path in paths if prefix + path not in self._tracked]
        if not asked:
            return set()
        (self._git.folder / "info" / "exclude").write_bytes(os.fsencode("\n".join(self._patterns)))
        arguments = ("check-ignore", "--no-index", "--stdin", "-z")
        found = self._git.run(*arguments, feed=joined(asked), cwd=self._workspace, GIT_WORK_TREE=str(top))
        return {path.removeprefix("./") for path in split(found)}


def git_folders(root: Path) -> tuple[Path, Path]:
    """The folder of a working tree's own files, such as HEAD, and the one that it shares with other worktrees."""
    folder = _pointed_to(root / ".git")
    return folder, _pointed_to(folder / "commondir") if os.path.lexists(folder / "commondir") else folder


def _prefix(folder: Path, top: Path) -> str:
    return "".join(f"{part}/" for part in folder.relative_to(top).parts)


def _under(prefix: str, line: str) -> str:
    """A nested repository's pattern, as the top would write it."""
    if not prefix:
        return line
    sign, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
    between = "" if "/" in pattern.rstrip(" /") else "**/"
    folder = re.sub(r"[\\*?\[]", r"\\\g<0>", prefix).replace("\n", "?")
    return f"{sign}/{folder}{between}{pattern.removeprefix('/')}"


def _pointed_to(path: Path) -> Path:
    """In a submodule or a worktree, a file stands in the place of the repository's folder, and names it."""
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
