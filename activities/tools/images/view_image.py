"""The executor of ViewImage, which puts an image file in the blob store for the model to see."""

import asyncio
from typing import TYPE_CHECKING

from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools.files.access import FileScope, UnusableFileError, named_path
from dawam.activities.tools.files.look_alikes import open_named_file
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.context.messages import Image
from dawam.session.text import clean
from dawam.store.blobs.base import BlobStore, blob_folder, put_blob
from dawam.translators.tools.files import VIEW_IMAGE, ViewImage

if TYPE_CHECKING:
    from .scaling import Prepared


class ViewImageExecutor:
    type = VIEW_IMAGE
    versions = (1,)

    def __init__(self, store: BlobStore, sandboxes: Sandboxes) -> None:
        self._store = store
        self._sandboxes = sandboxes
        # A decoded image can take hundreds of megabytes, and a thread that other operations need.
        self._decoders = asyncio.Semaphore(2)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        name = clean(ViewImage.model_validate(operation.input).path)
        try:
            async with self._decoders:
                prepared = await asyncio.to_thread(self._read, name, context)
        except UnusableFileError as error:
            return Outcome(state="failed", error=f"Cannot view {name}: {error}")
        blob = await put_blob(self._store, prepared.data, blob_folder(context.session))
        image = Image(blob=blob, media_type=prepared.media_type, size=len(prepared.data), name=name)
        return Outcome(output=f"{name}: {prepared.description}", images=(image,))

    def _read(self, name: str, context: ToolContext) -> "Prepared":
        from .scaling import prepare_image

        path = named_path(name, context.workspace)
        with open_named_file(path, context.workspace, FileScope(self._sandboxes.of(context), context.confined)) as file:
            return prepare_image(file)
