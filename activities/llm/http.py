"""The built-in adapter, which makes one streamed attempt over HTTP. A `Wire` supplies the provider's protocol."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

import httpx
from httpx_sse import ServerSentEvent
from pydantic_core import to_json

from dawam.session.context.messages import Reply, Request
from dawam.session.text import clean, shorten
from dawam.session.turns.asking import Kind

from .base import ProviderError
from .chat.thought import LiveAnswer
from .events import Body
from .failures import classify, lower_output_limit
from .pool import Pool
from .proxies import Proxy
from .wire import Reader, Wire, join
from .wordings import OUTPUT_LIMIT, PROXY_REFUSAL

_KEEP_ALIVE_FACTOR = 4
"""For how many stall timeouts a stream may send only keep-alives.

A model sends nothing else during hidden reasoning, but a stuck gateway sends them forever.
"""
_LONGEST_MESSAGE = 2000
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)

# Unlike pydantic's parser, this one accepts half a surrogate pair, whose other half may be in the next event.
_parse = json.JSONDecoder(strict=False, parse_constant=lambda _: None).decode


@dataclass(frozen=True)
class Endpoint:
    """A provider's address and key. Errors never show them, and name their environment variables instead."""

    base: httpx.URL = field(repr=False)
    key: str = field(repr=False)
    base_variable: str
    key_variable: str
    private: bool
    """The user chose the address, so errors hide its host name too. A vendor's default host is public."""
    proxy: Proxy | None = None

    def url(self, path: str) -> httpx.URL:
        return self.base.copy_with(path=self.base.path.rstrip("/") + path)

    def scrub(self, message: str) -> str:
        """Remove the address and all credentials from an error's message, and shorten it."""
        address = re.escape(str(self.base).rstrip("/"))
        if self.private:
            address += rf"|(https?://)?(?<![\w.-]){re.escape(self.base.host)}(:\d+)?(?![\w-])"
        if len(self.key) >= 8:  # Redact before shortening, which could leave an unrecognizable part of the key.
            message = message.replace(self.key, "[redacted]")
        if self.proxy:
            message = self.proxy.scrub(message)
        return clean(shorten(re.sub(address, f"[{self.base_variable}]", message), _LONGEST_MESSAGE))


