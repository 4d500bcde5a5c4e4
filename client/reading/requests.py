"""Showing a past request. It is built again from the log, and checked against the digest that was recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from dawam.activities.llm.providers import PROVIDERS
from dawam.activities.llm.requests import build_request
from dawam.session.context.builder import ContextBuilder
from dawam.session.context.digests import PARTS, differing_parts, request_digest
from dawam.session.context.messages import (
    AssistantMessage,
    Effort,
    Message,
    Request,
    ToolCall,
    ToolMessage,
    Usage,
)
from dawam.session.errors import UsageError
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item, Responded
from dawam.session.record import Record
from dawam.session.replay import prefixes
from dawam.session.replay.turns import PastTurn, past_turns
from dawam.store.blobs.base import BlobReader


class ShownMessage(Record):
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    attachments: tuple[str, ...] = ()
    """The names of its images and PDFs."""


class ShownTool(Record):
    name: str
    description: str
    parameters: dict[str, Any]


class ShownRequest(Record):
    """A `PastRequest` as JSON."""

    public = True

    session: str
    turn: int
    turns: int
    model: str
    effort: Effort | None
    max_output_tokens: int | None
    output_schema: dict[str, Any] | None
    system: str
    tools: tuple[ShownTool, ...]
    messages: tuple[ShownMessage, ...]
    usage: Usage | None
    differs: tuple[str, ...] | None
    prefix_changes: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class PastRequest(Request):
    """What the model was sent in one turn. It has no key and no headers."""

    session: str
    turn: int
    turns: int
    """The number of the session's latest turn."""
    usage: Usage | None
    differs: tuple[str, ...] | None
    """Which of `system`, `tools` and `messages` are not as they were sent. None if the turn has no digest."""
    prefix_changes: tuple[str, ...] = ()
    """What the previous request had that this one has changed. Each such change breaks the provider's cache."""
    notes: tuple[str, ...] = ()
    """The last three fields in sentences."""

    @property
    def body(self) -> dict[str, Any] | None:
        """The JSON that the built-in adapter posts for this request. None for a provider of your own."""
        return PROVIDERS[self.provider].wire.body(self) if self.provider in PROVIDERS else None

    def shown(self) -> ShownRequest:
        return ShownRequest.model_validate(
            {name: getattr(self, name) for name in ShownRequest.model_fields}
            | {
                "model": f"{self.provider}:{self.model}",
                "tools": [tool.model_dump(include=set(ShownTool.model_fields)) for tool in self.tools],
                "messages": [_shown(message) for message in self.messages],
            }
        )


async def past_request(
    session: str, items: Sequence[Item], number: int | None, blobs: BlobReader, build: ContextBuilder
) -> PastRequest:
    """The request of the turn with this number, or of the latest. `items` is the whole log."""
    turns = list(past_turns(items))
    turn = next((one for one in reversed(turns) if number in (None, one.turn.number)), None)
    if turn is None:
        has = f"Its turns are {turns[0].turn.number} to {turns[-1].turn.number}" if turns else "It has had none yet"
        raise UsageError(f"the session {session!r} has no turn{'' if number is None else f' {number}'}. {has}")

    async def rebuilt(one: PastTurn) -> PastRequest:
        if (context := one.context(build)) is None:
            raise UsageError(f"turn {one.turn.number} made no request: it was a compaction with nothing to summarize")
        settings, is_summary = one.configuration.settings, bool(one.turn.compaction)
        request = await build_request(context, one.model, settings, session, blobs, summary=is_summary)
        return PastRequest(
            **{field.name: getattr(request, field.name) for field in fields(request)},
            session=session,
            turn=one.turn.number,
            turns=turns[-1].turn.number,
            usage=one.usage,
            differs=differing_parts(one.digest, request_digest(request)),
        )

    request = await rebuilt(turn)
    notes = _notes_on(request, turn)
    branch = {item.seq for item in current_branch(items[: turn.turn.seq - 1])}
    answered = [one for one in turns if one.turn.seq in branch and isinstance(one.ending, Responded)]
    if turn.turn.compaction or not answered:
        return replace(request, notes=tuple(notes))
    earlier = answered[-1]
    before = await rebuilt(earlier)
    changes = _prefix_changes(before, request, earlier, turn)
    notes += _notes_on_cache(before, request, changes, turn.turn.at - earlier.turn.at)
    return replace(request, prefix_changes=tuple(changes), notes=tuple(notes))


def _prefix_changes(before: PastRequest, after: PastRequest, earlier: PastTurn, turn: PastTurn) -> list[str]:
    """Of a part that was not rebuilt as it was sent, only the digests can tell."""
    changes = list(prefixes.changes_in_settings(before, after))
    inexact = {*(before.differs or ()), *(after.differs or ())}
    changed = differing_parts(earlier.digest, turn.digest) or ()
    changes += [f"{PARTS[part]} changed" for part in changed if part in inexact - {"messages"}]
    if "tools" not in inexact:
        changes += prefixes.changes_in_tools(before.tools, after.tools)
    if "system" not in inexact:
        changes += prefixes.changes_in_system(before.system, after.system)
    if "messages" not in inexact:
        changes += prefixes.changes_in_messages(before, after, earlier, turn)
    return changes


def _notes_on(request: PastRequest, turn: PastTurn) -> list[str]:
    notes = ["This request asked for a compaction's summary."] if turn.turn.compaction else []
    if request.differs:
        parts = " and ".join(PARTS[part] for part in request.differs)
        notes.append(
            f"This is not what was sent: today's code builds {parts} differently. The worker may have had its own "
            "context builder or another release, or the store may have lost an image."
        )
    elif request.differs is None:
        why = "has not ended" if turn.ending is None else "has no digest"
        notes.append(f"This is what today's code builds. The turn {why}, so it cannot be checked.")
    return notes


def _notes_on_cache(before: PastRequest, after: PastRequest, changes: Sequence[str], seconds: float) -> list[str]:
    if changes:
        return [f"The provider's cache was broken since turn {before.turn}: {'; '.join(changes)}."]
    if not (before.usage and after.usage) or (after.usage.cache_read_tokens or 0) >= before.usage.input_tokens / 2:
        return []
    if "messages" in (*(before.differs or ()), *(after.differs or ())):
        return [f"The provider's cache was missed. The messages may have changed since turn {before.turn}."]
    ago = f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} s"
    return [
        f"The provider's cache was missed, though nothing in the prefix changed since turn {before.turn}, {ago} "
        "earlier. Providers may drop a prefix after 5 minutes, and seldom keep one of under 1,024 tokens."
    ]


def _shown(message: Message) -> ShownMessage:
    if isinstance(message, AssistantMessage):
        return ShownMessage(role="assistant", text=message.text, calls=tuple(message.calls))
    names = (*(image.name for image in message.images), *(document.name for document in message.documents))
    if isinstance(message, ToolMessage):
        return ShownMessage(
            role="tool", text=message.text, call_id=message.call_id, is_error=message.is_error, attachments=names
        )
    return ShownMessage(role="user", text=message.text, attachments=names)
