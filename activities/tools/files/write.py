"""What `Write` makes of a file. It is refused wherever it would erase something that the model has not seen.

session/calls/files_read.py says what the model knows. A file that it knows nothing of may be replaced only if nobody
has touched it since the session began, and if the log can keep all of its text.
"""

from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.session.calls.files_read import ALL_LINES, NO_FILE, FilesRead, KnownFile

from .access import UnusableFileError
from .display import MAX_LINE_CHARACTERS, count_credentials, digest_of, is_utf8, refuse_stand_ins
from .line_ends import has_final_line_end, usual_line_end, with_line_ends
from .saving import FoundFile

MAX_REPLACED_CHARACTERS = 50_000
_READ_FIRST = "Read it, and then write it with what you find there, or use Edit"


class UnseenFileError(UnusableFileError):
    """The model does not know the file as it is now."""

    def __init__(self, cause: str, advice: str, file: FoundFile) -> None:
        super().__init__(cause, advice)
        self.file = file


def written(file: FoundFile, content: str, files: FilesRead | None, credentials: Credentials) -> bytes:
    """The new content. Without `files`, nothing is known of what the model has read."""
    before, after = file.data, content.encode()
    known = _known(file.path, files) if files else None
    is_models_own = known and known.verbatim and before is not None and known.digest == digest_of(before)
    if before and not is_models_own:
        if not is_utf8(before):
            raise UnusableFileError("it is not UTF-8, so bytes that a read cannot show would be lost", "Use Edit")
        if count_credentials(after, credentials) < count_credentials(before, credentials):
            raise UnusableFileError("a credential that a read hides would be lost", "Use Edit on the text around it")
        refuse_stand_ins(content, before)
        after = _in_the_form_of(before, after, keeps_ending=bool(known or not files))
    if known:
        _refuse_unless_seen(file, known)
    elif files and before:
        _refuse_unless_kept(file, files.since)
    return after


def replaced_text(data: bytes | None) -> str | None:
    """What the log keeps of a file that is replaced."""
    text = None if data is None else data.decode(errors="replace")
    return None if text is None or len(text) > MAX_REPLACED_CHARACTERS else text


def _known(path: Path, files: FilesRead) -> KnownFile | None:
    """A hard link, or another case on a disk that ignores case, gives one file several real paths."""
    for other, known in reversed(files.files.items()):
        with suppress(OSError):
            if other == str(path) or path.samefile(other):
                return known
    return None


def _refuse_unless_seen(file: FoundFile, known: KnownFile) -> None:
    if file.data is None:
        if known.digest != NO_FILE or known.unseen:
            advice = "If it is still wanted, write it again"
            raise UnseenFileError("it was deleted or moved after it was last read or written", advice, file)
    elif known.digest != digest_of(file.data):
        raise UnseenFileError("it has changed since it was last read or written", _READ_FIRST, file)
    elif known.unseen == ALL_LINES:
        advice = f"{_READ_FIRST}. If a result is shortened, read fewer lines at a time"
        raise UnseenFileError("it had not been read as it is now when this call was made", advice, file)
    elif known.unseen:
        ranges = ", ".join(f"{first} to {last}" if first < last else str(first) for first, last in known.unseen)
        advice = f"Use Edit, or read those first. A line of over {MAX_LINE_CHARACTERS} characters needs limit 1"
        raise UnseenFileError(f"only part of it has been read, and not all of lines {ranges}", advice, file)


def _refuse_unless_kept(file: FoundFile, since: float | None) -> None:
    assert file.status
    # Unlike the time of modification, this one cannot be set back, and a rename moves it on.
    if since is None or file.status.st_ctime > since:
        raise UnseenFileError("it was made or changed during this session, and has not been read", _READ_FIRST, file)
    if replaced_text(file.data) is None:
        raise UnseenFileError("it is long, and has not been read", _READ_FIRST, file)


def _in_the_form_of(before: bytes, new: bytes, *, keeps_ending: bool) -> bytes:
    """The new text with what a read does not show: the byte-order mark, the line ends, and whether the last has one."""
    if not new:
        return new
    mark = BOM_UTF8 if before.startswith(BOM_UTF8) or new.startswith(BOM_UTF8) else b""
    old, new = before.removeprefix(BOM_UTF8), new.removeprefix(BOM_UTF8)
    if keeps_ending and old:
        if not has_final_line_end(old):
            new = new.removesuffix(b"\n").removesuffix(b"\r")
        elif not has_final_line_end(new):
            new += b"\n"
    return mark + with_line_ends(new, old, usual_line_end(old))
