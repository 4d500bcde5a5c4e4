"""One session's sandbox: works out its view of the files, and what a command is launched with."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from dawam.activities.programs import path_outside
from dawam.activities.workspace.own_folders import worker_folder_of
from dawam.session.errors import UsageError
from dawam.session.settings.configuration import Isolation
from dawam.store.blobs.disk import read_if_present, write_if_unchanged

from .git_setup import git_folder_of, personal_config, repository_of, users_hooks_path
from .repositories import Guard, hook_folders
from .rule_files import RULE_FILES, real_paths
from .running import SUPERVISORS, made_in
from .scanning import is_git_folder, list_folder, scan
from .toolchains import toolchains
from .view import TOP, Mount, View

OUTPUT_FOLDER = Path("/run/dawam/output")
"""Where a command finds the output files of its own session."""
TMP = Path("/tmp").resolve()
RESOLVER = Path("/etc/resolv.conf")
"""It is often a link into /run."""
_SPARE_HOME = Path("/run/dawam/home")
_CLIENTS = (".agents", ".claude")
_UNREACHABLE = {"SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "GIT_CONFIG_GLOBAL", "TMP", "TEMP"}
_MOVABLE = {"XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"}


@dataclass(frozen=True)
class HostPaths:
    """What all the sandboxes of a worker have in common. The paths are free of links."""

    root: Path
    """The worker's workspace. A session sees only its own part."""
    home: Path
    private: tuple[Path, ...]
    """The homes of all users, and the folders of sockets."""
    state: frozenset[Path]
    """Dawam's own files."""
    readable: Mapping[Path, Path] = field(default_factory=dict)
    writable: Mapping[Path, Path] = field(default_factory=dict)
    """These two have the real path of each that the host's settings name."""
    personal_skills: bool = True

    def unfit(self, workspace: Path) -> str | None:
        """Why no command can be confined to this workspace."""
        in_state = any(workspace.is_relative_to(path) and path not in self.root.parents for path in self.state)
        if in_state or workspace in (TOP, self.home, *self.private):
            return (
                f"it must hide home and DAWAM_HOME, so {workspace} cannot be the workspace. Work in a project's folder"
            )
        return None


