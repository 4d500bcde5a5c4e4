"""The log as messages, before anything is cut to fit the context window.

The log has events in the order in which they happened, but providers require that each call is followed at once by its
result. So the reader holds back what happens between two turns, and lays it out when the next turn starts: first a
result or a placeholder for each call, and then everything else. A result that comes after its placeholder becomes a
user message.

Appending to the log therefore only ever appends messages, which keeps the provider's cache valid.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

from dawam.session.calls.instructions import instructions_text
from dawam.session.files import Placed, documents_among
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
_MOST_PAUSED = 16
_paused: dict[int, tuple[list[Item], "_Reader"]] = {}
"""A cache of readers by the turn at which each paused, with the items that it has read. With it, a request reads only
the new items. Building the requests of 300 turns then takes about a fifth of the time."""
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True)
class Entry:
    """A message, with the seq of the item that it came from."""

    seq: int
    message: Message
    is_input: bool = False
    turn: int = 0
    """For a response: the seq of its turn, where the log can be cut without parting a call from its result."""
    skill: str | None = None
    """For the result of a call that loaded a skill: its text."""


@dataclass
class Conversation:
    """The conversation as of the last turn."""

    configuration: Configuration
    compaction: log.Compacted | None
    entries: list[Entry] = field(default_factory=list)
    rebased_at: int = 0
    """The seq of the last change to the start of the request: the prompt, the tools or a compaction."""
    answered_through: int = 0
    """Inputs up to this seq belong to tasks that are finished."""
    settled_through: int = 0
    """Inputs up to this seq belong to tasks that are finished or given up."""


def read_conversation(items: Sequence[Item]) -> Conversation:
    """Read a branch of the log that ends with a turn. It may begin where its last compaction keeps from."""
    configuration = configuration_of(items)
    last = items[-1]
    model, remedies = asked_model(items, configuration), _remedies_of(last)
    reader = None if remedies else _take_paused_reader(items, model)
    if reader is None:
        compaction = next((item for item in reversed(items) if type(item) is log.Compacted), None)
        reader = _Reader(Conversation(configuration, compaction), model, remedies)
    for item in items[bisect_right(items, reader.through, key=lambda item: item.seq) :]:
        reader.read(item)
    reader.flush(last.seq)
    conversation = replace(reader.conversation, configuration=configuration, entries=[*reader.conversation.entries])
    if isinstance(last, log.Turn) and not (remedies or last.compaction):
        reader.through = last.seq
        _paused[id(last)] = list(items), reader
        for oldest in list(_paused)[:-_MOST_PAUSED]:
            _paused.pop(oldest, None)
    return conversation


def _take_paused_reader(items: Sequence[Item], model: str) -> "_Reader | None":
    """The reader that paused at the turn before this one, unless a compaction or another model has changed the past."""
    for item in islice(reversed(items), 1, None):
        if isinstance(item, log.Compacted):
            break
        if isinstance(item, log.Turn):
            read, reader = _paused.pop(id(item), ([], None))
            is_same_past = reader and reader.model == model and list(items[: len(read)]) == read
            return reader if is_same_past else None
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
    if isinstance(last, log.Turn) and last.model:
        return last.model
    return configuration.model


def _remedies_of(item: Item) -> log.Remedies | None:
    return item.remedies if isinstance(item, log.Turn) else None


class _Reader:
    """Adds each item to a conversation, as a message or as a change to its markers."""

    def __init__(self, conversation: Conversation, model: str, remedies: log.Remedies | None) -> None:
        self.conversation = conversation
        self.model = model
        self.through = conversation.compaction.keep_from - 1 if conversation.compaction else 0
        """The seq after which it reads on."""
        self._remedies = remedies
        self._had_other_remedies = False
        self._entries = conversation.entries
        self._results: dict[str, Entry | None] = {}
        """The result of each call of the last response, or None while it has none."""
        self._later: list[Entry] = []
        """The other messages since the last turn, which go after those results."""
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
            case "result":
                self._add_result(item)
            case "exit":
                heading = f"[The background command {item.call_id} has ended]"
                self._later.append(Entry(item.seq, UserMessage(f"{heading}\n{item.text}")))
            case "input" if item.delivery == "queue":
                pass  # In older logs, a `dequeued` item follows when the input joins.
            case "input" | "dequeued":
                said = UserMessage(item.text, log.images_of(item), documents_among(log.files_of(item)))
                self._later.append(Entry(item.seq, said, is_input=True))
            case "note" if item.uploads:
                self._add_uploads(item.uploads)
            case "crash":
                self._later.append(Entry(item.seq, UserMessage(f"[The host reports a crash]\n{item.reason}")))
            case "note" if item.cause in ("date", "workspace", "plan", "plan-lifted"):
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

    def _add_result(self, item: log.Resulted) -> None:
        if item.call_id in self._results:
            message = ToolMessage(item.call_id, item.text, item.images or (), bool(item.is_error))
            self._results[item.call_id] = Entry(item.seq, message, skill=_skill(item))
        else:
            heading = f"[{'Error from' if item.is_error else 'Result of'} {item.tool} call {item.call_id}]"
            late = UserMessage(f"{heading}\n{item.text}", item.images or ())
            self._later.append(Entry(item.seq, late, skill=_skill(item)))
        # In the result itself, the model could not tell the instructions from the content of the file.
        if text := instructions_text(item.instructions):
            self._later.append(Entry(item.seq, UserMessage(f"[From the harness]\n{text}")))

    def _add_uploads(self, placed: Placed) -> None:
        """A file's text is the sender's and not the harness's, so it goes in the input that brought the file."""
        for index, entry in enumerate(self._later):
            if text := placed.texts.get(entry.seq):
                message = replace(entry.message, text=f"{entry.message.text}\n{text}")
                self._later[index] = replace(entry, message=message)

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
    """What precedes the messages of a request. The window counts too, since it decides where long messages are cut."""
    return configuration.system, configuration.comparable_tools, configuration.context_window


def _sendable(call: ToolCall) -> ToolCall:
    """The call in a form that providers accept, even if the model wrote an invalid name or invalid arguments."""
    repair = _repair_cached if len(call.arguments) <= _CACHED_CHARACTERS else _repair
    return repair(call.id, call.name, call.arguments)


def _repair(call_id: str, name: str, written: str) -> ToolCall:
    try:
        arguments = parse_arguments(written)
    except ValueError:
        arguments = {"invalid_arguments": written}
    name = _NOT_IN_NAMES.sub("_", name)[:64] or "unnamed"
    return ToolCall(id=call_id, name=name, arguments=json.dumps(arguments, ensure_ascii=False))


# Every request holds all the earlier calls again.
_repair_cached = lru_cache(maxsize=10_000)(_repair)
