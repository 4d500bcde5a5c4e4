"""Reading a run's request, whatever attachments it has.

A request holds every attachment of its thread, so a few large ones would put each later run over the limit on a body.
When that limit is reached, base64 is discarded as it is read, the oldest first, and a mark is left in its place. A part
that has the mark is left out. A mark anywhere else means that the body is too long after all.
"""

import json
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from ag_ui import core as ag

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.exchange import Exchange, checked, json_object

from .parts import left_out

_READ_AT_MOST = 16
"""Times the limit on a body."""
_BLOCK = 2**14
# The first characters of a run stay, since they may end an escape.
_BASE64 = re.compile(rb"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{8})[A-Za-z0-9+/]{1000,}")
_MEDIA = ("image", "audio", "video", "document")
_SOURCES = ("data", "url", "file")


async def read_run(exchange: Exchange) -> ag.RunAgentInput:
    mark, limit = f"*{secrets.token_hex(8)}*", exchange.max_bytes
    too_long = RefusalError(413, f"apart from attachments, a request's body may have {limit} bytes at most")
    kept, size = list[bytes](), 0
    whole = deque[bytes]()
    async for block in _blocks(exchange.chunks(limit * _READ_AT_MOST)):
        whole.append(block)
        size += len(block)
        while size > limit and whole:
            oldest = whole.popleft()
            kept.append(_BASE64.sub(rb"\1" + mark.encode(), oldest))
            size -= len(oldest) - len(kept[-1])
        if size > limit:
            raise too_long
    body = json_object(b"".join([*kept, *whole]))
    match body:
        case {"messages": list(messages)}:
            for message in messages:
                match message:
                    case {"role": "user" | "tool", "content": list(parts)}:
                        message["content"] = [_readable(part, mark) for part in parts]
    if kept and mark in json.dumps(body):
        raise too_long
    return checked(ag.RunAgentInput, body)


async def _blocks(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Of one size, however the network has cut the body."""
    rest = b""
    async for chunk in chunks:
        rest += chunk
        end = len(rest) - len(rest) % _BLOCK
        for start in range(0, end, _BLOCK):
            yield rest[start : start + _BLOCK]
        rest = rest[end:]
    yield rest


def _readable(part: Any, mark: str) -> Any:
    """A later version of the protocol may add kinds of parts and of sources."""
    match part:
        case {"type": str(kind)} if kind not in ("text", *_MEDIA):
            note = left_out(kind[:20], "its kind is not known")
        case {"type": str(kind), "source": {"type": str(source)}} if kind in _MEDIA and source not in _SOURCES:
            note = left_out(kind, "the kind of its source is not known")
        case {"type": str(kind), "source": {"value": str(value)}} if kind in _MEDIA and mark in value:
            note = left_out(kind, "the request is too large to hold it")
        case _:
            return part
    return note.model_dump(exclude_none=True)
