"""The digest of a request. The log has no copy of a request, so this tells later whether one was rebuilt exactly.

It is three short hashes in a row, one for each part that a context builder makes. The rest of a request is in the log.
"""

import json
import textwrap

from dawam.session.text import digest

from .messages import AssistantMessage, Message, Request, ToolDefinition, ToolMessage, UserMessage

PARTS = {"system": "the system prompt", "tools": "the tools", "messages": "the messages"}
_CHARACTERS = 6


def request_digest(request: Request) -> str:
    parts = request.system, list(map(tool_content, request.tools)), list(map(message_content, request.messages))
    return "".join(digest(json.dumps(part, sort_keys=True))[:_CHARACTERS] for part in parts)


def parts_of(whole: str) -> dict[str, str]:
    return dict(zip(PARTS, textwrap.wrap(whole, _CHARACTERS), strict=False))


def differing_parts(one: str | None, other: str | None) -> tuple[str, ...] | None:
    """None if either request has no digest."""
    if one is None or other is None:
        return None
    return tuple(part for part in PARTS if parts_of(one).get(part) != parts_of(other).get(part))


# Digests are stored. So these two list their fields one by one, and a new field must leave old digests as they are.


def tool_content(tool: ToolDefinition) -> object:
    return tool.name, tool.description, tool.parameters


def message_content(message: Message) -> object:
    match message:
        case UserMessage():
            return "user", message.text, [one.blob for one in message.images], [one.blob for one in message.documents]
        case AssistantMessage():
            calls = [(call.id, call.name, call.arguments) for call in message.calls]
            return "assistant", message.text, calls, message.replay, message.rebased and message.replay is not None
        case ToolMessage():
            return "tool", message.text, [one.blob for one in message.images], message.call_id, message.is_error
