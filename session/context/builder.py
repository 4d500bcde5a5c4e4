"""The context builder, which makes the model's input from the log and reports what it had to leave out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dawam.session.inputs.content import MAX_IMAGES
from dawam.session.log.items import Compacted, Item, Report
from dawam.session.text import shorten

from . import sizes
from .conversation import Conversation, Entry, read_conversation
from .messages import AssistantMessage, Message, ToolCall, ToolDefinition, UserMessage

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
        """Build a request's content from the current branch, from where its last compaction keeps. It may do no I/O."""


def build_context(items: Sequence[Item], /) -> Context:
    """The default context builder."""
    return fit(read_conversation(items))


def fit(conversation: Conversation) -> Context:
    """Cut long messages and drop old images and PDFs.

    Each cut depends only on the message and on recorded limits. So it is the same in every request, and the provider's
    cache of the earlier messages stays valid.
    """
    entries = [*preamble(conversation.compaction), *conversation.entries]
    images_from, dropped_at = _old_images(entries)
    rebased_at = max(conversation.rebased_at, dropped_at)
    configuration = conversation.configuration
    message_limit = sizes.message_limit(configuration.context_window)
    messages: list[Message] = []
    truncated: list[int] = []
    omitted: list[str] = []
    for index, entry in enumerate(entries):
        message = cut(entry.message, _limit_for(entry, conversation.compaction, message_limit))
        if message is not entry.message:
            truncated.append(entry.seq)
        if isinstance(message, AssistantMessage):
            if entry.turn < rebased_at or truncated[-1:] == [entry.seq]:
                message = replace(message, rebased=True)
        elif index < images_from and (message.images or message.documents):
            names = [*(image.name for image in message.images), *(document.name for document in message.documents)]
            omitted += names
            message = replace(message, images=(), text=f"{message.text}\n[No longer shown: {', '.join(names)}]")
            if isinstance(message, UserMessage):
                message = replace(message, documents=())
        messages.append(message)
    report = _report(conversation.compaction, truncated, omitted)
    return Context(configuration.system, messages, configuration.tools, report)


def _limit_for(entry: Entry, compaction: Compacted | None, message_limit: int) -> int:
    """A compaction may set a lower limit for the messages before it."""
    if compaction is None or entry.seq >= compaction.seq:
        return message_limit
    lower = compaction.input_limit if entry.is_input else compaction.limit
    return min(message_limit, lower or message_limit)


def _report(compaction: Compacted | None, truncated: list[int], omitted_images: list[str]) -> Report | None:
    compacted_through = omitted_through = None
    if compaction and compaction.failure:
        omitted_through = compaction.keep_from - 1
    elif compaction and compaction.summary:
        compacted_through = compaction.keep_from - 1
    report = Report(
        compacted_through=compacted_through,
        omitted_through=omitted_through,
        truncated=tuple(truncated) or None,
        omitted_images=tuple(omitted_images) or None,
    )
    return None if report == Report() else report


def preamble(compaction: Compacted | None) -> list[Entry]:
    """The messages that take the place of the items that a compaction dropped."""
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
    """Shorten each text of a message to the limit. If none is too long, return the very same object."""
    if not isinstance(message, AssistantMessage):
        return message if len(message.text) <= limit else replace(message, text=shorten(message.text, limit))
    if len(message.text) <= limit and all(len(call.arguments) <= limit for call in message.calls):
        return message
    return replace(message, text=shorten(message.text, limit), calls=[_cut_call(call, limit) for call in message.calls])


def _cut_call(call: ToolCall, limit: int) -> ToolCall:
    if len(call.arguments) <= limit:
        return call
    return call.model_copy(update={"arguments": json.dumps({"shortened_arguments": shorten(call.arguments, limit)})})


def characters(message: Message) -> int:
    if isinstance(message, AssistantMessage):
        return len(message.text) + sum(len(call.name) + len(call.arguments) for call in message.calls)
    pictures = len(message.images) + sizes.pages(message.documents)
    return len(message.text) + pictures * sizes.IMAGE_TOKENS * sizes.CHARACTERS_PER_TOKEN


def _old_images(entries: Sequence[Entry]) -> tuple[int, int]:
    """The index before which images and PDFs are dropped, and the seq that last moved it.

    Each time the limit is passed, half of the room is freed, so that the provider's cache is seldom broken. Images
    that the model has yet to see are dropped only if they alone pass the limit.
    """
    shown: list[tuple[int, int, int]] = []  # For each message with images: its index, their number and their bytes.
    dropped = dropped_at = unseen_from = 0

    def over(share: float) -> bool:
        return sum(n for _, n, _ in shown) > MAX_IMAGES * share or sum(b for *_, b in shown) > MAX_IMAGE_BYTES * share

    for index, entry in enumerate(entries):
        if isinstance(entry.message, AssistantMessage):
            unseen_from = index
        elif entry.message.images or entry.message.documents:
            images, documents = entry.message.images, entry.message.documents
            shown.append((index, len(images), sum(one.size for one in images) + sum(one.size for one in documents)))
            if over(1):
                dropped_at = max(entry.seq, entries[unseen_from].seq + 1)
                while over(1) or (over(0.5) and shown[0][0] < unseen_from):
                    dropped = shown.pop(0)[0] + 1
    return dropped, dropped_at
