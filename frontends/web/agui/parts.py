"""Converts the parts of messages: those that a client sends, and the files that it is sent.

A part that cannot be used is left out, and the client gets a warning. The model sees a note for such a part in a user's
message, but not in a tool's result.
"""

from collections.abc import Iterable
from typing import Any

from ag_ui import core as ag

from dawam.frontends.web.chats.attachments import NOT_FETCHED, Attachment, LeftOut, Part
from dawam.frontends.web.chats.body import DROPPED, read_body
from dawam.frontends.web.request import ApiRequest, checked
from dawam.session.log import items as log

_MEDIA = ("image", "audio", "video", "document")
_SOURCES = ("data", "url", "file")


async def read_run(request: ApiRequest) -> ag.RunAgentInput:
    return checked(ag.RunAgentInput, await read_body(request, "content", _readable))


def _readable(part: Any, marker: str) -> Any:
    """Replace a part with a note if it was dropped, or is of a kind that a later version of the protocol added."""
    match part:
        case {"type": str(kind)} if kind not in ("text", *_MEDIA):
            why = "its kind is not known"
        case {"type": str(kind), "source": {"type": str(source)}} if kind in _MEDIA and source not in _SOURCES:
            why = "the kind of its source is not known"
        case {"type": str(kind), "source": {"value": str(value)}} if kind in _MEDIA and marker in value:
            why = DROPPED
        case _:
            return part
    return {"type": "text", "text": why, "metadata": {"leftOut": kind}}


def neutral(part: ag.ContentPart) -> Part:
    match part:
        case ag.TextPart(metadata={"leftOut": str(kind)}):
            return LeftOut(kind, part.text)
        case ag.TextPart():
            return part.text
    given = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    name = given if isinstance(given, str) else None
    match part.source:
        case ag.DataSource():
            return Attachment(part.type, name, part.source.mime_type, data=part.source.value)
        case ag.FileSource(provider="dawam"):
            return Attachment(part.type, name, part.source.mime_type, ref=part.source.value)
    return LeftOut(part.type, NOT_FETCHED)


def tool_text(message: ag.ToolMessage, warnings: list[str]) -> str:
    """The protocol says to drop the parts of a result that cannot be used, even if that leaves it empty."""
    if isinstance(message.content, str):
        return message.content
    parts = [neutral(part) for part in message.content]
    dropped = [LeftOut(part.kind, "a tool's result can hold only text") for part in parts if not isinstance(part, str)]
    warnings += warnings_about(message.id, dropped)
    return "\n".join(part for part in parts if isinstance(part, str))


def warnings_about(message_id: str, notes: Iterable[object]) -> list[str]:
    return [f"message {message_id[:80]!r}: {note}" for note in notes]


def with_files(item: log.Received | log.Resulted, session_path: str) -> str | list[ag.ContentPart]:
    """An item's text, followed by a link to each of its files."""
    files: list[ag.ContentPart] = [
        ag.DocumentPart(
            source=ag.UrlSource(value=f"{session_path}/files/{item.seq}/{index}", mime_type=one.media_type),
            metadata={"filename": one.name, "size": one.size},
        )
        for index, one in enumerate(log.files_of(item))
    ]
    text = log.as_typed(item) if isinstance(item, log.Received) else item.text
    return [ag.TextPart(text=text), *files] if files else text
