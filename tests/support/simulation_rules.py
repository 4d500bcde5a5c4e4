"""Checks on every request of a simulated session: it is valid, complete, and an extension of the one before it."""

import json
import re
import zlib
from dataclasses import dataclass

from dawam.session.context import conversation
from dawam.session.context.builder import MAX_IMAGE_BYTES, Context
from dawam.session.context.messages import AssistantMessage, ToolMessage, UserMessage
from dawam.session.inputs.content import MAX_IMAGES
from dawam.session.log.items import Remedies, Report
from dawam.session.settings.fields import Settings

RUNNING = "(the placeholder)"
_INVALID = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class Sent:
    turn: int
    """The seq of its turn."""
    model: str
    context: Context
    settings: Settings
    remedies: Remedies | None

    @property
    def messages(self):
        return self.context.messages

    @property
    def report(self):
        return self.context.report or Report()

    @property
    def results(self):
        return {
            one.call_id: RUNNING if one.text == conversation.RUNNING.format(call_id=one.call_id) else one.text
            for one in self.messages
            if isinstance(one, ToolMessage)
        }

    @property
    def user_texts(self):
        return [one.text for one in self.messages if isinstance(one, UserMessage)]

    @property
    def replies(self):
        return [one for one in self.messages if isinstance(one, AssistantMessage)]

    @property
    def images(self):
        return [image.name for image in _images(self.context)]


def check_valid(context):
    messages = context.messages
    assert messages and isinstance(messages[0], UserMessage), "the first message is not the user's"
    assert not isinstance(messages[-1], AssistantMessage), "the last message is the assistant's"
    used, unanswered = set(), []
    for message, signature in zip(messages, signatures(context), strict=False):
        assert not _INVALID.search(message.text)
        if isinstance(message, ToolMessage):
            assert unanswered and message.call_id == unanswered.pop(0), "a result has no call"
        else:
            assert not unanswered, "a call has no result"
        if not isinstance(message, AssistantMessage):
            assert message.text.strip()
            continue
        assert message.text.strip() or message.calls
        assert _reasoning(message) in (None, signature), "reasoning is replayed under a changed prompt"
        for call in message.calls:
            assert call.id not in used and re.fullmatch(r"[A-Za-z0-9]{9}", call.id)
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call.name)
            arguments = json.loads(call.arguments)
            assert isinstance(arguments, dict)
            assert "\\u0000" not in json.dumps(arguments, allow_nan=False).replace("\\\\", "")
            assert not _INVALID.search(json.dumps(arguments, ensure_ascii=False))
            used.add(call.id)
            unanswered.append(call.id)
    assert not unanswered, "a call has no result"
    images = _images(context)
    assert len(images) <= MAX_IMAGES and sum(image.size for image in images) <= MAX_IMAGE_BYTES


def check_prefix(requests, sent, branch):
    """A request extends the one before it on its branch, unless the log or the report tells why not."""
    earlier = {request.turn: request for request in requests}
    for item in reversed(branch):
        if item.kind == "compaction" or (item.kind == "settings" and item.configuration):
            return
        if before := earlier.get(item.seq):
            is_alike = (before.model, before.remedies) == (sent.model, sent.remedies)
            if is_alike and before.report.omitted_images == sent.report.omitted_images:
                # In the plainest order, what follows a message that got no reply is joined to it.
                same = len(before.messages) - bool(sent.remedies and sent.remedies.order)
                assert (sent.context.system, sent.context.tools) == (before.context.system, before.context.tools)
                assert sent.messages[:same] == before.messages[:same], "what was sent has been edited"
            return


def check_complete(sent, window):
    """Each input and result that compaction has not taken is in the request, and no result twice."""
    texts = sent.user_texts
    shown = [
        call_id
        for call_id, text in sent.results.items()
        if not text.startswith((RUNNING, "Still running", "No result yet"))
    ]
    shown += re.findall(r"(?m)^\[(?:Result of|Error from) .* call (\w+)]", "\n".join(texts))
    assert sorted(shown) == sorted(item.call_id for item in window if item.kind == "result")
    for item in window:
        if item.kind == "dequeued" or (item.kind == "input" and item.delivery != "queue"):
            assert any(item.text[:50] in text for text in texts), "an input is missing"


def signatures(context):
    """A digest of the prompt before each message, and then of the whole. The simulated model signs with the last."""
    digests = [zlib.crc32(repr((context.system, [tool.name for tool in context.tools])).encode())]
    for one in context.messages:
        if isinstance(one, AssistantMessage):
            rest = [call.arguments for call in one.calls], _reasoning(one)
        else:
            rest = [image.name for image in one.images]
        digests.append(zlib.crc32(f"{one.text}{rest}".encode(), digests[-1]))
    return digests


def _reasoning(message):
    return None if message.rebased else message.replay


def _images(context):
    return [image for one in context.messages if not isinstance(one, AssistantMessage) for image in one.images]
