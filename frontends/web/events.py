"""Streams a session as server-sent events. An item's event has its `seq` as id, so a reader can resume from it."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import anyio
from sse_starlette import EventSourceResponse, ServerSentEvent

from dawam import Live
from dawam.session.errors import DawamError
from dawam.session.log import items as log

from . import redaction
from .access import RefusalError
from .caller import Caller
from .followers import Entry, SharedFollower
from .request import ApiRequest

STALLED_SECONDS = 60
"""A stream ends if its reader takes nothing for this long."""
_CHUNK_BYTES = 2**16


def event_stream(events: AsyncIterator[bytes], closing: anyio.Event | None = None) -> EventSourceResponse:
    """`closing` is set when the server shuts down. The stream then has one second to send a last event."""
    return EventSourceResponse(
        events,
        sep="\n",  # AG-UI's client refuses CRLF.
        send_timeout=STALLED_SECONDS,
        shutdown_event=closing,
        shutdown_grace_period=1 if closing else 0,
    )


async def next_entries(caller: Caller, session: str, follower: SharedFollower, after: int) -> list[Entry]:
    """A stream can outlast the caller's access to its session. So check again at items that can change labels."""
    entries = await follower.after(after)
    if any(isinstance(entry.item, log.Opened | log.Configured | log.Forked) for entry in entries):
        await caller.require_visible(session)
    return entries


async def session_events(
    request: ApiRequest, session: str, follower: SharedFollower, changed: asyncio.Event, after: int, *, follows: bool
) -> AsyncIterator[bytes]:
    details = request.caller.access.details
    sent_live, end = Live(), follower.seq
    try:
        while follows or after < end:
            changed.clear()
            chunk = bytearray()
            for entry in await next_entries(request.caller, session, follower, after):
                after = entry.item.seq
                chunk += ServerSentEvent(entry.redacted_json(details=details), id=str(after), sep="\n").encode()
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
            # Nothing live is sent before the first item, since only that shows whether the caller may see the session.
            if follows and 0 < after == follower.seq:
                chunk += b"".join(map(_event, live_events(sent_live, follower.live, details=details)))
                sent_live = follower.live
            if chunk:
                yield bytes(chunk)
            if follows and after >= follower.seq:
                await changed.wait()
    except (DawamError, RefusalError) as error:
        refusal = request.refusal(error)
        yield _event({"kind": "error", "status": refusal.status, "error": str(refusal)})


def live_events(sent: Live, now: Live, *, details: bool) -> list[dict[str, Any]]:
    """The events that bring a reader from `sent` to `now`.

    No event clears the text when its turn ends, because the item that ends the turn replaces that text.
    """
    events: list[dict[str, Any]] = []
    is_same_attempt = (sent.turn, sent.attempt) == (now.turn, now.attempt)
    continues = bool(sent.text) and is_same_attempt and now.text.startswith(sent.text)
    text = now.text.removeprefix(sent.text) if continues else now.text
    has_restarted = bool(sent.text) and not continues and sent.turn == now.turn
    if text or has_restarted:
        events.append({"kind": "delta", "turn": now.turn, "attempt": now.attempt, "first": not continues, "text": text})
    # Most updates change only the text, and redacting is the dearest part of them.
    if _besides_text(now) != _besides_text(sent):
        fields = _live_fields(now, details=details)
        if fields != _live_fields(sent, details=details):
            events.append({"kind": "live", **fields})
    return events


def _besides_text(live: Live) -> tuple[object, ...]:
    return live.error, live.retry_at, live.waiting_for, live.output, live.notice


def _live_fields(live: Live, *, details: bool) -> dict[str, Any]:
    """The notice is about the deployment, so only a caller who may see details gets it."""
    return redaction.live(live, details=details) | ({"notice": live.notice} if details and live.notice else {})


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
