"""OpenTelemetry spans for model requests and tool calls, following the `gen_ai` conventions.

Spans go to the process's tracer provider. They are never given an invented parent, because that would override the
application's sampler. Attributes link a session's spans instead. If the client and the worker have Temporal's tracing
interceptor, it also puts the spans in one trace.
"""

import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, assert_never

from dawam.session.calls.operations import FUNCTION, Assignment, Operation, Outcome
from dawam.session.context.messages import (
    AssistantMessage,
    Image,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from dawam.session.subagents.protocol import root_id
from dawam.session.text import clean, clean_json
from dawam.translators.tools.builtin import TOOL_OF_TYPE
from dawam.translators.tools.mcp import MCP

from .credentials import Credentials, mask_passwords
from .llm.base import ProviderError

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_PROVIDERS = {"gemini": "gcp.gemini"}
"""The providers whose name in the conventions differs from their prefix in Dawam."""
_FINISH_REASONS = {"end": "stop", "length": "length", "refusal": "content_filter"}


def wants_content() -> bool:
    setting = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return setting.strip().lower() in ("span_only", "span_and_event", "true")


class Spans:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def chat(
        self, session: str, turn: int, provider: str, request: Request, send: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        """Make one attempt at a request, in a span."""
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": request.max_output_tokens,
            "gen_ai.output.type": "json" if request.output_schema else None,
            "dawam.turn": turn,
        }
        with self._span("chat", request.model, session, attributes) as span:
            if span and wants_content():
                self._set_content(span, "gen_ai.system_instructions", _parts(request.system))
                self._set_content(span, "gen_ai.input.messages", [_message(message) for message in request.messages])
            reply = await send()
            if span:
                self._set_reply(span, reply)
            return reply

    async def execute_tool(self, assignment: Assignment, run: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Run an operation in a span. Tasks and threads that copy its context nest their own spans under it."""
        operation = assignment.operation
        name, arguments = _call_of(operation)
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": assignment.call_id,
            "dawam.operation.id": operation.id,
        }
        with self._span("execute_tool", name, assignment.session, attributes) as span:
            if span and wants_content():
                self._set_content(span, "gen_ai.tool.call.arguments", arguments)
            outcome = await run()
            if span and outcome.state != "completed":
                self._set_error(span, outcome.state, outcome.error or "")
            elif span and wants_content() and not outcome.wait:
                self._set_content(span, "gen_ai.tool.call.result", outcome.output)
            return outcome

    @contextmanager
    def _span(self, operation: str, subject: str, session: str, attributes: dict[str, Any]) -> Iterator["Span | None"]:
        """Yield the span, or None if nothing would record it."""
        # A process that has set a tracer provider has imported this. Others need not install it or wait for its import.
        if "opentelemetry.trace" not in sys.modules:
            yield None
            return
        from opentelemetry import trace

        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session, "session.id": root_id(session)}
        with trace.get_tracer("dawam").start_as_current_span(
            f"{operation} {subject}",
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=_without_none(common | attributes),
            # Either of these would record an error's text.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span if span.is_recording() else None
            except BaseException as error:
                self._set_error(
                    span, error.kind if isinstance(error, ProviderError) else type(error).__name__, str(error)
                )
                raise

    def _set_reply(self, span: "Span", reply: Reply) -> None:
        reason = "tool_call" if reply.calls and reply.stop == "end" else _FINISH_REASONS[reply.stop]
        attributes: dict[str, Any] = {
            "gen_ai.response.model": reply.model and clean(reply.model),
            "gen_ai.response.finish_reasons": [reason],
        }
        if usage := reply.usage:
            attributes |= {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            }
        span.set_attributes(_without_none(attributes))
        if wants_content():
            message = _message(AssistantMessage(reply.text, reply.calls))
            self._set_content(span, "gen_ai.output.messages", [message | {"finish_reason": reason}])

    def _set_content(self, span: "Span", attribute: str, content: Any) -> None:
        span.set_attribute(attribute, json.dumps(self._credentials.redact(clean_json(content)), ensure_ascii=False))

    def _set_error(self, span: "Span", kind: str, text: str) -> None:
        from opentelemetry.trace import StatusCode

        span.set_attribute("error.type", kind)
        description = mask_passwords(self._credentials.redact(clean(text))) if wants_content() else None
        span.set_status(StatusCode.ERROR, description)


def _without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _call_of(operation: Operation) -> tuple[str, Any]:
    """The tool's name and arguments. Only the operation is known here, so a custom one is named by its type."""
    match operation.input:
        case {"server": str(server), "tool": str(tool), "arguments": arguments} if operation.type == MCP:
            from .mcp.definitions import alias  # It is slow to import, and most workers never need it.

            return alias(server, tool), arguments
        case arguments:
            return TOOL_OF_TYPE.get(operation.type, operation.type.removeprefix(FUNCTION)), arguments


def _message(message: Message) -> dict[str, Any]:
    match message:
        case UserMessage():
            return {"role": "user", "parts": _parts(message.text, images=message.images)}
        case AssistantMessage():
            return {"role": "assistant", "parts": _parts(message.text, calls=message.calls)}
        case ToolMessage():
            result = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
            return {"role": "tool", "parts": [result, *_parts("", images=message.images)]}
        case _:
            assert_never(message)


def _parts(text: str, *, calls: Sequence[ToolCall] = (), images: Sequence[Image] = ()) -> list[dict[str, Any]]:
    """An image is recorded only by name. A call that the model has just made has no id yet."""
    return [
        *([{"type": "text", "content": text}] if text else []),
        *({"type": "tool_call", "id": one.id or None, "name": one.name, "arguments": one.arguments} for one in calls),
        *({"type": "image", "name": image.name} for image in images),
    ]
