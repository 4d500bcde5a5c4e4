"""The API's routes: a handler for each, and at the end the table of them all.

`app.py` serves that table and `openapi.py` describes it. A handler's name and docstring, and the names and field
descriptions of the models here, are published in that description.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ag_ui.core import RunAgentInput
from pydantic import Field
from starlette.responses import JSONResponse, Response

from dawam.client.reading.finding import MAX_PAGE, Order, Page
from dawam.client.reading.requests import ShownRequest
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import FilePart
from dawam.session.inputs.state import Answer
from dawam.session.record import Record
from dawam.session.settings.fields import Settings
from dawam.session.status import Phase, Status

from . import files, redaction
from .access import RefusalError
from .agui.run import ag_ui
from .events import event_stream, session_events
from .request import ApiRequest
from .vercel.handlers import vercel_ai, vercel_ai_messages, vercel_ai_stream
from .vercel.inputs import ChatRequest, UIMessage

LONGEST_WAIT = 600

Handler = Callable[[ApiRequest], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    returns: Any
    """The type of the response's JSON, or else a media type. This and the fields below are only for the description."""
    status: int = 200
    query: type[Record] | None = None
    body: Any = None


class Accepted(Record):
    id: str


class SendQuery(Record):
    new: bool = Field(False, description="Start the session with this text, and give 409 if the id is taken")


async def send(request: ApiRequest) -> Response:
    """Deliver an input. Text starts a session that does not exist. The session's verdict is the input's answer."""
    session = request.path_parameter("session")
    message = inbox.read_input(await request.text())
    is_new = request.query(SendQuery).new
    if is_new and not isinstance(message, inbox.ExternalInput):
        raise UsageError("new: only text starts a session")
    if signal := await request.caller.admit(session, message):
        await request.caller.deliver(session, signal, is_new=is_new)
    return JSONResponse({"id": message.id}, 202)


class AnswerQuery(Record):
    wait: float = Field(0, ge=0, le=LONGEST_WAIT, description="The seconds to wait for the input to be settled")
    interim: bool = Field(False, description="Give `waiting` and the reply so far, while a call is held or waits")


async def answer(request: ApiRequest) -> Response:
    """An input's answer, or its state so far."""
    session, query, caller = request.path_parameter("session"), request.query(AnswerQuery), request.caller
    await caller.require_visible(session)
    found = await caller.client.answer(
        session, request.path_parameter("input_id"), wait=query.wait, interim=query.interim
    )
    return JSONResponse(redaction.answer(found, details=caller.access.details).model_dump(mode="json"))


class EventsQuery(Record):
    after: int = Field(0, ge=0, description="The last seq that the reader has. The header Last-Event-ID goes before it")
    follow: bool = Field(True, description="If false, the stream ends where the log now does")


async def follow(request: ApiRequest) -> Response:
    """Each item once and in order, with its seq as the event's id. Events with no id tell what is live."""
    session, query = request.path_parameter("session"), request.query(EventsQuery)
    last = request.http.headers.get("last-event-id") or str(query.after)
    if not (last.isdecimal() and len(last) < 20):
        raise UsageError("Last-Event-ID or after: it is the seq of an item")
    after = int(last)
    await request.caller.require_visible(session, may_be_absent=after == 0)
    changed = asyncio.Event()
    follower = request.cleanup.enter_context(request.followers.reading(session, changed))
    await follower.ready()
    if after > follower.seq:
        # The reader may come from another server, whose follower was a moment ahead of this one.
        end = (await request.caller.client.status(session)).seq
        if after > end:
            raise RefusalError(409, f"there is no item {last}: the log ends at {end}. Read it again from the start")
    return event_stream(session_events(request, session, follower, changed, after, follows=query.follow))


class ListQuery(Record):
    label: tuple[str, ...] = Field((), description="KEY=VALUE. A session must have all that are given")
    state: Phase | None = None
    held: bool | None = Field(None, description="Whether the tree has a held call or an unanswered question")
    failed: bool | None = Field(None, description="Whether the last task failed or reached a limit")
    text: str = Field("", description="Words that must each be in the id or the title")
    descendants: bool = Field(False, description="List subagents too")
    order: Order = "newest"
    size: int = Field(50, ge=1, le=MAX_PAGE)
    page: str | None = Field(None, description="The `next` of the page before")


