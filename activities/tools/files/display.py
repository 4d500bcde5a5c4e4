"""What the model is shown of a text file: pages for `Read`, and diffs. There is no I/O here."""

import difflib
import hashlib
import operator
import re
from collections.abc import Sequence
from itertools import islice, takewhile

from dawam.activities.credentials import Credentials
from dawam.session.calls.files_read import Lines, few_ranges

from .access import UnusableFileError
from .line_ends import with_lf

MAX_READ_LINES = 2000
MAX_READ_CHARACTERS = 50_000
MAX_LINE_CHARACTERS = 2000
COMPARED_LINES = 2000
_DIFF_LINES = 80
_DIFF_CHARACTERS = 300
_CHARACTERS_BEFORE_CHANGE = 60
_CONTEXT = 2
_REDACTED = "[redacted]"
_PLACEHOLDERS = {"\ufffd": "a byte that is not UTF-8", _REDACTED: "a credential"}
"""The marks that a read shows in place of the file's real content, and what each one hides."""


def digest_of(data: bytes) -> str:
    """The id that git gives this content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def shown_lines(data: bytes, credentials: Credentials) -> list[str]:
    """The lines, with credentials redacted. That comes first, since a cut or a line number would split one."""
    lines: list[str] = credentials.redact(_text(data)).split("\n")
    return lines if lines[-1] else lines[:-1]


def count_credentials(data: bytes, credentials: Credentials) -> int:
    text = _text(data)
    redacted: str = credentials.redact(text)
    return redacted.count(_REDACTED) - text.count(_REDACTED)


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def refuse_placeholders(text: str, data: bytes) -> None:
    """Refuse text with a placeholder that was copied from a read. It would neither match nor keep what was hidden."""
    for mark, meaning in _PLACEHOLDERS.items():
        if mark in text and mark.encode() not in data:
            raise UnusableFileError(
                f"the file has no {mark}, which a read shows in place of {meaning}", "Use Edit on the text around it"
            )


def page(lines: list[str], offset: int | None = None, limit: int | None = None) -> tuple[str, Lines | None]:
    """The text of a read, and the ranges of lines that it does not show in full."""
    first = offset or 1
    if not lines:
        return "[The file is empty]", None
    if first > len(lines):
        raise UnusableFileError(f"it ends at line {len(lines)}, before the offset {first}")
    width = MAX_READ_CHARACTERS if limit == 1 else MAX_LINE_CHARACTERS
    unseen = [(1, first - 1)] if first > 1 else []
    rows: list[str] = []
    size = 0
    for number, line in enumerate(lines[first - 1 : first - 1 + min(limit or MAX_READ_LINES, MAX_READ_LINES)], first):
        rows.append(numbered(number, line, width))
        if len(line) > width:
            unseen.append((number, number))
        if (size := size + len(rows[-1])) > MAX_READ_CHARACTERS:
            break
    if (last := first + len(rows) - 1) < len(lines):
        rows.append(f"[Lines {first} to {last} of {len(lines)}. Go on with offset {last + 1}]")
        unseen.append((last + 1, len(lines)))
    return "\n".join(rows), few_ranges(tuple(unseen))


def numbered(number: int, line: str, width: int = MAX_LINE_CHARACTERS) -> str:
    more = len(line) - width
    note = f"[{more} more characters]" if more > 0 else ""
    return f"{number:>6}\t{line[:width]}{note}"


def short_diff(old: list[str], new: list[str]) -> list[str]:
    """The hunks of a unified diff, cut to a size that suits a tool's result."""
    if (hunks := whole_diff(old, new)) is None:
        return [f"[The changes span over {COMPARED_LINES} lines, and are not shown]"]
    rows = [_shortened(hunks, index) for index in range(min(len(hunks), _DIFF_LINES))]
    if len(hunks) > _DIFF_LINES:
        rows.append(f"[{len(hunks) - _DIFF_LINES} more lines]")
    return rows


def whole_diff(old: list[str], new: list[str]) -> list[str] | None:
    """The hunks of a unified diff. None if the changes span too many lines to compare quickly."""
    skipped = max(_common_start(old, new) - _CONTEXT, 0)
    old, new = old[skipped:], new[skipped:]
    same_end = max(_common_start(old[::-1], new[::-1]) - _CONTEXT, 0)
    old, new = old[: len(old) - same_end], new[: len(new) - same_end]
    if max(len(old), len(new)) > COMPARED_LINES:
        return None
    rows = []
    for row in islice(difflib.unified_diff(old, new, n=_CONTEXT, lineterm=""), 2, None):
        if row.startswith("@@"):
            row = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + skipped), row)
        rows.append(row)
    return rows


def _shortened(hunks: list[str], index: int) -> str:
    """One row of a diff, cut to length. A long line loses its start if the change would otherwise be cut off."""
    row, room = hunks[index], _DIFF_CHARACTERS - _CHARACTERS_BEFORE_CHANGE
    if row[0] in "+-" and len(row) > room:
        sides = (reversed(hunks[:index]), hunks[index:])
        others = [one for side in sides for one in takewhile(lambda one: one[0] in "+-", side) if one[0] != row[0]]
        if (same := max((_common_start(row[1:], other[1:]) for other in others), default=0)) > room:
            row = f"{row[0]}…{row[1 + same - _CHARACTERS_BEFORE_CHANGE :]}"
    return row if len(row) <= _DIFF_CHARACTERS else f"{row[:_DIFF_CHARACTERS]}…"


def _common_start(old: Sequence[str], new: Sequence[str]) -> int:
    """The length of the common prefix, in lines or characters."""
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _text(data: bytes) -> str:
    return with_lf(data).decode("utf-8-sig", errors="replace")
