"""Converts the parts of a client's messages: text, images, and attachments that cannot be used.

A client sends each message again with every run, so a part that failed one run would fail all later ones. That is why
a part that cannot be used becomes a note that says so. The client gets every such note as a warning. The model sees the
notes in a user's message, but not those in a tool's result.
"""

import base64
from collections.abc import Sequence

from ag_ui import core as ag

from dawam.client.client import Image, as_parts
from dawam.session.errors import UsageError
from dawam.session.inputs.content import MAX_IMAGES, ImagePart, TextPart
from dawam.session.inputs.inbox import MAX_INPUT_BYTES

_MARK = {"leftOut": True}
_ROOM_FOR_THE_REST = 2**20
"""The bytes of an input that are reserved for its id, its tools and its context."""


def left_out(kind: str, why: str) -> ag.TextPart:
    return ag.TextPart(text=f"[An attachment ({kind}) was left out: {why}]", metadata=_MARK)


async def user_content(message: ag.UserMessage, warnings: list[str]) -> str | list[dict[str, str]]:
    """The payload of the input for a message. A warning is added to `warnings` for each part that is left out."""
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, ag.TextPart)]
    room = MAX_INPUT_BYTES - _ROOM_FOR_THE_REST - len("".join(texts).encode())
    payload: list[TextPart | ImagePart] = []
    images = 0
    for part in message.content:
        if isinstance(part, ag.ImagePart) and isinstance(part.source, ag.DataSource):
            try:
                image = await _image(part.source.value, images + 1, room)
            except UsageError as error:
                part = left_out(part.type, str(error))
            else:
                payload.append(image)
                images, room = images + 1, room - len(image.data)
                continue
        if not isinstance(part, ag.TextPart):
            part = left_out(part.type, "only text and images that come as data are read, and no URL is fetched")
        warnings += _warnings(message.id, [part])
        payload.append(TextPart(text=part.text))
    return [part.model_dump(exclude_none=True) for part in payload]


def tool_text(message: ag.ToolMessage, warnings: list[str]) -> str:
    """The protocol says to drop the parts of a result that cannot be used, even if that leaves it empty."""
    if isinstance(message.content, str):
        return message.content
    parts = [
        part if isinstance(part, ag.TextPart) else left_out(part.type, "a tool's result can hold only text")
        for part in message.content
    ]
    warnings += _warnings(message.id, parts)
    return "\n".join(part.text for part in parts if part.metadata != _MARK)


def _warnings(message_id: str, parts: Sequence[ag.TextPart]) -> list[str]:
    return [f"message {message_id[:80]!r}: {part.text}" for part in parts if part.metadata == _MARK]


async def _image(data: str, number: int, room: int) -> ImagePart:
    if number > MAX_IMAGES:
        raise UsageError(f"a message may have {MAX_IMAGES} images at most")
    try:
        decoded = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UsageError("its data is not plain base64") from None
    (image,) = await as_parts([Image(decoded, f"image {number}")])
    assert isinstance(image, ImagePart)
    if len(image.data) > room:
        raise UsageError("the message's images are too large together")
    return image
