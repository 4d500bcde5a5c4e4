"""Reads a request in any of the three protocols, and refuses what real providers refuse."""

import base64
import hashlib
import io
import re
from dataclasses import dataclass, field, replace
from itertools import takewhile

from pydantic_core import from_json, to_json

from .provider_script import Msg, Seen

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
KIMI_CALL_ID = re.compile(r"functions\.[A-Za-z0-9_-]+:\d+")
NUL = re.compile(rb"(?<!\\)(\\\\)*\\u0000")
MB = 1024 * 1024


class RefusedError(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise RefusedError(reason)


def sign(*parts):
    return hashlib.sha256(to_json(parts)).hexdigest()[:24]


def prefixes(body):
    """What Anthropic binds thinking to: a digest of the prompt before each message, then of the whole."""
    digest = sign(_unmarked(body.get("system")), _unmarked(body.get("tools")))
    for message in body["messages"]:
        yield digest
        digest = sign(digest, message["role"], _unmarked(message["content"]))
    yield digest


def _unmarked(blocks):
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in _blocks(blocks or [])]


def _blocks(content, kind="text"):
    return [{"type": kind, "text": content}] if isinstance(content, str) else content


@dataclass
class Item:
    """One element of the wire's conversation, checked on its own."""

    wire: dict
    messages: list = field(default_factory=list)
    images: list = field(default_factory=list)
    """Each is (longest side, length in base64)."""
    signed: list = field(default_factory=list)
    """Each is (reasoning text, signature)."""


class Reader:
    """Keeps the items it has checked, so that a long session costs neither quadratic memory nor much time."""

    def __init__(self):
        self._items = {}

    def read(self, protocol, raw):
        try:
            return self._read(protocol, raw)
        except (KeyError, TypeError, AttributeError, ValueError, OSError) as error:
            raise RefusedError(f"malformed request: {error!r}") from error

    def _read(self, protocol, raw):
        require(len(raw) <= (32 if protocol == "messages" else 50) * MB, "request too large")
        body = from_json(raw, allow_inf_nan=False)  # Refuses lone surrogates too.
        require(body["model"] and body["stream"] is True, "a model and stream: true are required")
        key = "input" if protocol == "responses" else "messages"
        items = [self._item(protocol, wire) for wire in body[key]]
        _check_no_nul(to_json({**body, key: None}))
        body[key] = [item.wire for item in items]
        messages = [message for item in items for message in item.messages]

        if protocol == "chat":
            system = messages.pop(0).text if messages and messages[0].role == "system" else ""
        elif protocol == "responses":
            system, messages = body.get("instructions") or "", _join_assistant_items(messages)
            _check_responses(body)
        else:
            system = "".join(_text(block["text"]) for block in _blocks(body.get("system", [])))
            _check_messages(body, items)

        _check_order(messages, adjacent=protocol != "responses")
        images = [image for item in items for image in item.images]
        _check_images(protocol, images)
        for item in items:
            for text, signature in item.signed:
                require(signature, "reasoning has no signature")
                require(signature.split(".")[0] == sign(body["model"], text), "reasoning is altered or foreign")
        tokens = (len(raw) - sum(length for _, length in images)) // 4 + sum(min(side, 1600) for side, _ in images)
        return Seen(protocol, body, system, _tools(protocol, body), messages, tokens)

    def _item(self, protocol, wire):
        key = protocol, to_json(wire)
        if key not in self._items:
            _check_no_nul(key[1])
            item = Item(wire)
            {"chat": _read_chat, "responses": _read_responses, "messages": _read_messages}[protocol](item, wire)
            self._items[key] = item
        return self._items[key]


def _check_no_nul(raw):
    require(b"\\u0000" not in raw or not NUL.search(raw), "text holds NUL")


def _text(text):
    require(text.strip(), "text must not be blank")
    return text


def _call(call_id, name, arguments, other_id=CALL_ID):
    require(CALL_ID.fullmatch(call_id) or other_id.fullmatch(call_id), f"ill-formed call id {call_id!r}")
    require(NAME.fullmatch(name), f"ill-formed tool name {name!r}")
    require(isinstance(arguments, dict), f"arguments of {call_id} are not a JSON object")
    return call_id, name, arguments


def _image(part):
    from PIL import Image

    if part["type"] == "image":
        media_type, data = part["source"]["media_type"], part["source"]["data"]
    else:
        url = part["image_url"]["url"] if part["type"] == "image_url" else part["image_url"]
        media_type, data = url.removeprefix("data:").split(";base64,")
    with Image.open(io.BytesIO(base64.b64decode(data, validate=True)), formats=["PNG", "JPEG", "GIF", "WEBP"]) as image:
        require(image.get_format_mimetype() == media_type, f"image is not {media_type}")
        return max(image.size), len(data)


