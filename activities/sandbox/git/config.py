"""Reads and writes git's configuration, and picks the part of the user's configuration that a sandbox may see."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

Setting = tuple[str, str]
"""A key and its value."""

_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|sparsecheckout(cone)?|quotepath)"
    r"|(user|author|committer)\.(name|email)|init\.defaultbranch|extensions\.(objectformat|refstorage|worktreeconfig)"
    r"|(commit|tag)\.gpgsign|pull\.(rebase|ff)|push\.(default|autosetupremote)|gc\.auto|merge\.conflictstyle"
    r"|(color|advice|index|pack|feature|rerere|status)\..*|user\.signingkey"
    r"|diff\.(algorithm|renames|colormoved|context|noprefix)|rebase\.(autostash|autosquash|updaterefs)|fetch\.prune"
    r"|lfs\.(repositoryformatversion|.*\.(access|locksverify))|remote\..*\.gh-resolved|core\.(untrackedcache|safecrlf)"
    r"|branch\..*\.(remote|pushremote|merge|rebase|description|vscode-merge-base)"
    r"|remote\..*\.(url|pushurl|fetch|push|tagopt|mirror|promisor|partialclonefilter)|submodule\.(active|.*\.(url|active))"
)
_WITHHELD_FROM_SANDBOX = ("commit.", "tag.", "user.signingkey", "remote.", "submodule.", "lfs.")
"""These run no program. But signing would fail, since the keys are hidden, and a URL may hold a password."""
_ALWAYS_PASSED_TO_SANDBOX = ("safe.directory", "filter.lfs.", "core.excludesfile", "core.attributesfile")


def is_harmless(setting: Setting) -> bool:
    """Whether the setting is known not to run a program. Those that do are too many to list, and git gains more."""
    key, _ = setting
    return bool(_HARMLESS.fullmatch(key))


def read_settings(git: str, *options: str, cwd: str = "/", env: Mapping[str, str] = {}) -> list[Setting] | None:
    """The output of `git config --list`, or None if git fails. Listing settings runs no program that they name."""
    try:
        command = [git, "config", *options, "--list", "-z"]
        done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:
        return None
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def format_settings(settings: Iterable[Setting]) -> bytes:
    """The content of a configuration file that holds these settings."""
    lines, last_header = [], None
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        header = f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]"
        if header != last_header:
            lines.append(header)
            last_header = header
        lines.append(f"\t{name} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


# The user's own configuration


def user_config_for_sandbox(git: str, workspace: Path) -> tuple[bytes, list[Path]]:
    """A .gitconfig with the user's name and preferences but no secret, and the ignore and attributes files it names."""
    settings = [setting for setting in _user_settings(git, workspace) if _is_passed_to_sandbox(setting)]
    pattern_files = {}
    for key, default_name in (("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")):
        written = dict(settings).get(key, _config_folder() / default_name)
        path = Path(os.path.expanduser(written))  # noqa: PTH111
        if path.is_absolute() and path.is_file():
            pattern_files[key] = path
    settings += [(key, str(path)) for key, path in pattern_files.items()]
    return format_settings(settings), list(pattern_files.values())


def user_hooks_path(git: str, workspace: Path) -> str | None:
    """The `core.hooksPath` that the user has set for all repositories."""
    return dict(_user_settings(git, workspace)).get("core.hookspath")


def _is_passed_to_sandbox(setting: Setting) -> bool:
    key, _ = setting
    if key.startswith(_ALWAYS_PASSED_TO_SANDBOX):
        return True
    return is_harmless(setting) and not key.startswith(_WITHHELD_FROM_SANDBOX)


def _config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")


def _user_settings(git: str, workspace: Path) -> list[Setting]:
    global_config = Path(os.environ.get("GIT_CONFIG_GLOBAL") or Path.home() / ".gitconfig")
    files = (Path("/etc/gitconfig"), _config_folder() / "config", global_config)
    files_with_mtimes = tuple((path, path.stat().st_mtime_ns) for path in files if path.is_file())
    return _read_user_settings(git, workspace, files_with_mtimes, (workspace / ".git").exists())


@lru_cache(maxsize=256)
def _read_user_settings(
    git: str, workspace: Path, files_with_mtimes: tuple[tuple[Path, int], ...], _is_repository: bool
) -> list[Setting]:
    """Git runs in the workspace, since `includeIf` may give the user another name there.

    The mtimes and `_is_repository` are only part of the cache's key.
    """
    env, settings = {"HOME": str(Path.home())}, list[Setting]()
    for path, _mtime in files_with_mtimes:
        settings += read_settings(git, "--file", str(path), "--includes", cwd=str(workspace), env=env) or []
    return settings
