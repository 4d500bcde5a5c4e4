"""The folders that a worker makes for sessions which must not share its own."""

from pathlib import Path

from dawam.session.settings.fields import OWN_FOLDERS


def worker_folder_of(workspace: Path) -> Path | None:
    """For a session's own folder: the worker's, whose instructions, skills, agents and rules hold there too."""
    return workspace.parent.parent if workspace.parent.name == OWN_FOLDERS else None


def make_own_folder(workspace: Path) -> None:
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace.parent / ".gitignore").write_text("*\n")