def _document(part):
    if part["type"] == "document":
        require(part["source"]["type"] == "base64", "unknown source of a document")
        name, media_type, data = part.get("title"), part["source"]["media_type"], part["source"]["data"]
    else:
        file = part["file"] if part["type"] == "file" else part
        name, (media_type, data) = file["filename"], file["file_data"].removeprefix("data:").split(";base64,")
    pdf = base64.b64decode(data, validate=True)
    require(media_type == "application/pdf" and pdf.startswith(b"%PDF-"), "the document is not a PDF")
    return name, pdf


def _add_user(item, content, text_type, image_type):
    require(content, "a message must not be empty")
    for part in _blocks(content, text_type):
        if part["type"] == text_type:
            item.messages.append(Msg("user", _text(part["text"])))
        elif part["type"] == {"image": "document", "image_url": "file", "input_image": "input_file"}[image_type]:
            last = item.messages.pop() if item.messages and item.messages[-1].role == "user" else Msg("user")
            item.messages.append(replace(last, documents=(*last.documents, _document(part))))
        else:
            require(part["type"] == image_type, f"unknown content type {part['type']!r}")
            item.images.append(_image(part))
            last = item.messages.pop() if item.messages and item.messages[-1].role == "user" else Msg("user")
            item.messages.append(replace(last, images=last.images + 1))


def _add_result(item, call_id, content, text_type, image_type):
    parts = _blocks(content, text_type)
    require(parts, "a tool result must not be empty")
    require(all(part["type"] in (text_type, image_type) for part in parts), "wrong content type in a tool result")
    images = [_image(part) for part in parts if part["type"] == image_type]
    text = "\n".join(_text(part["text"]) for part in parts if part["type"] == text_type)
    item.images += images
    item.messages.append(Msg("tool", text, call_id=call_id, images=len(images)))


def _read_chat(item, wire):
    match wire["role"]:
        case "system":
            item.messages.append(Msg("system", "".join(_text(part["text"]) for part in _blocks(wire["content"]))))
        case "user":
            _add_user(item, wire["content"], "text", "image_url")
        case "tool":
            _add_result(item, wire["tool_call_id"], wire["content"], "text", None)
        case "assistant":
            require(wire.get("tool_calls") != [], "tool_calls must not be empty")
            calls = [
                _call(call["id"], call["function"]["name"], from_json(call["function"]["arguments"]), KIMI_CALL_ID)
                for call in wire.get("tool_calls", ())
            ]
            text = "".join(part["text"] for part in _blocks(wire.get("content") or ""))
            require(text.strip() or calls, "an assistant message must not be empty")
            for part in wire.get("reasoning_details", ()):
                if part.get("format") == "google-gemini-v1":
                    require(part.get("id") in [call[0] for call in calls], "a thought signature names no call")
                elif part.get("type") != "reasoning.encrypted":
                    item.signed.append((part.get("text"), part.get("signature")))
            item.messages.append(Msg("assistant", text, calls, reasoning=bool(item.signed)))
        case role:
            raise RefusedError(f"unknown role {role!r}")


def _read_responses(item, wire):
    match wire.get("type", "message"), wire.get("role"):
        case "message", "user":
            _add_user(item, wire["content"], "input_text", "input_image")
        case "message", "assistant":
            parts = _blocks(wire["content"], "output_text")
            require(all(part["type"] == "output_text" for part in parts), "assistant text must be output_text")
            item.messages.append(Msg("assistant", _text("".join(part["text"] for part in parts))))
        case "function_call", None:
            call = _call(wire["call_id"], wire["name"], from_json(wire["arguments"]), KIMI_CALL_ID)
            item.messages.append(Msg("assistant", calls=[call]))
        case "function_call_output", None:
            _add_result(item, wire["call_id"], wire["output"], "input_text", "input_image")
        case "reasoning", None:
            item.signed = [("".join(part["text"] for part in wire["summary"]), wire.get("encrypted_content"))]
            item.messages.append(Msg("assistant", reasoning=True))
        case unknown:
            raise RefusedError(f"unknown item {unknown!r}")


