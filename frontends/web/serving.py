"""The HTTP server of `dawam serve`: the app on its own socket, protected by a single token."""

import asyncio
import ipaddress
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from starlette.requests import Request

from dawam.client.client import Client
from dawam.config import Config
from dawam.session.errors import UsageError

from . import asgi
from .access import GRANTS, Access
from .host_check import HostCheck

TOKEN_ACCESS = Access(sessions=True, write=True, grants=GRANTS - {"context", "reply_to", "move", "operations_queue"})
_SHUTDOWN_SECONDS = 2


class Listener:
    """A bound socket and its token. Make it first, so that a port in use is reported before anything else starts."""

    def __init__(self, config: Config, host: str, port: int, names: Sequence[str] = ()) -> None:
        self._is_generated = config.serve_token is None
        self._token = config.serve_token.get_secret_value() if config.serve_token else secrets.token_urlsafe(24)
        if not re.fullmatch(r"[!-~]+", self._token):
            raise UsageError("DAWAM_SERVE_TOKEN: a header cannot carry it. Use printable ASCII, with no space")
        if wrong := [name for name in names if not re.fullmatch(r"(\*\.)?[\w.-]+|\[[\da-fA-F:]+\]", name)]:
            raise UsageError(f"--allow-host: {wrong[0]!r} is no host's name. Give it with no scheme and no port")
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.socket = socket.create_server(address, family=family, backlog=2048)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else "the name is not known"
            raise UsageError(
                f"cannot listen on {host}, port {port}: {cause}. Choose another --port or --host"
            ) from None
        bound, port = self.socket.getsockname()[:2]
        self.token_used = asyncio.Event()
        """Set by the first request that has the right token."""
        self.is_loopback = ipaddress.ip_address(bound).is_loopback
        if bound == "0.0.0.0":
            bound = "127.0.0.1"
        elif ":" in bound:
            bound = f"[{bound}]"
        self.url = f"http://{bound}:{port}/"
        self._names = [host, *names]

    @property
    def link(self) -> str:
        """A generated token goes in the fragment. Browsers never send that, so it reaches no access log."""
        return f"{self.url}#token={self._token}" if self._is_generated else self.url

    async def serve(self, client: Client, ending: asyncio.Event) -> None:
        """Serve until `ending` is set."""
        app = HostCheck(asgi(client, authorize=self._authorize), self._names)
        options = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        server = _Server(options)
        ended = asyncio.create_task(ending.wait())
        # sse-starlette hooks `handle_exit`, so this also ends the open streams.
        ended.add_done_callback(lambda _: server.handle_exit(signal.SIGTERM, None))
        try:
            await server.serve([self.socket])
        finally:
            ended.cancel()

    def _authorize(self, request: Request) -> Access | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(token.strip().encode(), self._token.encode())
        if not (is_right and scheme.lower() == "bearer"):
            return None
        self.token_used.set()
        return TOKEN_ACCESS


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals alone. Uvicorn would raise one again as it ends, and kill the worker before its handover."""
        yield
