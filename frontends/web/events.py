"""A session as server-sent events. An item's event has its `seq` as id, which is all that a reconnection needs."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from sse_starlette import ServerSentEvent

from dawam.session.errors import DawamError
from dawam.store.live import Live

from . import shown
from .access import RefusalError
from .exchange import Exchange
from .feeds import Feed

_CHUNK_BYTES = 2**16


async def events(
    exchange: Exchange, session: str, feed: Feed, changed: asyncio.Event, after: int, *, follows: bool
) -> AsyncIterator[bytes]:
    details, told, end = exchange.caller.access.details, Live(), feed.seq
    try:
        while follows or after < end:
            changed.clear()
            chunk = bytearray()
            for entry in await exchange.read(session, feed, after):
                after = entry.item.seq
                chunk += ServerSentEvent(entry.shown(details=details), id=str(after), sep="\n").encode()
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
            # Before the first item, a caller's right to the session is not known.
            if follows and 0 < after == feed.seq:
                chunk += b"".join(map(_event, changes(told, feed.live, details=details)))
                told = feed.live
            if chunk:
                yield bytes(chunk)
            if follows and after >= feed.seq:
                await changed.wait()
    except (DawamError, RefusalError) as error:
        refusal = exchange.refusal(error)
        yield _event({"kind": "error", "status": refusal.status, "error": str(refusal)})


def changes(told: Live, now: Live, *, details: bool) -> list[dict[str, Any]]:
    """What a reader lacks of `now`. The item that ends a turn replaces its text, so nothing takes that back."""
    found: list[dict[str, Any]] = []
    goes_on = (
        bool(told.text) and (told.turn, told.attempt) == (now.turn, now.attempt) and now.text.startswith(told.text)
    )
    text = now.text.removeprefix(told.text) if goes_on else now.text
    is_taken_back = told.text and not goes_on and told.turn == now.turn
    if text or is_taken_back:
        found.append({"kind": "delta", "turn": now.turn, "attempt": now.attempt, "first": not goes_on, "text": text})
    if (rest := shown.live(now, details=details)) != shown.live(told, details=details):
        found.append({"kind": "live", **rest})
    return found


def _event(data: dict[str, Any]) -> bytes:
    return ServerSentEvent(json.dumps(data), sep="\n").encode()
