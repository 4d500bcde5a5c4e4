"""Reading the files with standing instructions: a person's own, a workspace's, and those of its subfolders."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from dawam.activities.sandbox.contents import PERSONAL_INSTRUCTIONS, Sandbox
from dawam.activities.tools.files.access import FileScope, UnusableFileError, folders_down_to, locate, read_text
from dawam.session.calls.files_read import FileUse
from dawam.session.calls.instructions import NAMES, InstructionFile, WantedInstructions, instructions_text
from dawam.session.text import clean

from .uploads import FOLDER as UPLOADS

MAX_CHARACTERS = 64_000
_IN_UPLOADS = re.compile(rf"{UPLOADS}(-[0-9a-f]{{6}})?/", re.IGNORECASE)
"""This also covers what a command has unpacked there from an uploaded archive."""


def read_instructions(
    workspace: Path,
    sandbox: Sandbox | None,
    *,
    confined: bool = False,
    top: Path | None = None,
    personal: bool = False,
) -> tuple[str, tuple[str, ...]]:
    """The text for the system prompt, and warnings. The personal file is first, then the folders from `top` down."""
    files = list(_personal(workspace)) if personal else []
    for folder, scope in folders_down_to(workspace, top, FileScope(sandbox, confined)):
        if path := _first_present(folder / name for name in NAMES):
            name = os.path.relpath(path, workspace)
            files.append(_read(path, name, f"Instructions from the workspace's {name}", workspace, scope))
    return instructions_text(files), tuple(file.warning for file in files if file.warning)


def subfolder_instructions(
    wanted: WantedInstructions, use: FileUse, workspace: Path, scope: FileScope
) -> Iterator[InstructionFile]:
    """The instructions to send with the result of a call. Those that do not fit are left for the next call."""
    paths = [workspace / name for name in wanted.paths if not _IN_UPLOADS.match(name)]
    size = 0
    for folder, candidates in groupby(paths, key=lambda path: path.parent):
        if size > MAX_CHARACTERS or not (path := _first_present(candidates)):
            continue
        name = str(path.relative_to(workspace))
        try:
            real_path = locate(path, workspace, scope)
            if wanted.follows_no_links and real_path not in paths:
                raise UnusableFileError("it is reached by a link, and rules on paths apply here")
        except UnusableFileError as error:
            yield _left_out(path, name, error)
            continue
        if str(real_path) != use.path:
            heading = f"Instructions from the workspace's {name}, for the files under {folder.relative_to(workspace)}/"
            file = _read(path, name, heading, workspace, scope)
            size += len(file.text or "")
            if file.text or file.warning:
                yield file
        elif not use.unseen:
            yield InstructionFile(path=name)


def _personal(workspace: Path) -> Iterator[InstructionFile]:
    """Some harnesses leave an empty file behind, which must not hide the one that is in use."""
    for name in PERSONAL_INSTRUCTIONS:
        if os.path.lexists(path := Path.home() / name):
            heading = f"The user's own instructions for all workspaces, from ~/{name}. A workspace's take precedence"
            yield (file := _read(path, f"~/{name}", heading, workspace, FileScope()))
            if file.text:
                return


def _first_present(paths: Iterable[Path]) -> Path | None:
    return next(filter(os.path.lexists, paths), None)


def _read(path: Path, name: str, heading: str, workspace: Path, scope: FileScope) -> InstructionFile:
    try:
        text = read_text(path, workspace, scope, MAX_CHARACTERS + 1)
    except UnusableFileError as error:
        return _left_out(path, name, error)
    warning = None
    if len(text) > MAX_CHARACTERS:
        warning = f"{path} was cut to its first {MAX_CHARACTERS} characters. Shorten it, or move parts into skills"
        text = f"{text[:MAX_CHARACTERS]}\n[Cut here. The rest is in {name}]"
    text = text.lstrip("\n").rstrip()
    return InstructionFile(
        path=name, text=f"{heading}:\n\n{text}" if text else None, warning=warning and clean(warning)
    )


def _left_out(path: Path, name: str, error: UnusableFileError) -> InstructionFile:
    return InstructionFile(path=name, warning=clean(f"{path} was left out: {error}"))
