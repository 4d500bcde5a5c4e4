"""Reads the body of a run's request, however many attachments it has.

A request repeats every attachment of its thread, so a few large ones would put each later run over the limit on a body.
So once the body passes that limit, long stretches of base64 are dropped from it as it is read, oldest first, and a
random marker is put in the place of each. An attachment that has the marker is then replaced by a note that it was left
out. If the marker turns up anywhere else, something other than an attachment was dropped, and the request is refused.
"""

import json
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from ag_ui import core as ag

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.request import ApiRequest, body_chunks, checked, json_object

from .parts import left_out

_READ_AT_MOST = 16
"""The most that is read, attachments included, as a multiple of the limit on a body."""
_BLOCK = 2**14
# The first characters are kept, since they may be the end of a JSON escape.
_BASE64 = re.compile(rb"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{8})[A-Za-z0-9+/]{1000,}")
_MEDIA = ("image", "audio", "video", "document")
_SOURCES = ("data", "url", "file")


async def read_run(request: ApiRequest) -> ag.RunAgentInput:
    marker, limit = f"*{secrets.token_hex(8)}*", request.max_bytes
    too_long = RefusalError(413, f"apart from attachments, a request's body may have {limit} bytes at most")
    stripped, whole = list[bytes](), deque[bytes]()
    size = 0
    async for block in _blocks(body_chunks(request.http, limit * _READ_AT_MOST)):
        whole.append(block)
        size += len(block)
        while size > limit and whole:
            oldest = whole.popleft()
            stripped.append(_BASE64.sub(rb"\1" + marker.encode(), oldest))
            size -= len(oldest) - len(stripped[-1])
        if size > limit:
            raise too_long
    body = json_object(b"".join([*stripped, *whole]))
    match body:
        case {"messages": list(messages)}:
            for message in messages:
                match message:
                    case {"role": "user" | "tool", "content": list(parts)}:
                        message["content"] = [_readable(part, marker) for part in parts]
    if stripped and marker in json.dumps(body):
        raise too_long
    return checked(ag.RunAgentInput, body)


async def _blocks(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The body in blocks of one size, so that what is dropped does not depend on how the network has split it."""
    rest = b""
    async for chunk in chunks:
        rest += chunk
        end = len(rest) - len(rest) % _BLOCK
        for start in range(0, end, _BLOCK):
            yield rest[start : start + _BLOCK]
        rest = rest[end:]
    yield rest


def _readable(part: Any, marker: str) -> Any:
    """Replace a part with a note if it was dropped, or is of a kind that a later version of the protocol added."""
    match part:
        case {"type": str(kind)} if kind not in ("text", *_MEDIA):
            note = left_out(kind[:20], "its kind is not known")
        case {"type": str(kind), "source": {"type": str(source)}} if kind in _MEDIA and source not in _SOURCES:
            note = left_out(kind, "the kind of its source is not known")
        case {"type": str(kind), "source": {"value": str(value)}} if kind in _MEDIA and marker in value:
            note = left_out(kind, "the request is too large to hold it")
        case _:
            return part
    return note.model_dump(exclude_none=True)
