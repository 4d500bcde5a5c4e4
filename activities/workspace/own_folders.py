"""A session's own folder: a workspace that a worker makes, inside its own, for a session that must not share files."""

from pathlib import Path

from dawam.activities.sandbox import session_folder
from dawam.session.settings.fields import OWN_FOLDERS
from dawam.store.blobs.base import session_key


def worker_folder_of(workspace: Path) -> Path | None:
    """The worker's workspace, if this is a session's own folder. Its instructions, skills, agents and rules apply."""
    return workspace.parent.parent if workspace.parent.name == OWN_FOLDERS else None


def make_own_folder(workspace: Path) -> None:
    workspace.parent.mkdir(parents=True, exist_ok=True)
    (workspace.parent / ".gitignore").write_text("*\n")
    _marker(workspace).touch()
    workspace.mkdir(exist_ok=True)


def delete_own_folder(workspace: Path) -> None:
    """Delete the folder if a worker made it. The path comes from a log, which may be imported. Raises OSError."""
    if not (workspace.is_absolute() and worker_folder_of(workspace) and _marker(workspace).exists()):
        return
    if workspace.is_symlink():
        workspace.unlink()
    session_folder.delete(workspace)
    if workspace.exists():
        raise OSError(f"cannot delete all of {workspace}")
    _marker(workspace).unlink(missing_ok=True)


def _marker(workspace: Path) -> Path:
    """Shows that a worker made the folder, and not a person. It lies outside, where the session cannot delete it."""
    return workspace.with_name(f".made-{session_key(workspace.name)}")
