"""The HTTP front end. It turns requests into inputs and log items into events, and stores nothing: see docs/http.md.

A request goes through `app.py` (authorization), `routes.py` (its handler), `caller.py` (the caller's rights to the
session) and `redaction.py` (what the caller may see of the reply).
"""

from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dawam.client.client import Client
from dawam.session.errors import UsageError

from .access import Authorize

if TYPE_CHECKING:
    from starlette.types import ASGIApp


def asgi(
    client: Client, *, authorize: Authorize, origins: Collection[str] = (), max_bytes: int | None = None
) -> "ASGIApp":
    """The HTTP API, to mount in your own app. `authorize` gives each request its `Access`, or None to refuse it.

    `origins` are the other sites whose pages may call it, and `max_bytes` limits any request's body, even a file.
    """
    require_extra()
    if not callable(authorize):
        raise UsageError("authorize must be a function from a request to a dawam.Access, or to None")
    from .app import App

    return App(client, authorize, origins, max_bytes)


def require_extra() -> None:
    if not all(map(find_spec, ("ag_ui", "sse_starlette", "starlette", "uvicorn"))):
        raise UsageError("HTTP needs the serve extra. In a clone of Dawam, run: pip install '.[serve]'")
