"""The executor of Attach, which copies a file into the blob store for the user to download."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import BinaryIO

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.files import MAX_FILE_BYTES, FileTooLargeError, handed_over
from dawam.store.blobs.base import BlobStore
from dawam.store.blobs.files import pieces_of, put_file
from dawam.translators.tools.files import ATTACH, Attach

from .access import FileScope, UnusableFileError, named_path
from .look_alikes import open_named_file

_LONGEST_SECRET = 16_384


class AttachExecutor:
    type = ATTACH
    versions = (1,)

    def __init__(self, store: BlobStore, credentials: Credentials, sandboxes: Sandboxes) -> None:
        self._store = store
        self._credentials = credentials
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        given = Attach.model_validate(operation.input).path
        path, scope = named_path(given, context.workspace), FileScope(self._sandboxes.of(context), context.confined)
        try:
            with await asyncio.to_thread(open_named_file, path, context.workspace, scope) as file:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise FileTooLargeError("it")
                stored = await put_file(self._store, context.session, self._without_credentials(file), path.name)
        except (UnusableFileError, FileTooLargeError) as error:
            return Outcome(state="failed", error=f"Cannot attach {given}: {error}")
        return Outcome(output=handed_over(stored), files=(stored,))

    async def _without_credentials(self, file: BinaryIO) -> AsyncIterator[bytes]:
        """Read hides the worker's credentials. Doing so here would damage the file, so it is refused."""
        before = b""
        async for piece in pieces_of(file):
            text = (before + piece).decode(errors="replace")
            if self._credentials.redact(text) != text:
                raise UnusableFileError("it holds one of the worker's credentials", "Attach a copy without it")
            before = piece[-_LONGEST_SECRET:]
            yield piece
