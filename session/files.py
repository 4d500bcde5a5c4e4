"""Files that users send to a session, and files that its tools hand back. docs/files.md describes them for users.

The bytes of a file are in the blob store, and the log holds only a `StoredFile`, as it does for an image. So a fork, an
export and a removal treat the two alike.

An upload must also appear in the workspace, and only the host knows which names are free there. So after an input with
files has joined the conversation, the next turn waits for the command `PlaceUploads`. Its result is recorded as a note,
which tells the model each file's path. The note also names a blob that lists all the uploads so far. Every operation
carries that blob's key, so a host that has never served the session can fetch the files before it runs anything.
"""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Sequence

from .errors import UsageError
from .record import Record, StatePart

MAX_FILE_BYTES = 256 * 2**20
MAX_FILES = 20
"""The most files in one input or result."""
MAX_DOCUMENT_BYTES = 10 * 2**20
"""How much of one input's PDFs goes to the provider."""
PDF = "application/pdf"
_MOST_IN_AN_ANSWER = 100
_LONGEST_NAME = 200
"""In bytes. File systems allow 255, and a taken name gets a suffix."""


class FileTooLargeError(UsageError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a file. Split or compress it")


class StoredFile(Record):
    """A file in the blob store."""

    name: str
    media_type: str
    size: int
    chunks: tuple[str, ...]
    """The keys of the blobs that hold its bytes, in order. There is at least one."""

    @property
    def blob(self) -> str:
        """A key that no other file has."""
        return self.chunks[0]


class FileRef(Record):
    """A file that a tool has handed back. Give it to `Client.file`."""

    seq: int
    index: int
    """It is the file at this position in the log item `seq`."""
    name: str
    media_type: str
    size: int


class LoggedFile(Record):
    """A stored file, and where the log has it."""

    seq: int
    index: int
    input_id: str
    """The input that brought it, or that a tool made it for."""
    file: StoredFile

    @property
    def ref(self) -> FileRef:
        return FileRef(seq=self.seq, index=self.index, **self.file.model_dump(exclude={"chunks"}))


class Placed(Record):
    """The result of `PlaceUploads`."""

    summary: str
    """Where the files are, for people."""
    texts: dict[int, str] = {}
    """What to add to each input for the model, by the input's seq: the files' paths, and perhaps their text."""
    listing: str | None = None
    """The key of the blob that lists all of the session's uploads."""


class FilesState(StatePart):
    unplaced: tuple[LoggedFile, ...] = ()
    """Uploads whose paths the model has not been told yet."""
    listing: str | None = None
    attached: tuple[LoggedFile, ...] = ()
    """Files that tools have handed back for inputs that are not answered yet."""
    for_parent: tuple[StoredFile, ...] = ()
    """For a subagent: the files of the answer to its task."""

    def for_answer(self, input_ids: Collection[str]) -> list[LoggedFile]:
        return [one for one in self.attached if one.input_id in input_ids]

    # Changes, which only `State` makes

    def receive(self, seq: int, input_id: str, files: Sequence[StoredFile]) -> None:
        self.unplaced += _logged(seq, input_id, files)

    def place(self, placed: Placed) -> None:
        self.unplaced, self.listing = (), placed.listing or self.listing

    def attach(self, seq: int, input_id: str | None, files: Sequence[StoredFile], unanswered: Sequence[str]) -> None:
        """If the call's own input has failed or reached a limit meanwhile, the next answer gets the files."""
        if input_id not in unanswered:
            input_id = unanswered[-1] if unanswered else None
        self.attached = (self.attached + _logged(seq, input_id or "", files))[-_MOST_IN_AN_ANSWER:]

    def pass_on(self, input_id: str) -> None:
        """Give a new input the files that came while none was waiting."""
        self.attached = tuple(one.model_copy(update={"input_id": one.input_id or input_id}) for one in self.attached)

    def settle(self, input_ids: Collection[str], *, is_parents_task: bool) -> None:
        if is_parents_task:
            self.for_parent = tuple(one.file for one in self.for_answer(input_ids))
        self.attached = tuple(one for one in self.attached if one.input_id not in input_ids)


def _logged(seq: int, input_id: str, files: Sequence[StoredFile]) -> tuple[LoggedFile, ...]:
    return tuple(LoggedFile(seq=seq, index=index, input_id=input_id, file=file) for index, file in enumerate(files))


def documents_among(files: Sequence[StoredFile]) -> tuple[StoredFile, ...]:
    """The PDFs of one input that go to the provider."""
    documents, room = [], MAX_DOCUMENT_BYTES
    for file in files:
        if file.media_type == PDF and file.size <= room:
            documents.append(file)
            room -= file.size
    return tuple(documents)


def handed_over(file: StoredFile) -> str:
    """What the model is told of a file that a tool has handed back."""
    return f"The user gets {file.name} ({file.size:,} bytes) with your answer."


def safe_name(given: str) -> str:
    """The last part of a path, as a name that does no harm on a disk, in a terminal or in a careless command.

    It cannot start with a dot, since programs take such files as their configuration, or with a dash.
    """
    last = given[-4096:].replace("\\", "/").rstrip("/").rpartition("/")[2]
    name = "".join(one if _is_plain(one) else "_" for one in unicodedata.normalize("NFC", last)).strip()
    if not name.strip("."):
        return "file"
    name = re.sub(r"^[.-]", "_", name)
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    suffix = posixpath.splitext(name)[1][:16]
    return name.encode()[: _LONGEST_NAME - len(suffix.encode())].decode(errors="ignore") + suffix


def _is_plain(character: str) -> bool:
    return character.isprintable() and character not in "\"'`$&;|<>*?!:"
