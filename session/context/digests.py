"""The digests of a request. The log has no copy of a request, so these tell later whether one was rebuilt exactly."""

import json

from dawam.session.record import Record
from dawam.session.text import digest

from .messages import AssistantMessage, Message, Request, ToolDefinition, ToolMessage, UserMessage

_CHARACTERS = 8


class Digests(Record):
    """They cover the three parts that a context builder makes. The rest of a request is in the log as it is."""

    system: str
    tools: str
    messages: str

    @classmethod
    def of(cls, request: Request) -> "Digests":
        tools, messages = map(tool_content, request.tools), map(message_content, request.messages)
        return cls(system=_digest(request.system), tools=_digest(list(tools)), messages=_digest(list(messages)))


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


def _digest(content: object) -> str:
    return digest(json.dumps(content, sort_keys=True))[:_CHARACTERS]
