"""What tests of adapters build their requests and replies from."""

from dawam.session.context.messages import AssistantMessage, Reply, ToolCall, ToolMessage, UserMessage

from .provider_script import Raw
from .provider_streams import sse

ASK = UserMessage("Go")


def recorded(reply, first=1):
    """The messages that a reply and its calls' results become, having been through JSON as in a history."""
    reply = Reply.model_validate_json(reply.to_json())
    calls = [call.model_copy(update={"id": f"call{n:05}"}) for n, call in enumerate(reply.calls, first)]
    results = [ToolMessage(call.id, f"result of {call.id}") for call in calls]
    return [AssistantMessage(reply.text, calls, reply.replay), *(results or [UserMessage("Go on")])]


def calling(*names, arguments="{}"):
    """A turn with no `replay`, as another model's is."""
    return recorded(Reply(calls=tuple(ToolCall(name=name, arguments=arguments) for name in names)))


def chat_call(delta=(), **call):
    calls = [{"function": {"name": "Bash", "arguments": "{}"}, **call}]
    return Raw(sse({"choices": [{"delta": {"tool_calls": calls, **dict(delta)}, "finish_reason": "stop"}]}))
