"""Finds out, once for each process, whether this machine can sandbox a command."""

import shutil
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from dawam.activities.programs import fetched, path_outside
from dawam.activities.tools.bash.supervisor.starting import start_supervisor
from dawam.activities.tools.bash.supervisor.supervising import Request
from dawam.session.text import one_line
from dawam.store.blobs.disk import read_if_present

from .bubblewrap import Launch
from .session_folder import SUPERVISORS
from .view import TOP, View

_PACKAGE = "bubblewrap >=0.10"
_TIMEOUT_SECONDS = 20
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Support:
    """What this machine can do."""

    bwrap: Path = Path()
    shares_loopback: bool = False
    """Whether a session's commands can share a loopback. They cannot where only bubblewrap itself may make namespaces,
    as under Ubuntu's AppArmor profile for it."""
    problem: str | None = None
    """Why no sandbox can be made."""


def support(root: Path) -> Support:
    """`root` is the worker's workspace. A bubblewrap inside it is not used, since a command could have put it there."""
    if sys.platform != "linux":
        return Support(problem="it needs Linux")
    with _one_at_a_time:
        # If the workspace is /, then no folder on PATH is outside it, so all of PATH is searched.
        search_path = None if root == TOP else path_outside(root)
        return _support(shutil.which("bwrap", path=search_path))


@cache
def _support(installed: str | None) -> Support:
    if installed:
        found = _probe(Path(installed))
        # A bubblewrap from before 2024 lacks the option that mounts an open file.
        is_too_old = "Unknown option" in (found.problem or "")
        if not is_too_old:
            return found
    try:
        return _probe(fetched("bubblewrap", _PACKAGE, "", "bubblewrap") / "bin" / "bwrap")
    except OSError as error:
        return Support(
            problem=f"it needs bubblewrap 0.10 or later, which could not be fetched ({one_line(str(error), 200)}). "
            "Install it, as with: apt install bubblewrap"
        )


def _probe(bwrap: Path) -> Support:
    if _trial_error(bwrap, "session") is None:
        return Support(bwrap, shares_loopback=True)
    if (error := _trial_error(bwrap, "command")) is None:
        return Support(bwrap)
    return Support(
        problem=f"bubblewrap failed ({one_line(error, 300)}). It needs unprivileged user namespaces: allow them "
        "by sysctl, in AppArmor or in the container's profile"
    )


def _trial_error(bwrap: Path, network: Literal["session", "command"]) -> str | None:
    """Run a command that does nothing, in the same way as any other. Returns the error, or None if it worked."""
    with tempfile.TemporaryDirectory(prefix="dawam-") as name, tempfile.TemporaryFile() as lock:
        folder = Path(name)
        (folder / SUPERVISORS).mkdir()
        request = Request(
            program=["/bin/sh", "-c", ":"],
            environment={"PATH": "/usr/bin:/bin"},
            workspace=TOP,
            output=folder / "output",
            latest=folder / "latest",
            report=folder / "report",
            cancel_marker=folder / "cancel",
            timeout=_TIMEOUT_SECONDS,
            sandbox=Launch(bwrap, View().mounts, TOP, folder, network),
        )
        with start_supervisor(request, b"", lock.fileno()) as pipe:
            traceback = pipe.read()
        if (read_if_present(request.report) or b"").startswith(b"exited 0 "):
            return None
        error = read_if_present(request.output) or traceback[-200:]
        return error.decode(errors="replace") or "it gave no cause"
