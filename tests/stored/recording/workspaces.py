"""Workspaces with the same path on every machine, since open calls, hosting records and checkpoints store theirs."""

import fcntl
import os
import shutil
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path("/tmp/dawam-stored")


@contextmanager
def fixed_workspace(name):
    """An empty folder, which is deleted afterwards. Processes that want one take turns."""
    with suppress(FileExistsError):
        ROOT.mkdir()
        ROOT.chmod(0o1777)  # It stays, and another user may run the tests next.
    with ExitStack() as stack:
        lock = os.open(ROOT, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        workspace = ROOT / name
        shutil.rmtree(workspace, ignore_errors=True)  # A process that was killed has left it.
        workspace.mkdir()
        stack.callback(shutil.rmtree, workspace)
        yield workspace
