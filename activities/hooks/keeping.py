"""Moves what only hooks may read out of a step and into the store, before the step is recorded."""

from dawam.session.inputs.inbox import without_words
from dawam.session.log.items import UNSAVED, Controlled, Item, ReviewingOutcome
from dawam.session.subagents.messages import for_child
from dawam.session.subagents.protocol import child_id
from dawam.store.blobs.base import BlobStore, hook_folder, put_blob
from dawam.store.blobs.codec import payload_folder
from dawam.workflows.payloads import Batch


async def kept_apart(store: BlobStore, session: str, batch: Batch) -> Batch:
    """The batch with keys in place of its unreviewed results and its events."""
    folder = hook_folder(session)
    items: list[Item] = []
    for item in batch.items:
        if isinstance(item, ReviewingOutcome) and item.outcome:
            blob = await put_blob(store, item.outcome.to_json(), folder)
            item = item.model_copy(update={"outcome": None, "blob": blob})
        elif isinstance(item, Controlled) and item.blob == UNSAVED:
            call_id, relayed = for_child(item)
            blob = await put_blob(store, relayed.to_json(), payload_folder(child_id(session, call_id)))
            item = item.model_copy(update={"control": without_words(item.control), "blob": blob})
        items.append(item)
    events = []
    for event in batch.events or ():
        assert event.notification
        blob = await put_blob(store, event.notification.to_json(), folder)
        events.append(event.model_copy(update={"notification": None, "blob": blob}))
    return batch.model_copy(update={"items": tuple(items), "events": tuple(events) or None})
