"""The files with instructions for working in a workspace: AGENTS.md, or else CLAUDE.md."""

import os
from pathlib import Path

from dawam.activities.sandbox.contents import Sandbox
from dawam.activities.tools.files.access import FileScope, UnusableFileError, folders_down_to, read_text
from dawam.session.text import clean

MAX_CHARACTERS = 64_000
_NAMES = ("AGENTS.md", "CLAUDE.md")


def read_instructions(
    workspace: Path, sandbox: Sandbox | None, *, confined: bool = False, top: Path | None = None
) -> tuple[str, tuple[str, ...]]:
    """The text for the system prompt, and warnings. It takes one file from each folder, from `top` down."""
    parts, warnings = [], []
    for folder, scope in folders_down_to(workspace, top, FileScope(sandbox, confined)):
        if not (path := next((folder / name for name in _NAMES if os.path.lexists(folder / name)), None)):
            continue
        name = os.path.relpath(path, workspace)
        try:
            text = read_text(path, workspace, scope, MAX_CHARACTERS + 1)
        except UnusableFileError as error:
            warnings.append(f"{path} was left out: {error}")
            continue
        if len(text) > MAX_CHARACTERS:
            warnings.append(
                f"{path} was cut to its first {MAX_CHARACTERS} characters. Shorten it, or move parts into skills"
            )
            text = f"{text[:MAX_CHARACTERS]}\n[Cut here. The rest is in {name}]"
        if text := text.lstrip("\n").rstrip():
            parts.append(f"Instructions from the workspace's {name}:\n\n{text}")
    return "\n\n".join(parts), tuple(map(clean, warnings))
