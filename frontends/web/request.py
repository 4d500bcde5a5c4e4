"""An authorized request, as its handler gets it: the caller, the parameters, the body, and the status of an error."""

import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.record import explain
from dawam.session.text import parse_json

from .access import RefusalError
from .caller import NO_SESSION, Caller
from .followers import SharedFollowers

ModelT = TypeVar("ModelT", bound=BaseModel)
logger = logging.getLogger("dawam")
_DOTS = {".": ".\u200b", "..": "..\u200b"}
"""Clients resolve `.` and `..` in a path. So these ids are sent with a zero-width space, which no session's id has."""


@dataclass(frozen=True)
class ApiRequest:
    http: Request
    caller: Caller
    followers: SharedFollowers
    max_bytes: int
    max_file_bytes: int
    cleanup: ExitStack
    """It is closed once the whole response has been sent, so it can hold what a stream needs."""

    def path_parameter(self, name: str) -> str:
        try:
            value = unquote(self.http.path_params[name], errors="strict")
        except UnicodeDecodeError:
            raise UsageError(f"{name}: it is not percent-encoded UTF-8") from None
        return value[:-1] if name == "session" and value in _DOTS.values() else value

    def session_path(self, session: str) -> str:
        """The path of a session's routes. It has no host, since behind a proxy ours is not the client's."""
        return f"{quote(self.http.scope.get('root_path', ''))}/sessions/{quote(_DOTS.get(session, session), safe='')}"

    def query(self, kind: type[ModelT]) -> ModelT:
        given = self.http.query_params
        return checked(kind, {name: given.getlist(name) if name == "label" else given[name] for name in given})

    async def text(self) -> str:
        return _decoded(await self._bytes())

    async def body(self, kind: type[ModelT]) -> ModelT:
        return checked(kind, json_object(await self._bytes()))

    async def _bytes(self) -> bytes:
        body = bytearray()
        async for chunk in body_chunks(self.http, self.max_bytes):
            body += chunk
        return bytes(body)

    def refusal(self, error: DawamError | RefusalError) -> RefusalError:
        """The status and the message that the caller gets for an error."""
        match error:
            case RefusalError():
                return error
            case UnknownSessionError():
                return RefusalError(404, NO_SESSION)
            case UsageError():
                return RefusalError(400, str(error))
        logger.warning("a request failed: %s", error)
        if self.caller.access.details:
            return RefusalError(503, str(error))
        return RefusalError(503, "the sessions cannot be reached now")


def has_bearer(http: Request, token: str) -> bool:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    return secrets.compare_digest(given.strip().encode(), token.encode()) and scheme.lower() == "bearer"


def body_chunks(http: Request, limit: int) -> AsyncIterator[bytes]:
    """A body of JSON."""
    chunks = limited_stream(http, limit, "a request's body")
    if media_type_of(http) not in ("application/json", ""):
        raise RefusalError(415, "the body must be JSON, with Content-Type: application/json")
    return chunks


def limited_stream(http: Request, limit: int, what: str) -> AsyncIterator[bytes]:
    """A body that is too long is refused at once by its `Content-Length`, or else as soon as it passes the limit."""
    too_long = RefusalError(413, f"{what} may have {limit} bytes at most")
    length = http.headers.get("content-length", "")
    if length.isdecimal() and int(length) > limit:
        raise too_long

    async def chunks() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in http.stream():
            size += len(chunk)
            if size > limit:
                raise too_long
            yield chunk

    return chunks()


def media_type_of(http: Request) -> str:
    return http.headers.get("content-type", "").partition(";")[0].strip().lower()


def json_object(body: bytes) -> Any:
    text = _decoded(body)
    try:
        return parse_json(text)
    except ValueError as error:
        raise UsageError(f"the body must be one JSON object: {error}") from None


def _decoded(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("the body is not UTF-8 text") from None


def checked(kind: type[ModelT], given: Mapping[str, Any]) -> ModelT:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise UsageError(explain(error)) from None
