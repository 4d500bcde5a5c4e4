"""Repairing what a server sends before the SDK parses it. Import this lazily: it loads the SDK's HTTP client.

The SDK drops a reply that shares its line with other output. It also refuses a reply with half of a surrogate pair,
which JavaScript writes when it cuts a string inside an emoji. By then the call has run, so its result is worth saving.
"""

import codecs
import json
import re
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any

import httpx2

STDIO_ENCODING = "dawam_mcp"
"""UTF-8, repaired as it is decoded. The encoding is the only hook between a server's stdout and the SDK's parser."""

# An escaped backslash and a whole pair are matched too, so that neither is mistaken for a lone surrogate.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_OBJECT_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error)"')
_MOST_TRIES = 20


class _Lines:
    """Buffers chunks into whole lines, and replaces each lone surrogate with U+FFFD."""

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
    """Move a reply to a line of its own. A request is left alone, since the server may only be logging one of ours."""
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


class _RepairedBody(httpx2.AsyncByteStream):
    def __init__(self, original: httpx2.Response) -> None:
        self._original = original

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines = _Lines()
        async for chunk in self._original.aiter_bytes():
            yield lines.take(chunk)
        yield lines.take(b"", final=True)

    async def aclose(self) -> None:
        await self._original.aclose()


async def repair_response(response: httpx2.Response) -> None:
    """A response hook for the HTTP client. The copy decompresses the body, so the response must not do so again."""
    copy = httpx2.Response(
        response.status_code, headers=response.headers.copy(), stream=response.stream, request=response.request
    )
    response.stream = _RepairedBody(copy)
    response.headers.pop("content-encoding", None)


_UTF_8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF_8.encode, _UTF_8.decode, incrementaldecoder=_StdoutDecoder, name=STDIO_ENCODING)
codecs.register({STDIO_ENCODING: _CODEC}.get)
