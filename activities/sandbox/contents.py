"""What one session's sandbox contains: its view of the files, and the environment of its commands.

The aim is that a command can build, test and commit, but can neither read the user's secrets nor change what runs
outside the sandbox. `Sandbox.view` gets there in layers:

1. The whole host is shown read-only, so that the system's programs work.
2. Places that may hold secrets are hidden: homes, the sockets in /run, and the rest of the worker's workspace. The
   session gets a /tmp and a home of its own.
3. The workspace is writable, and so are its repository's git folder and the folders of `--sandbox-write`.
4. What commands need from the hidden places is shown again, read-only: toolchains, skills and `--sandbox-read`.
5. Dawam's own state and known credentials are hidden again, since layers 3 and 4 may have exposed them.
6. Files in the workspace that the worker itself runs or obeys are made read-only.
7. During a plan, so is all that layer 3 made writable.

For a command, `Sandbox.mounts` then makes git's hooks and configuration read-only: see `guard.py`.

An earlier command may have left a link anywhere that it could write, in the hope that its target would be shown. So
this module and `toolchains.py` take care not to follow such links.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from dawam.activities.programs import path_outside
from dawam.activities.workspace.own_folders import worker_folder_of
from dawam.session.context.prompt import PRESENT_THE_PLAN
from dawam.session.errors import UsageError
from dawam.session.settings.configuration import Isolation
from dawam.store.blobs.disk import read_if_present, write_if_unchanged

from .git.config import user_config_for_sandbox, user_hooks_path
from .git.repositories import git_folders_of, hook_folders, is_git_folder, list_folder, repository_of, scan
from .guard import RULE_FILES, Guard
from .session_folder import SUPERVISORS, read_made_by_session
from .toolchains import toolchains
from .view import TOP, Mount, View

OUTPUT_FOLDER = Path("/run/dawam/output")
"""Where a command finds the output files of its own session."""
TMP = Path("/tmp").resolve()
RESOLVER = Path("/etc/resolv.conf")
"""This file is often a link into /run, which is hidden."""
_SPARE_HOME = Path("/run/dawam/home")
"""The path of the session's home if the user has no home folder."""
_SKILL_PARENTS = (".agents", ".claude")
PERSONAL_INSTRUCTIONS = (".agents/AGENTS.md", ".codex/AGENTS.md", ".claude/CLAUDE.md")
"""Where in their home people keep instructions for all their workspaces, in order of precedence."""
_MOST_LINKS = 40
_DROPPED_VARIABLES = {
    "SSH_AUTH_SOCK",
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR",
    "GIT_CONFIG_GLOBAL",
    "TMP",
    "TEMP",
}
"""These name paths of the host that a command cannot or must not use."""
_XDG_VARIABLES = {"XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"}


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
    """`readable` and `writable` map each path of `--sandbox-read` and `--sandbox-write` to its real path."""
    personal_skills: bool = True

    def why_unfit(self, workspace: Path) -> str | None:
        """Why a sandbox cannot be built around this workspace, or None if it can."""
        in_state = any(workspace.is_relative_to(path) and path not in self.root.parents for path in self.state)
        if in_state or workspace in (TOP, self.home, *self.private):
            return (
                f"it must hide home and DAWAM_HOME, so {workspace} cannot be the workspace. Work in a project's folder"
            )
        return None


