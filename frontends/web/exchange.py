"""One request on its way through a route: its caller, its parts, and how it fails or streams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import anyio
from pydantic import BaseModel, ValidationError
from sse_starlette import EventSourceResponse
from starlette.requests import Request

from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.log import items as log
from dawam.session.record import explain
from dawam.session.text import parse_json

from .access import RefusalError
from .caller import NO_SESSION, Caller
from .feeds import Entry, Feed, Feeds

STALLED_SECONDS = 60
"""A reader that takes nothing for this long is dropped."""

ModelT = TypeVar("ModelT", bound=BaseModel)
logger = logging.getLogger("dawam")


@dataclass(frozen=True)
class Exchange:
    request: Request
    caller: Caller
    feeds: Feeds
    max_bytes: int
    stack: ExitStack
    """Is closed once the response has been sent."""

    def part(self, name: str) -> str:
        """A part of the path."""
        try:
            return unquote(self.request.path_params[name], errors="strict")
        except UnicodeDecodeError:
            raise UsageError(f"{name}: it is not percent-encoded UTF-8") from None

    def query(self, kind: type[ModelT]) -> ModelT:
        given = self.request.query_params
        return checked(kind, {name: given.getlist(name) if name == "label" else given[name] for name in given})

    async def chunks(self, limit: int) -> AsyncIterator[bytes]:
        """The body. One that is too long is refused by its length, or else as soon as its chunks pass the limit."""
        headers, size = self.request.headers, 0
        too_long = RefusalError(413, f"a request's body may have {limit} bytes at most")
        if (length := headers.get("content-length", "")).isdecimal() and int(length) > limit:
            raise too_long
        if headers.get("content-type", "application/json").partition(";")[0].strip().lower() != "application/json":
            raise RefusalError(415, "the body must be JSON, with Content-Type: application/json")
        async for chunk in self.request.stream():
            if (size := size + len(chunk)) > limit:
                raise too_long
            yield chunk

    async def text(self) -> str:
        return _decoded(await self._bytes())

    async def body(self, kind: type[ModelT]) -> ModelT:
        return checked(kind, json_object(await self._bytes()))

    async def _bytes(self) -> bytes:
        body = bytearray()
        async for chunk in self.chunks(self.max_bytes):
            body += chunk
        return bytes(body)

    async def feed(self, session: str, changed: asyncio.Event) -> Feed:
        feed = self.stack.enter_context(self.feeds.reading(session, changed))
        await feed.ready()
        return feed

    async def read(self, session: str, feed: Feed, after: int) -> list[Entry]:
        """The next items. A stream outlasts its first check, so it asks again wherever labels can have changed."""
        entries = await feed.after(after)
        if any(isinstance(entry.item, log.Opened | log.Configured | log.Forked) for entry in entries):
            await self.caller.require_seen(session)
        return entries

    def refusal(self, error: DawamError | RefusalError) -> RefusalError:
        match error:
            case RefusalError():
                return error
            case UnknownSessionError():
                return RefusalError(404, NO_SESSION)
            case UsageError():
                return RefusalError(400, str(error))
        logger.warning("a request failed: %s", error)
        return RefusalError(503, str(error) if self.caller.access.details else "the sessions cannot be reached now")


def json_object(body: bytes) -> Any:
    text = _decoded(body)
    try:
        return parse_json(text)
    except ValueError as error:
        raise UsageError(f"the body must be one JSON object: {error}") from None


def _decoded(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("the body is not UTF-8 text") from None


def checked(kind: type[ModelT], given: Mapping[str, Any]) -> ModelT:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise UsageError(explain(error)) from None


def stream(events: AsyncIterator[bytes], closing: anyio.Event | None = None) -> EventSourceResponse:
    """`closing` is set when the server shuts down, and the stream then has a second for a last event."""
    return EventSourceResponse(
        events,
        sep="\n",  # AG-UI's client refuses CRLF.
        send_timeout=STALLED_SECONDS,
        shutdown_event=closing,
        shutdown_grace_period=1 if closing else 0,
    )
