"""Converts log items into AG-UI's messages and events.

A message's id is derived from the log, so it is the same in every run and on every server. `ClientMessages` tracks the
messages that the client holds, and an event is sent only for what the client lacks.

AG-UI has no event that removes text. So a message that has turned out wrong, as when a request to the model is retried,
is removed by sending a snapshot of all the other messages. A reply that was cut off stays, and is marked as cut off.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal

from ag_ui import core as ag

from dawam import Live
from dawam.frontends.web.chats.run import cut_off_text
from dawam.session.log import items as log
from dawam.session.log.calls import LoggedCalls
from dawam.session.log.forks import current_branch

from .parts import with_files

Events = Iterator[ag.BaseEvent]

_ID_PREFIX = "dawam-"


class ClientMessages:
    """The messages that the client holds, in its order: those of its request, and those sent to it since."""

    def __init__(self, messages: Iterable[ag.Message]) -> None:
        self.messages = {message.id: message for message in messages}

    def snapshot(self) -> ag.MessagesSnapshotEvent:
        return ag.MessagesSnapshotEvent(messages=list(self.messages.values()))

    def merge(
        self, wanted: dict[str, ag.Message], wrong: Collection[str], unsent: Collection[str]
    ) -> ag.MessagesSnapshotEvent:
        """Add the log's messages in the log's order, remove the `wrong` ones, and return a snapshot.

        A message that the log lacks, such as a subagent's, stays behind the one that it followed. The `unsent` ones,
        which the session has not read yet, go last.
        """
        places, place = {key: index for index, key in enumerate(wanted)}, -1
        for key in self.messages:
            place = places.setdefault(key, len(wanted) if key in unsent else place)
        # Keep the client's copy of a user's message, because only that copy has the images.
        kept = {key: one for key, one in self.messages.items() if not (key in wanted and _is_ours(one))}
        merged = sorted((wanted | kept).items(), key=lambda pair: places[pair[0]])
        self.messages = {key: message for key, message in merged if key not in wrong}
        return self.snapshot()

    def has_result(self, call_id: str, *, only_ours: bool) -> bool:
        return any(
            isinstance(one, ag.ToolMessage) and one.tool_call_id == call_id and (_is_ours(one) or not only_ours)
            for one in self.messages.values()
        )


class SessionMessages:
    """Makes the messages of one session. For a subagent, `path` is the path of the call that started it."""

    def __init__(self, client: ClientMessages, session_path: str, path: str | None = None) -> None:
        self.client = client
        self._session_path = session_path
        self.path = path
        self.calls = LoggedCalls()
        self._turn: log.Turn | None = None
        self._streaming_id: str | None = None
        """The id of the message whose text is being streamed."""

    def path_of(self, name: object) -> str:
        return f"{self.path}/{name}" if self.path else str(name)

    def catch_up(self, items: Sequence[log.Item], unsent: Collection[str], *, from_the_start: bool) -> Events:
        """Send a snapshot if the client's messages differ from the log's.

        None is needed if the client lacks only the latest replies, since `take` then sends those as if they were new.
        Many clients send only their latest messages. So the client is assumed to have all the messages before those,
        unless `from_the_start` is set.
        """
        theirs, reader = self.client.messages, SessionMessages(self.client, self._session_path)
        made = {item.seq: message for item in items if (message := reader.read(item))}
        wanted = {made[item.seq].id: made[item.seq] for item in current_branch(items) if item.seq in made}
        abandoned = {message.id for message in made.values()} - wanted.keys()
        wrong = abandoned.intersection(theirs) | {
            key for key, one in theirs.items() if _is_ours(one) and not one.subagent_run_id and key not in wanted
        }
        if not from_the_start:
            theirs = self.client.messages = dict(takewhile(lambda pair: pair[0] not in theirs, wanted.items())) | theirs
        missing = [key for key in wanted if key not in theirs]
        are_latest = missing == list(wanted)[len(wanted) - len(missing) :] and not unsent
        are_replies = not any(isinstance(wanted[key], ag.UserMessage) for key in missing)
        if wrong or (missing and not (are_latest and are_replies)):
            yield self.client.merge(wanted, wrong, unsent)

    def take(self, item: log.Item) -> Events:
        message = self.read(item)
        if isinstance(message, ag.AssistantMessage):
            yield from self._reply(message)
        elif isinstance(item, log.Aborted) and self._streaming_id:
            yield from self._remove(self._streaming_id)
        elif message:
            yield from self.add([message])

    def add(self, messages: Iterable[ag.Message]) -> Events:
        """Send each of these messages that the client lacks, all at once."""
        for message in messages:
            if message.id not in self.client.messages:
                self.client.messages[message.id] = message
                yield from self._whole(message)

    def live(self, live: Live) -> Events:
        if self._turn and self._turn.number == live.turn and (live.text or self._streaming_id) and not live.has_gap:
            yield from self._text(self._id(self._turn), live.text)

    def close(self, metadata: dict[str, Any] | None = None) -> Events:
        if self._streaming_id:
            yield ag.TextMessageEndEvent(message_id=self._streaming_id, subagent_run_id=self.path, metadata=metadata)
            self._streaming_id = None

    def _id(self, item: log.Item) -> str:
        return _ID_PREFIX + self.path_of(item.seq)

    def read(self, item: log.Item) -> ag.Message | None:
        """The next item's message, if it has one. A reply takes its id from its turn, so that it has one to stream."""
        self.calls.apply(item)
        match item:
            case log.Turn():
                self._turn = item
            case log.Aborted():
                reply_id, self._turn = self._id(self._turn or item), None
                return self._cut_off(reply_id, item)
            case log.Received() if not self.path:
                return ag.UserMessage(id=item.id, content=with_files(item, self._session_path))
            case log.Responded():
                reply_id, self._turn = self._id(self._turn or item), None
                calls = [
                    ag.ToolCall(
                        id=self.path_of(one.id), function=ag.FunctionCall(name=one.name, arguments=one.arguments)
                    )
                    for one in item.calls or ()
                ]
                if item.text or calls or self._streaming_id:
                    return ag.AssistantMessage(
                        id=reply_id, content=item.text, tool_calls=calls or None, subagent_run_id=self.path
                    )
            case log.Resulted():
                path = self.path_of(item.call_id)
                waiting = self.calls[item.call_id].waiting
                is_client_tool = waiting is not None and waiting.wait.on == "client"
                # The client has its own message for a tool that it ran.
                if not (is_client_tool and self.client.has_result(path, only_ours=False)):
                    return ag.ToolMessage(
                        id=self._id(item),
                        tool_call_id=path,
                        content=with_files(item, self._session_path),
                        metadata={"isError": True} if item.is_error else None,
                        subagent_run_id=self.path,
                    )
        return None

    def _cut_off(self, reply_id: str, item: log.Aborted) -> ag.Message | None:
        existing = self.client.messages.get(reply_id)
        if existing and (existing.metadata or {}).get("cutOff"):
            return existing
        if text := cut_off_text(item, str(existing.content) if existing and self._streaming_id else ""):
            return ag.AssistantMessage(id=reply_id, content=text, metadata={"cutOff": True}, subagent_run_id=self.path)
        return None

    def _whole(self, message: ag.Message) -> Events:
        if isinstance(message, ag.ToolMessage):
            fields = message.model_dump(include={"tool_call_id", "content", "metadata", "subagent_run_id"})
            yield ag.ToolCallResultEvent(message_id=message.id, role="tool", **fields)
        elif isinstance(message.content, list):
            # Only a snapshot can carry a user's files.
            yield self.client.snapshot()
        else:
            role: Literal["user", "assistant"] = "user" if isinstance(message, ag.UserMessage) else "assistant"
            yield ag.TextMessageStartEvent(message_id=message.id, role=role)
            yield ag.TextMessageContentEvent(message_id=message.id, delta=str(message.content))
            yield ag.TextMessageEndEvent(message_id=message.id)

    def _reply(self, message: ag.AssistantMessage) -> Events:
        existing = self.client.messages.get(message.id)
        if (
            not self._streaming_id
            and isinstance(existing, ag.AssistantMessage)
            and _content(existing) == _content(message)
        ):
            return
        yield from self._text(message.id, message.content or "")
        yield from self.close(message.metadata)
        for call in message.tool_calls or ():
            ids: dict[str, Any] = {"tool_call_id": call.id, "subagent_run_id": self.path}
            yield ag.ToolCallStartEvent(tool_call_name=call.function.name, parent_message_id=message.id, **ids)
            yield ag.ToolCallArgsEvent(delta=call.function.arguments, **ids)
            yield ag.ToolCallEndEvent(**ids)
        if message.content or message.tool_calls:
            self.client.messages[message.id] = message

    def _text(self, message_id: str, text: str) -> Events:
        """Make the client's message hold this text."""
        existing = self.client.messages.get(message_id)
        sent = str(existing.content or "") if existing else ""
        if existing and not (self._streaming_id == message_id and text.startswith(sent)):
            yield from self._remove(message_id)
            sent = ""
        if text == sent:
            return
        if not self._streaming_id:
            self._streaming_id = message_id
            yield ag.TextMessageStartEvent(message_id=message_id, role="assistant", subagent_run_id=self.path)
        self.client.messages[message_id] = ag.AssistantMessage(id=message_id, content=text, subagent_run_id=self.path)
        yield ag.TextMessageContentEvent(message_id=message_id, delta=text[len(sent) :], subagent_run_id=self.path)

    def _remove(self, message_id: str) -> Events:
        yield from self.close()
        del self.client.messages[message_id]
        yield self.client.snapshot()


def _is_ours(message: ag.Message) -> bool:
    return message.id.startswith(_ID_PREFIX) and isinstance(message, ag.AssistantMessage | ag.ToolMessage)


def _content(message: ag.AssistantMessage) -> object:
    return message.content or "", [(call.id, call.function.arguments) for call in message.tool_calls or ()]
