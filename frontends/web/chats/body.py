"""Reads the body of a run's request, however many attachments it has.

A request repeats every attachment of its conversation, so a few large ones would put each later run over the limit on a
body. So once the body passes that limit, long stretches of base64 are dropped from it as it is read, oldest first, and
a random marker is put in the place of each. The protocol's own code then replaces each attachment that has the marker.
If the marker turns up anywhere else, something other than an attachment was dropped, and the request is refused.
"""

import json
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.request import ApiRequest, body_chunks, json_object

DROPPED = "the request is too large to hold it"
_READ_AT_MOST = 16
"""The most that is read, attachments included, as a multiple of the limit on a body."""
_BLOCK = 2**14
# The first characters are kept, since they may be the end of a JSON escape.
_BASE64 = re.compile(rb"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{8})[A-Za-z0-9+/]{1000,}")


async def read_body(request: ApiRequest, field: str, readable: Callable[[Any, str], Any]) -> Any:
    """The body's JSON. Each part in a message's `field` is replaced with what `readable` makes of it and the marker."""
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
                if isinstance(message, dict) and isinstance(message.get(field), list):
                    message[field] = [readable(part, marker) for part in message[field]]
    if stripped and marker in json.dumps(body):
        raise too_long
    return body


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
