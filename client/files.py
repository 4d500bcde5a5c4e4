"""Uploading a file to a session, and downloading one from its log. Neither needs a worker."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILE_BYTES, FileTooLargeError, safe_name
from dawam.session.inputs.content import FilePart
from dawam.session.log.items import files_of
from dawam.session.subagents.protocol import check_session_id
from dawam.store.blobs.files import pieces_of, put_file, put_reference, read_file
from dawam.store.log import expiries

from .connection import Connection
from .reading.inspecting import item_at

Source = bytes | os.PathLike[str] | AsyncIterable[bytes]


@dataclass(frozen=True)
class Download:
    """A file of a session's log. Its bytes are read from the store as `chunks` is iterated."""

    name: str
    media_type: str
    size: int
    chunks: AsyncIterator[bytes]


async def upload(
    connection: Connection, session: str, source: Source, name: str | None, media_type: str | None, size: int | None
) -> FilePart:
    check_session_id(session)
    if isinstance(source, os.PathLike):
        path = Path(source)
        try:
            file = await asyncio.to_thread(path.open, "rb")
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        with file:
            size = os.fstat(file.fileno()).st_size
            return await upload(connection, session, pieces_of(file), name or path.name, media_type, size)
    if isinstance(source, bytes | bytearray | memoryview):
        source = pieces_of(source)
    if not isinstance(source, AsyncIterable):
        raise UsageError(f"an upload is bytes, a pathlib.Path or an async stream of bytes, not {type(source).__name__}")
    if size and size > MAX_FILE_BYTES:
        raise FileTooLargeError(safe_name(name or ""))
    await expiries.postpone(connection.store, session)
    stored = await put_file(connection.store, session, source, name or "", media_type)
    return await put_reference(connection.store, session, stored)


async def download(connection: Connection, session: str, seq: int, index: int) -> Download:
    if not isinstance(seq, int):
        raise UsageError(f"give one of an answer's `files`, or the seq of a log item, and not a {type(seq).__name__}")
    item = await item_at(connection, session, seq)
    files = files_of(item) if item else ()
    if not 0 <= index < len(files):
        raise UsageError(f"the item {seq} has no file {index}")
    file = files[index]
    return Download(file.name, file.media_type, file.size, read_file(connection.store, file))
