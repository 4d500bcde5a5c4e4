"""The content of a message: text, or parts that are text, images and files."""

import base64
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from dawam.session.errors import UsageError
from dawam.session.files import MAX_FILES, safe_name
from dawam.session.record import Record

MAX_IMAGES = 20
"""The most images in one request, and so in one input or result."""
SKILL_CALL = re.compile(r"/([^\s/]+)(\s.*|)", re.DOTALL)
"""A text that may call a skill, with the skill's name and its arguments."""


class TextPart(Record):
    type: Literal["text"] = "text"
    text: str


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
    if isinstance(content, str):
        return content
    names = iter(images_in(content))

    def line(part: TextPart | ImagePart | FilePart) -> str:
        if isinstance(part, TextPart):
            return part.text
        return placeholder("File", part.name) if isinstance(part, FilePart) else placeholder("Image", next(names)[0])

    return "\n".join(map(line, content))


def typed_of(content: str | Parts) -> str | None:
    """For a message that calls a skill, whose text is the second part: the text of the other parts."""
    match content:
        case [TextPart() as typed, TextPart(), *rest] if SKILL_CALL.fullmatch(typed.text):
            return text_of((typed, *rest))
    return None


def only_text(content: str | Parts) -> str | Parts:
    """The content with names in place of its images and files. A skill's text stays a part of its own."""
    if isinstance(content, str) or typed_of(content) is None:
        return text_of(content)
    return (*content[:2], TextPart(text=text_of(content[2:])))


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
