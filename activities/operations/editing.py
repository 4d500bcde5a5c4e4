"""What `Read` shows of a file and what `Edit` makes of it. There is no I/O here.

An edit works on bytes, so all that it does not replace stays as it was: a byte-order mark, line ends, and text that is
not UTF-8. To match, CRLF counts as LF, and the new text gets the line end of the place that it goes to.
"""

import difflib
import operator
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile

from .files import UnusableFileError

MAX_READ_LINES = 2000
MAX_READ_CHARACTERS = 50_000
MAX_LINE_CHARACTERS = 2000
_DIFF_LINES = 80
_COMPARED_LINES = 2000
_CONTEXT = 2
_LISTED_MATCHES = 10
_HINT_LINES = 20
_STAND_INS = {"\ufffd": "a byte that is not UTF-8", "[redacted]": "a credential"}
"""What a read shows in place of what the file has."""


def lines_of(data: bytes) -> list[str]:
    lines = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def page(data: bytes, offset: int | None, limit: int | None) -> str:
    lines, first = lines_of(data), offset or 1
    if not lines:
        return "[The file is empty]"
    if first > len(lines):
        raise UnusableFileError(f"it ends at line {len(lines)}, before the offset {first}")
    rows: list[str] = []
    size = 0
    for number, line in enumerate(lines[first - 1 : first - 1 + min(limit or MAX_READ_LINES, MAX_READ_LINES)], first):
        rows.append(_numbered(number, line))
        if (size := size + len(rows[-1])) > MAX_READ_CHARACTERS:
            break
    if (last := first + len(rows) - 1) < len(lines):
        rows.append(f"[Lines {first} to {last} of {len(lines)}. Go on with offset {last + 1}]")
    return "\n".join(rows)


def replaced(data: bytes, old: str, new: str, *, every: bool) -> tuple[bytes, int]:
    """The new content, and the number of places that changed."""
    text, sought = data.replace(b"\r\n", b"\n"), old.replace("\r\n", "\n").encode()
    if not new.isascii() and data.decode(errors="ignore").encode() != data:
        raise UnusableFileError("it is not UTF-8, so new must be ASCII, or the file would mix two encodings")
    # Matches that overlap make a single edit ambiguous too.
    starts = list(_matches(text, sought, len(sought)) if every else islice(_matches(text, sought, 1), _LISTED_MATCHES))
    if not starts:
        refuse_stand_ins(old, data)
        raise UnusableFileError(f"old is not in the file. {_hint(lines_of(data), old)}")
    if len(starts) > 1 and not every:
        numbers = ", ".join(str(text.count(b"\n", 0, start) + 1) for start in starts)
        count = f"{len(starts)}{' or more' if len(starts) == _LISTED_MATCHES else ''}"
        raise UnusableFileError(
            f"old matches in {count} places, at lines {numbers}. Add lines around it to pick one, or set all"
        )
    dropped = [match.start() - index for index, match in enumerate(re.finditer(b"\r\n", data))]
    parts, done, line_end = [], 0, -1
    with_lf, with_crlf = new.encode(), re.sub(b"\r?\n", b"\r\n", new.encode())
    for start in starts:
        begin, end = (at + bisect_left(dropped, at) for at in (start, start + len(sought)))
        if line_end < begin:
            line_end = at if (at := data.find(b"\n", begin)) >= 0 else len(data)
            # A last line that has no end takes after the one before it.
            is_crlf = data.endswith(b"\r\n", 0, data.rfind(b"\n", 0, line_end + 1) + 1)
        parts += [data[done:begin], with_crlf if is_crlf else with_lf]
        done = end
    return b"".join([*parts, data[done:]]), len(starts)


def refuse_stand_ins(text: str, data: bytes) -> None:
    """Text that was copied from a read cannot match what the read hid, and must not be written over it."""
    for mark, meaning in _STAND_INS.items():
        if mark in text and mark.encode() not in data:
            raise UnusableFileError(
                f"the file has no {mark}, which a read shows in place of {meaning}. Use Edit on the text around it"
            )


def difference(before: bytes, after: bytes) -> list[str]:
    """The hunks of a unified diff, kept short."""
    if (hunks := whole_difference(before, after)) is None:
        return [f"[The changes span over {_COMPARED_LINES} lines, and are not shown]"]
    rows = [row if len(row) <= 300 else f"{row[:300]}…" for row in hunks[:_DIFF_LINES]]
    return rows + [f"[{len(hunks) - _DIFF_LINES} more lines]"] * (len(hunks) > _DIFF_LINES)


def whole_difference(before: bytes, after: bytes) -> list[str] | None:
    """None if the changes span too many lines to compare quickly."""
    old, new = lines_of(before), lines_of(after)
    skipped = max(_equal_lines(old, new) - _CONTEXT, 0)
    old, new = old[skipped:], new[skipped:]
    same_end = max(_equal_lines(old[::-1], new[::-1]) - _CONTEXT, 0)
    old, new = old[: len(old) - same_end], new[: len(new) - same_end]
    if max(len(old), len(new)) > _COMPARED_LINES:
        return None
    rows = []
    for row in islice(difflib.unified_diff(old, new, n=_CONTEXT, lineterm=""), 2, None):
        if row.startswith("@@"):
            row = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + skipped), row)
        rows.append(row)
    return rows


def _equal_lines(old: list[str], new: list[str]) -> int:
    """How many the two begin with."""
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _matches(text: bytes, sought: bytes, step: int) -> Iterator[int]:
    at = text.find(sought)
    while at >= 0:
        yield at
        at = text.find(sought, at + step)


def _hint(lines: list[str], old: str) -> str:
    """The lines that the model most likely meant, for it to copy."""
    wanted = [_squeezed(line) for line in old.strip("\r\n").split("\n")]
    squeezed = [_squeezed(line) for line in lines]
    anchor = max(wanted, key=len)
    close = [anchor] if anchor in squeezed else difflib.get_close_matches(anchor, squeezed[:_COMPARED_LINES], 1)
    if not (anchor and close):
        return "Read the file, and copy its text exactly, without the line numbers"
    first = max(squeezed.index(close[0]) - wanted.index(anchor), 0)
    rows = [_numbered(*one) for one in enumerate(lines[first : first + min(len(wanted), _HINT_LINES)], first + 1)]
    is_only_spacing = squeezed[first : first + len(wanted)] == wanted
    return "\n".join(["These lines differ from it in spaces or tabs:" if is_only_spacing else "The closest is:", *rows])


def _squeezed(line: str) -> str:
    return "".join(line.split())[:200]


def _numbered(number: int, line: str) -> str:
    more = len(line) - MAX_LINE_CHARACTERS
    return f"{number:>6}\t{line[:MAX_LINE_CHARACTERS]}{f'[{more} more characters]' if more > 0 else ''}"
