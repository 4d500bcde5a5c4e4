"""The log as messages, before any budget is applied. Appending to the log only ever appends messages."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

from dawam.session.log import items as log
from dawam.session.log.items import Item
from dawam.session.settings.configuration import Configuration
from dawam.session.text import parse_arguments

from .messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage

RUNNING = (
    "Still running in the background as {call_id}. Its result will come in a later message. Do not poll or repeat "
    "the call: do other work, or reply without calls to wait."
)
WAITING = (
    "No result yet: {call_id} {awaits}. That may take long, and its result will come in a later message. Do not poll "
    "or repeat the call: do other work, or reply without calls to tell the user where things stand."
)
_CACHED_CHARACTERS = 500
_MOST_READERS = 16
_readers: dict[int, tuple[list[Item], "_Reader"]] = {}
"""By the turn at which each stopped, with the items that it has read. So a request need not read the window anew."""
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True)
class Entry:
    seq: int
    message: Message
    is_input: bool = False
    turn: int = 0
    """For a response: the seq of its turn, where the log can be cut without parting a call from its result."""
    skill: str | None = None
    """For the result of a call that loaded a skill: its text."""


@dataclass
class Conversation:
    """As of the last turn."""

    configuration: Configuration
    compaction: log.Compacted | None
    entries: list[Entry] = field(default_factory=list)
    rebased_at: int = 0
    """The seq of the last change to what precedes earlier messages."""
    answered_through: int = 0
    """Inputs up to this seq belong to tasks that are finished."""
    settled_through: int = 0
    """Inputs up to this seq belong to tasks that are finished or given up."""


def read_conversation(items: Sequence[Item]) -> Conversation:
    """Read a branch of the log that ends with a turn. It may begin where its last compaction keeps from."""
    configuration = configuration_of(items)
    model, remedies = asked_model(items, configuration), _remedies_of(items[-1])
    reader = None if remedies else _reader_of_last_turn(items, model)
    if reader is None:
        compaction = next((item for item in reversed(items) if type(item) is log.Compacted), None)
        reader = _Reader(Conversation(configuration, compaction), model, remedies)
    for item in items[bisect_right(items, reader.through, key=lambda item: item.seq) :]:
        reader.read(item)
    reader.flush(items[-1].seq)
    conversation = replace(reader.conversation, configuration=configuration, entries=[*reader.conversation.entries])
    if isinstance(turn := items[-1], log.Turn) and not (remedies or turn.compaction):
        reader.through, _readers[id(turn)] = turn.seq, (list(items), reader)
        for key in list(_readers)[:-_MOST_READERS]:
            _readers.pop(key, None)
    return conversation


def _reader_of_last_turn(items: Sequence[Item], model: str) -> "_Reader | None":
    """The reader that stopped at the turn before this one, unless a compaction or another model changes the past."""
    for item in islice(reversed(items), 1, None):
        if isinstance(item, log.Compacted):
            break
        if isinstance(item, log.Turn):
            read, reader = _readers.pop(id(item), ([], None))
            return reader if reader and reader.model == model and list(items[: len(read)]) == read else None
    return None


def configuration_of(items: Sequence[Item]) -> Configuration:
    return next(
        item.configuration
        for item in reversed(items)
        if (type(item) is log.Configured or type(item) is log.Compacted) and item.configuration
    )


def asked_model(items: Sequence[Item], configuration: Configuration) -> str:
    """The model of the turn that ends these items."""
    last = items[-1]
    return (last.model if isinstance(last, log.Turn) else None) or configuration.model


def _remedies_of(item: Item) -> log.Remedies | None:
    return item.remedies if isinstance(item, log.Turn) else None


class _Reader:
    """Holds back what happens between turns, then lays it out as providers require: results first."""

    def __init__(self, conversation: Conversation, model: str, remedies: log.Remedies | None) -> None:
        self.conversation = conversation
        self.model = model
        self.through = conversation.compaction.keep_from - 1 if conversation.compaction else 0
        """The seq after which it reads on."""
        self._remedies = remedies
        self._had_other_remedies = False
        self._entries = conversation.entries
        self._results: dict[str, Entry | None] = {}
        self._later: list[Entry] = []
        self._turn = 0
        self._prefix: object = None

    def read(self, item: Item) -> None:
        match item.kind:
            case "turn" if not item.compaction:
                for call_id, awaits in (item.waits or {}).items():
                    self._tell_wait(item.seq, call_id, awaits)
                self.flush(item.seq)
                self._turn, self._had_other_remedies = item.seq, item.remedies != self._remedies
            case "response" if item.calls or (item.text or "").strip():
                calls = [_sendable(call) for call in item.calls or ()]
                replay = item.replay if item.model == self.model else None
                reply = AssistantMessage(item.text or "", calls, replay, rebased=self._had_other_remedies)
                self._entries.append(Entry(item.seq, reply, turn=self._turn))
                self._results = dict.fromkeys(call.id for call in calls)
            case "result" if item.call_id in self._results:
                message = ToolMessage(item.call_id, item.text, item.images or (), bool(item.is_error))
                self._results[item.call_id] = Entry(item.seq, message, skill=_skill(item))
            case "result":
                heading = f"[{'Error from' if item.is_error else 'Result of'} {item.tool} call {item.call_id}]"
                late = UserMessage(f"{heading}\n{item.text}", item.images or ())
                self._later.append(Entry(item.seq, late, skill=_skill(item)))
            case "exit":
                heading = f"[The background command {item.call_id} has ended]"
                self._later.append(Entry(item.seq, UserMessage(f"{heading}\n{item.text}")))
            case "input" if item.delivery == "queue":
                pass
            case "input" | "dequeued":
                self._later.append(Entry(item.seq, UserMessage(item.text, log.images_of(item)), is_input=True))
            case "crash":
                self._later.append(Entry(item.seq, UserMessage(f"[The host reports a crash]\n{item.reason}")))
            case "note" if item.cause == "date":
                self._later.insert(0, Entry(item.seq, UserMessage(f"[From the harness]\n{item.text}")))
            case "note":
                self._later.append(Entry(item.seq, UserMessage(f"[From the harness]\n{item.text}")))
            case "answer" if item.state == "answered" and item.text:
                self.conversation.answered_through = self.conversation.settled_through = self._turn
            case "answer" if item.state in ("failed", "limit", "stopped"):
                self.conversation.settled_through = self._turn
            case "fork":
                self.conversation.settled_through = item.seq
            case "compaction":
                self.conversation.rebased_at = item.seq
                self._prefix = _prefix(item.configuration)
            case "settings" if item.configuration:
                if self._prefix != _prefix(item.configuration):
                    self.conversation.rebased_at = item.seq
                self._prefix = _prefix(item.configuration)

    def _tell_wait(self, seq: int, call_id: str, awaits: str) -> None:
        if call_id in self._results:
            self._results[call_id] = Entry(seq, ToolMessage(call_id, WAITING.format(call_id=call_id, awaits=awaits)))
        else:
            self._later.append(Entry(seq, UserMessage(f"[From the harness]\n{call_id} {awaits or 'no longer waits'}.")))

    def flush(self, seq: int) -> None:
        for call_id, result in self._results.items():
            self._entries.append(result or Entry(seq, ToolMessage(call_id, RUNNING.format(call_id=call_id))))
        self._entries += self._later
        self._results, self._later = {}, []
        if self._entries and isinstance(self._entries[-1].message, AssistantMessage):
            self._entries.append(Entry(seq, UserMessage("Continue.")))


def _skill(result: log.Resulted) -> str | None:
    return result.text if result.tool == "SkillUse" and not result.is_error else None


def _prefix(configuration: Configuration) -> object:
    """The window is part of it, since it decides where long messages are cut."""
    return configuration.system, configuration.tools, configuration.context_window


def _sendable(call: ToolCall) -> ToolCall:
    """The call in a form that providers take back, however the model botched it."""
    mend = _mend_cached if len(call.arguments) <= _CACHED_CHARACTERS else _mend
    return mend(call.id, call.name, call.arguments)


def _mend(call_id: str, name: str, written: str) -> ToolCall:
    try:
        arguments = parse_arguments(written)
    except ValueError:
        arguments = {"invalid_arguments": written}
    name = _NOT_IN_NAMES.sub("_", name)[:64] or "unnamed"
    return ToolCall(id=call_id, name=name, arguments=json.dumps(arguments, ensure_ascii=False))


# Every request holds all the earlier calls again.
_mend_cached = lru_cache(maxsize=10_000)(_mend)
