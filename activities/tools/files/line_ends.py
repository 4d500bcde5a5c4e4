"""Keeping a file's line ends. A read does not show them and a model writes LF, so each change has to restore them."""

import re
from collections import Counter
from difflib import SequenceMatcher

# CR CR LF is left by a program that converts LF to CRLF twice.
_LINE_END = re.compile(rb"(\r{0,2}\n|\r)")
_NAMES = {b"\n": "LF", b"\r\n": "CRLF", b"\r": "CR", b"\r\r\n": "CRCRLF"}
CR_BEFORE_LF = re.compile(rb"\r{1,2}(?=\n)")


def with_lf(data: bytes) -> bytes:
    """Turn every line end into LF. A lone CR counts only in a file with no LF, so line numbers match `grep`'s."""
    return CR_BEFORE_LF.sub(b"", data) if b"\n" in data else data.replace(b"\r", b"\n")


def usual_line_end(data: bytes) -> bytes:
    counts = Counter(_LINE_END.findall(data))
    if b"\n" in data:
        del counts[b"\r"]
    return max(counts, key=counts.__getitem__, default=b"\n")


def with_line_ends(new: bytes, old: bytes, usual: bytes) -> bytes:
    """Give each LF-ended line of `new` the ending of its counterpart in `old`, or else that of the line before it."""
    old_parts, parts = _LINE_END.split(old), _LINE_END.split(new)
    old_ends, lines = [*old_parts[1::2], usual], parts[::2]
    ends = [usual] * len(lines)
    if len(set(old_ends)) > 1:
        for _, old_start, old_stop, start, stop in SequenceMatcher(None, old_parts[::2], lines).get_opcodes():
            if old_stop - old_start == stop - start:
                ends[start:stop] = old_ends[old_start:old_stop]
            elif (near := old_ends[max(old_stop - 1, 0)]) != b"\r":
                ends[start:stop] = [near] * (stop - start)
    parts[1::2] = [end if given == b"\n" else given for given, end in zip(parts[1::2], ends, strict=False)]
    return b"".join(parts)


def has_final_line_end(data: bytes) -> bool:
    return data.endswith((b"\n", b"\r"))


def line_end_changes(before: bytes, after: bytes) -> list[str]:
    """Notes to follow a diff, since its rows do not show changes to line ends."""
    old, new = (" and ".join(sorted(_NAMES[end] for end in set(_LINE_END.findall(one)))) for one in (before, after))
    notes = []
    if old and new and old != new:
        notes.append(f"\\ The line ends change from {old} to {new}")
    if before and after and has_final_line_end(before) != has_final_line_end(after):
        notes.append(f"\\ The final newline is {'added' if has_final_line_end(after) else 'removed'}")
    return notes
