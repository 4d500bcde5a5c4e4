"""Serves the page's files from `page/`. They hold no session's data, so they need no token."""

import base64
import hashlib
import re
from pathlib import Path

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

FOLDER = Path(__file__).with_name("page")


def routes() -> list[Route]:
    files = StaticFiles(directory=FOLDER)
    headers = {
        "Cache-Control": "no-cache",
        "Content-Security-Policy": _policy(),
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }

    async def serve(request: Request) -> Response:
        response = await files.get_response(request.path_params.get("name", "index.html"), request.scope)
        response.headers.update(headers)
        return response

    return [Route(path, serve, middleware=[Middleware(GZipMiddleware)]) for path in ("/", "/page/{name:path}")]


def _policy() -> str:
    """The content security policy: only the page's own files load, and only the sanitizer can turn text into markup."""
    (import_map,) = re.findall(r'<script type="importmap">(.*?)</script>', (FOLDER / "index.html").read_text(), re.S)
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
        "require-trusted-types-for 'script'; trusted-types dompurify"
    )
