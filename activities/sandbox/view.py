"""The file system as a sandbox shows it: a table of mounts, in which the deepest one above a path decides."""

import errno
import os
from pathlib import Path
from typing import Literal, NamedTuple

TOP = Path("/")
_MOST_LINKS = 40


class Mount(NamedTuple):
    access: Literal["read", "write", "hidden", "dev", "proc", "tmpfs"]
    source: Path | None = None
    """The host's file or folder that is shown, free of links."""
    is_own: bool = False
    """The source belongs to the session, as its /tmp and its home do."""


class View:
    def __init__(self) -> None:
        self.mounts = {TOP: Mount("read", TOP), Path("/dev"): Mount("dev"), Path("/proc"): Mount("proc")}

    def at(self, path: Path) -> Mount:
        """What is at a path that is free of links, as if that were a mount of its own."""
        point = self._mount_point(path)
        access, source, is_own = self.mounts[point]
        return Mount(access, source and source.joinpath(*path.parts[len(point.parts) :]), is_own)

    def shows(self, path: Path) -> bool:
        """Whether the host's own file is what a command finds at this path."""
        mount = self.mounts[self._mount_point(path)]
        return mount.source is not None and not mount.is_own

    def resolve(self, path: Path) -> Path:
        """Follow links as a command would."""
        resolved, names, links = TOP, list(reversed(path.parts[1:])), 0
        while names:
            name = names.pop()
            following = resolved.parent if name == ".." else resolved / name
            source = self.at(following).source
            if not (source and os.path.islink(source)):  # noqa: PTH114
                resolved = following
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            else:
                resolved, names = TOP, [*names, *reversed((resolved / source.readlink()).parts[1:])]
        return resolved

    def show(self, path: Path, real_path: Path) -> None:
        """Make a file or folder readable, also under a name that only a hidden link gives it."""
        if not self.shows(real_path):
            self.mounts[real_path] = Mount("read", real_path)
        if path != real_path and not self.shows(named := self.resolve(path)):
            self.mounts[named] = Mount("read", real_path)

    def hide(self, real_path: Path) -> None:
        """Under each name that it has here."""
        if self.shows(real_path) and os.path.lexists(real_path):
            self.mounts[real_path] = Mount("hidden")
        for point, (_, source, is_own) in list(self.mounts.items()):
            if source and source != point and not is_own and real_path.is_relative_to(source) and real_path.exists():
                self.mounts[point / real_path.relative_to(source)] = Mount("hidden")

    def protect(self, real_path: Path) -> None:
        """Make a file or folder read-only, if a command could have written it."""
        if self.shows(real_path) and self.at(real_path).access == "write" and real_path.exists():
            self.mounts[real_path] = Mount("read", real_path)

    def pin(self) -> None:
        """Make a mount point of each writable folder that lies above one, since a mount point cannot be renamed.

        Otherwise a command could move a protected file away with its folder, and put another in its place.
        """
        for point in list(self.mounts):
            folder = point.parent
            while folder not in self.mounts and (mount := self.at(folder)).access == "write":
                self.mounts[folder], folder = mount, folder.parent

    def _mount_point(self, path: Path) -> Path:
        while path not in self.mounts:
            path = path.parent
        return path
