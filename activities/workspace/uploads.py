"""Uploads on a host's disk: putting them in a workspace, and deleting those of one session.

A workspace may be shared by many sessions, and commands can change anything in it at any moment. So a file is only ever
created, never replaced, and no link is followed on the way to it. What the host knows of its uploads is kept out of the
commands' reach, in its own folder:

    paths/DIGEST            The record of a path in a workspace: which upload is there, and which session put it there.
    SESSION_KEY/DIGEST      An empty file for each such record of a session, so that a removal need not search.
    SESSION_KEY/ID/NAME     A copy for function tools, which run outside the sandbox and must not be led astray.

A fork or a subagent uses the file that its origin has put there. If that one is deleted, it fetches its own.
"""

import errno
import filecmp
import math
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from dawam.activities.tools.files.access import upload_marker
from dawam.session.files import StoredFile
from dawam.session.record import Record
from dawam.session.text import digest
from dawam.store.blobs.disk import read_if_present, write_atomically
from dawam.store.locks import locked

FOLDER = "uploads"
_NOT_A_FOLDER = (errno.ELOOP, errno.ENOTDIR)


class Upload(Record):
    """An entry in the list of a session's uploads."""

    id: str
    file: StoredFile
    path: str | None = None
    """Where the model was told that it is, relative to the workspace. None if the workspace could not be written."""

    @property
    def possible_paths(self) -> list[str]:
        """The first that is free is used. The last is for a workspace in which `uploads` is a link or a file."""
        name, tag = PurePosixPath(self.file.name), self.id[:6]
        usual = [f"{FOLDER}/{name}", f"{FOLDER}/{name.stem}-{tag}{name.suffix}", f"{FOLDER}-{tag}/{name}"]
        return list(dict.fromkeys([self.path, *usual] if self.path else usual))


class _PathRecord(Record):
    workspace: str
    path: str
    upload: str
    session_key: str
    is_whole: bool = False


class UploadFolder:
    """The uploads of one session in one workspace. The methods block, and raise OSError."""

    def __init__(self, records: Path, session_key: str, workspace: Path) -> None:
        self._records = records
        self._session_key = session_key
        self._workspace = workspace
        self.own = records / session_key
        """The session's part of the host's own folder."""

    def find(self, upload: Upload) -> str | None:
        """The path at which the upload is in the workspace, even if it has been edited since."""
        for path in upload.possible_paths:
            record = self._record(path)
            if record and record.upload == upload.id and record.is_whole and self._is_regular_file(path):
                return path
        return None

    def holds_another(self, upload: Upload) -> bool:
        """Whether a different upload is at the path that the model was told."""
        record = self._record(upload.path) if upload.path else None
        return record is not None and record.upload != upload.id

    def add(self, upload: Upload, source: Path) -> str:
        """Copy `source` to the first of the upload's paths that is free, and return that path."""
        with locked(self._records / "lock"):
            if found := self.find(upload):
                return found
            for path in upload.possible_paths:
                try:
                    self._create(upload, path, source)
                    return path
                except OSError as error:
                    if error.errno not in (errno.EEXIST, *_NOT_A_FOLDER):
                        raise
        raise OSError(errno.EEXIST, "every name for it is taken")

    def _create(self, upload: Upload, path: str, source: Path) -> None:
        folder_name, name = path.split("/")
        earlier = self._record(path)
        record = _PathRecord(workspace=str(self._workspace), path=path, upload=upload.id, session_key=self._session_key)
        with suppress(FileExistsError):
            (self._workspace / folder_name).mkdir()
        with _opened_folder(self._workspace / folder_name) as folder:
            if earlier and not earlier.is_whole:  # A worker died while it wrote this file.
                _unlink(name, folder)
            if _exists(name, folder):
                # The workspace has outlived its host's records, or is on a disk that several hosts share.
                is_ours = path == upload.path and not earlier and self._is_regular_file(path)
                if not (is_ours and filecmp.cmp(source, self._workspace / path, shallow=False)):
                    raise FileExistsError(errno.EEXIST, path)
            else:
                self._write_record(record)
                try:
                    _copy_as_new(source, name, folder)
                except OSError:
                    self._record_path(path).unlink()
                    raise
        self._write_record(record.model_copy(update={"is_whole": True}))

    def _is_regular_file(self, path: str) -> bool:
        file = self._workspace / path
        with suppress(OSError):
            return stat.S_ISDIR(file.parent.lstat().st_mode) and stat.S_ISREG(file.lstat().st_mode)
        return False

    def _record_path(self, path: str) -> Path:
        return self._records / "paths" / digest(str(self._workspace / path))

    def _record(self, path: str) -> _PathRecord | None:
        return _read_record(self._record_path(path))

    def _write_record(self, record: _PathRecord) -> None:
        place = self._record_path(record.path)
        if not record.is_whole or not (self.own / place.name).exists():
            write_atomically(self.own / place.name, b"")
        write_atomically(place, record.to_json())


def remove_uploads(records: Path, session_key: str, before: float = math.inf) -> None:
    """Delete the uploads that a session has put on this host, and nothing else. It can be run again after a failure.

    Those from after the time `before` stay, since they belong to a new session with the same id.
    """
    if not (own := records / session_key).is_dir():
        return
    with locked(records / "lock"):
        for entry in [one for one in own.iterdir() if one.stat().st_mtime < before]:
            place = records / "paths" / entry.name
            if (record := _read_record(place)) and record.session_key == session_key:
                _delete(Path(record.workspace) / record.path)
                place.unlink()
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if not any(own.iterdir()):
            own.rmdir()


def _delete(path: Path) -> None:
    try:
        with _opened_folder(path.parent) as folder:
            # A command may have put a folder in the file's place.
            if _exists(path.name, folder) and not stat.S_ISDIR(os.lstat(path.name, dir_fd=folder).st_mode):
                _unlink(path.name, folder)
            _unlink(upload_marker(path.name), folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, *_NOT_A_FOLDER):
            raise
    with suppress(OSError):
        path.parent.rmdir()  # Only if it is empty.


def _copy_as_new(source: Path, name: str, folder: int) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    if name.lower().endswith(".md"):
        with suppress(FileExistsError):
            os.close(os.open(upload_marker(name), flags, 0o666, dir_fd=folder))
    with source.open("rb") as original, os.fdopen(os.open(name, flags, 0o666, dir_fd=folder), "wb") as copy:
        try:
            shutil.copyfileobj(original, copy, 2**20)
            copy.flush()
            os.fsync(copy.fileno())
        except OSError:
            _unlink(name, folder)
            raise


def _read_record(path: Path) -> _PathRecord | None:
    with suppress(ValidationError):
        return _PathRecord.model_validate_json(read_if_present(path) or b"")
    return None


@contextmanager
def _opened_folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _exists(name: str, folder: int) -> bool:
    with suppress(FileNotFoundError):
        return bool(os.lstat(name, dir_fd=folder))
    return False


def _unlink(name: str, folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
