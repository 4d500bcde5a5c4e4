"""When the pattern of a rule matches a file."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from .common_commands import is_hidden
from .globs import matches, stars_only

_MOST_ALTERNATIVES = 64
_VISIBLE = "/..."
"""After a folder, this stands for all that is in it and is not hidden."""


@dataclass(frozen=True)
class File:
    path: str
    """Absolute, with no `.` or `..`. The host sees to it that it has no link either."""
    workspace: str
    is_written_out = True

    def is_surely(self, pattern: str) -> bool:
        # A star in the workspace's own name is no pattern.
        path, workspace = self.path.replace("*", "\0"), self.workspace.replace("*", "\0")
        for form in pattern, pattern.replace("**/", ""):
            whole = absolute(form, workspace)
            if whole.endswith(_VISIBLE):
                folder = whole.removesuffix("...")
                return path.startswith(folder) and not is_hidden(path.removeprefix(folder))
            # "Always" on a folder that the model gave as a file must not open all that is in it.
            may_be_a_folder = "*" in whole or form.endswith("/") or _inside(whole, workspace) is not None
            if matches(path, whole) or (may_be_a_folder and matches(path, posixpath.join(whole, "*"))):
                return True
        return False

    def may_be(self, pattern: str) -> bool:
        path, workspace = _folded(self.path), _folded(self.workspace)
        inside = _inside(path, workspace)
        from_root, from_workspace, at_any_depth = _readings(pattern.removesuffix(_VISIBLE) or "/", workspace)
        return (
            _is_under(path, from_root)
            or (inside is not None and _is_under(inside, from_workspace))
            # The folders above the workspace do not count, or `build` could stand for all of it.
            or _is_under(path if inside is None else inside, at_any_depth)
        )

    def is_narrower(self, pattern: str, other: str) -> bool:
        return File(absolute(pattern, self.workspace), self.workspace).may_be(other)

    @property
    def suggestion(self) -> str | None:
        """The file's folder, unless that is the whole workspace, is hidden or lies outside it."""
        inside = _inside(self.path, self.workspace)
        if "*" in self.path or self.path.endswith(_VISIBLE) or "/" in (inside, self.path):
            return None
        if inside is None:
            return self.path
        folder = posixpath.dirname(inside[1:])
        return folder + _VISIBLE if folder and not is_hidden(inside) else inside[1:]


def absolute(path: str, workspace: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(workspace, path)).lstrip("/")


def _inside(path: str, workspace: str) -> str | None:
    """The path as if the workspace were the root. None if it lies outside."""
    top = workspace.rstrip("/")
    return path.removeprefix(top) or "/" if f"{path}/".startswith(f"{top}/") else None


def _folded(text: str) -> str:
    """Some file systems ignore case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", text.casefold())


@lru_cache(maxsize=4096)
def _readings(pattern: str, workspace: str) -> tuple[list[str], list[str], list[str]]:
    """The globs that a pattern may mean: from the root, from the workspace, and at any depth."""
    from_root: list[str] = []
    from_workspace: list[str] = []
    at_any_depth: list[str] = []
    for glob in _globs(_folded(pattern)):
        if glob.startswith("~"):
            # Only the host knows where home is, so any folder may be.
            from_root.append(absolute(glob.partition("/")[2], "/**"))
        elif glob.startswith("/"):
            from_root.append(absolute(glob, "/"))
            from_workspace += [] if glob.startswith("//") else [absolute(glob, "/")]
        elif posixpath.normpath(glob).partition("/")[0] in (".", ".."):
            from_root.append(absolute(glob, stars_only(workspace).replace("*", "[*]")))
        else:
            at_any_depth.append(absolute(glob, "/**"))
            from_root += [absolute(glob, "/")] if glob.startswith("*") else []
    return from_root, from_workspace, at_any_depth


def _globs(pattern: str) -> Iterator[str]:
    """`?`, `[ab]`, `{a,b}` and a backslash are read both as themselves and as a shell would."""
    yield stars_only(pattern)
    pending = [re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")).replace("[!]", "!")]
    for glob in pending:  # It grows on the way.
        choice = re.search(r"\{([^{}]*,[^{}]*)\}", glob)
        if choice is None:
            yield glob
        elif len(pending) > _MOST_ALTERNATIVES:
            yield re.sub(r"\{.*\}", "*", glob)
        else:
            pending += [glob[: choice.start()] + one + glob[choice.end() :] for one in choice[1].split(",")]


def _is_under(path: str, globs: list[str]) -> bool:
    """Whether a glob matches the path or a folder above it. With the slashes doubled, `/**/` can match a single one."""
    doubled = f"{path}/".replace("/", "//")
    return any(fnmatchcase(doubled, _doubled(glob)) for glob in globs)


@lru_cache(maxsize=4096)
def _doubled(glob: str) -> str:
    names = re.sub(r"(/\*\*)+(?=/|$)", "/**", glob).rstrip("/")
    return f"{names}/".replace("/", "//").replace("//**//", "/*/") + "*"
