"""Connections to providers, kept between turns and shared by all sessions."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import httpx

from .base import ProviderError
from .proxies import Proxy

_HEADERS = {"user-agent": "dawam", "content-type": "application/json", "accept": "text/event-stream"}


class Pool:
    """Lends each request an httpx client of its own, which holds one connection.

    A shared client offers the same idle connection to all waiting requests, and scans every connection each time one of
    them loses the race. With 50 sessions at once, a request took 13.6 ms of CPU with a shared client, and 1.9 ms here.
    """

    def __init__(self, stall_timeout: float) -> None:
        self.stall_timeout = stall_timeout
        self.pacing_lock = asyncio.Lock()
        """All streams take turns through this lock. See `events.py`."""
        self._clients: list[httpx.AsyncClient] = []
        self._idle: defaultdict[tuple[httpx.URL, Proxy | None], list[httpx.AsyncClient]] = defaultdict(list)
        self._tls: dict[str, ssl.SSLContext] = {}

    @asynccontextmanager
    async def request(
        self, method: str, url: httpx.URL, proxy: Proxy | None, headers: Mapping[str, str], content: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        idle = self._idle[url, proxy]
        client = idle.pop() if idle else self._new_client(url.scheme, proxy)
        try:
            async with client.stream(method, url, headers=headers, content=content) as response:
                yield response
        except Exception as error:
            if type(error).__module__.startswith("socksio"):  # httpx does not wrap this library's errors.
                raise httpx.ProxyError("the proxy does not answer in SOCKS5") from None
            raise
        finally:
            client.cookies.clear()  # The next request may be another tenant's.
            idle.append(client)

    async def aclose(self) -> None:
        clients, self._clients, self._idle = self._clients, [], defaultdict(list)
        for client in clients:
            await client.aclose()

    def _new_client(self, scheme: str, proxy: Proxy | None) -> httpx.AsyncClient:
        try:
            if scheme not in self._tls:
                # Loading certificates is slow, and plain HTTP has no use for them.
                secure = scheme == "https"
                self._tls[scheme] = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            client = httpx.AsyncClient(
                verify=self._tls[scheme],
                timeout=httpx.Timeout(self.stall_timeout, connect=min(self.stall_timeout, 15)),
                limits=httpx.Limits(keepalive_expiry=60),
                headers=_HEADERS,
                proxy=proxy.url if proxy else None,
                trust_env=False,
            )
        except (OSError, ValueError) as error:
            raise ProviderError(
                f"cannot set up HTTP ({type(error).__name__}). Check SSL_CERT_FILE on the worker",
                cause="setup",
            ) from None
        self._clients.append(client)
        return client
