"""Working out a file's content after an `Edit`. There is no I/O here.

An edit works on bytes, so everything that it does not replace stays as it was: a byte-order mark, line ends, and text
that is not UTF-8. For matching, every line end counts as LF. The new text then gets the line ends of the text that it
replaces.
"""

import difflib
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import islice

from dawam.activities.credentials import Credentials
from dawam.translators.tools.files import Edit

from .access import UnusableFileError
from .display import (
    COMPARED_LINES,
    MAX_LINE_CHARACTERS,
    count_credentials,
    is_utf8,
    numbered,
    refuse_placeholders,
    shown_lines,
)
from .line_ends import CR_BEFORE_LF, usual_line_end, with_lf, with_line_ends
from .look_alikes import look_alike_in, name_difference

_LISTED_MATCHES = 10
_HINT_LINES = 20
_MAY_BE_ONE_CHARACTER = re.compile(rb"[\x80-\xff][0-9@-~]")
"""In Shift-JIS, GBK, GB18030, Big5 and UHC, a character's later bytes may be those of ASCII."""
_ISO_2022_SHIFT = re.compile(rb"\x1b\$[@AB()]")
"""After this, pairs of ASCII bytes are Chinese, Japanese or Korean characters."""


def apply_edit(data: bytes, call: Edit, credentials: Credentials) -> tuple[bytes, int]:
    """The new content, and the number of places that changed."""
    old, new = call.old.encode(), call.new.encode()
    # If `old` and `new` differ only in their line ends, the model means those literally.
    is_exact = with_lf(old) == with_lf(new)
    if is_exact:
        text, sought = data, old
    else:
        text, sought = with_lf(data), _with_lf_as_in(old, data)
    # Without `all`, overlapping matches count too, since they make the edit ambiguous.
    found = _matches(text, sought, len(sought)) if call.all else islice(_matches(text, sought, 1), _LISTED_MATCHES)
    if not (starts := list(found)):
        refuse_placeholders(call.old, data)
        raise UnusableFileError("old is not in the file", _hint(shown_lines(data, credentials), sought.decode()))
    _refuse_broken_characters(text, starts, call)
    if len(starts) > 1 and not call.all:
        numbers = ", ".join(str(text.count(b"\n", 0, start) + 1) for start in starts)
        count = f"{len(starts)}{' or more' if len(starts) == _LISTED_MATCHES else ''}"
        raise UnusableFileError(
            f"old matches in {count} places, at lines {numbers}", "Add lines around it to pick one, or set all"
        )
    after = data.replace(old, new) if is_exact else _replace(data, starts, len(sought), new)
    named = count_credentials(old, credentials) * len(starts)
    if count_credentials(after, credentials) < count_credentials(data, credentials) - named:
        raise UnusableFileError("old matches part of a credential, which a read hides", "Add text around it")
    return after, len(starts)


def _with_lf_as_in(old: bytes, data: bytes) -> bytes:
    return CR_BEFORE_LF.sub(b"", old) if b"\n" in data else old.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _refuse_broken_characters(text: bytes, starts: list[int], call: Edit) -> None:
    """Refuse an edit that could damage a character. The encoding is unknown, so the edit must be safe in any."""
    if _ISO_2022_SHIFT.search(text):
        raise UnusableFileError("it is ISO-2022 text, in which old may match half of a character", "Use Bash")
    if is_utf8(text):
        return
    if not (call.old + call.new).isascii():
        raise UnusableFileError("it is not UTF-8, so old and new must be ASCII, or the file would mix two encodings")
    for start in starts:
        if start and _MAY_BE_ONE_CHARACTER.match(text, start - 1):
            line = text.count(b"\n", 0, start) + 1
            raise UnusableFileError(
                f"it is not UTF-8, and the match in line {line} may begin in the middle of a character",
                "Let old begin elsewhere, or use Bash with the file's encoding",
            )


def _replace(data: bytes, starts: list[int], length: int, new: bytes) -> bytes:
    """Replace each match with `new`. `starts` and `length` are positions in the text with LF line ends."""
    dropped: list[int] = []
    for match in CR_BEFORE_LF.finditer(data):
        dropped += [match.start() - len(dropped)] * len(match[0])
    fitted = cache(with_line_ends)
    parts, done, line_stop, line_end = [], 0, 0, b"\n"
    for start in starts:
        begin, end = (at + bisect_left(dropped, at) for at in (start, start + length))
        if line_stop < end:
            line_stop = data.find(b"\n", end - 1) + 1 or len(data)
            # A last line with no line end uses that of the line before it.
            stop = data.rfind(b"\n", 0, line_stop) + 1
            line_end = usual_line_end(data[data.rfind(b"\n", 0, stop - 1) + 1 : stop] if stop else data)
        parts += [data[done:begin], fitted(new, data[begin:end], line_end)]
        done = end
    return b"".join([*parts, data[done:]])


def _matches(text: bytes, sought: bytes, step: int) -> Iterator[int]:
    at = text.find(sought)
    while at >= 0:
        yield at
        at = text.find(sought, at + step)


def _hint(lines: list[str], old: str) -> str:
    """After a failed match: the lines that the model most likely meant, so that it can copy them."""
    if found := look_alike_in("".join(f"{line}\n" for line in lines), old):
        number, text = found
        if text != old:
            copy = f". In JSON it is {json.dumps(text)}" if len(text) <= MAX_LINE_CHARACTERS else ""
            return f"The text at line {number} only looks the same: {name_difference(text, old)}{copy}"
    wanted = [_squeezed(line) for line in old.strip("\r\n").split("\n")]
    squeezed = [_squeezed(line) for line in lines]
    anchor = max(wanted, key=len)
    close = [anchor] if anchor in squeezed else difflib.get_close_matches(anchor, squeezed[:COMPARED_LINES], 1)
    if not (anchor and close):
        return "Read the file, and copy its text exactly, without the line numbers"
    first = max(squeezed.index(close[0]) - wanted.index(anchor), 0)
    rows = [numbered(*one) for one in enumerate(lines[first : first + min(len(wanted), _HINT_LINES)], first + 1)]
    is_only_spacing = squeezed[first : first + len(wanted)] == wanted
    return "\n".join(["These lines differ from it in spaces or tabs:" if is_only_spacing else "The closest is:", *rows])


def _squeezed(line: str) -> str:
    return "".join(line.split())[:200]
