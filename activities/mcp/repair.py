"""Mending what a server sends, before the SDK reads it. Import this lazily: it loads the SDK's HTTP client.

The SDK drops a reply that shares its line with other output, and refuses one that has half of a surrogate pair, which
JavaScript writes when it cuts a string inside an emoji. By then the call has run, so its result is worth saving.
"""

import codecs
import json
import re
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any

import httpx2

STDIO_ENCODING = "dawam_mcp"
"""UTF-8, mended as it is decoded. An encoding is the SDK's only way in between a server's stdout and its parser."""

# An escaped backslash and a whole pair are matched too, so that neither is taken for the start of a half.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_OBJECT_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error)"')
_MOST_TRIES = 20


class _Lines:
    """Gives whole lines, in which U+FFFD stands for each half of a surrogate pair."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def take(self, chunk: bytes, *, final: bool = False) -> bytes:
        end = len(chunk) if final else chunk.rfind(b"\n") + 1
        if not (end or final):
            self._pending.append(chunk)
            return b""
        lines, self._pending = b"".join([*self._pending, chunk[:end]]), [chunk[end:]]
        return _SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], lines)


class _StdoutDecoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._lines = _Lines()

    def decode(self, input: Any, final: bool = False) -> str:
        text = self._lines.take(input, final=final).decode(errors=self.errors)
        return "\n".join(map(_set_apart, text.split("\n")))


def _set_apart(line: str) -> str:
    """Give a reply a line of its own. A request stays where it is, since a server may only be logging one of ours."""
    end = 0
    for match in islice(_OBJECT_START.finditer(line), _MOST_TRIES):
        if (start := match.start()) < end:
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(line, start)
        except (ValueError, RecursionError):
            continue
        if value.keys() >= {"jsonrpc", "id"} and "method" not in value:
            return "\n".join(part for part in (line[:start], line[start:end], line[end:]) if part.strip())
    return line


class _MendedBody(httpx2.AsyncByteStream):
    def __init__(self, original: httpx2.Response) -> None:
        self._original = original

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines = _Lines()
        async for chunk in self._original.aiter_bytes():
            yield lines.take(chunk)
        yield lines.take(b"", final=True)

    async def aclose(self) -> None:
        await self._original.aclose()


async def mend_response(response: httpx2.Response) -> None:
    """A hook of the HTTP client. The copy undoes any compression, so the response itself must not."""
    copy = httpx2.Response(
        response.status_code, headers=response.headers.copy(), stream=response.stream, request=response.request
    )
    response.stream = _MendedBody(copy)
    response.headers.pop("content-encoding", None)


_UTF_8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF_8.encode, _UTF_8.decode, incrementaldecoder=_StdoutDecoder, name=STDIO_ENCODING)
codecs.register({STDIO_ENCODING: _CODEC}.get)
