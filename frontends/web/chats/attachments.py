"""Turns the parts of a user's message into the content of an input.

A client sends a message again with later runs, so a part that failed one run could fail all later ones. That is why an
attachment that cannot be used becomes a note that says so. The model reads the note, and the client gets a warning.
"""

import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dawam.client.client import Image, as_parts
from dawam.frontends.web.request import ApiRequest, checked
from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILES, safe_name
from dawam.session.inputs.content import MAX_IMAGES, FilePart, ImagePart, TextPart, decoded
from dawam.session.inputs.inbox import MAX_INPUT_BYTES

NOT_FETCHED = "only data and uploaded files are read, and no URL is fetched"
_ROOM_FOR_THE_REST = 2**20
"""The bytes of an input that are reserved for its id, its tools and its context."""


@dataclass(frozen=True)
class LeftOut:
    kind: str
    why: str

    def __str__(self) -> str:
        return f"[An attachment ({self.kind[:80]}) was left out: {self.why}]"


@dataclass(frozen=True)
class Attachment:
    """An attachment as the client gave it, before any check. It has either base64 or the reference of an upload."""

    kind: str
    """The client's word for it. The model is shown an `image`, and anything else becomes a file."""
    name: str | None
    media_type: str | None
    data: str | None = None
    ref: str | None = None


Part = str | Attachment | LeftOut


async def content(request: ApiRequest, session: str, parts: Sequence[Part]) -> tuple[list[dict[str, str]], list[str]]:
    """The payload of a message's input, and the note about each attachment that was left out."""
    room = MAX_INPUT_BYTES - _ROOM_FOR_THE_REST - sum(len(part.encode()) for part in parts if isinstance(part, str))
    payload: list[TextPart | ImagePart | FilePart] = []
    notes = []
    for part in parts:
        if isinstance(part, Attachment):
            try:
                usable = await _usable(request, session, part, payload)
                if len(usable.data or "") > room:
                    raise UsageError("the message's attachments are too large together")
            except UsageError as error:
                part = LeftOut(part.kind, str(error))
            else:
                payload.append(usable)
                room -= len(usable.data or "")
                continue
        if isinstance(part, LeftOut):
            notes.append(str(part))
        payload.append(TextPart(text=str(part)))
    return [part.model_dump(exclude_none=True) for part in payload], notes


async def _usable(
    request: ApiRequest, session: str, one: Attachment, earlier: Sequence[object]
) -> ImagePart | FilePart:
    images, files = (sum(isinstance(part, kind) for part in earlier) for kind in (ImagePart, FilePart))
    if one.kind == "image" and one.data is not None:
        if images >= MAX_IMAGES:
            raise UsageError(f"a message may have {MAX_IMAGES} images at most")
        name = safe_name(one.name) if one.name else f"image {images + 1}"
        (image,) = await as_parts([Image(decoded(one.data, name), name)])
        assert isinstance(image, ImagePart)
        return image
    if files >= MAX_FILES:
        raise UsageError(f"a message may have {MAX_FILES} files at most")
    name = one.name or one.kind + (mimetypes.guess_extension(one.media_type or "") or "")
    file = checked(FilePart, {"name": name, "media_type": one.media_type or None, "data": one.data, "ref": one.ref})
    signal: dict[str, Any] = {"id": "check", "type": "external-input", "payload": [file.model_dump()]}
    await request.caller.client.check(signal, session=session)
    return file
