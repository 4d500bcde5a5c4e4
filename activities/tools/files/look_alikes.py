"""Finding names and text that look like what a model typed but differ, as a no-break space does from a space.

A tool reports the difference, and never uses the look-alike. Rules and approvers judge the path and the text that a
call gives, so acting on anything else would bypass them.
"""

import json
import os
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .access import FileScope, MissingFileError, UnusableFileError, locate, open_file

_TYPED_AS = {
    " ": re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]"),
    "-": re.compile("[\u2010-\u2015\u2212]"),
    "'": re.compile("[\u2018-\u201b\u2032\u02bc]"),
    '"': re.compile("[\u201c-\u201f\u2033]"),
    "...": re.compile("\u2026"),
    "": re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufe0e\ufe0f\ufeff]"),
}
"""For each ASCII text, the characters that a model may have meant by it."""
_NAMED_CHARACTERS = 6


def open_named_file(path: Path, workspace: Path, scope: FileScope) -> BinaryIO:
    """As `open_file`, but the error for a missing file names a look-alike if there is one."""
    try:
        return open_file(path, workspace, scope)
    except MissingFileError:
        refuse_look_alike(path, workspace, scope)
        raise


def refuse_look_alike(missing: Path, workspace: Path, scope: FileScope) -> None:
    """Raises if this path, or one of its folders, looks like one that exists."""
    found = Path(missing.anchor)
    for name in missing.parts[1:]:
        found /= _name_in(found, name, workspace, scope)
    if found != missing:
        meant = str(found.relative_to(workspace) if found.is_relative_to(workspace) else found)
        raise UnusableFileError(
            f"a name that only looks the same exists: {name_difference(str(found), str(missing))}",
            f"The path is {meant}, or in JSON {json.dumps(meant)}",
        )


def look_alike_in(text: str, sought: str) -> tuple[int, str] | None:
    """The line number and text of the first passage that looks like `sought`."""
    plain_text, plain_sought = _normalized(text), _normalized(sought)
    if not plain_sought or (at := plain_text.find(plain_sought)) < 0:
        return None
    skipped = plain_text.count("\n", 0, at)
    lines = "\n".join(text.split("\n")[skipped : skipped + sought.count("\n") + 1])
    column = at - plain_text.rfind("\n", 0, at) - 1
    start, stop = (
        bisect_right(range(len(lines) + 1), length, key=lambda index: len(_normalized(lines[:index]))) - 1
        for length in (column, column + len(plain_sought))
    )
    return skipped + 1, lines[start:stop]


def name_difference(real: str, given: str) -> str:
    return f"it has {_only_in(real, given)} where the call has {_only_in(given, real)}"


def _only_in(text: str, other: str) -> str:
    characters = list(Counter(text) - Counter(other))[:_NAMED_CHARACTERS]
    return ", ".join(f"U+{ord(one):04X} {unicodedata.name(one, '')}" for one in characters) or "nothing more"


def _name_in(folder: Path, name: str, workspace: Path, scope: FileScope) -> str:
    """The folder's look-alike for a missing name, if the session may reach it. Otherwise the name itself."""
    with suppress(OSError, UnusableFileError):
        real_folder, plain = locate(folder, workspace, scope), _normalized(name)
        if not os.path.lexists(real_folder / name):
            for entry in real_folder.iterdir():
                if _normalized(entry.name) == plain:
                    locate(folder / entry.name, workspace, scope)
                    return entry.name
    return name


def _normalized(text: str) -> str:
    if text.isascii():
        return text
    for typed, pattern in _TYPED_AS.items():
        text = pattern.sub(typed, text)
    return unicodedata.normalize("NFC", text)
