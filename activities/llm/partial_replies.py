"""Keeping the text of a reply that is interrupted.

The workflow decides to interrupt a turn, but only the Ask activity has the text that the model has written so far. So
the Record activity adds that text to the `aborted` item. Ask usually runs in the same process, and Record then reads
the text from its `Attempt`. Otherwise Record takes it from Ask's last heartbeat.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache
from temporalio import activity
from temporalio.service import RPCError

from dawam.session.log.items import Aborted, Compacted, Item, Responded
from dawam.store.live import progress_of
from dawam.store.log.history import History

from .attempt import Attempt

_MOST_REQUESTS = 2000
_HEARTBEAT_READ_SECONDS = 1
"""The longest that an interrupt waits for Temporal to return the last heartbeat."""


class PartialReplies:
    def __init__(self, history: History) -> None:
        self._history = history
        self._attempts: LRUCache[str, Attempt] = LRUCache(_MOST_REQUESTS)
        """By run id. An attempt stays until its turn's end is recorded: an interrupt can overtake a finished reply."""

    def add(self, attempt: Attempt) -> None:
        self._attempts[_run()] = attempt

    def forget_if_ended(self, items: Sequence[Item]) -> None:
        if any(isinstance(item, Responded | Compacted | Aborted) for item in items):
            self._attempts.pop(_run(), None)

    async def add_text_to(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """Return the items, with the partial reply added to each one that records an interrupt."""
        kept = list(items)
        for index, item in enumerate(items):
            if isinstance(item, Aborted) and item.cause == "interrupt" and item.turn:
                kept[index] = item.model_copy(update={"text": await self._text(item.turn) or None})
        return tuple(kept)

    async def _text(self, turn: int) -> str:
        attempt = self._attempts.get(_run())
        if attempt and attempt.turn == turn and attempt.text:
            return attempt.text
        with suppress(RPCError, TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_READ_SECONDS):
                latest = await self._history.describe(activity.info().workflow_id or "")
                if latest and (progress := await progress_of(latest.raw_description, self._history, turn)):
                    return f"…{progress.text}" if progress.offset else progress.text
        return ""


def _run() -> str:
    return activity.info().workflow_run_id or ""
