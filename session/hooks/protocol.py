"""What a hook is told, and what the session records of its decision."""

from typing import Any, Literal

from pydantic import Field

from dawam.session.record import Record

HookName = Literal["on_input", "instructions", "around_request", "before_call", "after_call", "mcp_headers", "on_event"]


class SessionInfo(Record):
    """The session that a hook is called for."""

    id: str
    root: str
    """The session at the top of a subagent's tree. For any other session it is `id`."""
    input_id: str | None = None
    """The input that is being reviewed, or else the latest that the model works on."""
    labels: dict[str, str] = {}
    context: Any = None
    """The setting `context`, with the input's overrides."""
    backtest: bool = Field(False, exclude=True)
    """A backtest asks, and not the session. Nothing will run, and nobody will see the reply."""


class Call(Record):
    """A tool call, as a hook sees it."""

    call_id: str
    """In an event, a subagent's call has a path, which the controls of the event's session accept."""
    tool: str
    arguments: dict[str, Any]


class Decision(Record):
    """What the hooks made of an input or a call. With neither field, they have no objection."""

    refusal: str | None = None
    hold: str | None = None
    """Why a person must approve the call."""
    failed: Literal[True] | None = None
    """The refusal says why a hook could not decide."""


class Event(Record):
    """Something that an application may want to tell a person about."""

    id: str
    """The same if the event is delivered twice."""
    kind: Literal["held", "question", "answer"]
    text: str = ""
    """The reason that a hook gave for holding the call, the question, or the answer."""
    call: Call | None = None
    """The call that is held, or that asks the question."""
    state: str | None = None
    """For an answer: `answered`, `failed`, `limit` or `stopped`."""
    input_ids: tuple[str, ...] = ()
    """For an answer: the inputs that it settles."""


class Notification(Record):
    """An event on its way to `on_event`."""

    event: Event
    session: SessionInfo


class OutgoingEvent(Record):
    """A notification in a step. The Record activity moves it to the store, so that only its key enters history."""

    id: str
    notification: Notification | None = None
    blob: str | None = None
