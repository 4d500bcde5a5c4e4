"""The content of a message: text, or parts that are text and images."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from dawam.session.record import Record

MAX_IMAGES = 20
"""The most images in one request, and so in one input or result."""


class TextPart(Record):
    type: Literal["text"] = "text"
    text: str


class ImagePart(Record):
    type: Literal["image"] = "image"
    media_type: str | None = Field(None, description="Ignored: the format is read from the bytes")
    data: str = Field(description="The image's bytes, in base64")
    name: str | None = Field(None, max_length=200)


Parts = tuple[Annotated[TextPart | ImagePart, Field(discriminator="type")], ...]


def text_of(content: str | Parts) -> str:
    """The content as text, with each image's name in its place. The model gets the images after the text, in order."""
    if isinstance(content, str):
        return content
    names = iter(images_in(content))
    return "\n".join(part.text if isinstance(part, TextPart) else f"[Image: {next(names)[0]}]" for part in content)


def images_in(content: str | Parts) -> list[tuple[str, str]]:
    """The name and the base64 of each image."""
    images = [part for part in content if isinstance(part, ImagePart)] if isinstance(content, tuple) else []
    return [(part.name or f"image {number}", part.data) for number, part in enumerate(images, 1)]


def _usable(content: str | Parts) -> str | Parts:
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
