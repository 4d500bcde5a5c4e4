"""The instruction files of a workspace's subfolders, which reach the model after a file tool has worked there.

The system prompt must not change, so such a file travels with the call's result:

1. The request to the host names the files to look for: those of the folders above the call's path, unless the model has
   them already or a rule on `Read` forbids them.
2. The host returns what it finds in `FileUse.instructions`, apart from the result's text.
3. Calls that run side by side may bring the same file. Only the first result to be recorded keeps it.
4. The state remembers the folder until a compaction or a fork takes that result out of the model's context.
"""

import posixpath
from collections.abc import Iterable
from itertools import accumulate
from typing import Literal

from dawam.session.record import Record

NAMES = ("AGENTS.md", "CLAUDE.md")
"""A folder's instructions are in the first of these that it has."""
_MOST_FOLDERS = 32


class InstructionFile(Record):
    path: str
    """Relative to the workspace."""
    text: str | None = None
    """What the model is told. None if the file is unusable, or if the call or its result has the text already."""
    warning: str | None = None
    """For people: why the file was cut or left out."""


class WantedInstructions(Record):
    paths: tuple[str, ...]
    """Relative to the workspace, from the top down."""
    follows_no_links: Literal[True] | None = None
    """Rules on paths apply, and they have judged only these names."""


def possible_files(path: str, workspace: str) -> list[str]:
    """Where the instructions for a file may be, below the top of the workspace."""
    *above, _ = posixpath.relpath(posixpath.join(workspace, path), workspace).split("/")
    if ".." in above:
        return []
    return [f"{folder}/{name}" for folder in accumulate(above[:_MOST_FOLDERS], posixpath.join) for name in NAMES]


def instructions_text(files: Iterable[InstructionFile] | None) -> str:
    return "\n\n".join(file.text for file in files or () if file.text)
