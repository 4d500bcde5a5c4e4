"""Images in a sender's message or a tool's result. They get the same checks and scaling as those of ViewImage."""

import asyncio
import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from dawam.activities.tools.files.access import UnusableFileError
from dawam.session.context import messages
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import MAX_IMAGES, FilePart, ImagePart, Parts, TextPart, decoded, images_in
from dawam.session.text import clean, one_line
from dawam.store.blobs.base import BlobStore, blob_folder, put_blob

if TYPE_CHECKING:
    from .scaling import Prepared

_DECODERS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


@dataclass(frozen=True)
class Image:
    """The bytes of a PNG, JPEG, WebP, GIF, BMP or TIFF file, for a message or a tool's result."""

    data: bytes = field(repr=False)
    name: str | None = None
    media_type: str | None = None
    """Ignored: the format is read from the bytes."""


async def as_parts(content: Sequence[str | Image | TextPart | FilePart]) -> Parts:
    """A message's parts, with each image checked and scaled. Upload its files first. Raises UsageError."""
    if wrong := [one for one in content if not isinstance(one, str | Image | TextPart | FilePart)]:
        kind = type(wrong[0]).__name__
        raise UsageError(f"a message is text, or a list of text, dawam.File and dawam.Image, not {kind}")
    names = iter(_names([one for one in content if isinstance(one, Image)]))
    parts: list[TextPart | ImagePart | FilePart] = []
    for one in content:
        if isinstance(one, str):
            parts.append(TextPart(text=clean(one)))
        elif isinstance(one, TextPart | FilePart):
            parts.append(one)
        else:
            prepared = await _prepare(one.data, name := next(names))
            data = base64.b64encode(prepared.data).decode()
            parts.append(ImagePart(media_type=prepared.media_type, data=data, name=name))
    return tuple(parts)


async def keep(images: Sequence[Image], store: BlobStore, session: str) -> tuple[messages.Image, ...]:
    """Put images in the store. If one is unusable, this raises UsageError and stores none."""
    ready = [(name, await _prepare(image.data, name)) for name, image in zip(_names(images), images, strict=True)]
    kept = []
    for name, prepared in ready:
        blob = await put_blob(store, prepared.data, blob_folder(session))
        kept.append(messages.Image(blob=blob, media_type=prepared.media_type, size=len(prepared.data), name=name))
    return tuple(kept)


def images_of(message: inbox.ExternalInput) -> list[Image]:
    """The images that an input carries as base64. Raises UsageError."""
    return [Image(decoded(data, name), name) for name, data in images_in(message.payload)]


def _names(images: Sequence[Image]) -> list[str]:
    if len(images) > MAX_IMAGES:
        raise UsageError(f"there may be {MAX_IMAGES} images at most, not {len(images)}")
    return [one_line(clean(str(one.name or f"image {number}")), 200) for number, one in enumerate(images, 1)]


async def _prepare(data: bytes, name: str) -> "Prepared":
    def prepare() -> "Prepared":
        from .scaling import prepare_image

        return prepare_image(io.BytesIO(data))

    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"cannot use {name}: its data must be the file's bytes, not {type(data).__name__}")
    try:
        # A decoded image can take hundreds of megabytes, and a thread that other work needs.
        async with _DECODERS.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(2)):
            return await asyncio.to_thread(prepare)
    except UnusableFileError as error:
        raise UsageError(f"cannot use {name}: {error}") from None
