"""The ASGI app: what every request passes before its route. A refusal here reads none of the body."""

import inspect
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from sse_starlette.sse import SendTimeoutError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dawam.client.client import Client
from dawam.session.errors import DawamError, UsageError

from . import openapi, page_files, routes
from .access import Access, Authorize, RefusalError
from .agui.run import ROUTE as AG_UI
from .caller import Caller
from .exchange import Exchange
from .feeds import Feeds

Handler = Callable[[Exchange], Awaitable[Response]]

ROUTES = [*routes.ROUTES, AG_UI]
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class App:
    def __init__(self, client: Client, authorize: Authorize, origins: Collection[str], max_bytes: int) -> None:
        if isinstance(origins, str):
            raise UsageError("origins is a list, such as ['https://app.example.com']")
        gate = _Gate(client, Feeds(client), authorize, origins, max_bytes)
        paths = [Route(one.path, _Endpoint(gate, one.handle), methods=[one.method]) for one in ROUTES]
        paths.append(Route("/openapi.json", _Endpoint(gate, _describe), methods=["GET"]))
        starlette = Starlette(routes=[*paths, *page_files.routes()], exception_handlers={HTTPException: _on_http_error})
        starlette.router.redirect_slashes = False
        self._app: ASGIApp = starlette

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(_still_encoded(scope) if scope["type"] == "http" else scope, receive, send)


@dataclass(frozen=True)
class _Gate:
    client: Client
    feeds: Feeds
    authorize: Authorize
    origins: Collection[str]
    max_bytes: int

    async def exchange(self, request: Request, stack: ExitStack) -> Exchange:
        if _is_of_another_site(request) and request.headers.get("origin") not in self.origins:
            raise HTTPException(403, "this request comes from another site's page")
        access = self.authorize(request)
        access = await access if inspect.isawaitable(access) else access
        if access is None:
            raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})
        if not isinstance(access, Access):
            raise TypeError(f"authorize must return a dawam.Access or None, not {type(access).__name__}")
        return Exchange(request, Caller(self.client, access), self.feeds, self.max_bytes, stack)


@dataclass(frozen=True)
class _Endpoint:
    gate: _Gate
    handle: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack, suppress(ClientDisconnect, SendTimeoutError):
            exchange = await self.gate.exchange(Request(scope, receive), stack)
            try:
                response = await self.handle(exchange)
            except (DawamError, RefusalError) as error:
                refusal = exchange.refusal(error)
                raise HTTPException(refusal.status, str(refusal)) from None
            response.headers.update(_HEADERS)
            await response(scope, receive, send)


def _is_of_another_site(request: Request) -> bool:
    """A browser sends a site's cookies with another site's requests too, but says where each came from."""
    if (site := request.headers.get("sec-fetch-site", "none")) != "none":
        return site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower()


def _still_encoded(scope: Scope) -> Scope:
    """Servers decode the path, after which a slash in an id looks like any other. So routes get it as it was sent."""
    root: str = scope.get("root_path", "")
    root = root if scope["path"].startswith(f"{root}/") else ""
    below = scope["path"].removeprefix(root)
    raw = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
    endings = (raw[start:] for start, character in enumerate(raw[:1000]) if character == "/")
    return {**scope, "path": root + next((one for one in endings if unquote(one) == below), quote(below))}


async def _describe(_: Exchange) -> Response:
    return JSONResponse(_description())


@cache
def _description() -> dict[str, Any]:
    return openapi.describe(ROUTES)


async def _on_http_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, {**_HEADERS, **(error.headers or {})})
