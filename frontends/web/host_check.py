"""Refuses a request whose `Host` is not this server's.

A site can point its own name at this machine, and its page would then be of the same origin as ours. It cannot do that
with an IP address, so those all pass.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class HostCheck:
    def __init__(self, app: ASGIApp, names: Iterable[str]) -> None:
        """`names` pass besides `localhost` and this machine's own. One may begin with `*.`."""
        own = socket.gethostname()
        short = own.partition(".")[0]
        self._app = app
        self._names = [name.lower().removesuffix(".") for name in ("localhost", own, short, f"{short}.local", *names)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_ours(Headers(scope=scope).get("host", "")):
            await self._app(scope, receive, send)
        else:
            advice = "This server does not go by that Host. To add the name, start it with --allow-host NAME"
            await PlainTextResponse(advice, status_code=400)(scope, receive, send)

    def _is_ours(self, header: str) -> bool:
        if not (host := _HOST.fullmatch(header.lower())):
            return False
        try:
            ipaddress.ip_address(host[1] or host[2])
        except ValueError:
            return bool(host[2]) and any(fnmatchcase(host[2], name) for name in self._names if name[:1] != "[")
        return True
