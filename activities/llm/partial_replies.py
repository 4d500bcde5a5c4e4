"""Ending a request that is interrupted, and keeping the text of its reply.

The workflow decides to interrupt a turn, but only the Ask activity has the text that the model has written so far. So
the Record activity adds that text to the `aborted` item. Ask usually runs in the same process, and Record then needs no
channel. Otherwise Ask answers the cancel mark on the live channel by sending its text, which Record briefly waits for.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress

from cachetools import LRUCache
from temporalio import activity

from dawam.session.log.items import Aborted, Compacted, Item, Responded
from dawam.store.live import keys
from dawam.store.live.channel import Channel, Write
from dawam.store.live.text import TurnText

from .live_request import LiveRequest

_MOST_REQUESTS = 2000
_ANSWER_SECONDS = 0.6
"""The longest that an interrupt waits for another process. It then keeps whatever text that process had sent."""


class PartialReplies:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._requests: LRUCache[str, LiveRequest] = LRUCache(_MOST_REQUESTS)
        """By run id. A request stays until its turn's end is recorded: an interrupt can overtake a finished reply."""

    def add(self, request: LiveRequest) -> None:
        self._requests[_run()] = request

    def discard(self, request: LiveRequest) -> None:
        """Forget an attempt that ended without a result, since the next one may run in another process."""
        if self._requests.get(_run()) is request:
            del self._requests[_run()]

    def forget_if_ended(self, items: Sequence[Item]) -> None:
        if any(isinstance(item, Responded | Compacted | Aborted) for item in items):
            self._requests.pop(_run(), None)

    def cancel(self, run: str, turn: int) -> None:
        """Make a turn's request ask Temporal whether it is still wanted, wherever it runs."""
        self._channel.write_once(Write(keys.cancel(run, turn), 0, keys.MARK, keys.FRAME_LIFE))
        if request := self._own_request(run, turn):
            request.doubt()

    async def interrupt(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """Cancel each request that the items interrupt, and return the items with the partial replies added."""
        kept = list(items)
        for index, item in enumerate(items):
            if isinstance(item, Aborted) and item.cause == "interrupt" and item.turn:
                self.cancel(_run(), item.turn)
                kept[index] = item.model_copy(update={"text": await self._text(item.turn) or None})
        return tuple(kept)

    def _own_request(self, run: str, turn: int) -> LiveRequest | None:
        request = self._requests.get(run)
        return request if request and request.attempt.turn == turn else None

    async def _text(self, turn: int) -> str:
        if request := self._own_request(_run(), turn):
            return request.attempt.text
        heard = asyncio.Event()
        with closing(TurnText(self._channel, _run(), turn, heard.set)) as text, suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                while not (text.saw_cancel or text.live.error):
                    await heard.wait()
                    heard.clear()
        return text.live.text


def _run() -> str:
    return activity.info().workflow_run_id or ""
