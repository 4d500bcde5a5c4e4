"""Refusing a file or folder name that is not valid text, since it could not be stored in a log or sent in a prompt."""

import os
import sys

from dawam.session.errors import UsageError
from dawam.session.text import clean


def check_name(name: str | os.PathLike[str], what: str) -> None:
    """Raise UsageError if the name is not valid text. `what` describes it in the error, as in "the workspace"."""
    text = os.fspath(name)
    if clean(text) == text:
        return
    shown = os.fsencode(text).decode("ascii", "backslashreplace")
    if (encoding := sys.getfilesystemencoding()) != "utf-8":
        raise UsageError(f"{what} {shown} is not {encoding} text, as this locale needs. Set PYTHONUTF8=1")
    raise UsageError(f"{what} {shown} has a name that is not UTF-8. Rename it")
