"""Working out a file's content after a `Write`, and refusing one that would erase what the model has not seen.

A Write replaces the whole file, so it silently undoes whatever the user, a command or a subagent has changed since the
model last looked. To prevent that, the session records a digest of each file that the model reads or writes (see
session/calls/files_read.py), and sends the relevant ones with the operation. Then:

1. A file that the model knows must be unchanged since, and the model must have seen all of its lines.
2. A file that it does not know must be untouched since the session began, and short enough for the log to keep its
   text. So that replacement can be undone.
3. What a read cannot show must survive. The byte-order mark and the line ends are carried over, and a Write that would
   lose a redacted credential or bytes that are not UTF-8 is refused. This does not apply to a file that is exactly what
   the model last wrote.
"""

from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.session.calls.files_read import ALL_LINES, NO_FILE, FilesRead, KnownFile

from .access import UnusableFileError
from .display import MAX_LINE_CHARACTERS, count_credentials, digest_of, is_utf8, refuse_placeholders
from .line_ends import has_final_line_end, usual_line_end, with_line_ends
from .saving import FoundFile

MAX_REPLACED_CHARACTERS = 50_000
_READ_FIRST = "Read it, and then write it with what you find there, or use Edit"


class UnseenFileError(UnusableFileError):
    """The model does not know the file as it is now."""

    def __init__(self, cause: str, advice: str, file: FoundFile) -> None:
        super().__init__(cause, advice)
        self.file = file


def apply_write(file: FoundFile, content: str, files: FilesRead | None, credentials: Credentials) -> bytes:
    """The new content. `files` says what the model has read. If it is None, rules 1 and 2 are not checked."""
    before, after = file.data, content.encode()
    known = _known(file.path, files) if files else None
    is_as_model_wrote_it = known and known.verbatim and before is not None and known.digest == digest_of(before)
    if before and not is_as_model_wrote_it:
        if not is_utf8(before):
            raise UnusableFileError("it is not UTF-8, so bytes that a read cannot show would be lost", "Use Edit")
        if count_credentials(after, credentials) < count_credentials(before, credentials):
            raise UnusableFileError("a credential that a read hides would be lost", "Use Edit on the text around it")
        refuse_placeholders(content, before)
        after = _in_the_form_of(before, after, keeps_ending=bool(known or not files))
    if known:
        _refuse_unless_seen(file, known)
    elif files and before:
        _refuse_unless_recoverable(file, files.since)
    return after


def replaced_text(data: bytes | None) -> str | None:
    """The text of a replaced file, for the log to keep. None if there was no file, or if it is too long."""
    if data is None:
        return None
    text = data.decode(errors="replace")
    return text if len(text) <= MAX_REPLACED_CHARACTERS else None


def _known(path: Path, files: FilesRead) -> KnownFile | None:
    """What the model knows of this file under any path. Hard links and case-insensitive disks give a file several."""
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


def _refuse_unless_recoverable(file: FoundFile, since: float | None) -> None:
    assert file.status
    # Use ctime: unlike mtime it cannot be set back, and a rename updates it.
    if since is None or file.status.st_ctime > since:
        raise UnseenFileError("it was made or changed during this session, and has not been read", _READ_FIRST, file)
    if replaced_text(file.data) is None:
        raise UnseenFileError("it is long, and has not been read", _READ_FIRST, file)


def _in_the_form_of(before: bytes, new: bytes, *, keeps_ending: bool) -> bytes:
    """`new` with the old file's byte-order mark and line ends and, if `keeps_ending`, its final newline or none."""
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
