"""Refusing a name from the operating system that is not text, since no log or prompt could hold it."""

import os
import sys

from dawam.session.errors import UsageError
from dawam.session.text import clean


def check_name(name: str | os.PathLike[str], what: str) -> None:
    text = os.fspath(name)
    if clean(text) == text:
        return
    shown = os.fsencode(text).decode("ascii", "backslashreplace")
    if (encoding := sys.getfilesystemencoding()) != "utf-8":
        raise UsageError(f"{what} {shown} is not {encoding} text, as this locale needs. Set PYTHONUTF8=1")
    raise UsageError(f"{what} {shown} has a name that is not UTF-8. Rename it")
