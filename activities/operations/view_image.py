"""Puts an image file in the blob store, for the model to see."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...session.messages import Image
from ...session.operations import Operation, Outcome
from ...session.text import clean
from ...store.blobs import BlobStore, put_blob
from ...translators.view_image import VIEW_IMAGE, ViewImage
from .base import ToolContext
from .files import UnusableFileError, open_file
from .sandbox import Sandbox

if TYPE_CHECKING:
    from .images import Prepared


class ViewImageExecutor:
    type = VIEW_IMAGE
    versions = (1,)

    def __init__(self, store: BlobStore, sandbox: Sandbox | None = None) -> None:
        self._store = store
        self._sandbox = sandbox
        # A decoded image can take hundreds of megabytes, and a thread that other operations need.
        self._decoders = asyncio.Semaphore(2)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        name = clean(ViewImage.model_validate(operation.input).path)
        try:
            async with self._decoders:
                prepared = await asyncio.to_thread(self._read, name, context.workspace)
        except UnusableFileError as error:
            return Outcome(state="failed", error=f"Cannot view {name}: {error}")
        blob = await put_blob(self._store, prepared.data)
        image = Image(blob=blob, media_type=prepared.media_type, size=len(prepared.data), name=name)
        return Outcome(output=f"{name}: {prepared.description}", images=(image,))

    def _read(self, name: str, workspace: Path) -> "Prepared":
        from .images import prepare_image

        # Path.expanduser would raise for a file such as `~draft.png`.
        with open_file(workspace / os.path.expanduser(name), workspace, self._sandbox) as file:  # noqa: PTH111
            return prepare_image(file)
