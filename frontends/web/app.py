"""The ASGI app: routing, and the checks that every request passes before its handler runs.

A request is checked for its origin and then authorized before any of its body is read, so a stranger cannot make the
server buffer anything. FastAPI reads a declared body before it runs any dependency, which is one reason why this app
uses plain Starlette.
"""

import inspect
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote

from sse_starlette.sse import SendTimeoutError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dawam.client.client import Client
from dawam.session.errors import DawamError, UsageError
from dawam.session.files import MAX_FILE_BYTES
from dawam.session.inputs.inbox import MAX_INPUT_BYTES

from . import openapi, page_files
from .access import Access, Authorize, RefusalError
from .caller import Caller
from .followers import SharedFollowers
from .request import ApiRequest
from .routes import ROUTES, Handler

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class App:
    def __init__(self, client: Client, authorize: Authorize, origins: Collection[str], max_bytes: int | None) -> None:
        if isinstance(origins, str):
            raise UsageError("origins is a list, such as ['https://app.example.com']")
        self._client = client
        self._authorize = authorize
        self._origins = origins
        self._max_bytes = MAX_INPUT_BYTES if max_bytes is None else max_bytes
        self._max_file_bytes = MAX_FILE_BYTES if max_bytes is None else min(max_bytes, MAX_FILE_BYTES)
        self._followers = SharedFollowers(client)
        routes = [
            *(Route(route.path, _Endpoint(self, route.handler), methods=[route.method]) for route in ROUTES),
            Route("/openapi.json", _Endpoint(self, _describe), methods=["GET"]),
            *page_files.routes(),
        ]
        self._starlette = Starlette(routes=routes, exception_handlers={HTTPException: _on_http_error})
        self._starlette.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "path": _encoded_path(scope)}
        await self._starlette(scope, receive, send)

    async def respond(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        """Authorize a request, run its handler, and send the response."""
        with ExitStack() as cleanup, suppress(ClientDisconnect, SendTimeoutError):
            http = Request(scope, receive)
            caller = Caller(self._client, await self._access(http))
            request = ApiRequest(http, caller, self._followers, self._max_bytes, self._max_file_bytes, cleanup)
            try:
                response = await handler(request)
            except (DawamError, RefusalError) as error:
                refusal = request.refusal(error)
                raise HTTPException(refusal.status, str(refusal)) from None
            response.headers.update(_HEADERS)
            await response(scope, receive, send)

    async def _access(self, http: Request) -> Access:
        if _is_from_another_site(http) and http.headers.get("origin") not in self._origins:
            raise HTTPException(403, "this request comes from another site's page")
        access = self._authorize(http)
        if inspect.isawaitable(access):
            access = await access
        if access is None:
            raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})
        if not isinstance(access, Access):
            raise TypeError(f"authorize must return a dawam.Access or None, not {type(access).__name__}")
        return access


@dataclass(frozen=True)
class _Endpoint:
    """Starlette calls an object as an ASGI app. A plain function would return before its stream had been sent."""

    app: App
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app.respond(self.handler, scope, receive, send)


def _is_from_another_site(http: Request) -> bool:
    """A browser sends our cookies even with the requests of other sites' pages, but its headers give those away."""
    site = http.headers.get("sec-fetch-site", "none")
    if site != "none":
        return site != "same-origin"
    origin = http.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != http.headers.get("host", "").lower()


def _encoded_path(scope: Scope) -> str:
    """The request's path, with the part below the mount point percent-encoded as the client sent it.

    A server decodes the path, after which a slash in a session's id looks like a separator. So routes are matched on
    the encoded path, and `ApiRequest.path_parameter` decodes each part.
    """
    mount: str = scope.get("root_path", "")
    if not scope["path"].startswith(f"{mount}/"):
        mount = ""
    below = scope["path"].removeprefix(mount)
    # The raw path may or may not include the mount point, so look for the end of it that decodes to the rest.
    raw = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
    for start, character in enumerate(raw[:1000]):
        if character == "/" and unquote(raw[start:]) == below:
            return mount + raw[start:]
    return mount + quote(below)


async def _describe(_: ApiRequest) -> Response:
    return JSONResponse(openapi.description())


async def _on_http_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, {**_HEADERS, **(error.headers or {})})
