"""What git needs from outside a workspace to commit there: the repository's own folder, and the user's name."""

import os
from functools import lru_cache
from pathlib import Path

from .git_config import Setting, as_file, is_harmless, read_settings
from .repositories import pointed_at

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
    home = Path.home()
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
    files = [Path(os.environ.get("GIT_CONFIG_GLOBAL") or home / ".gitconfig"), folder / "config"]
    stamps = tuple((path, path.stat().st_mtime_ns) for path in reversed(files) if path.is_file())
    settings = _passed_settings(git, workspace, stamps, (workspace / ".git").exists())
    usual = {"core.excludesfile": str(folder / "ignore"), "core.attributesfile": str(folder / "attributes")}
    named = {key: Path(os.path.expanduser(dict(settings).get(key, path))) for key, path in usual.items()}  # noqa: PTH111
    named = {key: path for key, path in named.items() if path.is_absolute() and path.is_file()}
    return as_file([*settings, *((key, str(path)) for key, path in named.items())]), list(named.values())


@lru_cache(maxsize=256)
def _passed_settings(git: str, workspace: Path, stamps: tuple[tuple[Path, int], ...], _: bool) -> list[Setting]:
    """Read in the workspace, since a person may have one name for work and another for the rest."""
    env, settings = {"HOME": str(Path.home())}, list[Setting]()
    for path, _stamp in stamps:
        settings += read_settings(git, "--file", str(path), "--includes", cwd=str(workspace), env=env) or []
    # Keys for signing are hidden, and an address may hold a password.
    withheld = ("commit.", "tag.", "user.signingkey", "remote.", "submodule.", "lfs.")
    return [
        one
        for one in settings
        if (is_harmless(one) and not one[0].startswith(withheld)) or one[0].startswith(_ALSO_PASSED)
    ]
