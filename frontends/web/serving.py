"""The HTTP server of `dawam serve`: the app on its own socket, protected by a single token.

The probes and the codec server are added here and not in the app, so an application that mounts `dawam.asgi` has
neither.
"""

import asyncio
import ipaddress
import re
import secrets
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dawam.client.client import Client
from dawam.config import Config
from dawam.frontends.listening import listen, url_of
from dawam.session.errors import UsageError

from . import asgi
from .access import GRANTS, Access
from .codec_server import Codec, CodecServer, codec_token
from .host_check import HostCheck
from .request import has_bearer

_NOT_FOR_TOKEN = {"context", "reply_to", "move", "operations_queue", "fairness_key", "expire_after"}
TOKEN_ACCESS = Access(sessions=True, write=True, grants=GRANTS - _NOT_FOR_TOKEN)
_SHUTDOWN_SECONDS = 2

Probes = Callable[[str, str], Awaitable[tuple[int, str] | None]]
"""Takes a method and a path. It gives the status and text of the reply, or None if the path is not a probe's."""


class Listener:
    """A bound socket and its tokens. Make it first, so that a port in use is reported before anything else starts."""

    def __init__(self, config: Config, host: str, port: int, names: Sequence[str] = (), *, codec: bool = False) -> None:
        self._config = config
        self._token = config.serve_token.get_secret_value() if config.serve_token else secrets.token_urlsafe(24)
        if not re.fullmatch(r"[!-~]+", self._token):
            raise UsageError("DAWAM_SERVE_TOKEN: a header cannot carry it. Use printable ASCII, with no space")
        if wrong := [name for name in names if not re.fullmatch(r"(\*\.)?[\w.-]+|\[[\da-fA-F:]+\]", name)]:
            raise UsageError(f"--allow-host: {wrong[0]!r} is no host's name. Give it with no scheme and no port")
        self._codec_token = codec_token(config) if codec else None
        self._codec_server: CodecServer | None = None
        self.socket = listen(host, port, "Choose another --port or --host")
        self.token_used = asyncio.Event()
        """Set by the first request that has the right token."""
        self.is_loopback = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback
        self.url = url_of(self.socket)
        self._names = [host, *names]

    @property
    def link(self) -> str:
        """A generated token goes in the fragment. Browsers never send that, so it reaches no access log."""
        return self.url if self._config.serve_token else f"{self.url}#token={self._token}"

    @property
    def codec_endpoint(self) -> str:
        """The endpoint to print, which shows the token only if it was generated."""
        return f"{self.url}codec/{'$DAWAM_CODEC_TOKEN' if self._config.codec_token else self._codec_token}"

    def add_codec(self, codec: Codec, namespace: str, ui: str | None) -> None:
        assert self._codec_token
        self._codec_server = CodecServer(codec, self._codec_token, namespace, ui)

    async def serve(self, client: Client, ending: asyncio.Event, probes: Probes | None = None) -> None:
        """Serve until `ending` is set."""
        requests = _Requests(self._app(client, probes))
        options = uvicorn.Config(
            requests,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS + 1,
        )
        server = _Server(options)

        def stop(_: object) -> None:
            # sse-starlette hooks `handle_exit`, so this also ends the open streams.
            server.handle_exit(signal.SIGTERM, None)
            requests.end_within(_SHUTDOWN_SECONDS)

        ended = asyncio.create_task(ending.wait())
        ended.add_done_callback(stop)
        try:
            await server.serve([self.socket])
        finally:
            ended.cancel()

    def _app(self, client: Client, probes: Probes | None) -> ASGIApp:
        api = HostCheck(asgi(client, authorize=self._authorize), self._names)
        codec = HostCheck(self._codec_server, self._names) if self._codec_server else None

        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            app: ASGIApp = api
            # A probe may have any Host, since its reply is no secret.
            if probes and (reply := await probes(scope["method"], scope["path"])):
                status, text = reply
                app = PlainTextResponse(text, status, {"Cache-Control": "no-store"})
            elif codec and scope["path"].startswith("/codec/"):
                app = codec
            await app(scope, receive, send)

        return route

    def _authorize(self, request: Request) -> Access | None:
        if not has_bearer(request, self._token):
            return None
        self.token_used.set()
        return TOKEN_ACCESS


class _Requests:
    """Lets a stopping server end a request that still waits, such as for an answer, with a 503 that says to retry.

    Uvicorn would cancel it, send a 500 and log a traceback.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._timeouts: set[asyncio.Timeout] = set()
        self._deadline: float | None = None

    def end_within(self, seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            timeout.reschedule(self._deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def noting_send(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        timeout = asyncio.timeout_at(self._deadline)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                await self._app(scope, receive, noting_send)
        except TimeoutError:
            if not timeout.expired():
                raise
            if not has_responded:
                refusal = JSONResponse({"error": "the server is shutting down. Send the request again"}, 503)
                await refusal(scope, receive, send)
        finally:
            self._timeouts.discard(timeout)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals alone. Uvicorn would raise one again as it ends, and kill the worker before its handover."""
        yield
