"""`dawam serve`: the app on a socket of its own, for whoever holds one token."""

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

HOLDER = Access(sessions=True, write=True, grants=GRANTS - {"context", "reply_to", "move", "operations_queue"})
_SHUTDOWN_SECONDS = 2


class Listener:
    """A bound socket, and its token. It is made first, so that a taken port is told before anything starts."""

    def __init__(self, config: Config, host: str, port: int, names: Sequence[str] = ()) -> None:
        self._is_made_up = config.serve_token is None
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
        self.visited = asyncio.Event()
        """Is set by the first request that has the token."""
        self.is_loopback = ipaddress.ip_address(bound).is_loopback
        bound = "127.0.0.1" if bound == "0.0.0.0" else f"[{bound}]" if ":" in bound else bound
        self.url = f"http://{bound}:{port}/"
        self._names = [host, *names]

    @property
    def link(self) -> str:
        """A made-up token goes in the fragment, which no request and so no log holds."""
        return f"{self.url}#token={self._token}" if self._is_made_up else self.url

    async def serve(self, client: Client, ending: asyncio.Event) -> None:
        """Until `ending` is set."""
        app = HostCheck(asgi(client, authorize=self._authorize), self._names)
        options = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        server = _Server(options)
        ended = asyncio.create_task(ending.wait())
        # This is also how the open streams learn that they are to end.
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
        self.visited.set()
        return HOLDER


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again as it ends, and so kill a worker that has yet to hand over."""
        yield
