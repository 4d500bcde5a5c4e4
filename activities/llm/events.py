"""Reading a response's body as server-sent events, at a pace that leaves the worker time for its other work.

The content type cannot be trusted: servers label event streams as other types, and errors as event streams. So the
first characters of the body decide.

Streams are paced in two ways. The figures are CPU time, for a model that writes 25 words a second.

- Streams take turns. After each time slice a stream queues for one lock, which admits one stream in each iteration of
  the event loop. Workflow tasks and heartbeats need many iterations, and would starve if every stream ran in every
  one. With 500 streams, twenty iterations took 6 ms with the lock and 1.5 s without it.
- A stream that nobody watches pauses, so that several words are read at once. Waking up for a word costs more than
  parsing it. A reply of 10 s took 54 ms with the pauses and 78 ms without them.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from contextvars import ContextVar

import httpx
from httpx_sse import EventSource, ServerSentEvent

_EVENT_STREAM = "text/event-stream"
_FIELDS = ("data:", "event:", "id:", "retry:", ":")
_LONGEST_TEXT = 1 << 20
_SLICE_SECONDS = 0.02
_CAUGHT_UP_SECONDS = 0.002
"""A read that takes longer than this had to wait for the network, so the stream has no backlog."""
_LONGEST_PAUSE = 0.2
_PAUSE_SHARE = 0.05
"""A pause can delay the end of the reply, so it lasts at most this share of the stream's time so far."""

is_watched: ContextVar[Callable[[], bool]] = ContextVar("is_watched", default=lambda: True)
"""A function that returns whether anyone is watching the current task's request live."""


class _TextResponse(httpx.Response):
    """Wraps decoded text as a response, because httpx-sse reads only from a response."""

    def __init__(self, texts: AsyncIterator[str]) -> None:
        super().__init__(200, headers={"content-type": _EVENT_STREAM})
        self._texts = texts

    def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        return self._texts


class Body:
    """A response's body, which can be read once, either as events or as text."""

    def __init__(self, response: httpx.Response) -> None:
        response.encoding = "utf-8-sig"
        self._response = response
        self._unread = response.aiter_text()
        self._start = ""
        self.may_pause = True

    async def is_event_stream(self) -> bool:
        """Read just enough of the body to decide."""
        if not self._response.is_success:
            return False
        async for text in self._unread:
            self._start = (self._start + text).lstrip()
            if self._start.startswith(_FIELDS):
                return True
            if not any(field.startswith(self._start) for field in _FIELDS):
                break
        is_labelled = _EVENT_STREAM in self._response.headers.get("content-type", "")
        return is_labelled and not self._start.startswith(("{", "["))

    def events(self, pacing_lock: asyncio.Lock) -> AsyncGenerator[ServerSentEvent, None]:
        return EventSource(_TextResponse(self._paced(pacing_lock))).aiter_sse()

    async def text(self) -> str:
        """Return as much of an error's body as can be read. A broken read is ignored, since the status is enough."""
        text = self._start
        with suppress(httpx.RequestError):
            async for more in self._unread:
                if len(text := text + more) > _LONGEST_TEXT:
                    break
        return text

    async def _paced(self, pacing_lock: asyncio.Lock) -> AsyncIterator[str]:
        yield self._start
        began = read_began = time.monotonic()
        slice_ends = began + _SLICE_SECONDS
        async for text in self._unread:
            is_caught_up = time.monotonic() - read_began > _CAUGHT_UP_SECONDS
            yield text
            if (now := time.monotonic()) > slice_ends:
                if is_caught_up and self.may_pause and not is_watched.get()():
                    await asyncio.sleep(min((now - began) * _PAUSE_SHARE, _LONGEST_PAUSE))
                async with pacing_lock:
                    await asyncio.sleep(0)
                slice_ends = time.monotonic() + _SLICE_SECONDS
            read_began = time.monotonic()
