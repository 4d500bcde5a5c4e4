"""Refuses a request whose `Host` is not this server's.

This guards against DNS rebinding: a site can point its own name at this machine, and its page would then have the same
origin as ours. That takes a name, so every IP address is allowed.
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
        """Allow `localhost`, this machine's own name, and `names`. A name may begin with `*.`."""
        own = socket.gethostname()
        short = own.partition(".")[0]
        self._app = app
        self._names = [name.lower().removesuffix(".") for name in ("localhost", own, short, f"{short}.local", *names)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_ours(Headers(scope=scope).get("host", "")):
            await self._app(scope, receive, send)
        else:
            advice = "This server does not go by that Host. To add the name, start it with --allow-host NAME"
            await PlainTextResponse(advice, status_code=400)(scope, receive, send)

    def _is_ours(self, header: str) -> bool:
        if not (host := _HOST.fullmatch(header.lower())):
            return False
        bracketed, name = host.groups()
        try:
            ipaddress.ip_address(bracketed or name)
        except ValueError:
            # An allowed IPv6 address is no pattern, though `fnmatch` would read its brackets as one.
            return bool(name) and any(fnmatchcase(name, one) for one in self._names if not one.startswith("["))
        return True