def _read_messages(item, wire):
    require(wire["content"], "a message must not be empty")
    require(wire["role"] in ("user", "assistant"), f"unknown role {wire['role']!r}")
    text, calls = "", []
    for block in _blocks(wire["content"]):
        match wire["role"], block["type"]:
            case "user", "tool_result":
                _add_result(item, block["tool_use_id"], block["content"], "text", "image")
            case "user", _:
                _add_user(item, [block], "text", "image")
            case _, "text":
                text += _text(block["text"])
            case _, "tool_use":
                calls.append(_call(block["id"], block["name"], block["input"]))
            case _, "thinking" | "redacted_thinking":
                require("cache_control" not in block, "thinking cannot be marked for caching")
                item.signed.append((block.get("thinking", ""), block.get("signature") or block.get("data")))
            case _, kind:
                raise RefusedError(f"unknown content type {kind!r}")
    if wire["role"] == "assistant":
        require(text or calls, "an assistant message needs text or a call")
        require(not item.signed or "thinking" in wire["content"][0]["type"], "thinking must come first")
        require("thinking" not in _blocks(wire["content"])[-1]["type"], "thinking must not come last")
        item.messages.append(Msg("assistant", text, calls, reasoning=bool(item.signed)))


def _join_assistant_items(messages):
    joined = []
    for message in messages:
        if joined and message.role == joined[-1].role == "assistant":
            last = joined.pop()
            reasoning = last.reasoning or message.reasoning
            message = Msg("assistant", last.text + message.text, last.calls + message.calls, reasoning=reasoning)
        joined.append(message)
    return joined


def _check_responses(body):
    require(body.get("store") is False, "store must be false")
    ids = [wire["id"] for wire in body["input"] if "id" in wire]
    require(len(ids) == len(set(ids)), "an item id is repeated")
    for wire, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
        if wire.get("type") == "reasoning":
            follows = following.get("type") in ("reasoning", "function_call") or following.get("role") == "assistant"
            require(follows, "reasoning lacks its following item")
        elif reasoning := re.search(r"rs_\w+", wire.get("id", "")):
            require(reasoning[0] in ids, f"item {wire['id']} lacks its reasoning")


def _check_messages(body, items):
    require(body["max_tokens"] > 0, "max_tokens is required")
    blocks = [*_blocks(body.get("system", [])), *body.get("tools", ()), body]
    blocks += [block for wire in body["messages"] for block in _blocks(wire["content"])]
    require(sum("cache_control" in block for block in blocks) <= 4, "more than four cache markers")
    if body.get("thinking", {}).get("type") == "enabled":
        require(body["thinking"]["budget_tokens"] < body["max_tokens"], "budget_tokens must be below max_tokens")
        replies = [item for item in items if item.wire["role"] == "assistant"]
        turn = list(takewhile(lambda item: item.messages[0].calls, reversed(replies)))
        require(not turn or turn[-1].signed, "a final assistant turn must start with a thinking block")
    if any(item.signed for item in items):
        for item, prefix in zip(items, prefixes(body), strict=False):
            for _, signature in item.signed:
                require(signature, "reasoning has no signature")
                require(signature.endswith(f".{prefix}"), "thinking is replayed under a changed prefix")


def _check_order(messages, adjacent):
    require(messages and messages[0].role == "user", "the first message must be the user's")
    require(messages[-1].role != "assistant", "the last message must not be the assistant's")
    used, unanswered = set(), set()
    for message in messages:
        if message.role == "tool":
            if message.call_id not in unanswered:
                raise RefusedError(f"{'second' if message.call_id in used else 'orphan'} result for {message.call_id}")
            unanswered.remove(message.call_id)
        elif message.role == "system":
            raise RefusedError("only the first message may be a system message")
        elif unanswered and adjacent:
            raise RefusedError(f"no result directly after {sorted(unanswered)}")
        for call_id, _, _ in message.calls:
            require(call_id not in used, "a call id is repeated")
            used.add(call_id)
            unanswered.add(call_id)
    require(not unanswered, f"no result for {sorted(unanswered)}")


def _check_images(protocol, images):
    require(len(images) <= (100 if protocol == "messages" else 500), "too many images")
    if protocol == "messages":
        for side, length in images:
            require(side <= (2000 if len(images) > 20 else 8000), f"an image has a side of {side} px")
            require(length <= 5 * MB, "an image exceeds 5 MB")


def _tools(protocol, body):
    require(body.get("tools") != [], "tools must not be empty")
    tools = [tool["function"] if protocol == "chat" else tool for tool in body.get("tools", ())]
    for tool in tools:
        schema = tool["input_schema" if protocol == "messages" else "parameters"]
        require(NAME.fullmatch(tool["name"]), f"ill-formed tool name {tool['name']!r}")
        require(schema.get("type") == "object", f"the schema of {tool['name']} is not of type object")
        require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, f"the schema of {tool['name']} is a union")
    names = [tool["name"] for tool in tools]
    require(len(names) == len(set(names)), "a tool name is repeated")
    return names
