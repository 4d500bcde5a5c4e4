"""A session's own folder: a workspace that a worker makes, inside its own, for a session that must not share files."""

from pathlib import Path

from dawam.session.settings.fields import OWN_FOLDERS


def worker_folder_of(workspace: Path) -> Path | None:
    """The worker's workspace, if this is a session's own folder. Its instructions, skills, agents and rules apply."""
    return workspace.parent.parent if workspace.parent.name == OWN_FOLDERS else None


def make_own_folder(workspace: Path) -> None:
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace.parent / ".gitignore").write_text("*\n")
