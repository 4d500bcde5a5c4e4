"""What a rule on arguments looks at: the commands of a line, or a file.

A pattern that allows is read narrowly (`is_surely`), and one that asks or denies broadly (`may_be`), so that any doubt
goes against the call.
"""

from collections.abc import Sequence

from dawam.session.calls.operations import Work
from dawam.session.settings.restrictions import BASH, LIKE_BASH, ON_PATHS

from .command_patterns import Command
from .path_patterns import File, absolute
from .shell import read_line

VIEW_IMAGE = "ViewImage"
_WITH_A_PATH = (*ON_PATHS, VIEW_IMAGE)
_LONGEST_PATH = 4096

Subject = Command | File


def subject_text(tool: str, work: Sequence[Work]) -> str | None:
    """The command, typed text or path of a built-in tool's call."""
    value = work[0].input if tool in (BASH, VIEW_IMAGE, *LIKE_BASH) and len(work) == 1 else None
    if isinstance(value, dict):
        value = value.get("path" if tool in _WITH_A_PATH else "command")
    return value if isinstance(value, str) else None


def subjects(tool: str, work: Sequence[Work], workspace: str) -> list[Subject] | None:
    """The commands or the file of a built-in tool's call. None if they cannot be told.

    They are taken from its work, which is what would run, and which the state keeps however long it is.
    """
    text = subject_text(tool, work)
    if text is None:
        return None
    if tool in _WITH_A_PATH:
        # Only the host knows where `~` is.
        is_known = not text.startswith("~") and len(text) <= _LONGEST_PATH
        return [File(absolute(text, workspace), workspace)] if is_known else None
    line = read_line(text)
    return None if line is None else [Command(part, line.is_plain, workspace) for part in line.parts]