@dataclass(frozen=True)
class Sandbox:
    """It is made anew for each call, so that it sees the files as they are then."""

    host: HostPaths
    workspace: Path
    folder: Path
    """Holds the /tmp and the home of the session and its subagents."""
    outputs: Path
    """Holds the output files of this one session's commands."""
    isolation: Isolation
    is_strict: bool = False

    @property
    def way_out(self) -> str:
        """What a refusal tells the model to do."""
        if self.is_strict:
            return "No command can leave the sandbox here, so tell the user what you need"
        return "If you need to go outside, use Bash with `unsandboxed: true`, and the user will be asked"

    @cached_property
    def git(self) -> str | None:
        return _git_outside(self.workspace, os.environ.get("PATH"))

    @cached_property
    def home(self) -> Path:
        """The session's own home takes the place of the user's, so that programs find their installations."""
        return _SPARE_HOME if self.host.home == TOP or not self.host.home.is_dir() else self.host.home

    @cached_property
    def view(self) -> View:
        """It lacks the mounts that protect git's files, which take a scan: see `guard`."""
        host, view = self.host, View()
        if not self.workspace.is_relative_to(host.root):
            raise UsageError(f"the workspace {self.workspace} is outside the worker's own, {host.root}")
        view.mounts[TMP] = Mount("write", self.folder / "tmp", is_own=True)
        view.mounts[self.home] = Mount("write", self.folder / "home", is_own=True)
        view.mounts[OUTPUT_FOLDER] = Mount("read", self.outputs, is_own=True)
        for path in (*host.private, host.root):
            if path not in view.mounts:
                view.hide(path)
        view.mounts[self.workspace] = Mount("write", self.workspace)
        self._add_repository(view)
        # Or what a command wrote beside the project would go to the session's own home, where the user never looks.
        beside = (self.top or self.workspace).parent
        if beside not in view.mounts and view.at(beside).is_own:
            view.mounts[beside] = Mount("hidden")
        for path, real_path in host.writable.items():
            view.mounts[real_path] = Mount("write", real_path)
            view.show(path, real_path)
        found = toolchains(host.home, (*host.private, host.root, TMP), self._planted_in, self.workspace)
        # With the network, a program fills a cache in the session's own home, and a read-only one would stop it.
        programs = [one for one in found.shown.items() if self.isolation == "offline" or one[0] not in found.caches]
        for path, real_path in (*host.readable.items(), *programs, *self._skills()):
            view.show(path, real_path)
        if self.isolation == "online" and RESOLVER.exists():
            view.show(RESOLVER.resolve(), RESOLVER.resolve())
        for path in sorted({*host.state, *found.credentials} - {*self.workspace.parents, *host.readable.values()}):
            view.hide(path)
        for path in self._run_outside():
            view.protect(path)
        return view

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        moved = {name for name in _MOVABLE & given.keys() if not Path(given[name]).is_relative_to(self.home)}
        kept = {name: value for name, value in given.items() if name not in _UNREACHABLE and name not in moved}
        return kept | {"TMPDIR": "/tmp"} | ({"HOME": str(self.home)} if self.home == _SPARE_HOME else {})

    def guard(self, earlier: Guard | None) -> Guard:
        """Find the repositories that a command could write to. An earlier guard of this workspace saves work."""
        guard = self._new_guard()
        guard.listing = scan(guard.tops, guard.skipped, earlier.listing if earlier else {})
        guard.settings, guard.made = dict(earlier.settings) if earlier else {}, made_in(self.folder)
        guard.rule_files = real_paths(self.workspace)
        guard.note_present()
        return guard

    def note_use(self) -> None:
        """The session's folder is deleted once it has not been used for some days."""
        (self.folder / SUPERVISORS).mkdir(parents=True, exist_ok=True, mode=0o700)
        os.utime(self.folder / SUPERVISORS)

    def mounts(self, guard: Guard) -> dict[Path, Mount]:
        """The mounts of a command. This makes the folders that they need."""
        view = View()
        view.mounts = dict(self.view.mounts)
        self.note_use()
        for path, (kind, stamp) in guard.before.items():
            if stamp is None and path.parts[-2:] == (".git", "hooks"):
                path.mkdir(exist_ok=True)
            if not (path.is_symlink() or (kind == "hooks" and self.workspace.is_relative_to(path))):
                view.protect(path)
        if self.git:
            self._add_personal_config(view, self.git)
        view.pin()
        self._make_own_folders(view)
        return view.mounts

    def guards(self, real_path: Path) -> bool:
        """Whether a file tool must not write here, since the user's git or Claude Code could run a program by it."""
        if str(real_path).lower().endswith(tuple(f"/{name}" for name in RULE_FILES)):
            return True
        guard = self._new_guard()
        above = [folder for folder in real_path.parents if any(map(folder.is_relative_to, guard.tops))]
        for folder in above:
            hooks = hook_folders(folder, guard.hooks_path) if guard.hooks_path and (folder / ".git").exists() else []
            if any(real_path.is_relative_to(one) and one != folder for one in hooks):
                return True
            name = real_path.parts[len(folder.parts)].lower()
            if name == ".git" or is_git_folder(str(folder), [*list_folder(str(folder))[1], name]):
                return True
        repositories = [*(str(folder / ".git") for folder in above), *(str(one) for one in self._git_folders or ())]
        guard.listing = scan(repositories, guard.skipped, {})
        guard.note_present()
        return any(real_path.is_relative_to(path) and not self.workspace.is_relative_to(path) for path in guard.before)

    # The parts of the view

    @cached_property
    def top(self) -> Path | None:
        """The working tree. A session in a subfolder of its worker's never looks above its own."""
        top = repository_of(self.workspace)
        if top is None or top == self.workspace:
            return top
        is_too_wide = any(path.is_relative_to(top) for path in (self.host.home, TMP))
        return top if self.workspace == self.host.root and not is_too_wide else None

    @cached_property
    def _git_folders(self) -> tuple[Path, Path] | None:
        return git_folder_of(self.top, self.git) if self.top else None

    def _add_repository(self, view: View) -> None:
        if not (self.top and self._git_folders):
            return
        own, common = self._git_folders
        # Without the rest of the tree, git would take its files for deleted.
        view.show(self.top, self.top)
        view.mounts[common] = Mount("write", common)
        # The same goes for other worktrees, whose records it would then prune.
        for record in common.glob("worktrees/*/gitdir"):
            tree = Path(os.fsdecode(read_if_present(record) or b"") if record.is_file() else "")
            # One that the host does not have lies in the session's own /tmp or home.
            is_ours = record.parent == own or tree.is_relative_to(self.workspace) or not os.path.lexists(tree)
            if not is_ours and record.parent == record.parent.resolve():
                view.protect(record.parent)

    @property
    def _planted_in(self) -> tuple[Path, ...]:
        """Where a command of any session may have left a link."""
        is_too_wide = self.host.home.is_relative_to(self.host.root)
        return (self.workspace if is_too_wide else self.host.root, *self.host.writable.values())

    def _skills(self) -> Iterable[tuple[Path, Path]]:
        """Their scripts must run. A personal skill is often a link into a repository of dotfiles."""
        for client in _CLIENTS:
            if self.host.personal_skills and (personal := self.host.home / client / "skills").is_dir():
                yield from ((path, path.resolve()) for path in (personal, *_linked_skills(personal)))
            shared = (worker_folder_of(self.workspace) or self.workspace) / client / "skills"
            if shared.is_dir() and shared == shared.resolve():
                yield shared, shared

    def _run_outside(self) -> Iterable[Path]:
        """Files in the workspace that the worker itself runs or obeys. A project's .venv often holds its Python."""
        own = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2])
        for path in (*own, *(self.workspace / name for name in RULE_FILES)):
            if self.workspace in (real_path := Path(os.path.realpath(path))).parents:
                yield real_path

    def _new_guard(self) -> Guard:
        shown = {path: mount for path, mount in self.view.mounts.items() if not mount.is_own}
        tops = [path for path, mount in shown.items() if mount.access == "write"]
        skipped = [path for path, mount in shown.items() if mount.access != "write" and set(path.parents) & set(tops)]
        hooks_path = users_hooks_path(self.git, self.workspace) if self.git else None
        return Guard(self.git, list(map(str, tops)), set(map(str, skipped)), {}, hooks_path)

    def _add_personal_config(self, view: View, git: str) -> None:
        config, named = personal_config(git, self.workspace)
        if (present := read_if_present(copy := self.folder / "gitconfig")) != config:
            write_if_unchanged(copy, config, present)  # Or it could replace the file that another command is mounting.
        if view.at(self.home / ".gitconfig").is_own:
            view.mounts[self.home / ".gitconfig"] = Mount("read", copy, is_own=True)
        for path in named:
            view.show(path, path.resolve())

    def _make_own_folders(self, view: View) -> None:
        """A command may have left a link or a file where a mount is now to go."""
        for point, (access, source, is_own) in sorted(view.mounts.items(), key=lambda one: one[0].parts):
            above = view.mounts.get(point.parent)
            beneath = above.source / point.name if above and above.source and above.is_own else None
            if beneath and (beneath.is_symlink() or (beneath.is_file() and (source or point).is_dir())):
                beneath.unlink(missing_ok=True)
            if is_own and source and access == "write":
                source.mkdir(exist_ok=True, mode=0o700)


@lru_cache(maxsize=1024)
def _git_outside(workspace: Path, _path: str | None) -> str | None:
    return shutil.which("git", path=path_outside(workspace))


def _linked_skills(top: Path) -> Iterable[Path]:
    """The links to folders, also in folders that group skills. A link inside a skill does not widen the sandbox."""
    for folder, subfolders, files in os.walk(top):
        is_skill = Path(folder) != top and "skill.md" in map(str.lower, files)
        subfolders[:] = [
            name for name in subfolders if not (is_skill or name.startswith(".") or name == "node_modules")
        ]
        yield from (path for name in subfolders if (path := Path(folder, name)).is_symlink())
