"""Files of any size in the blob store.

A file is cut into chunks, and each chunk is an ordinary blob in its session's folder. So any store can hold a file, its
encryption applies, and only one chunk at a time is in memory.

Each chunk starts with a header that is random for its file. No two files then share a blob, so a failed upload can
delete what it wrote. And no file's own bytes can be mistaken for the mark of an encrypted blob.

A reference is the hash of a small blob that describes an uploaded file. That blob is among the session's payloads,
where no file's content is ever stored, so a sender cannot forge one. It names its chunks only by their hashes, and
they are looked for in the same session's folder, so a reference means nothing to any other session.
"""

import asyncio
import mimetypes
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from pydantic import ValidationError

from dawam.session.errors import DawamError, UsageError
from dawam.session.files import MAX_FILE_BYTES, MAX_FILES, PDF, FileTooLargeError, StoredFile, safe_name
from dawam.session.inputs.content import FilePart, decoded

from .base import BlobReader, BlobStore, blob_folder, get_blob, put_blob
from .codec import get_if_present, payload_folder

CHUNK_BYTES = 4 * 2**20
_HEADER_BYTES = 16
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,63}/[a-z0-9][a-z0-9.+_-]{0,127}")
_PDF_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-")
"""Web applications often print a byte-order mark or blank lines before a PDF, and readers accept that."""
_ANY_BYTES = "application/octet-stream"


@dataclass(frozen=True)
class File:
    """A file's bytes, for a message or a tool's result. docs/files.md says what becomes of it."""

    data: bytes = field(repr=False)
    name: str = "file"
    media_type: str | None = None
    """By default it is guessed from the name."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.media_type, str | None):
            raise UsageError("a file's name and media type must be text")
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise UsageError(f"the data of {safe_name(self.name)} must be bytes, not {type(self.data).__name__}")
        if len(self.data) > MAX_FILE_BYTES:
            raise FileTooLargeError(safe_name(self.name))


async def pieces_of(source: bytes | BinaryIO) -> AsyncIterator[bytes]:
    """Bytes or an open file, as the stream that `put_file` takes."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield source
    else:
        while piece := await asyncio.to_thread(source.read, CHUNK_BYTES):
            yield piece


async def put_file(
    store: BlobStore, session: str, pieces: AsyncIterable[bytes], name: str, media_type: str | None = None
) -> StoredFile:
    """Store a stream. If it fails or passes the limit, nothing is left in the store."""
    name, header = safe_name(name), b"file" + os.urandom(_HEADER_BYTES - 4)
    keys: list[str] = []
    size, is_pdf = 0, False
    try:
        async for chunk in _in_chunks(pieces, name):
            is_pdf |= not keys and _PDF_START.match(chunk) is not None
            size += len(chunk)
            keys.append(await put_blob(store, header + chunk, blob_folder(session)))
    except BaseException:
        with suppress(DawamError, OSError):
            for key in keys:
                await store.delete(key)
        raise
    return StoredFile(
        name=name, media_type=PDF if is_pdf else _type_of(name, media_type), size=size, chunks=tuple(keys)
    )


async def _in_chunks(pieces: AsyncIterable[bytes], name: str) -> AsyncIterator[bytes]:
    """Cut a stream into chunks. An empty stream gives one empty chunk."""
    chunk, size = bytearray(), 0
    async for piece in pieces:
        if (size := size + len(piece)) > MAX_FILE_BYTES:
            raise FileTooLargeError(name)
        rest = memoryview(piece)
        while len(rest) > (room := CHUNK_BYTES - len(chunk)):
            chunk += rest[:room]
            yield bytes(chunk)
            chunk, rest = bytearray(), rest[room:]
        chunk += rest
    yield bytes(chunk)


def _type_of(name: str, claimed: str | None) -> str:
    """The media type of a file whose bytes are not those of a PDF."""
    guessed, compression = mimetypes.guess_type(f"/{name}")
    for one in ((claimed or "").partition(";")[0].strip().lower(), None if compression else guessed):
        if one and one not in (PDF, _ANY_BYTES) and _MEDIA_TYPE.fullmatch(one):
            return one
    return _ANY_BYTES


async def read_file(store: BlobStore, file: StoredFile) -> AsyncGenerator[bytes, None]:
    for key in file.chunks:
        yield (await get_blob(store, key))[_HEADER_BYTES:]


async def whole_if_present(store: BlobReader, file: StoredFile) -> bytes | None:
    """A small file's bytes, or None if the store has lost any of them."""
    chunks = [await get_if_present(store, key) for key in file.chunks]
    return None if None in chunks else joined(filter(None, chunks))


def joined(chunks: Iterable[bytes]) -> bytes:
    return b"".join(chunk[_HEADER_BYTES:] for chunk in chunks)


async def keep_files(store: BlobStore, session: str, files: Sequence[File | FilePart]) -> tuple[StoredFile, ...]:
    """Store the files that are given as bytes, and look up those that are references. Raises UsageError."""
    if len(files) > MAX_FILES:
        raise UsageError(f"there may be {MAX_FILES} files at most, not {len(files)}")
    kept = []
    for one in files:
        if isinstance(one, FilePart) and one.ref:
            kept.append(await referred_file(store, session, one))
        else:
            data = one.data if isinstance(one, File) else decoded(one.data or "", one.name)
            kept.append(await put_file(store, session, pieces_of(data), one.name, one.media_type))
    return tuple(kept)


async def put_reference(store: BlobStore, session: str, file: StoredFile) -> FilePart:
    described = file.model_copy(update={"chunks": tuple(map(_hash_in, file.chunks))})
    return FilePart(name=file.name, ref=_hash_in(await put_blob(store, described.to_json(), payload_folder(session))))


def reference_key(session: str, part: FilePart) -> str:
    return f"{payload_folder(session)}/{part.ref}"


async def referred_file(store: BlobStore, session: str, part: FilePart) -> StoredFile:
    """The file that a part refers to, under the part's name. Raises UsageError."""
    try:
        file = StoredFile.model_validate_json(await get_if_present(store, reference_key(session, part)) or b"")
    except ValidationError:
        raise UsageError(
            f"cannot use {part.name}: no file with its ref was uploaded to this session. Upload it to this session, in "
            "a store that the worker shares"
        ) from None
    chunks = tuple(f"{blob_folder(session)}/{one}" for one in file.chunks)
    return file.model_copy(update={"name": part.name, "chunks": chunks})


def _hash_in(key: str) -> str:
    return key.rpartition("/")[2]
