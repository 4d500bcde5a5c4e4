"""The ViewImage tool."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from dawam.session.calls.operations import Work
from dawam.translators.base import ModelTranslator

VIEW_IMAGE = "view-image"


class ViewImage(BaseModel):
    """Look at an image file: PNG, JPEG, WebP, GIF, BMP or TIFF."""

    path: str = Field(min_length=1, max_length=4096, description="Absolute, or relative to the workspace")


class ViewImageTranslator(ModelTranslator[ViewImage]):
    name = "ViewImage"
    arguments = ViewImage

    def plan(self, call: ViewImage) -> Sequence[Work]:
        return [Work(type=VIEW_IMAGE, input=call.model_dump(), retry_safe=True)]
