"""Reading one session's current status, and the images in its log."""

import asyncio

from dawam.activities.tools.images.attachments import Image
from dawam.client.connection import Connection
from dawam.session.errors import UsageError
from dawam.session.log.items import Item, images_of
from dawam.session.status import Status
from dawam.store.blobs.base import get_blob

from .live import latest_lines
from .waits import waiting


async def status(connection: Connection, session: str, *, output: bool) -> Status:
    """The status according to the log, corrected by what Temporal says about the workflow."""
    history = connection.logs.history
    view, latest = await asyncio.gather(connection.existing_view(session), history.describe(session))
    if latest is None or latest.close_time:
        return Status.of(view.state).model_copy(update={"state": "closed"})
    waiting_for = (await waiting(latest.raw_description, history, None)).waiting_for
    found = Status.of(view.state, waiting_for)
    if output and (commands := view.state.calls.running_commands):
        lines = await latest_lines(connection.live, latest.run_id, commands)
        calls = tuple(call.model_copy(update={"output": lines.get(call.call_id)}) for call in found.running_calls)
        found = found.model_copy(update={"running_calls": calls})
    if waiting_for and view.state.idle:
        # The workflow has a task that no worker has taken, so the log is behind.
        return found.model_copy(update={"state": "running"})
    return found


async def item_at(connection: Connection, session: str, seq: int) -> Item | None:
    """One item of the log. Only the segment that holds it is read."""
    view, segments = await connection.existing_view(session), connection.logs.segments
    items = view.items
    if not items or seq < items[0].seq:
        async for _, segment, hidden_from in segments.chain(view.segment):
            if segment.first <= seq < hidden_from:
                items = await segments.items(segment, hidden_from)
                break
    return next((item for item in items if item.seq == seq), None)


async def image(connection: Connection, session: str, seq: int, index: int) -> Image:
    item = await item_at(connection, session, seq)
    images = images_of(item) if item else ()
    if not 0 <= index < len(images):
        raise UsageError(f"the item {seq} has no image {index}")
    kept = images[index]
    return Image(await get_blob(connection.store, kept.blob), kept.name, kept.media_type)
