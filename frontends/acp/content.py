"""Converts the blocks of an editor's prompt into a message's parts, and a session's files into blocks."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote, unquote

from acp import schema

from dawam.client.client import Client, File, Image, as_parts
from dawam.local.named_files import attached_file
from dawam.session.errors import DawamError, UsageError
from dawam.session.files import FileRef
from dawam.session.inputs.content import FilePart, Parts, TextPart, decoded
from dawam.session.text import clean

Piece = str | TextPart | Image | File
_EMBEDDED_BYTES = 2**20
"""An editor keeps a thread in memory, and is sent all of it again each time that it loads the thread."""


async def pieces_of(block: object) -> list[Piece]:
    match block:
        case schema.TextContentBlock():
            return [block.text]
        case schema.ImageContentBlock():
            name = _name_in(block.uri)
            return [Image(decoded(block.data, name or "an image"), name)]
        case schema.ResourceContentBlock():
            return [f"[{block.name}]({block.uri})"]
        case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as file):
            # The name stands for the content in the session's title.
            return [f"@{_name_in(file.uri) or file.uri}", attached_file(clean(file.uri), clean(file.text))]
        case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents() as file):
            return [await _image_or_file(file)]
    raise UsageError("a prompt may hold text, images and files, but no audio")


async def _image_or_file(blob: schema.BlobResourceContents) -> Image | File:
    """The bytes decide, since an editor need not give a media type."""
    name = _name_in(blob.uri)
    data = decoded(blob.blob, name or "a file")
    with suppress(UsageError):
        await as_parts([image := Image(data, name)])
        return image
    return File(data, name or "file", blob.mime_type)


def _name_in(uri: str | None) -> str | None:
    path = (uri or "").partition("#")[0].partition("?")[0]
    return unquote(path.rpartition("/")[2]) or None


async def parts_of(client: Client, session: str, pieces: Sequence[Piece]) -> Parts:
    """Files are uploaded, so that they do not count toward the limit of an input."""
    ready: list[str | TextPart | Image | FilePart] = []
    for one in pieces:
        if isinstance(one, File):
            ready.append(await client.upload(session, one.data, name=one.name, media_type=one.media_type))
        else:
            ready.append(one)
    return await as_parts(ready)


async def embedded(client: Client, session: str, file: FileRef) -> schema.EmbeddedResourceContentBlock | None:
    """A small file as a resource. A file that is large or cannot be read gives None, and is only named."""
    if file.size > _EMBEDDED_BYTES:
        return None
    try:
        data = (await client.file(session, file)).data
    except DawamError:
        return None
    uri = f"dawam:///{quote(session, safe='')}/{file.seq}/{file.index}/{quote(file.name, safe='')}"
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            text = schema.TextResourceContents(uri=uri, mime_type=file.media_type, text=data.decode())
            return schema.EmbeddedResourceContentBlock(resource=text)
    blob = schema.BlobResourceContents(uri=uri, mime_type=file.media_type, blob=base64.b64encode(data).decode())
    return schema.EmbeddedResourceContentBlock(resource=blob)