@dataclass(frozen=True)
class Sandbox:
    """One session's sandbox. A new object is made for each call, so that it reflects the files as they are then."""

    host: HostPaths
    workspace: Path
    folder: Path
    """Holds the /tmp and the home of the session and its subagents."""
    outputs: Path
    """Holds the output files of this one session's commands."""
    isolation: Isolation
    is_strict: bool = False
    """Whether no command may leave the sandbox, even with approval."""
    is_read_only: bool = False

    @property
    def way_out(self) -> str:
        """What the model is told to do when the sandbox stops it."""
        if self.is_read_only:
            return f"While you plan, only /tmp and ~ are writable, and no command may leave. {PRESENT_THE_PLAN}"
        if self.is_strict:
            return "No command can leave the sandbox here, so tell the user what you need"
        return "If you need to go outside, use Bash with `unsandboxed: true`, and the user will be asked"

    @cached_property
    def git(self) -> str | None:
        """The git that the worker runs. It is never one in the workspace, which a command could have put there."""
        return _git_outside(self.workspace, os.environ.get("PATH"))

    @cached_property
    def home(self) -> Path:
        """The session's own home is mounted at the path of the user's, so that programs find their installations."""
        user_has_home = self.host.home != TOP and self.host.home.is_dir()
        return self.host.home if user_has_home else _SPARE_HOME

    @cached_property
    def view(self) -> View:
        """The layers in the module's docstring. The mounts for git's files need a scan, so `mounts` adds those."""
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
        # Make a write beside the project fail. It would land in the session's own home, where the user never looks.
        beside = (self.top or self.workspace).parent
        if beside not in view.mounts and view.at(beside).is_own:
            view.mounts[beside] = Mount("hidden")
        for path, real_path in host.writable.items():
            view.mounts[real_path] = Mount("write", real_path)
            view.show(path, real_path)

        found = toolchains(host.home, (*host.private, host.root, TMP), self._writable_by_any_session, self.workspace)
        # With the network, a program downloads into the session's own home. A read-only cache there would stop it.
        left_out = set() if self.isolation == "offline" else found.caches
        programs = [(path, real_path) for path, real_path in found.shown.items() if path not in left_out]
        for path, real_path in (*host.readable.items(), *programs, *self._skills()):
            view.show(path, real_path)
        if self.isolation == "online" and RESOLVER.exists():
            view.show(RESOLVER.resolve(), RESOLVER.resolve())

        secret = {*host.state, *found.credentials}
        exempt = {*self.workspace.parents, *host.readable.values()}
        for path in sorted(secret - exempt):
            view.hide(path)
        personal = (Path(os.path.realpath(path)) for path in self._personal_instructions)
        for path in (*self._files_the_worker_trusts(), *personal):
            view.protect(path)
        if self.is_read_only:
            view.protect_all()
        return view

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """The environment of a command. An XDG folder outside home is dropped, so that its default in home is used."""
        elsewhere = {name for name in _XDG_VARIABLES & given.keys() if not Path(given[name]).is_relative_to(self.home)}
        dropped = _DROPPED_VARIABLES | elsewhere
        environment = {name: value for name, value in given.items() if name not in dropped}
        environment["TMPDIR"] = "/tmp"
        if self.home == _SPARE_HOME:
            environment["HOME"] = str(self.home)
        return environment

    def make_guard(self, earlier: Guard | None) -> Guard:
        """Find the repositories that a command could write to. An earlier guard of this workspace serves as a cache."""
        guard = self._empty_guard()
        guard.listing = scan(guard.writable, guard.unwritable, earlier.listing if earlier else {})
        if earlier:
            guard.settings = dict(earlier.settings)
        guard.made_by_session = read_made_by_session(self.folder)
        guard.record_rule_files(self.workspace, self._personal_instructions)
        guard.record_existing()
        return guard

    def note_use(self) -> None:
        """Record that the session's folder is in use. An unused folder is deleted after some days."""
        (self.folder / SUPERVISORS).mkdir(parents=True, exist_ok=True, mode=0o700)
        os.utime(self.folder / SUPERVISORS)

    def mounts(self, guard: Guard) -> dict[Path, Mount]:
        """All the mounts of one command. This also makes the folders on the host that they need."""
        view = View()
        view.mounts = dict(self.view.mounts)
        self.note_use()
        for path, (kind, version) in guard.recorded.items():
            if version is None and path.parts[-2:] == (".git", "hooks"):
                path.mkdir(exist_ok=True)  # A folder must exist to be mounted.
            is_whole_workspace = kind == "hooks" and self.workspace.is_relative_to(path)
            if not (path.is_symlink() or is_whole_workspace):
                view.protect(path)
        if self.git:
            self._add_git_config(view, self.git)
        view.pin_parents()
        self._prepare_mount_points(view)
        return view.mounts

    def guards(self, real_path: Path) -> bool:
        """Whether a file tool must not write here, because the user's git or Claude Code could then run a program.

        No check runs after a file tool, so this also refuses a write that would make a new repository or hook.
        """
        if str(real_path).lower().endswith(tuple(f"/{name}" for name in RULE_FILES)):
            return True
        if real_path in self._personal_instructions:
            return True
        guard = self._empty_guard()
        above = [folder for folder in real_path.parents if any(map(folder.is_relative_to, guard.writable))]
        for folder in above:
            if guard.user_hooks_path and (folder / ".git").exists():
                hooks = hook_folders(folder, guard.user_hooks_path)
                if any(real_path.is_relative_to(one) and one != folder for one in hooks):
                    return True
            # Refuse if the folder is a git folder, or would become one by gaining the path's next name.
            next_name = real_path.parts[len(folder.parts)].lower()
            _, names = list_folder(str(folder))
            if next_name == ".git" or is_git_folder(str(folder), [*names, next_name]):
                return True
        # The repositories above the path may name it, by `core.hooksPath`, an include or a link.
        git_folders = [*(folder / ".git" for folder in above), *(self._git_folders or ())]
        guard.listing = scan(map(str, git_folders), guard.unwritable, {})
        guard.record_existing()
        protected = (path for path in guard.recorded if not self.workspace.is_relative_to(path))
        return any(real_path.is_relative_to(path) for path in protected)

    # The parts of the view

    @cached_property
    def top(self) -> Path | None:
        """The top of the git working tree that the sandbox shows, if any.

        A tree above the workspace is shown only if the session has the worker's whole workspace, so that a session in a
        subfolder cannot see its neighbours. It is never shown if it holds the user's home or /tmp.
        """
        top = repository_of(self.workspace)
        if top is None or top == self.workspace:
            return top
        is_too_wide = any(path.is_relative_to(top) for path in (self.host.home, TMP))
        return top if self.workspace == self.host.root and not is_too_wide else None

    @cached_property
    def _git_folders(self) -> tuple[Path, Path] | None:
        return git_folders_of(self.top, self.git) if self.top else None

    def _add_repository(self, view: View) -> None:
        if not (self.top and self._git_folders):
            return
        own, common = self._git_folders
        # Without the rest of the tree, git would report its files as deleted.
        view.show(self.top, self.top)
        view.mounts[common] = Mount("write", common)
        # Other worktrees may be hidden. Git would take them for deleted and prune their records, so protect those.
        for record in common.glob("worktrees/*/gitdir"):
            tree = Path(os.fsdecode(read_if_present(record) or b"") if record.is_file() else "")
            # A worktree that does not exist on the host lies in the session's own /tmp or home.
            is_ours = record.parent == own or tree.is_relative_to(self.workspace) or not os.path.lexists(tree)
            if not is_ours and record.parent == record.parent.resolve():
                view.protect(record.parent)

    @property
    def _writable_by_any_session(self) -> tuple[Path, ...]:
        """Where a command of any session may have left a link."""
        # If all of home counted, then no toolchain's links could be followed.
        root_holds_home = self.host.home.is_relative_to(self.host.root)
        workspaces = self.workspace if root_holds_home else self.host.root
        return (workspaces, *self.host.writable.values())

    def _skills(self) -> Iterable[tuple[Path, Path]]:
        """The folders of skills, whose scripts must run, with their real paths. A personal skill is often a link."""
        for parent in _SKILL_PARENTS:
            if self.host.personal_skills and (personal := self.host.home / parent / "skills").is_dir():
                yield from ((path, path.resolve()) for path in (personal, *_linked_skills(personal)))
            shared = (worker_folder_of(self.workspace) or self.workspace) / parent / "skills"
            if shared.is_dir() and shared == shared.resolve():
                yield shared, shared

    def _files_the_worker_trusts(self) -> Iterable[Path]:
        """Files in the workspace that the worker itself runs or obeys. A project's .venv often holds its Python."""
        dawam_package = Path(__file__).parents[2]
        for path in (
            Path(sys.prefix),
            Path(sys.base_prefix),
            dawam_package,
            *(self.workspace / name for name in RULE_FILES),
        ):
            real_path = Path(os.path.realpath(path))
            if self.workspace in real_path.parents:
                yield real_path

    @cached_property
    def _personal_instructions(self) -> list[Path]:
        """These files, and the links on the way to them, may lie in the workspace as dotfiles do. Some do not exist."""
        return [path for name in PERSONAL_INSTRUCTIONS for path in _spellings(self.host.home / name)]

    def _empty_guard(self) -> Guard:
        access = {path: mount.access for path, mount in self.view.mounts.items() if not mount.is_own}
        writable = [path for path in access if access[path] == "write"]
        unwritable = [path for path in access if access[path] != "write" and set(path.parents) & set(writable)]
        hooks_path = user_hooks_path(self.git, self.workspace) if self.git else None
        return Guard(self.git, list(map(str, writable)), set(map(str, unwritable)), {}, hooks_path)

    def _add_git_config(self, view: View, git: str) -> None:
        config, pattern_files = user_config_for_sandbox(git, self.workspace)
        copy = self.folder / "gitconfig"
        if (present := read_if_present(copy)) != config:
            # An unconditional write could replace the file while another command is mounting it.
            write_if_unchanged(copy, config, present)
        if view.at(self.home / ".gitconfig").is_own:
            view.mounts[self.home / ".gitconfig"] = Mount("read", copy, is_own=True)
        for path in pattern_files:
            view.show(path, path.resolve())

    def _prepare_mount_points(self, view: View) -> None:
        """Make the session's own folders, and remove any link or file that a command has left in a mount's way."""
        for point, (access, source, is_own) in sorted(view.mounts.items(), key=lambda one: one[0].parts):
            above = view.mounts.get(point.parent)
            if above and above.source and above.is_own:
                existing = above.source / point.name
                if existing.is_symlink() or (existing.is_file() and (source or point).is_dir()):
                    existing.unlink(missing_ok=True)
            if is_own and source and access == "write":
                source.mkdir(exist_ok=True, mode=0o700)


@lru_cache(maxsize=1024)
def _git_outside(workspace: Path, _path: str | None) -> str | None:
    """`_path` is the value of PATH, and is only part of the cache's key."""
    return shutil.which("git", path=path_outside(workspace))


def _spellings(path: Path) -> list[Path]:
    """The real path, and then the path with one more of its links in it each time, back to the path as given."""
    paths = [path]
    with suppress(OSError, StopIteration):
        for _ in range(_MOST_LINKS):
            link = next(filter(os.path.islink, (*reversed(path.parents), path)))
            path = Path(os.path.normpath(link.parent / link.readlink()), path.relative_to(link))
            paths.append(path)
    return list(dict.fromkeys([Path(os.path.realpath(paths[0])), *reversed(paths)]))


def _linked_skills(top: Path) -> Iterable[Path]:
    """The links to skills, also in folders that group skills. A link inside a skill is left out, and shows nothing."""
    for folder, subfolders, files in os.walk(top):
        is_skill = Path(folder) != top and "skill.md" in map(str.lower, files)
        if is_skill:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != "node_modules"]
        yield from (path for name in subfolders if (path := Path(folder, name)).is_symlink())
