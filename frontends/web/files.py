"""The routes that upload and download files. Both stream, so a request holds only a few MiB at a time."""

import re
from collections.abc import AsyncIterator
from urllib.parse import quote

from pydantic import Field
from starlette.responses import JSONResponse, Response, StreamingResponse

from dawam.session.errors import UsageError
from dawam.session.files import safe_name
from dawam.session.inputs.inbox import MAX_ID_LENGTH
from dawam.session.record import Record

from .access import RefusalError
from .request import ApiRequest, checked, limited_stream, media_type_of

ANY_BYTES = "application/octet-stream"
_SENT_BY_DEFAULT = ("application/x-www-form-urlencoded", "")
"""What curl and others give as the type of a body if they are told none."""
NO_SCRIPTS = {"Content-Security-Policy": "sandbox"}


class UploadQuery(Record):
    name: str = Field("file", description="The file's name")
    new_for: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_ID_LENGTH,
        description="Start the session for the message with this id, and give 409 if the session's id is taken",
    )


async def upload(request: ApiRequest) -> Response:
    """Store the body as a file, and give the part to put in a message of this session. It starts the session."""
    session, query, caller = request.path_parameter("session"), request.query(UploadQuery), request.caller
    await caller.require_writable(session, may_be_absent=True)
    body = limited_stream(request.http, request.max_file_bytes, "a file")
    media_type = media_type_of(request.http)
    if media_type.startswith("multipart/"):
        raise RefusalError(415, "the body must be the file's bytes, and not a form. With curl, use --data-binary @FILE")
    if query.new_for and not await caller.start(session, query.new_for):
        raise RefusalError(409, "that name is taken")
    part = await caller.client.upload(
        session, body, name=query.name, media_type=None if media_type in _SENT_BY_DEFAULT else media_type
    )
    # The session gets the caller's labels now, so no other caller can take its id, and `erase` finds the file.
    await caller.start(session)
    return JSONResponse(part.model_dump(mode="json", exclude_none=True), 201)


class _Place(Record):
    seq: int
    index: int


def place_of(request: ApiRequest) -> tuple[int, int]:
    """The item that the path names, and the position of a file or an image in it."""
    place = checked(_Place, {"seq": request.path_parameter("seq"), "index": request.path_parameter("index")})
    return place.seq, place.index


async def download(request: ApiRequest) -> Response:
    """One of an item's files, counted from 0. A browser saves it, and never shows it."""
    session, place = request.path_parameter("session"), place_of(request)
    await request.caller.require_visible(session)
    try:
        file = await request.caller.client.download(session, *place)
    except UsageError as error:
        raise RefusalError(404, str(error)) from None
    # Read before the status is sent, so that a store that fails gives an error, and not an empty file.
    first = await anext(file.chunks, b"")

    async def chunks() -> AsyncIterator[bytes]:
        yield first
        async for chunk in file.chunks:
            yield chunk

    # The file's own type is only its sender's claim. As a script or a style sheet, it could be loaded into a page.
    headers = {"Content-Disposition": _attachment(file.name), "Content-Length": str(file.size), **NO_SCRIPTS}
    return StreamingResponse(chunks(), headers=headers, media_type=ANY_BYTES)


def _attachment(name: str) -> str:
    """The name comes twice, as RFC 6266 advises: in ASCII for clients such as curl, and then in full."""
    name = safe_name(name)  # An imported log may have any name.
    plain = re.sub(r"[^A-Za-z0-9 ._()+,=-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
