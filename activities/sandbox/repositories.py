"""Keeps a command from leaving anything that the user's own git would later run, outside the sandbox.

Git runs a repository's hooks, and the programs that its configuration names. It finds both through pointers: a `.git`
file, and a `commondir`. Before a command, every such file that exists is mounted read-only. But a mount cannot guard a
file that does not exist yet, and it comes off a file that the user replaces meanwhile. So the command's supervisor
looks again, and disables what is new. Nothing is deleted: what is disabled gets `.disabled` added to its name.

A mount also keeps its folder from being moved or deleted. So a repository that the session has made gets no mounts
while it holds nothing that could run, and is checked after each command as if it were new.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Literal

from .git_config import Setting, as_file, is_harmless, read_settings
from .links import open_without_links
from .rule_files import may_loosen
from .scanning import Listing, is_git_folder, scan

Kind = Literal["hooks", "hook", "config", "pointer"]
_Stamp = tuple[int, int]
"""A file's inode and ctime."""

_OF_A_REPOSITORY: dict[str, Kind] = {
    "hooks": "hooks",
    "config": "config",
    "config.worktree": "config",
    "commondir": "pointer",
}


@dataclass
class Guard:
    git: str | None
    tops: list[str]
    """The folders that a command can write, and `skipped` those inside them that it cannot."""
    skipped: set[str]
    listing: Listing
    hooks_path: str | None = None
    """The user's `core.hooksPath` for all repositories."""
    made: set[Path] = field(default_factory=set)
    """The folders of the files that have appeared while a command of this session ran."""
    settings: dict[Path, tuple[_Stamp, list[Setting]]] = field(default_factory=dict)
    """What each file of configuration held before the command."""
    before: dict[Path, tuple[Kind, _Stamp | None]] = field(default_factory=dict)
    """The files to guard, each with its stamp if it existed before the command."""
    rule_files: dict[Path, str | None] = field(default_factory=dict)
    """Claude Code's settings files are checked along with git's. Each has its real path from before the command."""

    def note_present(self) -> None:
        """Take what the listing has for the user's own."""
        for path, kind in self._files():
            if not (path.parent in self.made and self._runs_nothing(path, kind)):
                self._note(path, kind, path.parent)

    def disable_new(self, approved_until: float = 0) -> list[str]:
        """Returns a sentence for each file that it has disabled.

        Up to the ctime `approved_until`, a command that a person let out may have changed a configuration.
        """
        self.listing = scan(self.tops, self.skipped, self.listing)
        notes = []
        for path, kind in (dict(self._files()) | {path: kind for path, (kind, _) in self.before.items()}).items():
            if path not in self.before and kind in ("config", "pointer"):
                self.made.add(path.parent)
            before, now = self.before.get(path, (kind, None))[1], _stamp(path)
            if now is None or now == before or not self._is_writable(path):
                continue
            if kind == "config" and before and now[1] <= approved_until and path.parent not in self.made:
                self.before[path], self.settings[path] = (kind, now), (now, self._read(path) or [])
                continue
            try:
                notes += self._disable(path, kind, existed=before is not None)
            except OSError as error:
                notes.append(_failure(path, error))
        for path, real_before in self.rule_files.items():
            try:
                notes += self._disable_rule_file(path, real_before, approved_until)
            except OSError as error:
                notes.append(_failure(path, error))
        return notes

    def _files(self) -> Iterator[tuple[Path, Kind]]:
        for folder, (_, subfolders, names) in self.listing.items():
            if ".git" in names and f"{folder}/.git" not in subfolders:
                yield Path(folder, ".git"), "pointer"
            if ".git" in names and self.hooks_path:
                yield from ((hooks, "hooks") for hooks in hook_folders(Path(folder), self.hooks_path))
            if (names or folder.endswith("/.git")) and is_git_folder(folder, names):
                yield from ((Path(folder, name), kind) for name, kind in _OF_A_REPOSITORY.items())

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.tops)) and not any(map(path.is_relative_to, self.skipped))

    # Before a command

    def _runs_nothing(self, path: Path, kind: Kind) -> bool:
        if (stamp := _stamp(path)) and kind == "config":
            return not path.is_symlink() and all(map(is_harmless, self._settings(path, stamp)))
        return not (path.is_symlink() or (kind == "hooks" and _hooks_in(path)))

    def _settings(self, config: Path, stamp: _Stamp) -> list[Setting]:
        if config not in self.settings or self.settings[config][0] != stamp:
            self.settings[config] = stamp, self._read(config) or []
        return self.settings[config][1]

    def _note(self, path: Path, kind: Kind, git_folder: Path) -> None:
        """Note a file, and those that it leads git to."""
        if path in self.before:
            return
        self.before[path] = kind, (stamp := _stamp(path))
        if stamp is None or kind == "pointer":
            return
        if path.is_symlink():
            self._note(_real(path), kind, git_folder)
        elif kind == "hooks":
            for hook in _entries(path):
                if hook.is_symlink():
                    self._note(_real(hook), "hook", git_folder)
        elif kind == "config":
            for key, value in self._settings(path, stamp):
                self._note_named(key, os.path.expanduser(value), path, git_folder)  # noqa: PTH111

    def _note_named(self, key: str, value: str, config: Path, git_folder: Path) -> None:
        if key == "core.hookspath" and value:
            # A relative path starts at the working tree, which a submodule's configuration names.
            tree = git_folder / dict(self.settings[config][1]).get("core.worktree", "..")
            for hooks in hook_folders(tree, value):
                self._note(hooks, "hooks", git_folder)
        elif key.startswith(("include.", "includeif.")) and key.endswith(".path"):
            self._note(_real(config.parent / value), "config", git_folder)

    def _read(self, config: Path) -> list[Setting] | None:
        is_plain = config.is_file() and not config.is_symlink()
        return read_settings(self.git, "--file", str(config), "--no-includes") if self.git and is_plain else None

    # After it

    def _disable(self, path: Path, kind: Kind, *, existed: bool) -> list[str]:
        if kind == "config":
            return self._disable_settings(path)
        if kind == "pointer":
            return [] if self._leads_to_a_repository(path) else [_set_aside(path)]
        if path.is_symlink():
            return [_set_aside(path)]
        if existed:
            return []  # It was mounted, so the change is the user's.
        return [_set_aside(hook) for hook in (_hooks_in(path) if kind == "hooks" else [path])]

    def _disable_rule_file(self, path: Path, real_before: str | None, approved_until: float) -> list[str]:
        if not may_loosen(path, real_before):
            return []
        if max(path.lstat().st_ctime_ns, path.parent.lstat().st_ctime_ns) <= approved_until:
            self.rule_files[path] = str(_real(path))
            return []
        # If `.claude` is a link to where a command cannot write, then the link is what is new.
        file = _real(path.parent) / path.name
        return [_set_aside(file if self._is_writable(file) else path.parent, runner="Claude Code")]

    def _disable_settings(self, config: Path) -> list[str]:
        if (settings := self._read(config)) is None:
            return [_set_aside(config)]
        # In a repository of the session's, what was there before this command may be the work of one beside it.
        trusted = self.settings[config][1] if config in self.settings and config.parent not in self.made else []
        kept = [one for one in settings if is_harmless(one) or one in trusted or self._names_own_tree(one, config)]
        if kept == settings:
            self.before[config] = "config", _stamp(config)
            return []
        keys = ", ".join(sorted({key for key, value in settings if (key, value) not in kept}))
        note = _set_aside(config, f"{keys} in {config}")
        with _folder_of(config) as folder:
            descriptor = os.open(config.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(as_file(kept))
        return [note]

    def _names_own_tree(self, setting: Setting, config: Path) -> bool:
        """As a submodule's configuration does: the tree is in the workspace, and names this repository in turn."""
        tree = Path(os.path.normpath(config.parent / setting[1]))
        if setting[0] != "core.worktree" or not self._is_writable(tree) or tree != _real(config.parent / setting[1]):
            return False
        named = pointed_at(tree / ".git")
        return named is not None and _real(named) == config.parent

    def _leads_to_a_repository(self, pointer: Path) -> bool:
        """One that is guarded too, by a way with no link on it, since a link could be changed later."""
        if (named := pointed_at(pointer)) is None:
            return False
        target = os.path.normpath(named)
        return target == str(_real(named)) and target in self.listing and is_git_folder(target, self.listing[target][2])


def hook_folders(tree: Path, hooks_path: str) -> list[Path]:
    hooks = _real(tree / os.path.expanduser(hooks_path))  # noqa: PTH111
    # Husky's hooks only call the scripts one folder up.
    return [hooks, hooks.parent] if hooks.name == "_" else [hooks]


def _hooks_in(folder: Path) -> list[Path]:
    return [hook for hook in _entries(folder) if not hook.name.endswith((".sample", ".disabled"))]


def pointed_at(pointer: Path) -> Path | None:
    """The path that is written in a `.git` file, a `commondir` or a worktree's `gitdir`."""
    with suppress(OSError), os.fdopen(os.open(pointer, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and b"\0" not in (text := file.read(8192)):
            return pointer.parent / os.fsdecode(text).removeprefix("gitdir: " * (pointer.name == ".git")).rstrip("\r\n")
    return None


def _failure(path: Path, error: OSError) -> str:
    return f"The sandbox could not disable {path}: {error.strerror}. Tell the user to check it"


def _set_aside(path: Path, what: str | None = None, runner: str = "git") -> str:
    names = (f"{path.name}{f'.{number}' if number else ''}.disabled" for number in count())
    name = next(name for name in names if not os.path.lexists(path.with_name(name)))
    with _folder_of(path) as folder:
        os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)
    return (
        f"The sandbox disabled {what or path}, since the user's {runner} could run a program by it, outside the "
        f"sandbox. The file is kept as {name}. Tell the user"
    )


@contextmanager
def _folder_of(path: Path) -> Iterator[int]:
    """With leave to write, which a command may have taken away."""
    folder = open_without_links(path.parent)
    try:
        if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
            Path(f"/proc/self/fd/{folder}").chmod(mode | stat.S_IWUSR)
        yield folder
    finally:
        os.close(folder)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
