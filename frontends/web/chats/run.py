"""One run: it delivers a client's new inputs, and follows the session's log until `ending.py` says that it is over."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import anyio

from dawam import Live
from dawam.client.reading.following import HALTED
from dawam.frontends.web import redaction
from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.events import next_entries
from dawam.frontends.web.followers import SharedFollower
from dawam.frontends.web.request import ApiRequest
from dawam.local.approval_card import DiffWait
from dawam.session.errors import UnknownSessionError
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.record import Record
from dawam.session.state import State

from .ending import Ending, ending

CUT_OFF = "\n\n[Cut off]"
"""Ends the text of a reply that was interrupted."""


async def whole_log(request: ApiRequest, session: str) -> list[log.Item]:
    """Reads the log itself. The shared follower may lag behind what another server has already sent this client."""
    with suppress(UnknownSessionError):
        items = await request.caller.client.log(session, abandoned=True)
        await request.caller.require_visible(session)
        return [redaction.reworded(item, details=request.caller.access.details) for item in items]
    return []


def as_input(input_id: str, payload: object, tools: Iterable[Mapping[str, Any]] = ()) -> inbox.Input:
    """A message's content or a control as an input. `tools` are those that the client offers to run for it."""
    signal: dict[str, Any] = {"id": input_id, "type": "external-input", "payload": payload}
    if isinstance(payload, Record):
        signal |= {"type": "control", "payload": payload.model_dump(mode="json")}
    if offered := [
        {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key)} for tool in tools
    ]:
        signal["overrides"] = {"client_tools": offered}
    return inbox.read_input(json.dumps(signal))


def cut_off_text(item: log.Aborted, streamed: str) -> str:
    """What stays of an aborted reply. The text that was streamed may have been ahead of the text that was recorded."""
    text = item.text or ""
    if (text or item.cause == "interrupt") and streamed.startswith(text):
        text = streamed
    return text and text + CUT_OFF


class LogReader:
    """A run's place in the log of one session. It sets `changed` whenever there may be more to read."""

    def __init__(self, request: ApiRequest, session: str, changed: asyncio.Event, after: int = 0) -> None:
        self.request = request
        self.session = session
        self.changed = changed
        self.seq = after
        self._follower: SharedFollower | None = None
        self._reading = request.cleanup.enter_context(ExitStack())
        self._sent_live: dict[str, Any] = {}

    @property
    def live(self) -> Live:
        return self._follower.live if self._follower else Live()

    @property
    def is_halted(self) -> bool:
        """A follower that lags behind this run is not trusted, since another server may have resumed the session."""
        return self._follower is not None and self._follower.seq == self.seq and self.live == HALTED

    async def new_items(self) -> list[log.Item]:
        """The items after `seq`, up to the end of a step."""
        if self._follower is None:
            self._follower = self._reading.enter_context(self.request.followers.reading(self.session, self.changed))
        items: list[log.Item] = []
        caller = self.request.caller
        while entries := await next_entries(caller, self.session, self._follower, self.seq):
            items += [redaction.reworded(entry.item, details=caller.access.details) for entry in entries]
            self.seq = items[-1].seq
        return items

    def new_live_fields(self) -> dict[str, Any] | None:
        """What is live apart from the text, if that has changed since the last call."""
        fields = redaction.live(self.live, details=self.request.caller.access.details)
        if fields == self._sent_live:
            return None
        self._sent_live = fields
        return fields

    def close(self) -> None:
        self._reading.close()


class Run:
    ending: Ending
    """It is set once `follow` is over."""

    def __init__(self, request: ApiRequest, session: str, items: Iterable[log.Item]) -> None:
        """`items` is the whole log. The caller's right to the session must have been checked."""
        self.request = request
        self.session = session
        self.state = State.of(items)
        self.reader = LogReader(request, session, asyncio.Event(), self.state.seq)
        self.closing = anyio.Event()
        """For `event_stream`, which sets it when the server shuts down."""
        self.sent: Sequence[inbox.Input] = ()
        self.unread: set[str] = set()
        """The ids of the sent inputs that the session has not read yet."""

    async def send(self, inputs: Sequence[inbox.Input]) -> None:
        # All the inputs are checked before any is sent, so a refused run has no effect.
        signals = [await self.request.caller.admit(self.session, one) for one in inputs]
        for signal in filter(None, signals):
            await self.request.caller.deliver(self.session, signal)
        self.sent = inputs
        self.unread = {one.id for one in inputs if not self.state.inputs.has_seen(one.id)}

    async def follow(self, awaited: Collection[str]) -> AsyncIterator[list[log.Item]]:
        """Yield the new items, once `state` has them. An empty list means that what is live may have changed."""
        state, changed, request = self.state, self.reader.changed, self.request
        closed = asyncio.create_task(self.closing.wait())
        closed.add_done_callback(lambda _: changed.set())
        request.cleanup.callback(closed.cancel)
        diff_wait = DiffWait(changed.set)
        request.cleanup.callback(diff_wait.close)
        # The run must not end while an input is unread, since the state may still hold an earlier rejection of its id.
        while self.unread or not (last := ending(state, awaited, self.sent, request.caller, diff_wait)):
            changed.clear()
            # Send an error, because a client treats a stream that simply ends as a success.
            if self.closing.is_set():
                raise RefusalError(503, "the server is shutting down. The work goes on: send the request again")
            items = await self.reader.new_items()
            for item in items:
                state.apply(item)
            self.unread -= {item.id for item in items if isinstance(item, log.Rejected | log.Controlled)}
            self.unread = {input_id for input_id in self.unread if not state.inputs.has_seen(input_id)}
            if not (items or self.unread) and self.reader.is_halted:
                raise RefusalError(409, "the session's workflow failed or was terminated. A new message resumes it")
            yield items
            if not items:
                await changed.wait()
        self.ending = last
