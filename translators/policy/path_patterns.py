"""Matches a rule's pattern against the path of a file.

For an `allow`, a pattern has one meaning: it starts at the workspace or the root, and only `*` is special. An `ask` or
`deny` may have been written for `.gitignore` or for Claude Code, which read patterns in other ways. It holds under any
of those readings, and ignores case.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from .common_commands import is_hidden
from .patterns import matches, stars_only

_MOST_ALTERNATIVES = 64
_VISIBLE = "/..."
"""After a folder, this stands for all the files under it that are not hidden."""


@dataclass(frozen=True)
class File:
    """The file of a call, as a `Subject`."""

    path: str
    """Absolute, with no `.` or `..`. The host checks that it has no link either: see `Judge.judged_path`."""
    workspace: str
    is_written_out = True

    def surely_matches(self, pattern: str) -> bool:
        # Replace the stars in real names, so that a star in the workspace's name does not act as a wildcard.
        path, workspace = self.path.replace("*", "\0"), self.workspace.replace("*", "\0")
        for form in pattern, pattern.replace("**/", ""):
            whole = absolute(form, workspace)
            if whole.endswith(_VISIBLE):
                folder = whole.removesuffix("...")
                return path.startswith(folder) and not is_hidden(path.removeprefix(folder))
            # Outside the workspace, a bare path covers only itself. Otherwise "always" on `Read /etc` would allow all
            # the files in /etc.
            may_be_a_folder = "*" in whole or form.endswith("/") or _inside(whole, workspace) is not None
            if matches(path, whole) or (may_be_a_folder and matches(path, posixpath.join(whole, "*"))):
                return True
        return False

    def may_match(self, pattern: str) -> bool:
        path, workspace = _folded(self.path), _folded(self.workspace)
        inside = _inside(path, workspace)
        from_root, from_workspace, at_any_depth = _readings(pattern.removesuffix(_VISIBLE) or "/", workspace)
        return (
            _is_under(path, from_root)
            or (inside is not None and _is_under(inside, from_workspace))
            # The folders above the workspace do not count, or `build` would match every file of /build/project.
            or _is_under(path if inside is None else inside, at_any_depth)
        )

    def is_within(self, allowed: str, asked: str) -> bool:
        return File(absolute(allowed, self.workspace), self.workspace).may_match(asked)

    @property
    def suggestion(self) -> str | None:
        """The file's folder. It is just the file if that is hidden, or lies outside the workspace or at its top."""
        inside = _inside(self.path, self.workspace)
        would_be_a_wildcard = "*" in self.path or self.path.endswith(_VISIBLE)
        is_workspace_or_root = inside == "/" or self.path == "/"
        if would_be_a_wildcard or is_workspace_or_root:
            return None
        if inside is None:
            return self.path
        relative = inside[1:]
        folder = posixpath.dirname(relative)
        if folder and not is_hidden(inside):
            return folder + _VISIBLE
        return relative


def absolute(path: str, workspace: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(workspace, path)).lstrip("/")


def _inside(path: str, workspace: str) -> str | None:
    """The path as if the workspace were the root. None if it lies outside."""
    top = workspace.rstrip("/")
    if not f"{path}/".startswith(f"{top}/"):
        return None
    return path.removeprefix(top) or "/"


def _folded(text: str) -> str:
    """Normalize case and the encoding of accents, since some file systems ignore both."""
    return unicodedata.normalize("NFC", text.casefold())


@lru_cache(maxsize=4096)
def _readings(pattern: str, workspace: str) -> tuple[list[str], list[str], list[str]]:
    """The globs that a pattern may mean: from the root, from the workspace, and at any depth."""
    from_root: list[str] = []
    from_workspace: list[str] = []
    at_any_depth: list[str] = []
    for glob in _globs(_folded(pattern)):
        if glob.startswith("~"):
            # Only the host knows where home is, so any folder may be home.
            from_root.append(absolute(glob.partition("/")[2], "/**"))
        elif glob.startswith("/"):
            from_root.append(absolute(glob, "/"))
            if not glob.startswith("//"):
                from_workspace.append(absolute(glob, "/"))
        elif posixpath.normpath(glob).partition("/")[0] in (".", ".."):
            from_root.append(absolute(glob, stars_only(workspace).replace("*", "[*]")))
        else:
            at_any_depth.append(absolute(glob, "/**"))
            if glob.startswith("*"):
                from_root.append(absolute(glob, "/"))
    return from_root, from_workspace, at_any_depth


def _globs(pattern: str) -> Iterator[str]:
    """The pattern as `fnmatch` globs. `?`, `[ab]`, `{a,b}` and escapes are read both literally and as in a shell."""
    yield stars_only(pattern)
    pending = [re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")).replace("[!]", "!")]
    for glob in pending:  # The loop appends to this list.
        choice = re.search(r"\{([^{}]*,[^{}]*)\}", glob)
        if choice is None:
            yield glob
        elif len(pending) > _MOST_ALTERNATIVES:
            yield re.sub(r"\{.*\}", "*", glob)
        else:
            pending += [glob[: choice.start()] + one + glob[choice.end() :] for one in choice[1].split(",")]


def _is_under(path: str, globs: list[str]) -> bool:
    """Whether a glob matches the path or a folder above it.

    `a/**/b` must match `a/b`, which has only one slash. So each slash is doubled on both sides, and `/**/` becomes a
    `/*/` whose two slashes can match one doubled slash.
    """
    doubled = f"{path}/".replace("/", "//")
    return any(fnmatchcase(doubled, _doubled(glob)) for glob in globs)


@lru_cache(maxsize=4096)
def _doubled(glob: str) -> str:
    names = re.sub(r"(/\*\*)+(?=/|$)", "/**", glob).rstrip("/")
    return f"{names}/".replace("/", "//").replace("//**//", "/*/") + "*"
