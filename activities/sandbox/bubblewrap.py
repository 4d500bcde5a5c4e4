"""Turns a view into bubblewrap's command line."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .guard import Guard
from .view import Mount, open_without_links

_MOST_ARGUMENTS = 9000
"""A limit of bubblewrap's."""


@dataclass(frozen=True)
class Launch:
    """All that a supervisor needs to run a command in a sandbox."""

    bwrap: Path
    mounts: Mapping[Path, Mount]
    workspace: Path
    folder: Path
    """The session's folder: see `session_folder.py`."""
    network: Literal["host", "session", "command"]
    """Which network the command gets: the host's, the session's loopback, or a loopback of its own."""
    guard: Guard | None = None

    @contextmanager
    def command_line(
        self, program: Sequence[str], environment: Mapping[str, str]
    ) -> Iterator[tuple[list[str], dict[str, str], list[int]]]:
        """Yields bubblewrap's command line, its own environment, and the file descriptors that it must inherit.

        Each mount's source is passed as an open file. If it were passed by name, another command that is still running
        could swap it for a link.
        """
        words = [str(self.bwrap), "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        words += ["--cap-drop", "ALL"]  # Otherwise root could unmount what hides a folder.
        if self.network == "command":
            words.append("--unshare-net")
        words += ["--chdir", str(self.workspace)]
        # Bubblewrap starts outside the sandbox, and these variables could have it load a library from the workspace.
        outside = {name: value for name, value in environment.items() if not name.startswith("LD_")}
        for name in environment.keys() - outside.keys():
            words += ["--setenv", name, environment[name]]
        # A hidden folder is an empty tmpfs. It is made read-only last, since further mounts may go inside it.
        remounts, descriptors = [], []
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
                    remounts += ["--remount-ro", str(point)]
                else:
                    words += ["--ro-bind", os.devnull, str(point)]
            words += [*remounts, "--", *program]
            if len(words) > _MOST_ARGUMENTS:
                cause = "the workspace holds more git repositories than the sandbox can protect. Choose a smaller one"
                raise OSError(errno.E2BIG, cause)
            yield words, outside, descriptors
