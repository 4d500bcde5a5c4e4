"""The routes of `dawam serve --codec`, through which Temporal's UI and CLI read encrypted and large payloads.

These routes show whatever a history holds, which is more than the API does. So they have a token of their own.

The UI calls them from the user's browser. It sends an `Authorization` header only under single sign-on, and otherwise
lets the user set nothing but the endpoint, to which it appends `/decode`. So the token may be part of the path, as in
`/codec/TOKEN/decode`. A cookie would not do: browsers send it to every port of the host, and withhold it from another
site. The CLI can send the header instead.
"""

import logging
import re
import secrets
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from dawam.config import Config
from dawam.session.errors import DawamError, UsageError

from .access import RefusalError
from .request import body_chunks, has_bearer, json_object

logger = logging.getLogger("dawam")

MAX_BYTES = 8 * 2**20
"""This fits Temporal's largest message, of 4 MiB, as base64."""
_PATH = re.compile(r"/codec(?:/(?P<token>[^/]*))?/(?P<action>decode|encode)")
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Authorization, Authorization-Extras, Content-Type, X-Namespace",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "600",
}


class Codec(Protocol):
    """Takes and gives Temporal's `Payloads` message, as JSON."""

    async def encode(self, body: Any) -> dict[str, Any]: ...

    async def decode(self, body: Any) -> dict[str, Any]: ...


def codec_token(config: Config) -> str:
    if config.codec_token is None:
        return secrets.token_urlsafe(24)
    token = config.codec_token.get_secret_value()
    if not re.fullmatch(r"[\w-][\w.~-]*", token, re.ASCII):
        raise UsageError("DAWAM_CODEC_TOKEN: a URL cannot carry it. Make one with: openssl rand -hex 24")
    if config.codec_token == config.serve_token:
        raise UsageError("DAWAM_CODEC_TOKEN must differ from DAWAM_SERVE_TOKEN, since it shows what the API hides")
    return token


class CodecServer:
    def __init__(self, codec: Codec, token: str, namespace: str, ui: str | None) -> None:
        self._codec = codec
        self._token = token
        self._namespace = namespace
        self._origins = _origins(ui) if ui else set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        with suppress(ClientDisconnect):
            try:
                response = await self._respond(http)
            except RefusalError as error:
                response = JSONResponse({"error": str(error)}, error.status)
            except UsageError as error:
                response = JSONResponse({"error": str(error)}, 400)
            except DawamError as error:
                logger.warning("a request to the codec server failed: %s", error)
                response = JSONResponse({"error": str(error)}, 503)
            response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
            if (origin := http.headers.get("origin")) in self._origins:
                # The UI's "Include cross-origin credentials" fails without the second, though no cookie is read here.
                response.headers["Access-Control-Allow-Origin"] = origin
                response.headers["Access-Control-Allow-Credentials"] = "true"
            await response(scope, receive, send)

    async def _respond(self, http: Request) -> Response:
        if "origin" in http.headers and http.headers["origin"] not in self._origins:
            raise RefusalError(403, "only the Temporal UI's page may call this. Set DAWAM_UI_URL to its address")
        if not (route := _PATH.fullmatch(http.scope["path"])):
            raise RefusalError(404, "the codec server has only /codec/decode and /codec/encode")
        if http.method == "OPTIONS":
            return Response(status_code=204, headers=_PREFLIGHT)
        if http.method != "POST":
            raise RefusalError(405, "use POST")
        is_in_path = secrets.compare_digest((route["token"] or "").encode(), self._token.encode())
        if not (is_in_path or has_bearer(http, self._token)):
            raise RefusalError(401, "the codec server's token is missing or wrong")
        # A browser has one endpoint for all namespaces, and another namespace's workers may not have these keys.
        if http.headers.get("x-namespace", self._namespace) != self._namespace:
            raise RefusalError(403, f"this codec server serves only the namespace {self._namespace}")
        body = json_object(b"".join([chunk async for chunk in body_chunks(http, MAX_BYTES)]))
        convert = self._codec.decode if route["action"] == "decode" else self._codec.encode
        return JSONResponse(await convert(body))


def _origins(ui: str) -> set[str]:
    """The UI's origin, as a browser writes it. A UI on this machine goes by two names."""
    wrong = UsageError("DAWAM_UI_URL must be the Temporal UI's whole address, such as https://temporal.example.com")
    try:
        url = urlsplit(ui)
        host, port = url.hostname, url.port
    except ValueError:
        raise wrong from None
    default_ports = {"http": 80, "https": 443}
    if not host or url.scheme not in default_ports:
        raise wrong
    suffix = "" if port in (None, default_ports[url.scheme]) else f":{port}"
    loopback = {"127.0.0.1", "localhost"}
    names = loopback if host in loopback else {f"[{host}]" if ":" in host else host}
    return {f"{url.scheme}://{name}{suffix}" for name in names}
