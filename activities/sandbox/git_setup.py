"""What git needs from outside a workspace to commit there: the repository's own folder, and the user's name."""

import os
from functools import lru_cache
from pathlib import Path

from .git_config import Setting, as_file, is_harmless, read_settings
from .repositories import pointed_at

_WITHHELD = ("commit.", "tag.", "user.signingkey", "remote.", "submodule.", "lfs.")
"""Keys for signing are hidden, and an address may hold a password."""
_ALSO_PASSED = ("safe.directory", "filter.lfs.", "core.excludesfile", "core.attributesfile")


def repository_of(workspace: Path) -> Path | None:
    """The top of the working tree that holds the workspace."""
    return next((folder for folder in (workspace, *workspace.parents) if os.path.lexists(folder / ".git")), None)


def git_folder_of(top: Path, git: str | None) -> tuple[Path, Path] | None:
    """The folder that holds a working tree's own state, and the one that holds its objects. They differ in a worktree.

    A command could write a `.git` file that names any repository. So the repository must name this tree in turn.
    """
    pointer = top / ".git"
    if pointer.is_dir() and not pointer.is_symlink():
        return pointer, pointer
    if (named := pointed_at(pointer)) is None:
        return None
    own = Path(os.path.realpath(named))
    if own.parent.name == "worktrees":
        back = pointed_at(own / "gitdir")
        return (own, own.parent.parent) if back and Path(os.path.realpath(back)) == pointer else None
    settings = read_settings(git, "--file", str(own / "config")) if git and (own / "config").is_file() else None
    tree = dict(settings or ()).get("core.worktree")
    return (own, own) if tree and Path(os.path.realpath(own / tree)) == top else None


def personal_config(git: str, workspace: Path) -> tuple[bytes, list[Path]]:
    """The part of the user's configuration that holds no secret, and the files of patterns that go with it."""
    settings = [
        one
        for one in _users_settings(git, workspace)
        if (is_harmless(one) and not one[0].startswith(_WITHHELD)) or one[0].startswith(_ALSO_PASSED)
    ]
    usual = {"core.excludesfile": _config_folder() / "ignore", "core.attributesfile": _config_folder() / "attributes"}
    named = {key: Path(os.path.expanduser(dict(settings).get(key, path))) for key, path in usual.items()}  # noqa: PTH111
    named = {key: path for key, path in named.items() if path.is_absolute() and path.is_file()}
    return as_file([*settings, *((key, str(path)) for key, path in named.items())]), list(named.values())


def users_hooks_path(git: str, workspace: Path) -> str | None:
    return dict(_users_settings(git, workspace)).get("core.hookspath")


def _config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")


def _users_settings(git: str, workspace: Path) -> list[Setting]:
    own = Path(os.environ.get("GIT_CONFIG_GLOBAL") or Path.home() / ".gitconfig")
    files = (Path("/etc/gitconfig"), _config_folder() / "config", own)
    stamps = tuple((path, path.stat().st_mtime_ns) for path in files if path.is_file())
    return _read_files(git, workspace, stamps, (workspace / ".git").exists())


@lru_cache(maxsize=256)
def _read_files(git: str, workspace: Path, stamps: tuple[tuple[Path, int], ...], _: bool) -> list[Setting]:
    """Read in the workspace, since a person may have one name for work and another for the rest."""
    env, settings = {"HOME": str(Path.home())}, list[Setting]()
    for path, _stamp in stamps:
        settings += read_settings(git, "--file", str(path), "--includes", cwd=str(workspace), env=env) or []
    return settings
