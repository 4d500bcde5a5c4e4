"""The file system as a sandbox shows it: a table of mounts, in which the deepest mount above a path decides.

A `real_path` is a path on the host with no symbolic link in it.
"""

import errno
import os
from pathlib import Path
from typing import Literal, NamedTuple

TOP = Path("/")
_MOST_LINKS = 40


class Mount(NamedTuple):
    access: Literal["read", "write", "hidden", "dev", "proc", "tmpfs"]
    source: Path | None = None
    """The real path of the host's file or folder that is shown."""
    is_own: bool = False
    """Whether the source belongs to the session, as its /tmp and its home do."""


class View:
    def __init__(self) -> None:
        self.mounts = {TOP: Mount("read", TOP), Path("/dev"): Mount("dev"), Path("/proc"): Mount("proc")}

    def at(self, path: Path) -> Mount:
        """The access and the source of one path, which must have no link in it."""
        point = self._mount_point(path)
        access, source, is_own = self.mounts[point]
        if source:
            source = source.joinpath(*path.parts[len(point.parts) :])
        return Mount(access, source, is_own)

    def shows(self, path: Path) -> bool:
        """Whether the host's own file is what a command finds at this path."""
        mount = self.mounts[self._mount_point(path)]
        return mount.source is not None and not mount.is_own

    def resolve(self, path: Path) -> Path:
        """Follow the links in a path as a command in the sandbox would."""
        resolved, names, links = TOP, list(reversed(path.parts[1:])), 0
        while names:
            name = names.pop()
            following = resolved.parent if name == ".." else resolved / name
            source = self.at(following).source
            if not (source and os.path.islink(source)):  # noqa: PTH114
                resolved = following
                continue
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target = resolved / source.readlink()
            resolved, names = TOP, [*names, *reversed(target.parts[1:])]
        return resolved

    def show(self, path: Path, real_path: Path) -> None:
        """Make a file or folder readable. If a hidden link leads from `path` to it, show it at `path` too."""
        if not self.shows(real_path):
            self.mounts[real_path] = Mount("read", real_path)
        if path != real_path and not self.shows(named := self.resolve(path)):
            self.mounts[named] = Mount("read", real_path)

    def hide(self, real_path: Path) -> None:
        """Hide a file or folder, both at its own path and inside any mount that shows it at another."""
        if self.shows(real_path) and os.path.lexists(real_path):
            self.mounts[real_path] = Mount("hidden")
        for point, (_, source, is_own) in list(self.mounts.items()):
            if source is None or source == point or is_own:
                continue
            if real_path.is_relative_to(source) and real_path.exists():
                self.mounts[point / real_path.relative_to(source)] = Mount("hidden")

    def protect(self, real_path: Path) -> None:
        """Make a file or folder read-only, if a command could otherwise write to it."""
        if self.shows(real_path) and self.at(real_path).access == "write" and real_path.exists():
            self.mounts[real_path] = Mount("read", real_path)

    def protect_all(self) -> None:
        """Make every file of the host read-only. The session's own stay as they are."""
        for point, mount in self.mounts.items():
            if mount.access == "write" and not mount.is_own:
                self.mounts[point] = mount._replace(access="read")

    def pin_parents(self) -> None:
        """Make a mount point of each writable folder above a mount, since a mount point cannot be renamed.

        Otherwise a command could move a protected file away with its folder, and put another in its place.
        """
        for point in list(self.mounts):
            folder = point.parent
            while folder not in self.mounts and (mount := self.at(folder)).access == "write":
                self.mounts[folder] = mount
                folder = folder.parent

    def _mount_point(self, path: Path) -> Path:
        while path not in self.mounts:
            path = path.parent
        return path


def open_without_links(real_path: Path | str) -> int:
    """Open a path that a running command may swap for a link at any moment, and fail if it has done so.

    The descriptor only names the file, and /proc says where the path really led. So this works only on Linux.
    """
    descriptor = os.open(real_path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{descriptor}") != str(real_path):  # noqa: PTH115
        os.close(descriptor)
        raise OSError(errno.ELOOP, "A link has taken the place of a folder", str(real_path))
    return descriptor
