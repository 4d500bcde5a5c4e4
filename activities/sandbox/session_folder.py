"""The folder on the host that holds what lasts of a session's sandbox, and when that folder is deleted.

    tmp/, home/                 the session's own /tmp and home
    gitconfig                   the part of the user's git configuration that commands see
    supervisors/PID.NAMESPACE   one file for each supervisor, which keeps it locked for as long as it lives
    lock                        held to list or add supervisors, to test `approved`, and to delete an unused folder
    made                        the paths of `Guard.made_by_session`, each ending in NUL
    notes                       what the guard has disabled, until a command's result reports it
    approved                    locked while a command runs outside the sandbox. Its ctime is when the last one ended

The mtime of `supervisors/` is the time of the folder's last use.
"""

import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from dawam.store.locks import is_locked, locked

SUPERVISORS = "supervisors"
KEPT_DAYS = 7


def folder_of(claims: Path) -> Path:
    """The sandbox's folder, given the folder of the root session's claims."""
    return claims / "sandbox"


def living_supervisors(folder: Path) -> list[Path]:
    """The files of the supervisors that still run. The other files are deleted. The caller holds the folder's lock."""
    living = []
    for entry in (folder / SUPERVISORS).iterdir():
        if is_locked(entry, exclusively=True):
            living.append(entry)
        else:
            entry.unlink()
    return living


def read_made_by_session(folder: Path) -> set[Path]:
    """What the guards of the session's commands have found so far for `Guard.made_by_session`."""
    try:
        return set(map(Path, os.fsdecode((folder / "made").read_bytes()).split("\0")[:-1]))
    except FileNotFoundError:
        return set()


def delete(folder: Path) -> None:
    """This also ends any process that is left in the sandbox, since its supervisor finds its own file gone."""
    # Read-only folders, such as those of Go's cache, cannot be emptied.
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink() and path.stat().st_mode & stat.S_IRWXU != stat.S_IRWXU:
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def delete_unused(operations: Path) -> None:
    """Delete the folders that have not been used for `KEPT_DAYS`, and in which nothing still runs."""
    for supervisors in operations.glob(f"*/sandbox/{SUPERVISORS}"):
        folder = supervisors.parent
        with suppress(FileNotFoundError), locked(folder / "lock"):
            is_old = supervisors.stat().st_mtime < time.time() - KEPT_DAYS * 86400
            if is_old and not living_supervisors(folder):
                delete(folder)
