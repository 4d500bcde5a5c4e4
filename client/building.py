"""Building inputs from a caller's arguments. Anything malformed raises UsageError here, before it can be sent."""

import json
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from pydantic import JsonValue, ValidationError

from dawam.activities.tools.images.attachments import Image, as_parts, images_of
from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILES
from dawam.session.inputs import inbox
from dawam.session.inputs.content import FilePart, ImagePart, Parts, TextPart, decoded
from dawam.session.record import Record, explain
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.text import clean_json
from dawam.store.blobs.files import File

Piece = str | Image | File | FilePart
Message = Piece | Sequence[Piece]
InputT = TypeVar("InputT", bound=inbox.ExternalInput | inbox.ControlInput)
RecordT = TypeVar("RecordT", bound=Record)


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def checked(kind: type[RecordT], **fields: Any) -> RecordT:
    """Build a record from these fields, and raise UsageError if they are not valid."""
    try:
        return kind.model_validate(clean_json(fields))
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def external(
    text: str | Parts,
    input_id: str | None = None,
    delivery: inbox.Delivery | None = None,
    *,
    settings: SettingsPatch | None = None,
    overrides: SettingsPatch | None = None,
) -> inbox.ExternalInput:
    if len(text) > inbox.MAX_INPUT_BYTES:
        raise too_large()
    input_id = new_id() if input_id is None else input_id
    return checked(
        inbox.ExternalInput, id=input_id, payload=text, delivery=delivery, settings=settings, overrides=overrides
    )


def control(
    action: inbox.Control, input_id: str | None = None, *, settings: SettingsPatch | None = None
) -> inbox.ControlInput:
    return checked(inbox.ControlInput, id=input_id or f"{action.action}-{new_id()}", payload=action, settings=settings)


def with_settings(message: InputT, settings: SettingsPatch) -> InputT:
    return checked(type(message), **dict(message) | {"settings": settings})


def patch(settings: Settings | None) -> SettingsPatch:
    """The settings that the caller set explicitly, as JSON."""
    if settings and not isinstance(settings, Settings):
        raise UsageError(f"settings and overrides are a dawam.Settings, not {type(settings).__name__}")
    return settings.model_dump(mode="json", exclude_unset=True) if settings else {}


async def from_message(
    text: Message,
    input_id: str | None,
    delivery: inbox.Delivery | None,
    settings: Settings | None,
    overrides: SettingsPatch,
    upload: Callable[[File], Awaitable[FilePart]],
    **more: object,
) -> inbox.ExternalInput:
    """Build the input for the arguments of `Client.send` or `Client.ask`. `more` has further fields of the input."""
    content: str | Parts
    if isinstance(text, str):
        content = text
    else:
        is_list = isinstance(text, Sequence) and not isinstance(text, bytes | bytearray | memoryview)
        pieces = cast(Sequence[Piece], text if is_list else [text])
        if sum(isinstance(one, File | FilePart) for one in pieces) > MAX_FILES:
            raise UsageError(f"an input may have {MAX_FILES} files at most")
        # The images are checked first, so that nothing is uploaded for an input that cannot be sent.
        others = iter(await as_parts([one for one in pieces if not isinstance(one, File)]))
        content = tuple([await upload(one) if isinstance(one, File) else next(others) for one in pieces])
    plain = external(content, input_id, delivery, settings=patch(settings), overrides=overrides)
    return checked(inbox.ExternalInput, **dict(plain) | more)


async def from_signal(signal: Mapping[str, JsonValue]) -> inbox.Input:
    """Build the input for a signal's JSON, and check its images and files."""
    message = inbox.read_input(json.dumps(dict(signal)))
    if not isinstance(message, inbox.ExternalInput) or isinstance(message.payload, str):
        return message
    images = iter(images_of(message))
    content: list[Image | TextPart | FilePart] = []
    for part in message.payload:
        match part:
            case TextPart():
                content.append(part)
            case ImagePart():
                content.append(next(images))
            case FilePart():
                decoded(part.data or "", part.name)
                content.append(part)
    return message.model_copy(update={"payload": await as_parts(content)})


def too_large() -> UsageError:
    return UsageError(
        f"an input may have {inbox.MAX_INPUT_BYTES // 2**20} MiB at most. Send fewer images at a time, or upload "
        "a large file or text first, and send its reference"
    )
