"""Where a session's /tmp and home are kept on its host, and how they end."""

import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from dawam.store.locks import locked

from .running import SUPERVISORS, living_supervisors

KEPT_DAYS = 7


def folder_of(claims: Path) -> Path:
    return claims / "sandbox"


def delete(folder: Path) -> None:
    """Any process that is left in the sandbox ends too, since its supervisor finds its own file gone."""
    # Go's cache, for one, has read-only folders.
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink() and ~path.stat().st_mode & stat.S_IRWXU:
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def delete_unused(operations: Path) -> None:
    """Delete the folders that have not been used for `KEPT_DAYS`."""
    for supervisors in operations.glob(f"*/sandbox/{SUPERVISORS}"):
        with suppress(FileNotFoundError), locked(supervisors.parent / "lock"):
            is_old = supervisors.stat().st_mtime < time.time() - KEPT_DAYS * 86400
            if is_old and not living_supervisors(supervisors.parent):
                delete(supervisors.parent)
