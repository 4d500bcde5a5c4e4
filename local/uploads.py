"""Files on this machine that a person sends with a message.

A message is built and checked before its session is known, and an upload belongs to one session. So the message first
has an empty part for each file, and the files are uploaded just before it is sent.
"""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from dawam.client.client import Client
from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILE_BYTES, MAX_FILES, FileTooLargeError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import FilePart, Parts, TextPart


def check_files(paths: Sequence[Path]) -> None:
    """Refuse files that cannot be sent. None is opened, since that would use up a pipe."""
    if len(paths) > MAX_FILES:
        raise UsageError(f"a message may have {MAX_FILES} files at most. Put them in an archive")
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise UsageError(f"cannot use {path}: {error.strerror}") from None
        if stat.S_ISDIR(status.st_mode):
            raise UsageError(f"cannot use {path}: it is a folder. Name its files, or put it in an archive")
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot use {path}: you may not read it")
        if status.st_size > MAX_FILE_BYTES:
            raise FileTooLargeError(str(path))


def with_file_names(content: str | Parts, paths: Sequence[Path]) -> str | Parts:
    """The content, followed by an empty part for each file."""
    if not paths:
        return content
    parts = (TextPart(text=content),) if isinstance(content, str) else content
    return (*parts, *(FilePart(name=path.name, data="") for path in paths))


async def uploaded(
    client: Client, session: str, message: inbox.ExternalInput, paths: Sequence[Path]
) -> inbox.ExternalInput:
    """Upload the files, and return the message with their references in place of the empty parts."""
    if not paths:
        return message
    references = [await client.upload(session, path) for path in paths]
    return message.model_copy(update={"payload": (*message.payload[: -len(paths)], *references)})