@dataclass(frozen=True)
class HttpAdapter:
    wire: Wire
    endpoint: Endpoint
    pool: Pool

    @property
    def headers(self) -> dict[str, str]:
        key = self.endpoint.key
        return {**self.wire.headers, **({"authorization": f"Bearer {key}"} if key else {})}

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if request.api_key and request.api_key != self.endpoint.key:
            endpoint = replace(self.endpoint, key=request.api_key, key_variable="the key that around_request gives")
            return await replace(self, endpoint=endpoint).complete(request, on_text)
        try:
            return await self._send(request, on_text)
        except ProviderError as error:
            if not (limit := lower_output_limit(error, request.max_output_tokens)):
                raise
        return await self._send(replace(request, max_output_tokens=limit), on_text)

    async def _send(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        check = f"Check {self.endpoint.base_variable} and the network"
        reader = self.wire.reader()
        try:
            return await self._exchange(request, reader, on_text)
        except ProviderError as error:
            failure = error
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            kind: Kind = "permanent" if PROXY_REFUSAL.search(str(error)) else "transient"
            failure = ProviderError(f"cannot reach the provider: {_cause(error)}. {check}", kind)
            if isinstance(error, httpx.ProxyError) or "[SSL" in str(error):
                failure.cause = "setup"
        except (httpx.TimeoutException, TimeoutError):
            message = f"the provider stalled, sending nothing for {self.pool.stall_timeout:g} s (DAWAM_STALL_TIMEOUT)"
            failure = ProviderError(message, "transient")
        except (httpx.RequestError, OSError) as error:
            failure = ProviderError(f"the connection to the provider broke: {_cause(error)}", "transient")
        message = self.endpoint.scrub(str(failure))
        may_come_from_proxy = failure.kind != "overflow" and failure.cause in (None, "setup", "doubtful", "content")
        if self.endpoint.proxy and may_come_from_proxy:
            message += f"\nThe request was sent by way of the proxy in {self.endpoint.proxy.variable}"
        # This is raised outside the handlers, so that no chained exception carries the address or key into history.
        raise ProviderError(
            message, failure.kind, failure.retry_after, cause=failure.cause, was_cut_off=bool(reader.model)
        )

    async def _exchange(self, request: Request, reader: Reader, on_text: Callable[[str], None]) -> Reply:
        url, headers = self.endpoint.url(self.wire.path), {**self.headers, **request.headers}
        content = to_json(self.wire.body(request), inf_nan_mode="null")
        timeout = self.pool.stall_timeout * _KEEP_ALIVE_FACTOR
        # httpx itself sets no limit on a SOCKS handshake, or on a body that trickles in.
        async with (
            asyncio.timeout(timeout) as deadline,
            self.pool.request("POST", url, self.endpoint.proxy, headers, content) as response,
        ):
            body = Body(response)
            if not await body.is_event_stream():
                raise self._error_from(response, await body.text())
            deadline.reschedule(None)
            async with aclosing(body.events(self.pool.pacing_lock)) as events:
                reply = await _read(events, reader, on_text, timeout)
                body.may_pause = False
                await _drain(events)
                return reply

    def _error_from(self, response: httpx.Response, body: str) -> ProviderError:
        status = response.status_code
        if not response.is_error and '"error"' not in body:
            problem = f"the provider answered HTTP {status} with no event stream"
            return ProviderError(f"{problem}. Check {self.endpoint.base_variable}", cause="setup")
        if "html" in response.headers.get("content-type", ""):
            body = httpx.codes.get_reason_phrase(status)
        error = classify(body, status if response.is_error else None, response.headers)
        advice = {
            401: f"; check {self.endpoint.key_variable} on the worker",
            404: f"; check the model's name and {self.endpoint.base_variable}",
        }
        hint = advice.get(status, "") if error.cause in ("setup", "content") else ""
        if error.cause == "doubtful" and re.search(OUTPUT_LIMIT, str(error)):
            hint = hint or "; check --max-output-tokens"
        return ProviderError(f"{error} (HTTP {status}{hint})", error.kind, error.retry_after, cause=error.cause)


async def _read(
    events: AsyncIterator[ServerSentEvent], reader: Reader, on_text: Callable[[str], None], timeout: float
) -> Reply:
    """Feed the events to the reader. Raise TimeoutError if only keep-alives come for `timeout` seconds."""
    has_streamed, answer = False, LiveAnswer()
    half_pair = ""  # The first half of a surrogate pair is held back until the second half comes.
    clock = asyncio.get_running_loop().time
    async with asyncio.timeout(timeout) as deadline:
        async for event in events:
            try:
                piece = _feed(reader, event)
            except _MALFORMED as error:
                raise _malformed(error) from None
            if piece is None:
                continue
            deadline.reschedule(clock() + timeout)
            text = answer.feed(piece)
            if half_pair:
                text, half_pair = join((half_pair, text)), ""
            if "\ud800" <= text[-1:] <= "\udbff":
                text, half_pair = text[:-1], text[-1]
            if text:
                has_streamed = True
                on_text(text)
            if reader.ended:
                break
    try:
        reply = reader.reply()
    except _MALFORMED as error:
        raise _malformed(error) from None
    if reply is None:
        raise ProviderError("the provider's stream ended before the response was complete", "transient")
    unsent = half_pair if has_streamed else reply.text
    if unsent:
        on_text(unsent)
    return reply.model_copy(update={"model": reader.model})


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
    reader.model = reader.model or _model_of(parsed)
    return reader.feed(parsed)


def _model_of(event: object) -> str | None:
    match event:
        case {"model": str(model)} | {"message": {"model": str(model)}} | {"response": {"model": str(model)}}:
            return model[:256]
    return None


def _malformed(error: Exception) -> ProviderError:
    return ProviderError(f"the provider's stream is malformed ({type(error).__name__})", "transient")


async def _drain(events: AsyncIterator[ServerSentEvent]) -> None:
    """Read the response to its end, since only then can its connection be reused."""
    with suppress(TimeoutError, httpx.RequestError):
        async with asyncio.timeout(0.25):
            async for _ in events:
                pass


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__
