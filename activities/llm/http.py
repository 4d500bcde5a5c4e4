"""One streamed attempt over HTTP, for any protocol."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic_core import to_json

from ...session.messages import Reply, Request
from ...session.text import clean, shorten
from .base import ProviderError
from .failures import classify
from .pool import Pool
from .wire import Reader, Wire, join

_KEEP_ALIVE_FACTOR = 4
"""Keep-alives are all that a model sends while it reasons in private, but a stuck gateway sends them forever."""
_LONGEST_ERROR_BODY = 1 << 20
_LONGEST_MESSAGE = 2000

# Unlike pydantic's parser, this one accepts half a surrogate pair, whose other half may be in the next event.
_parse = json.JSONDecoder(strict=False, parse_constant=lambda _: None).decode


@dataclass(frozen=True)
class Endpoint:
    """Where a provider is, and the variables that errors name in place of its address and key."""

    base: httpx.URL = field(repr=False)
    key: str = field(repr=False)
    base_variable: str
    key_variable: str
    private: bool
    """The host is the user's choice. A vendor's own is no secret, and its errors link to it."""

    def url(self, path: str) -> httpx.URL:
        return self.base.copy_with(path=self.base.path.rstrip("/") + path)

    def scrub(self, message: str) -> str:
        address = re.escape(str(self.base).rstrip("/"))
        if self.private:
            address += rf"|(https?://)?(?<![\w.-]){re.escape(self.base.host)}(:\d+)?(?![\w-])"
        if len(self.key) >= 8:  # Before shortening, which could leave a part that nothing recognizes.
            message = message.replace(self.key, "[redacted]")
        return clean(shorten(re.sub(address, f"[{self.base_variable}]", message), _LONGEST_MESSAGE))


@dataclass(frozen=True)
class HttpAdapter:
    wire: Wire
    endpoint: Endpoint
    pool: Pool

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        check = f"Check {self.endpoint.base_variable} and the network"
        try:
            return await self._attempt(request, on_text)
        except ProviderError as error:
            failure = error
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            failure = ProviderError(f"cannot reach the provider: {_cause(error)}. {check}", "transient")
        except (httpx.TimeoutException, TimeoutError):
            message = f"the provider stalled, sending nothing for {self.pool.stall_timeout:g} s (DAWAM_STALL_TIMEOUT)"
            failure = ProviderError(message, "transient")
        except (httpx.RequestError, OSError) as error:
            failure = ProviderError(f"the connection to the provider broke: {_cause(error)}", "transient")
        # Raised out here so that no chained exception carries the address or key into history.
        raise ProviderError(self.endpoint.scrub(str(failure)), failure.kind, failure.retry_after)

    async def _attempt(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        url, key = self.endpoint.url(self.wire.path), self.endpoint.key
        headers = {**self.wire.headers, **({"authorization": f"Bearer {key}"} if key else {})}
        content = to_json(self.wire.body(request), inf_nan_mode="null")
        patience = self.pool.stall_timeout * _KEEP_ALIVE_FACTOR
        async with self.pool.post(url, headers, content) as response:
            if not response.is_success or "text/event-stream" not in response.headers.get("content-type", ""):
                async with asyncio.timeout(patience):
                    raise await self._refusal(response)
            response.encoding = "utf-8-sig"
            async with aclosing(EventSource(response).aiter_sse()) as events:
                reply = await _read(events, self.wire.reader(), on_text, patience)
                await _drain(events)
                return reply

    async def _refusal(self, response: httpx.Response) -> ProviderError:
        body = ""
        with suppress(httpx.RequestError):  # The status says enough.
            async for text in response.aiter_text():
                if len(body := body + text) > _LONGEST_ERROR_BODY:
                    break
        status = response.status_code
        if not response.is_error and '"error"' not in body:
            problem = f"the provider answered HTTP {status} with no event stream"
            return ProviderError(f"{problem}. Check {self.endpoint.base_variable}")
        if "html" in response.headers.get("content-type", ""):
            body = httpx.codes.get_reason_phrase(status)
        error = classify(body, status if response.is_error else None, response.headers)
        advice = {
            401: f"; check {self.endpoint.key_variable} on the worker",
            404: f"; check the model's name and {self.endpoint.base_variable}",
        }
        return ProviderError(f"{error} (HTTP {status}{advice.get(status, '')})", error.kind, error.retry_after)


async def _read(
    events: AsyncIterator[ServerSentEvent], reader: Reader, on_text: Callable[[str], None], patience: float
) -> Reply:
    streamed, held = False, ""
    async with asyncio.timeout(patience) as deadline:
        async for event in events:
            with _malformed_as_failure():
                piece = _feed(reader, event)
            if piece is None:
                continue
            deadline.reschedule(asyncio.get_running_loop().time() + patience)
            text = join((held, piece))
            text, held = (text[:-1], text[-1]) if "\ud800" <= text[-1:] <= "\udbff" else (text, "")
            if text:
                streamed = True
                on_text(text)
            if reader.ended:
                break
    with _malformed_as_failure():
        reply = reader.reply()
    if reply is None:
        raise ProviderError("the provider's stream ended before the response was complete", "transient")
    if unsent := held if streamed else reply.text:
        on_text(unsent)
    return reply


def _feed(reader: Reader, event: ServerSentEvent) -> str | None:
    """The text that an event adds, or None for a keep-alive."""
    data = event.data.strip()
    if event.event == "error":
        raise classify(data)
    if not data or event.event in ("ping", "keepalive"):
        return None
    if data == "[DONE]":
        reader.done()
        return ""
    parsed = _parse(data)
    if isinstance(parsed, list) or parsed.get("error") or "error" in (parsed.get("type"), parsed.get("object")):
        raise classify(parsed)
    return reader.feed(parsed)


@contextmanager
def _malformed_as_failure() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ProviderError(f"the provider's stream is malformed ({type(error).__name__})", "transient") from None


async def _drain(events: AsyncIterator[ServerSentEvent]) -> None:
    """Only a response read to its end leaves its connection fit for the next turn."""
    with suppress(TimeoutError, httpx.RequestError):
        async with asyncio.timeout(0.25):
            async for _ in events:
                pass


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__
