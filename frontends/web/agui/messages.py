"""Items as AG-UI's messages and events.

A message's id follows from the log, so it is the same in every run and on every server. `Mirror` has the messages as
the client holds them, and an event goes out only for what the client lacks. No event can take text back, so a message
that has proved wrong, as when a request is retried, is removed by a snapshot of all the others. A reply that
was cut off stays, and says so.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal

from ag_ui import core as ag

from dawam.session.calls.operations import AGENT
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.store.live import Live

Events = Iterator[ag.BaseEvent]

_OURS = "dawam-"
_CUT_OFF = "\n\n[Cut off]"


class Mirror:
    def __init__(self, messages: Iterable[ag.Message]) -> None:
        self.messages = {message.id: message for message in messages}

    def snapshot(self) -> ag.MessagesSnapshotEvent:
        return ag.MessagesSnapshotEvent(messages=list(self.messages.values()))

    def merge(
        self, wanted: dict[str, ag.Message], wrong: Collection[str], unsent: Collection[str]
    ) -> ag.MessagesSnapshotEvent:
        """Take the log's messages, in its order. Any other, such as a subagent's, stays behind the one it followed."""
        places, place = {key: index for index, key in enumerate(wanted)}, -1
        for key in self.messages:
            place = places.setdefault(key, len(wanted) if key in unsent else place)
        # The client's copy of a user's message has the images.
        kept = {key: one for key, one in self.messages.items() if not (key in wanted and _is_ours(one))}
        merged = sorted((wanted | kept).items(), key=lambda pair: places[pair[0]])
        self.messages = {key: message for key, message in merged if key not in wrong}
        return self.snapshot()

    def has_result(self, call_id: str, *, only_ours: bool) -> bool:
        return any(
            isinstance(one, ag.ToolMessage) and one.tool_call_id == call_id and (_is_ours(one) or not only_ours)
            for one in self.messages.values()
        )


class Thread:
    """One session's share of the messages. A subagent's has the path of the call that started it."""

    def __init__(self, mirror: Mirror, path: str | None = None) -> None:
        self.mirror = mirror
        self.path = path
        self.subagent_tasks: dict[str, Any] = {}
        """The task and the agent of each `Agent` call."""
        self._turn: log.Turn | None = None
        self._of_client: set[str] = set()
        self._open: str | None = None
        """The id of the message whose text is being streamed."""

    def path_of(self, name: object) -> str:
        return f"{self.path}/{name}" if self.path else str(name)

    def catch_up(self, items: Sequence[log.Item], unsent: Collection[str], *, from_the_start: bool) -> Events:
        """A snapshot, unless the client lacks only the latest replies. `take` then gives those as if they were new.

        Many clients send only their latest messages. So what precedes those is taken to be there, unless the run
        asks for all `from_the_start`.
        """
        theirs, reader = self.mirror.messages, Thread(self.mirror)
        made = {item.seq: message for item in items if (message := reader.read(item))}
        wanted = {made[item.seq].id: made[item.seq] for item in current_branch(items) if item.seq in made}
        abandoned = {message.id for message in made.values()} - wanted.keys()
        wrong = abandoned.intersection(theirs) | {
            key for key, one in theirs.items() if _is_ours(one) and not one.subagent_run_id and key not in wanted
        }
        if not from_the_start:
            theirs = self.mirror.messages = dict(takewhile(lambda pair: pair[0] not in theirs, wanted.items())) | theirs
        missing = [key for key in wanted if key not in theirs]
        are_latest = missing == list(wanted)[len(wanted) - len(missing) :] and not unsent
        are_replies = not any(isinstance(wanted[key], ag.UserMessage) for key in missing)
        if wrong or (missing and not (are_latest and are_replies)):
            yield self.mirror.merge(wanted, wrong, unsent)

    def take(self, item: log.Item) -> Events:
        message = self.read(item)
        if isinstance(message, ag.AssistantMessage):
            yield from self._reply(message)
        elif isinstance(item, log.Aborted) and self._open:
            yield from self._take_back(self._open)
        elif message:
            yield from self.add([message])

    def add(self, messages: Iterable[ag.Message]) -> Events:
        """Each of these that the client lacks, whole."""
        for message in messages:
            if message.id not in self.mirror.messages:
                self.mirror.messages[message.id] = message
                yield from self._whole(message)

    def live(self, live: Live) -> Events:
        if self._turn and self._turn.number == live.turn and (live.text or self._open) and not live.has_gap:
            yield from self._text(self._id(self._turn), live.text)

    def close(self, metadata: dict[str, Any] | None = None) -> Events:
        if self._open:
            yield ag.TextMessageEndEvent(message_id=self._open, subagent_run_id=self.path, metadata=metadata)
            self._open = None

    def _id(self, item: log.Item) -> str:
        return _OURS + self.path_of(item.seq)

    def read(self, item: log.Item) -> ag.Message | None:
        """The next item's message, if it has one. A reply is named after its turn, which is known while it streams."""
        match item:
            case log.Turn():
                self._turn = item
            case log.Aborted():
                reply_id, self._turn = self._id(self._turn or item), None
                return self._cut_off(reply_id, item)
            case log.Translated(operations=(operation,)) if operation.type == AGENT:
                self.subagent_tasks[item.call_id] = operation.input
            case log.Waiting() if item.wait.on == "client":
                self._of_client.add(item.call_id)
            case log.Received() if not self.path:
                return ag.UserMessage(id=item.id, content=item.text)
            case log.Responded():
                reply_id, self._turn = self._id(self._turn or item), None
                calls = [
                    ag.ToolCall(
                        id=self.path_of(one.id), function=ag.FunctionCall(name=one.name, arguments=one.arguments)
                    )
                    for one in item.calls or ()
                ]
                if item.text or calls or self._open:
                    return ag.AssistantMessage(
                        id=reply_id, content=item.text, tool_calls=calls or None, subagent_run_id=self.path
                    )
            case log.Resulted():
                path = self.path_of(item.call_id)
                # The client has its own message for a tool that it ran.
                if not (item.call_id in self._of_client and self.mirror.has_result(path, only_ours=False)):
                    return ag.ToolMessage(
                        id=self._id(item),
                        tool_call_id=path,
                        content=item.text,
                        metadata={"isError": True} if item.is_error else None,
                        subagent_run_id=self.path,
                    )
        return None

    def _cut_off(self, reply_id: str, item: log.Aborted) -> ag.Message | None:
        held, text = self.mirror.messages.get(reply_id), item.text or ""
        if held and (held.metadata or {}).get("cutOff"):
            return held
        # The stream may have been ahead of the text that was recorded.
        if held and self._open and (text or item.cause == "interrupt") and str(held.content).startswith(text):
            text = str(held.content)
        if not text:
            return None
        return ag.AssistantMessage(
            id=reply_id, content=text + _CUT_OFF, metadata={"cutOff": True}, subagent_run_id=self.path
        )

    def _whole(self, message: ag.Message) -> Events:
        if isinstance(message, ag.ToolMessage):
            fields = message.model_dump(include={"tool_call_id", "content", "metadata", "subagent_run_id"})
            yield ag.ToolCallResultEvent(message_id=message.id, role="tool", **fields)
        else:
            role: Literal["user", "assistant"] = "user" if isinstance(message, ag.UserMessage) else "assistant"
            yield ag.TextMessageStartEvent(message_id=message.id, role=role)
            yield ag.TextMessageContentEvent(message_id=message.id, delta=str(message.content))
            yield ag.TextMessageEndEvent(message_id=message.id)

    def _reply(self, message: ag.AssistantMessage) -> Events:
        held = self.mirror.messages.get(message.id)
        if not self._open and isinstance(held, ag.AssistantMessage) and _gist(held) == _gist(message):
            return
        yield from self._text(message.id, message.content or "")
        yield from self.close(message.metadata)
        for call in message.tool_calls or ():
            ids: dict[str, Any] = {"tool_call_id": call.id, "subagent_run_id": self.path}
            yield ag.ToolCallStartEvent(tool_call_name=call.function.name, parent_message_id=message.id, **ids)
            yield ag.ToolCallArgsEvent(delta=call.function.arguments, **ids)
            yield ag.ToolCallEndEvent(**ids)
        if message.content or message.tool_calls:
            self.mirror.messages[message.id] = message

    def _text(self, message_id: str, text: str) -> Events:
        """Make the client's message hold this text."""
        held = self.mirror.messages.get(message_id)
        told = str(held.content or "") if held else ""
        if held and not (self._open == message_id and text.startswith(told)):
            yield from self._take_back(message_id)
            told = ""
        if text == told:
            return
        if not self._open:
            self._open = message_id
            yield ag.TextMessageStartEvent(message_id=message_id, role="assistant", subagent_run_id=self.path)
        self.mirror.messages[message_id] = ag.AssistantMessage(id=message_id, content=text, subagent_run_id=self.path)
        yield ag.TextMessageContentEvent(message_id=message_id, delta=text[len(told) :], subagent_run_id=self.path)

    def _take_back(self, message_id: str) -> Events:
        yield from self.close()
        del self.mirror.messages[message_id]
        yield self.mirror.snapshot()


def _is_ours(message: ag.Message) -> bool:
    return message.id.startswith(_OURS) and isinstance(message, ag.AssistantMessage | ag.ToolMessage)


def _gist(message: ag.AssistantMessage) -> object:
    return message.content or "", [(call.id, call.function.arguments) for call in message.tool_calls or ()]
