"""The context builder: the model's input, made from the log within a budget, with a report of what was left out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dawam.session.inputs.content import MAX_IMAGES
from dawam.session.log.items import Compacted, Item, Report
from dawam.session.text import shorten

from . import sizes
from .conversation import Conversation, Entry, read_conversation
from .messages import AssistantMessage, Message, ToolDefinition, UserMessage

MAX_IMAGE_BYTES = 15 * 2**20
"""Before base64. The smallest limit on a whole request among the providers is 32 MB."""


@dataclass(frozen=True)
class Context:
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolDefinition]
    report: Report | None = None

    @property
    def characters(self) -> int:
        tools = sum(len(tool.description) + len(str(tool.parameters)) for tool in self.tools)
        return len(self.system) + tools + sum(map(characters, self.messages))


class ContextBuilder(Protocol):
    def __call__(self, items: Sequence[Item], /) -> Context:
        """Make a request's content from the current branch, since its last compaction. No I/O."""


def build_context(items: Sequence[Item], /) -> Context:
    """The default context builder."""
    return fit(read_conversation(items))


def fit(conversation: Conversation) -> Context:
    """Each cut depends only on the message and on recorded limits, so that it is the same in every request."""
    configuration, compaction = conversation.configuration, conversation.compaction
    entries = [*preamble(compaction), *conversation.entries]
    dropped, dropped_at = _old_images(entries)
    rebased_at = max(conversation.rebased_at, dropped_at)
    messages: list[Message] = []
    truncated: list[int] = []
    omitted: list[str] = []
    for index, entry in enumerate(entries):
        limit = sizes.message_limit(configuration.context_window)
        if compaction and entry.seq < compaction.seq:
            limit = min(limit, (compaction.input_limit if entry.is_input else compaction.limit) or limit)
        message = cut(entry.message, limit)
        if message is not entry.message:
            truncated.append(entry.seq)
        if isinstance(message, AssistantMessage):
            if entry.turn < rebased_at or truncated[-1:] == [entry.seq]:
                message = replace(message, rebased=True)
        elif index < dropped and message.images:
            names = [image.name for image in message.images]
            omitted += names
            message = replace(message, images=(), text=f"{message.text}\n[No longer shown: {', '.join(names)}]")
        messages.append(message)
    through = compaction.keep_from - 1 if compaction and (compaction.summary or compaction.failure) else None
    report = Report(
        compacted_through=None if compaction and compaction.failure else through,
        omitted_through=through if compaction and compaction.failure else None,
        truncated=tuple(truncated) or None,
        omitted_images=tuple(omitted) or None,
    )
    return Context(configuration.system, messages, configuration.tools, report if report != Report() else None)


def preamble(compaction: Compacted | None) -> list[Entry]:
    """What stands for the items that a compaction dropped."""
    if compaction is None:
        return []
    parts = []
    if compaction.summary:
        parts.append(f"[Summary of the conversation so far]\n{compaction.summary}")
    if compaction.failure:
        parts.append("[Earlier messages were left out to fit the context window]")
    if parts and compaction.open_calls:
        parts.append("\n".join(["[Calls still running, whose results will follow]", *compaction.open_calls]))
    entries = [Entry(compaction.seq, UserMessage("\n\n".join(parts)))] if parts else []
    for skill in compaction.skills or ():
        entries.append(
            Entry(compaction.seq, UserMessage(f"[A skill that you loaded earlier]\n{skill.text}"), skill=skill.text)
        )
    return entries + [Entry(kept.seq, UserMessage(kept.text), is_input=True) for kept in compaction.instructions]


def cut(message: Message, limit: int) -> Message:
    """The message itself if none of its texts is over the limit."""
    if not isinstance(message, AssistantMessage):
        return message if len(message.text) <= limit else replace(message, text=shorten(message.text, limit))
    if len(message.text) <= limit and all(len(call.arguments) <= limit for call in message.calls):
        return message
    calls = [
        call.model_copy(update={"arguments": json.dumps({"shortened_arguments": shorten(call.arguments, limit)})})
        if len(call.arguments) > limit
        else call
        for call in message.calls
    ]
    return replace(message, text=shorten(message.text, limit), calls=calls)


def characters(message: Message) -> int:
    if isinstance(message, AssistantMessage):
        return len(message.text) + sum(len(call.name) + len(call.arguments) for call in message.calls)
    return len(message.text) + len(message.images) * sizes.IMAGE_TOKENS * sizes.CHARACTERS_PER_TOKEN


def _old_images(entries: Sequence[Entry]) -> tuple[int, int]:
    """The index before which images are dropped, and the seq that last moved it.

    Each time the limit is passed, half of the room is freed, so that the provider's cache is seldom broken. Images
    that the model has yet to see are dropped only if they alone pass the limit.
    """
    shown: list[tuple[int, int, int]] = []
    dropped = dropped_at = unseen_from = 0

    def over(share: float) -> bool:
        return sum(n for _, n, _ in shown) > MAX_IMAGES * share or sum(b for *_, b in shown) > MAX_IMAGE_BYTES * share

    for index, entry in enumerate(entries):
        if isinstance(entry.message, AssistantMessage):
            unseen_from = index
        elif images := entry.message.images:
            shown.append((index, len(images), sum(image.size for image in images)))
            if over(1):
                dropped_at = max(entry.seq, entries[unseen_from].seq + 1)
                while over(1) or (over(0.5) and shown[0][0] < unseen_from):
                    dropped = shown.pop(0)[0] + 1
    return dropped, dropped_at
