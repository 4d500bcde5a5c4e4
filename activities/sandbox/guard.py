"""Keeps a command from leaving behind a program that the user's git or Claude Code would later run outside the sandbox.

A command may write to the workspace, and the workspace holds files that the user's own tools obey. Git runs a
repository's hooks and the programs that its configuration names, and a pointer (a `.git` file or a `commondir`) can
lead it to other hooks and another configuration. Claude Code runs the hooks in its settings files, and obeys their
`allow` rules. These files are guarded in two ways:

1. Before a command, the worker records the files that exist (`Guard.record_existing`), and mounts them read-only.
2. A mount cannot guard a file that does not exist yet, and it comes off a file that the user replaces meanwhile. So the
   command's supervisor scans again, during and after the command, and disables whatever is new and could run a
   program (`Guard.disable_new`). Nothing is deleted: a disabled file gets `.disabled` added to its name.

A mount also keeps its folder from being moved or deleted, which would stop a session from removing its own clone. So in
a repository that the session has made, a file that could run nothing gets no mount. It is checked after each command
as if it were new.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from .git.config import Setting, format_settings, is_harmless, read_settings
from .git.repositories import Listing, hook_folders, is_git_folder, read_pointer, scan
from .view import open_without_links

RULE_FILES = (".claude/settings.json", ".claude/settings.local.json")
"""Claude Code's settings files. Dawam itself reads only their `ask` and `deny` rules."""
_MAX_RULE_FILE_BYTES = 2**20

Kind = Literal["hooks", "hook", "config", "pointer"]
"""`hooks` is a folder of hooks, and `hook` is a file that a link in such a folder leads to."""

_GUARDED_IN_A_GIT_FOLDER: dict[str, Kind] = {
    "hooks": "hooks",
    "config": "config",
    "config.worktree": "config",
    "commondir": "pointer",
}


class _Version(NamedTuple):
    """Changes whenever a file is written or replaced."""

    inode: int
    ctime: int


