"""Mail: the signals that have arrived but that no step has taken yet. An accepted Update `ask` counts as a signal."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from dawam.session.context.messages import Image
from dawam.session.record import Record
from dawam.session.state import State
from dawam.session.text import digest

from . import inbox
from .inbox import Incoming, Malformed, StoredInput
from .state import PENDING, Answer

_MOST_IN_A_STEP = 500


@dataclass(frozen=True)
class PendingInput:
    text: str
    parsed: Incoming
    source: Literal["signal", "run_start", "workflow"]


class Prefetch(Record):
    """Asks the store which of these ids it remembers, for the text of a stored input, and to keep an input's images."""

    segment: str | None = None
    ids: tuple[str, ...]
    blob: str | None = None
    awaited: tuple[str, ...] | None = None
    """Those of the ids whose answers are wanted too."""
    with_images: str | None = None
    """The JSON of an input whose images are to be checked and stored."""


class Prefetched(Record):
    seen: tuple[str, ...] = ()
    fetched: str | None = None
    error: str | None = None
    answers: dict[str, Answer] | None = None
    images: tuple[Image, ...] | None = None
    """Those that were taken out of `fetched`."""


def is_new(state: State, incoming: Incoming, seen: Container[str]) -> bool:
    """The inbox's rule: an id takes effect once, and the same malformed signal is recorded once."""
    if isinstance(incoming, Malformed):
        earlier = state.inputs.malformed.get(incoming.id) if incoming.id else None
        return earlier is None or earlier.digest != incoming.digest
    return incoming.id is None or (not state.inputs.has_seen(incoming.id) and incoming.id not in seen)


class PendingInputs:
    def __init__(self) -> None:
        self.unread: list[PendingInput] = []
        self._signals_taken = 0

    def add(self, text: str, source: Literal["signal", "workflow"] = "signal") -> None:
        self.unread.append(PendingInput(text, inbox.read(text), source))

    def put_first(self, texts: Iterable[str]) -> None:
        """Add what the last run left unread."""
        self.unread[:0] = [PendingInput(text, inbox.read(text), "run_start") for text in texts]

    def remove(self, count: int) -> None:
        self._signals_taken += sum(pending.source == "signal" for pending in self.unread[:count])
        del self.unread[:count]

    def cursor_after(self, count: int) -> int:
        """How many of this run's signals will have been read. Below zero, that many of the checkpoint's are unread."""
        signals = sum(pending.source == "signal" for pending in self.unread[:count])
        return self._signals_taken + signals - sum(pending.source == "run_start" for pending in self.unread[count:])

    def answer(self, state: State, input_id: str) -> Answer:
        """What the state says of an input, unless that is still to be read."""
        is_unread = not state.inputs.has_seen(input_id) and any(
            pending.parsed.id == input_id for pending in self.unread
        )
        return PENDING if is_unread else state.inputs.answer(input_id)

    def for_next_step(self, state: State, *, knows_images: bool = True) -> list[PendingInput]:
        """Those for the next step. Only the last can have a blob to fetch, or images to store."""
        inputs: list[PendingInput] = []
        for pending in self.unread[:_MOST_IN_A_STEP] if state.reads_inputs else ():
            inputs.append(pending)
            if _blob_to_fetch(state, pending.parsed) or (knows_images and awaits_images(state, pending.parsed)):
                break
        return inputs


def prefetch_for(
    inputs: list[PendingInput],
    state: State,
    segment: str | None,
    awaited: Container[str] = (),
    *,
    knows_images: bool = True,
) -> Prefetch | None:
    """What the store must be asked before a step can take these letters."""
    unknown = [
        pending.parsed.id for pending in inputs if pending.parsed.id and not state.inputs.has_seen(pending.parsed.id)
    ]
    ids = tuple(unknown) if state.inputs.has_ids_in_store else ()
    blob = _blob_to_fetch(state, inputs[-1].parsed) if inputs else None
    replying = {pending.parsed.id for pending in inputs if pending.parsed.reply_to}
    wanted = tuple(input_id for input_id in ids if input_id in awaited or input_id in replying)
    raw = inputs[-1].text if inputs and knows_images and awaits_images(state, inputs[-1].parsed) else None
    prefetch = Prefetch(segment=segment, ids=ids, blob=blob, awaited=wanted or None, with_images=raw)
    return prefetch if ids or blob or raw else None


def with_fetched(inputs: list[PendingInput], prefetched: Prefetched) -> list[PendingInput]:
    """The letters, with a stored input in place of the reference to it."""
    if prefetched.error:
        last = inputs[-1]
        settings = inbox.settings_of(last.parsed)
        unreadable = Malformed(last.parsed.id, prefetched.error, digest(last.text), settings, last.parsed.reply_to)
        return [*inputs[:-1], replace(last, parsed=unreadable)]
    if prefetched.fetched is not None:
        incoming = inbox.read(prefetched.fetched)
        if isinstance(incoming, inbox.ExternalInput):
            incoming = incoming.model_copy(update={"images": prefetched.images})
        return [*inputs[:-1], replace(inputs[-1], text=prefetched.fetched, parsed=incoming)]
    return inputs


def awaits_images(state: State, incoming: Incoming) -> bool:
    return inbox.has_raw_images(incoming) and not state.inputs.has_seen(incoming.id or "")


def _blob_to_fetch(state: State, incoming: Incoming) -> str | None:
    return incoming.payload if isinstance(incoming, StoredInput) and not state.inputs.has_seen(incoming.id) else None