async def find(request: ApiRequest) -> Response:
    """A page of summaries. A short page need not be the last."""
    query, caller, access = request.query(ListQuery), request.caller, request.caller.access
    if not access.listing:
        raise RefusalError(403, "this caller may not list sessions")
    asked = [label.partition("=")[::2] for label in query.label]
    if not all(key and value for key, value in asked):
        raise UsageError("label: it is KEY=VALUE")
    labels = dict(asked) | dict(access.labels)
    # Filtering by a label would reveal its value, so the caller must be allowed to see each one.
    if redaction.labels(labels, access) != labels:
        access.require("labels")
    asks_for_two_values = any(labels[key] != value for key, value in asked)
    if asks_for_two_values:
        return JSONResponse({"summaries": [], "next": None, "is_partial": False})
    page = await caller.client.find_page(labels=labels, where=caller.may_list, **query.model_dump(exclude={"label"}))
    summaries = [redaction.summary(one, access) for one in page.summaries]
    return JSONResponse({"summaries": summaries, "next": page.next, "is_partial": page.is_partial})


class StatusQuery(Record):
    output: bool = Field(False, description="Add the latest lines of running commands, which takes a second")


class LinkedStatus(Status):
    temporal_ui: str | None


async def status(request: ApiRequest) -> Response:
    """The session's state, its open calls, and what its tree has spent."""
    session, query, caller = request.path_parameter("session"), request.query(StatusQuery), request.caller
    await caller.require_visible(session)
    found = await caller.client.status(session, output=query.output)
    return JSONResponse(redaction.status(found, caller.access, caller.client.link(session)))


async def image(request: ApiRequest) -> Response:
    """One of an item's images, counted from 0."""
    session, place = request.path_parameter("session"), files.place_of(request)
    await request.caller.require_visible(session)
    try:
        found = await request.caller.client.image(session, *place)
    except UsageError as error:
        raise RefusalError(404, str(error)) from None
    # An imported log may give an image any media type, including one whose scripts a browser would run.
    return Response(found.data, media_type=found.media_type, headers=files.NO_SCRIPTS)


async def past_request(request: ApiRequest) -> Response:
    """What the model was sent in a turn. It holds the system prompt, and so needs the grant `requests`."""
    session, turn = request.path_parameter("session"), request.path_parameter("turn")
    request.caller.access.require("requests")
    await request.caller.require_visible(session)
    if not (turn.isdecimal() and len(turn) < 20):
        raise UsageError("turn: it is the number of a turn")
    try:
        found = await request.caller.client.request(session, int(turn))
    except UsageError as error:
        raise RefusalError(404, str(error)) from None
    return JSONResponse(found.shown().model_dump(mode="json"))


class Fork(Record):
    at: int = Field(gt=0, strict=True, description="The last item to keep")
    new: str = Field(description="The id of the new session")
    settings: Settings | None = None


async def fork(request: ApiRequest) -> Response:
    """Go on from an earlier item as a new session. To fork in place, send the control `fork`."""
    session, body = request.path_parameter("session"), await request.body(Fork)
    settings = body.settings.model_dump(mode="json", exclude_unset=True) if body.settings else {}
    await request.caller.fork(session, body.at, body.new, settings)
    return JSONResponse({"id": body.new}, 201)


class Allowed(Record):
    write: bool = Field(description="Whether there may be a session that the caller can write to")
    listing: bool
    grants: tuple[str, ...]
    max_file_bytes: int


async def allowed(request: ApiRequest) -> Response:
    """What the caller may do, so that a page need not offer what would be refused."""
    access = request.caller.access
    rights = {"write": bool(access.write), "listing": access.listing, "grants": sorted(access.grants)}
    return JSONResponse(rights | {"max_file_bytes": request.max_file_bytes})


ROUTES = [
    Route("GET", "/access", allowed, Allowed),
    Route("GET", "/sessions", find, Page, query=ListQuery),
    Route("GET", "/sessions/{session}", status, LinkedStatus, query=StatusQuery),
    Route("POST", "/sessions/{session}/inputs", send, Accepted, 202, query=SendQuery, body=inbox.Input),
    Route("GET", "/sessions/{session}/answers/{input_id}", answer, Answer, query=AnswerQuery),
    Route("GET", "/sessions/{session}/events", follow, "text/event-stream", query=EventsQuery),
    Route("GET", "/sessions/{session}/images/{seq}/{index}", image, "image/*"),
    Route("GET", "/sessions/{session}/requests/{turn}", past_request, ShownRequest),
    Route("POST", "/sessions/{session}/files", files.upload, FilePart, 201, query=files.UploadQuery, body="*/*"),
    Route("GET", "/sessions/{session}/files/{seq}/{index}", files.download, files.ANY_BYTES),
    Route("POST", "/sessions/{session}/forks", fork, Accepted, 201, body=Fork),
    Route("POST", "/ag-ui", ag_ui, "text/event-stream", body=RunAgentInput),
    Route("POST", "/vercel-ai", vercel_ai, "text/event-stream", body=ChatRequest),
    Route("GET", "/vercel-ai/{session}/stream", vercel_ai_stream, "text/event-stream"),
    Route("GET", "/vercel-ai/{session}/messages", vercel_ai_messages, list[UIMessage]),
]