@dataclass
class Guard:
    """The guarded files of one command. The worker fills it in, and sends it to the command's supervisor."""

    git: str | None
    """The path of the git program."""
    writable: list[str]
    """The host's folders that the command can write to."""
    unwritable: set[str]
    """The paths inside those that it cannot write to."""
    listing: Listing
    """The latest scan of `writable`."""
    user_hooks_path: str | None = None
    """The user's `core.hooksPath` for all repositories."""
    made_by_session: set[Path] = field(default_factory=set)
    """The folders in which a configuration or a pointer has appeared while a command of this session ran."""
    settings: dict[Path, tuple[_Version, list[Setting]]] = field(default_factory=dict)
    """What each configuration file held before the command."""
    recorded: dict[Path, tuple[Kind, _Version | None]] = field(default_factory=dict)
    """Git's files to guard, each with its version from before the command, or None if it did not exist."""
    rule_files: dict[Path, str | None] = field(default_factory=dict)
    """Claude Code's settings and the user's instructions, each with its real path from before the command, if any."""

    def _git_files(self) -> Iterator[tuple[Path, Kind]]:
        """Where git would look for hooks, configuration and pointers. Some of these paths do not exist."""
        for folder, (_, subfolders, names) in self.listing.items():
            if ".git" in names and f"{folder}/.git" not in subfolders:
                yield Path(folder, ".git"), "pointer"
            if ".git" in names and self.user_hooks_path:
                yield from ((hooks, "hooks") for hooks in hook_folders(Path(folder), self.user_hooks_path))
            if (names or folder.endswith("/.git")) and is_git_folder(folder, names):
                yield from ((Path(folder, name), kind) for name, kind in _GUARDED_IN_A_GIT_FOLDER.items())

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.writable)) and not any(map(path.is_relative_to, self.unwritable))

    def _read_config(self, config: Path) -> list[Setting] | None:
        if not self.git or not config.is_file() or config.is_symlink():
            return None
        return read_settings(self.git, "--file", str(config), "--no-includes")

    # Before a command

    def record_existing(self) -> None:
        """Record git's files as they are now. Whatever they hold is trusted as the user's own."""
        for path, kind in self._git_files():
            needs_no_mount = path.parent in self.made_by_session and self._runs_nothing(path, kind)
            if not needs_no_mount:
                self._record(path, kind, path.parent)

    def record_rule_files(self, workspace: Path, personal_instructions: list[Path]) -> None:
        paths = [*(workspace / name for name in RULE_FILES), *filter(self._is_writable, personal_instructions)]
        self.rule_files = {path: _real_if_present(path) for path in paths}

    def _runs_nothing(self, path: Path, kind: Kind) -> bool:
        if path.is_symlink():
            return False
        if kind == "config" and (version := _version_of(path)):
            return all(map(is_harmless, self._cached_settings(path, version)))
        return not (kind == "hooks" and _active_hooks(path))

    def _cached_settings(self, config: Path, version: _Version) -> list[Setting]:
        if config not in self.settings or self.settings[config][0] != version:
            self.settings[config] = version, self._read_config(config) or []
        return self.settings[config][1]

    def _record(self, path: Path, kind: Kind, git_folder: Path) -> None:
        """Record a file, and the files that it leads git to by links or settings."""
        if path in self.recorded:
            return
        version = _version_of(path)
        self.recorded[path] = kind, version
        if version is None or kind == "pointer":
            return
        if path.is_symlink():
            self._record(_real(path), kind, git_folder)
        elif kind == "hooks":
            for hook in _entries(path):
                if hook.is_symlink():
                    self._record(_real(hook), "hook", git_folder)
        elif kind == "config":
            for key, value in self._cached_settings(path, version):
                self._record_named_by_setting(key, os.path.expanduser(value), path, git_folder)  # noqa: PTH111

    def _record_named_by_setting(self, key: str, value: str, config: Path, git_folder: Path) -> None:
        if key == "core.hookspath" and value:
            # A relative path starts at the working tree. That is the folder above, unless a submodule names another.
            tree = git_folder / dict(self.settings[config][1]).get("core.worktree", "..")
            for hooks in hook_folders(tree, value):
                self._record(hooks, "hooks", git_folder)
        elif key.startswith(("include.", "includeif.")) and key.endswith(".path"):
            self._record(_real(config.parent / value), "config", git_folder)

    # During and after a command

    def disable_new(self, approved_until: float = 0) -> list[str]:
        """Disable whatever is new and could run a program. Returns a note to the model for each such file.

        A command that was allowed to leave the sandbox may change a configuration, and that change must stay.
        `approved_until` is the ctime up to which such a command may have been running.
        """
        self.listing = scan(self.writable, self.unwritable, self.listing)
        kinds = dict(self._git_files()) | {path: kind for path, (kind, _) in self.recorded.items()}
        notes = []
        for path, kind in kinds.items():
            if path not in self.recorded and kind in ("config", "pointer"):
                self.made_by_session.add(path.parent)
            _, before = self.recorded.get(path, (kind, None))
            now = _version_of(path)
            if now is None or now == before or not self._is_writable(path):
                continue
            is_users_config = kind == "config" and before is not None and path.parent not in self.made_by_session
            if is_users_config and now.ctime <= approved_until:
                self.recorded[path] = kind, now
                self.settings[path] = now, self._read_config(path) or []
                continue
            try:
                notes += self._disable_git_file(path, kind, existed=before is not None)
            except OSError as error:
                notes.append(_failure_note(path, error))
        for path, real_before in self.rule_files.items():
            try:
                notes += self._disable_rule_file(path, real_before, approved_until)
            except OSError as error:
                notes.append(_failure_note(path, error))
        return notes

    def _disable_git_file(self, path: Path, kind: Kind, *, existed: bool) -> list[str]:
        if kind == "config":
            return self._disable_settings(path)
        if kind == "pointer":
            return [] if self._points_at_guarded_repository(path) else [_disable(path)]
        if path.is_symlink():
            return [_disable(path)]
        if existed:
            return []  # It was mounted read-only, so the user made the change.
        hooks = _active_hooks(path) if kind == "hooks" else [path]
        return [_disable(hook) for hook in hooks]

    def _disable_settings(self, config: Path) -> list[str]:
        """If the file has new settings that could run a program, disable it, and write the others to a new file."""
        if (settings := self._read_config(config)) is None:
            return [_disable(config)]
        # In a repository that the session made, even an earlier setting may be the work of a command that still runs.
        is_users_config = config in self.settings and config.parent not in self.made_by_session
        trusted = self.settings[config][1] if is_users_config else []
        kept = [one for one in settings if is_harmless(one) or one in trusted or self._names_own_tree(one, config)]
        if kept == settings:
            self.recorded[config] = "config", _version_of(config)
            return []
        keys = ", ".join(sorted({key for key, value in settings if (key, value) not in kept}))
        note = _disable(config, f"{keys} in {config}")
        with _open_parent(config) as folder:
            descriptor = os.open(config.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(format_settings(kept))
        return [note]

    def _names_own_tree(self, setting: Setting, config: Path) -> bool:
        """Whether this is a submodule's `core.worktree`: it names a writable tree, with no link, that points back."""
        key, value = setting
        tree = Path(os.path.normpath(config.parent / value))
        if key != "core.worktree" or not self._is_writable(tree) or tree != _real(config.parent / value):
            return False
        back = read_pointer(tree / ".git")
        return back is not None and _real(back) == config.parent

    def _points_at_guarded_repository(self, pointer: Path) -> bool:
        """A path with a link on it does not count, since a command could change the link later."""
        if (named := read_pointer(pointer)) is None:
            return False
        target = os.path.normpath(named)
        if target != str(_real(named)) or target not in self.listing:
            return False
        _, _, names = self.listing[target]
        return is_git_folder(target, names)

    def _disable_rule_file(self, path: Path, real_before: str | None, approved_until: float) -> list[str]:
        is_new = _real_if_present(path) not in (None, real_before)
        if not is_new or _only_tightens(path):
            return []
        links = [one for one in reversed(path.parents) if one.is_symlink() and self._is_writable(one)]
        if max(one.lstat().st_ctime_ns for one in (path, path.parent, *links)) <= approved_until:
            self.rule_files[path] = str(_real(path))
            return []
        # If a link on the way leads to a place where the command cannot write, then that link is what is new.
        file = _real(path.parent) / path.name
        runner = "Claude Code" if path.suffix == ".json" else "agents"
        return [_disable(links[0] if links and not self._is_writable(file) else file, runner=runner)]


def _only_tightens(rule_file: Path) -> bool:
    """Whether a settings file of Claude Code surely holds nothing but `ask` and `deny` rules."""
    with suppress(OSError, ValueError, RecursionError):
        # A link could be changed later, and a pipe would block its reader.
        is_regular_file = _real_if_present(rule_file) == str(rule_file) and rule_file.is_file()
        if is_regular_file and rule_file.stat().st_size < _MAX_RULE_FILE_BYTES:
            match json.loads(rule_file.read_bytes()):
                case {"permissions": dict(lists), **others} if not others:
                    return lists.keys() <= {"ask", "deny"}
    return False


def _active_hooks(folder: Path) -> list[Path]:
    return [hook for hook in _entries(folder) if not hook.name.endswith((".sample", ".disabled"))]


def _disable(path: Path, what: str | None = None, runner: str = "git") -> str:
    """Rename the file to NAME.disabled, or NAME.1.disabled and so on if that is taken. Returns a note to the model."""
    name, numbers = f"{path.name}.disabled", count(1)
    while os.path.lexists(path.with_name(name)):
        name = f"{path.name}.{next(numbers)}.disabled"
    with _open_parent(path) as folder:
        os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)
    return (
        f"The sandbox disabled {what or path}, since the user's {runner} could run a program by it, outside the "
        f"sandbox. The file is kept as {name}. Tell the user"
    )


def _failure_note(path: Path, error: OSError) -> str:
    return f"The sandbox could not disable {path}: {error.strerror}. Tell the user to check it"


@contextmanager
def _open_parent(path: Path) -> Iterator[int]:
    """Open the file's folder, and restore its write permission in case a command has taken that away."""
    folder = open_without_links(path.parent)
    try:
        mode = os.fstat(folder).st_mode
        if not mode & stat.S_IWUSR:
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


def _real_if_present(path: Path) -> str | None:
    return os.path.realpath(path) if os.path.lexists(path) else None


def _version_of(path: Path) -> _Version | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return _Version(status.st_ino, status.st_ctime_ns)
