"""The translators of the tools that read or change files: Read, Edit, Write, ViewImage, Attach and SkillUse."""

import posixpath
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from dawam.session.calls.operations import EDIT, READ, WRITE, Work
from dawam.translators.base import InvalidCallError, ModelTranslator

ATTACH = "dawam/attach"
VIEW_IMAGE = "view-image"
SKILL_USE = "skill-use"
MAX_NAME_CHARACTERS = 255
MAX_TEXT_BYTES = 2 * 1024 * 1024


def _check(text: str) -> str:
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"longer than {MAX_TEXT_BYTES} bytes. Do it in parts")
    if "\0" in text:
        raise ValueError("text has no NUL character")
    return text


_Text = Annotated[str, AfterValidator(_check)]
_Path = Annotated[
    str,
    Field(min_length=1, max_length=4096, description="Absolute, or relative to the workspace"),
    AfterValidator(_check),
]


class Read(BaseModel):
    """Read a text file. Each line comes after its number and a tab, which are not in the file."""

    path: _Path
    offset: int | None = Field(None, ge=0, description="The number of the first line to read")
    limit: int | None = Field(None, gt=0, description="How many lines to read")


class Edit(BaseModel):
    """Replace text in a file. `old` must match in exactly one place, indentation included.

    The edits of one response are made in order, and before the calls that follow them.
    """

    path: _Path
    old: _Text
    new: _Text
    all: bool | None = Field(None, description="Replace every match")


class Write(BaseModel):
    """Create a file and its folders, or replace all of one. To change part of a file, use Edit."""

    path: _Path
    content: _Text


class ReadTranslator(ModelTranslator[Read]):
    name = "Read"
    arguments = Read

    def plan(self, call: Read) -> Sequence[Work]:
        return [Work(type=READ, input=call.model_dump(exclude_none=True), retry_safe=True)]


class EditTranslator(ModelTranslator[Edit]):
    name = "Edit"
    arguments = Edit

    def plan(self, call: Edit) -> Sequence[Work]:
        if not call.old:
            raise InvalidCallError("old is empty. Give text that the file has, or create the file with Write")
        if call.old == call.new:
            raise InvalidCallError("old and new are the same, so nothing would change")
        return [_change(EDIT, call)]


class WriteTranslator(ModelTranslator[Write]):
    name = "Write"
    arguments = Write

    def plan(self, call: Write) -> Sequence[Work]:
        return [_change(WRITE, call)]


def _change(type: str, call: Edit | Write) -> Work:
    # `file` is only the base name, since one call may give a relative path and another an absolute one.
    return Work(type=type, input=call.model_dump(exclude_none=True), in_order=True, file=posixpath.basename(call.path))


class ViewImage(BaseModel):
    """Look at an image file: PNG, JPEG, WebP, GIF, BMP or TIFF."""

    path: str = Field(min_length=1, max_length=4096, description="Absolute, or relative to the workspace")


class ViewImageTranslator(ModelTranslator[ViewImage]):
    name = "ViewImage"
    arguments = ViewImage

    def plan(self, call: ViewImage) -> Sequence[Work]:
        return [Work(type=VIEW_IMAGE, input=call.model_dump(), retry_safe=True)]


class Attach(BaseModel):
    """Give the user a copy of a finished file to download. Use it if they cannot open the workspace themselves."""

    path: _Path


class AttachTranslator(ModelTranslator[Attach]):
    name = "Attach"
    arguments = Attach

    def plan(self, call: Attach) -> Sequence[Work]:
        return [Work(type=ATTACH, input=call.model_dump(), retry_safe=True)]


class SkillUse(BaseModel):
    """Load the instructions of a skill that the system prompt lists. Do so before a task that the skill describes."""

    name: str = Field(min_length=1, max_length=MAX_NAME_CHARACTERS)


class SkillUseTranslator(ModelTranslator[SkillUse]):
    name = "SkillUse"
    arguments = SkillUse

    def plan(self, call: SkillUse) -> Sequence[Work]:
        return [Work(type=SKILL_USE, input=call.model_dump(), retry_safe=True)]
