"""A difference from a recording, and how two replies are compared."""

import json
from contextlib import suppress
from typing import Literal

from dawam.session.context.messages import Reply, ToolCall
from dawam.session.log.items import Responded, Translated
from dawam.session.record import Record
from dawam.session.text import parse_arguments, parse_json

Kind = Literal["invalid", "denied", "held", "unasked", "calls", "answer", "refused", "result"]


class Difference(Record):
    """One thing that would not go as it was recorded. docs/backtests.md lists the kinds."""

    public = True

    session: str
    turn: int
    kind: Kind
    before: str
    after: str
    call: ToolCall | None = None
    """The recorded call, if the difference is about one."""
    baseline: str | None = None
    """The reply with nothing changed, if that differs from the recording too."""
    export: str | None = None
    """The file that the session was read from."""


def recorded_status(item: Translated) -> Literal["refused", "held", "runs"]:
    if item.error is not None:
        return "refused"
    return "held" if item.held else "runs"


def reply_of(response: Responded) -> Reply:
    calls = tuple(ToolCall(name=call.name, arguments=call.arguments) for call in response.calls or ())
    return Reply(
        text=response.text or "", calls=calls, stop=response.stop or "end", usage=response.usage, cost=response.cost
    )


def how_replies_differ(before: Reply, after: Reply) -> Literal["calls", "answer"] | None:
    """The order of calls, the text beside them, and the layout of text and JSON do not count."""
    if sorted(map(call_as_text, before.calls)) != sorted(map(call_as_text, after.calls)):
        return "calls"
    is_same_text = bool(before.calls) or _meaning(before.text) == _meaning(after.text)
    return None if is_same_text and before.stop == after.stop else "answer"


def reply_as_text(reply: Reply) -> str:
    ending = {"end": "", "length": "[cut off by the output limit]", "refusal": "[stopped by the provider]"}[reply.stop]
    return "\n".join(filter(None, (reply.text.strip(), *map(call_as_text, reply.calls), ending)))


def call_as_text(call: ToolCall) -> str:
    with suppress(ValueError):
        return f"{call.name} {_normal(parse_arguments(call.arguments))}"
    return f"{call.name} {call.arguments}"


def _meaning(text: str) -> str:
    with suppress(ValueError):
        return _normal(parse_json(text))
    return " ".join(text.split())


def _normal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
