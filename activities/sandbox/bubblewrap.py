"""Turns a view into bubblewrap's command line."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .links import open_without_links
from .repositories import Guard
from .view import Mount

_MOST_ARGUMENTS = 9000
"""A limit of bubblewrap's."""


@dataclass(frozen=True)
class Launch:
    """All that a supervisor needs to run a command in a sandbox."""

    bwrap: Path
    mounts: Mapping[Path, Mount]
    workspace: Path
    folder: Path
    """The session's own."""
    network: Literal["host", "session", "command"]
    """Whose network the command gets."""
    guard: Guard | None = None

    @contextmanager
    def command_line(
        self, program: Sequence[str], environment: Mapping[str, str]
    ) -> Iterator[tuple[list[str], dict[str, str], list[int]]]:
        """The words, bubblewrap's own environment, and the files that it must inherit.

        Sources are given as open files. Given by name, one could be swapped for a link by a command that is running.
        """
        words = [str(self.bwrap), "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        words += ["--cap-drop", "ALL"]  # Or root could unmount what hides a folder.
        words += ["--unshare-net"] * (self.network == "command") + ["--chdir", str(self.workspace)]
        # Bubblewrap starts outside the sandbox, and these variables could have it load a library from the workspace.
        outside = {name: value for name, value in environment.items() if not name.startswith("LD_")}
        for name in environment.keys() - outside.keys():
            words += ["--setenv", name, environment[name]]
        seals, descriptors = [], []
        with ExitStack() as stack:
            for point, (access, source, _) in sorted(self.mounts.items(), key=lambda one: one[0].parts):
                if source:
                    descriptors.append(open_without_links(source))
                    stack.callback(os.close, descriptors[-1])
                    words += ["--bind-fd" if access == "write" else "--ro-bind-fd", str(descriptors[-1]), str(point)]
                elif access != "hidden":
                    words += [f"--{access}", str(point)]
                elif point.is_dir():
                    words += ["--tmpfs", str(point)]
                    seals += ["--remount-ro", str(point)]
                else:
                    words += ["--ro-bind", os.devnull, str(point)]
            words += [*seals, "--", *program]
            if len(words) > _MOST_ARGUMENTS:
                cause = "the workspace holds more git repositories than the sandbox can protect. Choose a smaller one"
                raise OSError(errno.E2BIG, cause)
            yield words, outside, descriptors
