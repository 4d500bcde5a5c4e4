"""The content of a message: text, or parts that are text, images and files."""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILES, safe_name
from dawam.session.record import Record

MAX_IMAGES = 20
"""The most images in one request, and so in one input or result."""


class TextPart(Record):
    type: Literal["text"] = "text"
    text: str
    attached: Literal[True] | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="The user did not type it, as with a file's content. Titles and transcripts leave it out",
    )


class ImagePart(Record):
    type: Literal["image"] = "image"
    media_type: str | None = Field(None, description="Ignored: the format is read from the bytes")
    data: str = Field(description="The image's bytes, in base64")
    name: str | None = Field(None, max_length=200)


class FilePart(Record):
    """A file in a message: either its bytes, or a reference to an upload."""

    type: Literal["file"] = "file"
    name: Annotated[str, AfterValidator(safe_name)]
    media_type: str | None = Field(None, description="With `data`. By default it is guessed from the name")
    data: str | None = Field(None, description="The file's bytes, in base64")
    ref: str | None = Field(None, pattern="^[0-9a-f]{64}$", description="What an upload to this session has returned")

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if (self.data is None) == (self.ref is None):
            raise ValueError("a file has either data or a ref")
        return self


Parts = tuple[Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")], ...]


def text_of(content: str | Parts) -> str:
    """The content as text, with the name of each image and file in its place. The model gets the images after it."""
    return content if isinstance(content, str) else "\n".join(part.text for part in _as_text_parts(content))


def _as_text_parts(content: Parts) -> Iterator[TextPart]:
    names = iter(images_in(content))
    for part in content:
        if isinstance(part, FilePart):
            yield TextPart(text=placeholder("File", part.name))
        elif isinstance(part, ImagePart):
            yield TextPart(text=placeholder("Image", next(names)[0]))
        else:
            yield part


def typed_of(content: str | Parts) -> str | None:
    """The content as text, without its attached texts. None if it has none."""
    if isinstance(content, str) or not any(map(_is_attached, content)):
        return None
    return text_of(tuple(part for part in content if not _is_attached(part)))


def only_text(content: str | Parts) -> str | Parts:
    """The content with names in place of its images and files. An attached text stays a part of its own."""
    if isinstance(content, str) or not any(map(_is_attached, content)):
        return text_of(content)
    return tuple(_as_text_parts(content))


def _is_attached(part: object) -> bool:
    return isinstance(part, TextPart) and bool(part.attached)


def placeholder(kind: Literal["File", "Image"], name: str) -> str:
    return f"[{kind}: {name}]"


def images_in(content: str | Parts) -> list[tuple[str, str]]:
    """The name and the base64 of each image."""
    images = [part for part in content if isinstance(part, ImagePart)] if isinstance(content, tuple) else []
    return [(part.name or f"image {number}", part.data) for number, part in enumerate(images, 1)]


def files_in(content: str | Parts) -> list[FilePart]:
    return [part for part in content if isinstance(part, FilePart)] if isinstance(content, tuple) else []


def decoded(data: str, name: str) -> bytes:
    """The bytes of an image or a file that is given in base64. Raises UsageError."""
    try:
        # Tools such as `base64` break their lines.
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UsageError(f"cannot use {name}: its data is not plain base64") from None


def _usable(content: str | Parts) -> str | Parts:
    if len(files_in(content)) > MAX_FILES:
        raise ValueError(f"an input may have {MAX_FILES} files at most")
    if len(images_in(content)) > MAX_IMAGES:
        raise ValueError(f"an input may have {MAX_IMAGES} images at most")
    if not text_of(content).strip():
        raise ValueError("the text is empty")
    return content


def _form(given: Any) -> str:
    return "parts" if isinstance(given, list | tuple) else "text"


Content = Annotated[
    Annotated[str, Tag("text")] | Annotated[Parts, Tag("parts")], Discriminator(_form), AfterValidator(_usable)
]
