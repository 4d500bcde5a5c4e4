"""OpenAI's Responses protocol, with nothing stored at the provider."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import ClassVar

from dawam.session.context.messages import AssistantMessage, Reply, Request, ToolCall, ToolMessage, UserMessage

from .call_ids import with_provider_ids
from .failures import classify
from .wire import (
    Json,
    Layout,
    Reader,
    Stop,
    arrange,
    call_name,
    data_url,
    definition,
    ids_in_layout,
    join,
    openai_file,
    openai_usage,
    present,
    string,
)

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")
_CALL_ID = r"[A-Za-z0-9_.:-]{1,64}"


class Responses:
    path: ClassVar[str] = "/responses"
    headers: ClassVar[Mapping[str, str]] = {}

    def reader(self) -> Reader:
        return _Reader()

    def body(self, request: Request) -> Json:
        # Strict mode refuses most schemas that have optional arguments.
        tools = [{"type": "function", **definition(tool), "strict": False} for tool in request.tools]
        can_reason = not request.model.startswith(_WITHOUT_REASONING)
        return {"store": False} | present(
            model=request.model,
            stream=True,
            include=["reasoning.encrypted_content"] if can_reason else None,
            max_output_tokens=request.max_output_tokens,
            reasoning=present(effort=request.effort),
            # The hash keeps the key within 64 characters, and hides the session's id from the provider.
            prompt_cache_key=request.cache_key and hashlib.sha256(request.cache_key.encode()).hexdigest()[:32],
            instructions=request.system,
            tools=tools,
            input=list(_items(request)),
        )


def _items(request: Request) -> Iterator[Json]:
    ids: set[str] = set()
    for message in with_provider_ids(request.messages, _CALL_ID, ids_in_layout):
        match message:
            case UserMessage():
                yield {"role": "user", "content": _content(message, request)}
            case ToolMessage():
                yield {"type": "function_call_output", "call_id": message.call_id, "output": _content(message, request)}
            case AssistantMessage():
                for item in _assistant_items(message):
                    if item.get("id") in ids:  # A gateway may give repeated ids, and then refuse them.
                        item = {name: value for name, value in item.items() if name != "id"}
                    elif "id" in item:
                        ids.add(item["id"])
                    yield item


def _content(message: UserMessage | ToolMessage, request: Request) -> str | list[Json]:
    if not (message.images or message.documents):
        return message.text
    images = [{"type": "input_image", "image_url": data_url(one, request), "detail": "auto"} for one in message.images]
    documents = [{"type": "input_file", **openai_file(one, request)} for one in message.documents]
    return [{"type": "input_text", "text": message.text}, *images, *documents]


def _assistant_items(message: AssistantMessage) -> Iterator[Json]:
    for value, fields in arrange(message, message.replay):
        match value:
            case ToolCall(id=call_id, arguments=arguments):
                yield dict(type="function_call", call_id=call_id, name=call_name(value), arguments=arguments, **fields)
            case str():
                content = [{"type": "output_text", "text": value, "annotations": []}]
                yield {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}
            case _:
                yield value


class _Reader(Reader):
    def __init__(self) -> None:
        self._text: list[str] = []
        self._items: list[tuple[int, Json]] = []
        self._calls_begun = 0
        self._response: Json | None = None

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._text.append(string(event["delta"]))
                return self._text[-1]
            case "response.output_item.added":
                self._calls_begun += event["item"]["type"] == "function_call"
            case "response.output_item.done":
                self._items.append((event.get("output_index", len(self._items)), event["item"]))
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                response = event["response"]
                status = response.get("status") if kind == "response.completed" else kind.removeprefix("response.")
                if status in ("failed", "cancelled") or response.get("error"):
                    raise classify(response.get("error") or f"the response ended as {status}")
                self._response, self.ended = {**response, "status": status}, True
        return ""

    def reply(self) -> Reply | None:
        if self._response is None:
            return None
        # Gateways leave items out of either the events or the final copy.
        items = [item for _, item in sorted(self._items, key=lambda entry: entry[0])]
        items = max(items, self._response.get("output") or [], key=len)
        layout = _lay_out(items)
        if not layout.text:
            layout.add_text(join(self._text))
        stop = _stop(self._response, items)
        if stop == "end" and len(layout.calls) < self._calls_begun:
            return None
        return layout.reply(stop, openai_usage(self._response.get("usage"), "input_tokens", "output_tokens"))


def _lay_out(items: list[Json]) -> Layout:
    # Unencrypted reasoning cannot be sent back, and an item's id is refused without the reasoning that led to it.
    reasoning = [item for item in items if item["type"] == "reasoning"]
    signed = bool(reasoning) and all(item.get("encrypted_content") for item in reasoning)
    layout = Layout()
    for item in items:
        item_id = string(item.get("id"))
        match item["type"]:
            case "reasoning" if signed:
                # Its `status` is refused as input.
                layout.add_reasoning({name: value for name, value in item.items() if name != "status"})
            case "message":
                text = join(string(part.get("text") or part.get("refusal")) for part in item["content"])
                layout.add_text(text, id=item_id if signed else "", phase=string(item.get("phase")))
            case "function_call":
                name, arguments = string(item["name"]), string(item["arguments"])
                layout.add_call(item.get("call_id"), name, [arguments], id=item_id if signed else "")
    return layout


def _stop(response: Json, items: list[Json]) -> Stop:
    refused = any(part.get("type") == "refusal" for item in items for part in item.get("content") or ())
    if refused or (response.get("incomplete_details") or {}).get("reason") == "content_filter":
        return "refusal"
    return "length" if any(part.get("status") == "incomplete" for part in (response, *items)) else "end"
