"""A workspace's AGENTS.md."""

import os
from pathlib import Path

from ...session.text import clean
from .files import UnusableFileError, read_text
from .sandbox import Sandbox

MAX_CHARACTERS = 64_000


def read_instructions(workspace: Path, sandbox: Sandbox | None) -> tuple[str, tuple[str, ...]]:
    """The text for the system prompt, and warnings."""
    path = workspace / "AGENTS.md"
    if not os.path.lexists(path):
        return "", ()
    try:
        text = read_text(path, workspace, sandbox, MAX_CHARACTERS + 1)
    except UnusableFileError as error:
        return "", (clean(f"{path} was left out: {error}"),)
    if len(text) > MAX_CHARACTERS:
        warning = f"{path} was cut to its first {MAX_CHARACTERS} characters. Shorten it, or move parts into skills"
        return f"{text[:MAX_CHARACTERS]}\n[Cut here. The rest is in AGENTS.md]", (clean(warning),)
    return text.lstrip("\n").rstrip(), ()
