"""The Prefetch activity, which does the I/O that a step needs before it can accept pending inputs.

It looks up input ids that are too old for the state to remember, fetches an input that was too large for a signal, and
moves an input's images and files into the store.
"""

from functools import partial

from temporalio import activity

from dawam.activities.tools.images import attachments
from dawam.session.errors import BlobError, StoreUnavailableError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import files_in, only_text
from dawam.session.inputs.pending import Prefetch, Prefetched
from dawam.store.blobs.base import get_blob
from dawam.store.blobs.codec import payload_folder
from dawam.store.blobs.files import keep_files
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import Activity

from .common import permanent_errors, this_session
from .restores import Restores


class Prefetcher:
    def __init__(self, logs: Logs, restores: Restores) -> None:
        self._logs = logs
        self._store = logs.segments.store
        self._restores = restores

    @activity.defn(name=Activity.PREFETCH)
    async def prefetch(self, prefetch: Prefetch) -> Prefetched:
        with permanent_errors():
            await self._restores.require_segment(prefetch.segment)
            async with self._restores.reading(prefetch.segment):
                seqs = await self._logs.segments.find_inputs(prefetch.segment, prefetch.ids) if prefetch.ids else {}
                answers = {
                    input_id: await self._logs.sealed_answer(prefetch.segment, input_id, seqs[input_id])
                    for input_id in seqs.keys() & (prefetch.awaited or ())
                }
        prefetched = partial(Prefetched, seen=tuple(seqs), answers=answers or None)
        try:
            text = await self._fetch(prefetch.blob) if prefetch.blob else prefetch.with_images
            incoming = inbox.read(text) if text else None
            if not (isinstance(incoming, inbox.ExternalInput) and inbox.has_attachments(incoming)):
                return prefetched(fetched=text)
            is_duplicate = incoming.id in seqs
            raw = [] if is_duplicate else attachments.images_of(incoming)
            images = await attachments.keep(raw, self._store, this_session())
            files = await keep_files(self._store, this_session(), [] if is_duplicate else files_in(incoming.payload))
        except UsageError as error:
            return prefetched(error=str(error))
        without_images = incoming.model_copy(update={"payload": only_text(incoming.payload)})
        return prefetched(fetched=without_images.to_json().decode(), images=images or None, files=files or None)

    async def _fetch(self, blob: str) -> str:
        if not blob.startswith(payload_folder(this_session())):
            raise UsageError(f"blob {blob} belongs to another session")
        try:
            data = await get_blob(self._store, blob)
        except StoreUnavailableError:
            raise
        except BlobError as error:
            why = "an input with images or files, or one this large, needs a store that the worker shares"
            raise UsageError(f"{why}: {error}") from None
        if len(data) > inbox.MAX_INPUT_BYTES:
            raise UsageError(f"an input may have {inbox.MAX_INPUT_BYTES} bytes at most")
        return data.decode(errors="replace")
