"""Decides from the worker's settings and the session's whether a call gets a sandbox, and makes that sandbox."""

import os
import pwd
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from cachetools import LRUCache

from dawam.activities.operations.base import ToolContext
from dawam.activities.operations.claim import output_folder
from dawam.activities.programs import cache_folder
from dawam.config import Config, config_file, flag
from dawam.session.calls.operations import Confinement
from dawam.session.errors import DawamError, UsageError
from dawam.session.settings.configuration import Isolation
from dawam.session.settings.fields import SandboxLevel
from dawam.store.blobs.base import session_key
from dawam.store.cache import weighted_cache

from .bubblewrap import Launch
from .contents import HostPaths, Sandbox
from .guard import Guard
from .probing import Support, support
from .session_folder import folder_of
from .view import TOP, Mount

_REMEMBERED_FOLDERS = 500_000
"""The size of the cache of scans, in folders, for all workspaces together."""


class Sandboxes:
    """Each worker has one of these, for all its sessions."""

    def __init__(self, config: Config, root: Path, *, personal_skills: bool = True) -> None:
        self.setting = config.sandbox
        """Which calls run in the sandbox. True: all. None: all but those that a person or a rule lets leave.
        False: only those of a session whose own settings need a sandbox."""
        self.isolation: Isolation = "online" if config.sandbox_network else "offline"
        self._claims = config.folder().resolve() / "operations"
        self.paths = HostPaths(
            root=root.resolve(),
            home=Path.home().resolve(),
            private=_private_folders(),
            state=_dawam_files(config),
            readable=_paths_in_setting("sandbox_read", config.sandbox_read),
            writable=_paths_in_setting("sandbox_write", config.sandbox_write),
            personal_skills=personal_skills,
        )
        self._guards: LRUCache[str, Guard] = weighted_cache(_REMEMBERED_FOLDERS, lambda guard: len(guard.listing) + 100)
        self._lock = threading.Lock()

    def problem(self, workspace: Path) -> str | None:
        """Why commands cannot have a sandbox in this workspace. The first call may have to fetch bubblewrap."""
        return self.paths.why_unfit(workspace) or self.support.problem

    @property
    def level(self) -> SandboxLevel:
        """The worker's setting, as a session records it."""
        return "default" if self.setting is None else self.setting

    @cached_property
    def support(self) -> Support:
        return support(self.paths.root)

    def open(
        self, workspace: Path, session: str, confinement: Confinement | None = None, root: str | None = None
    ) -> Sandbox | None:
        """The sandbox for one call, or None if the call runs without one.

        A subagent shares the sandbox of its `root` session. With no `confinement`, the worker's settings decide.
        """
        confinement = confinement or self.confinement(None)
        if confinement.isolation == "none":
            return None
        return Sandbox(
            host=self.paths,
            workspace=workspace.resolve(),
            folder=self.folder(root or session),
            outputs=output_folder(self._claims / session_key(session)),
            isolation=confinement.isolation,
            is_strict=confinement.is_strict,
            is_read_only=confinement.is_read_only,
        )

    def folder(self, root: str) -> Path:
        return folder_of(self._claims / session_key(root))

    def of(self, context: ToolContext) -> Sandbox | None:
        return self.open(context.workspace, context.session, context.confinement, context.root)

    def confinement(self, needed: Isolation | None, *, strict: bool = False, read_only: bool = False) -> Confinement:
        """The stricter of the worker's sandbox and the one that a session needs."""
        if self.setting is False and needed is None:
            return Confinement(isolation="none")
        isolation = "offline" if needed == "offline" else self.isolation
        return Confinement(isolation=isolation, is_strict=strict or self.setting is True, is_read_only=read_only)

    def launch(self, sandbox: Sandbox) -> Launch:
        """Scan the workspace, and work out all that a supervisor needs to run one command in the sandbox."""
        if problem := self.problem(sandbox.workspace):
            raise DawamError(f"Not run: no sandbox can be had here: {problem}. {sandbox.way_out}")
        with self._lock:
            earlier = self._guards.get(str(sandbox.workspace))
        guard = sandbox.make_guard(earlier)
        if not sandbox.is_read_only:  # Its scan is empty, and would displace the one that later commands need.
            with self._lock:
                self._guards[str(sandbox.workspace)] = guard
        network: Literal["host", "session", "command"]
        if sandbox.isolation == "online":
            network = "host"
        elif self.support.shares_loopback:
            network = "session"
        else:
            network = "command"
        return Launch(self.support.bwrap, sandbox.mounts(guard), sandbox.workspace, sandbox.folder, network, guard)

    def launch_once(self, sandbox: Sandbox) -> Launch:
        """A launch for the worker's own look at the workspace. Its /tmp, home and loopback are empty and unshared."""
        mounts = {point: Mount("tmpfs") if mount.is_own else mount for point, mount in sandbox.view.mounts.items()}
        return Launch(self.support.bwrap, mounts, sandbox.workspace, sandbox.folder, "command")


def _dawam_files(config: Config) -> frozenset[Path]:
    """Where Dawam keeps its state, settings and programs on this machine."""
    state = [config.folder(), config_file().parent, config_file(), cache_folder()]
    if config.mcp_config:
        state.append(config.mcp_config)
    if config.store and "://" not in (store := config.store.removeprefix("file://")):
        state.append(Path(store))
    return _real_paths(state)


def _private_folders() -> tuple[Path, ...]:
    """The folders that hold users' own files, or the sockets of the host's services."""
    homes = [Path.home(), Path("/home"), Path("/root"), *TOP.glob("mnt/?/Users")]  # The last are for WSL.
    with suppress(KeyError):  # A container's user may have no entry.
        homes.append(Path(pwd.getpwuid(os.getuid()).pw_dir))
    settings = [Path(os.environ.get(name) or TOP) for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME")]
    return tuple(sorted(_real_paths([*homes, *settings, Path("/run"), Path("/var/run")])))


def _paths_in_setting(setting: str, paths: Iterable[Path]) -> dict[Path, Path]:
    """The absolute form of each path that a setting names, with its real path."""
    named = {Path(os.path.abspath(path.expanduser())): path.expanduser().resolve() for path in paths}  # noqa: PTH100
    if missing := [path for path in named if not path.exists()]:
        raise UsageError(f"{flag(setting)}: there is no {missing[0]}")
    return named


def _real_paths(paths: Iterable[Path]) -> frozenset[Path]:
    # In some containers a user's home is /, which cannot be hidden.
    return frozenset(path.expanduser().resolve() for path in paths) - {TOP}
