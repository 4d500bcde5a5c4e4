"""Pending inputs: those that have reached a run, by signal or by the Update `ask`, and that no step has taken yet.

A signal handler only adds its input here, so that every decision is made in a step and is recorded with it. A step
takes inputs from the front, in the order of their arrival, and a run passes on what it has not taken to the next.

The coordinator does no I/O, but it needs the blob store for three things:

1. The state remembers only recent input ids, so an id that it does not know may still be a redelivery.
2. An input too large for a signal arrives as a reference to a blob.
3. An input's images and files must be checked and stored, since the log holds only references to them.

So a step may be preceded by a prefetch, which is one local activity that does all three. It handles one blob or one
input's attachments, and so an input that needs either is the last of its step. Replay depends on which steps have a
prefetch: see docs/versions.md.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from dawam.session.context.messages import Image
from dawam.session.files import StoredFile
from dawam.session.record import Record
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import ChildLimits
from dawam.session.text import digest

from . import inbox
from .inbox import Incoming, Malformed, StoredInput
from .state import PENDING, Answer

_MOST_IN_A_STEP = 500


@dataclass(frozen=True)
class PendingInput:
    text: str
    """The JSON as it arrived."""
    parsed: Incoming
    source: Literal["signal", "run_start", "workflow"]
    """It was sent to this run, was left unread by the last run, or was made by the workflow itself."""


class Prefetch(Record):
    """Asks the store which of these ids it remembers, for the text of a stored input, and to store images."""

    segment: str | None = None
    ids: tuple[str, ...]
    blob: str | None = None
    awaited: tuple[str, ...] | None = None
    """The ids whose answers are wanted too."""
    with_images: str | None = None
    """The JSON of an input whose images and files are to be checked and stored."""


class Prefetched(Record):
    seen: tuple[str, ...] = ()
    fetched: str | None = None
    error: str | None = None
    answers: dict[str, Answer] | None = None
    images: tuple[Image, ...] | None = None
    files: tuple[StoredFile, ...] | None = None
    """The images and files that were taken out of `fetched` and stored."""


def is_new(state: State, incoming: Incoming, seen: Container[str]) -> bool:
    """Whether to record an input. An id takes effect once, and the same malformed signal is recorded once."""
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
        """How many of this run's signals will have been read, once `count` more inputs are taken.

        A negative number says how many inputs from the run start will still be unread.
        """
        signals = sum(pending.source == "signal" for pending in self.unread[:count])
        left_from_run_start = sum(pending.source == "run_start" for pending in self.unread[count:])
        return self._signals_taken + signals - left_from_run_start

    def answer(self, state: State, input_id: str) -> Answer:
        """The state's answer for an input, or PENDING if the input has arrived but has not been read."""
        is_unread = not state.inputs.has_seen(input_id) and any(
            pending.parsed.id == input_id for pending in self.unread
        )
        return PENDING if is_unread else state.inputs.answer(input_id)

    def for_next_step(self, state: State, version: int | None = None) -> list[PendingInput]:
        """The inputs for the next step. Only the last can have a blob to fetch, or attachments to store."""
        if not state.reads_inputs:
            return []
        inputs: list[PendingInput] = []
        for pending in self.unread[:_MOST_IN_A_STEP]:
            inputs.append(pending)
            if _blob_to_fetch(state, pending.parsed) or awaits_storing(state, pending.parsed, version):
                break
        return inputs

    def settings(self, state: State) -> list[SettingsPatch]:
        """The settings and bounds that these inputs carry, apart from those of redeliveries."""
        patches = []
        for pending in self.unread:
            match pending.parsed:
                case inbox.ExternalInput() | inbox.ControlInput() if state.inputs.has_seen(pending.parsed.id):
                    continue
                case inbox.ControlInput(payload=inbox.ChangeSettings(settings=settings)):
                    patches.append(settings)
                case inbox.ExternalInput() | inbox.ControlInput():
                    patches.append(inbox.settings_of(pending.parsed))
                case ChildLimits(bounds=bounds, tentative=tentative):
                    patches.append(tentative or bounds)
        return patches


def prefetch_for(
    inputs: list[PendingInput],
    state: State,
    segment: str | None,
    awaited: Container[str] = (),
    version: int | None = None,
) -> Prefetch | None:
    """What the store must be asked before a step can take these inputs. `awaited` has the ids that Updates wait for."""
    if not inputs:
        return None
    ids: tuple[str, ...] = ()
    if state.inputs.has_ids_in_store:
        ids = tuple(one.parsed.id for one in inputs if one.parsed.id and not state.inputs.has_seen(one.parsed.id))
    last = inputs[-1]
    blob = _blob_to_fetch(state, last.parsed)
    with_images = last.text if awaits_storing(state, last.parsed, version) else None
    if not (ids or blob or with_images):
        return None
    replying = {one.parsed.id for one in inputs if one.parsed.reply_to}
    wanted = tuple(input_id for input_id in ids if input_id in awaited or input_id in replying)
    return Prefetch(segment=segment, ids=ids, blob=blob, awaited=wanted or None, with_images=with_images)


def with_fetched(inputs: list[PendingInput], prefetched: Prefetched) -> list[PendingInput]:
    """The inputs, with the last replaced by what the prefetch made of it, or by the prefetch's error."""
    if prefetched.error:
        last = inputs[-1]
        settings = inbox.settings_of(last.parsed)
        unreadable = Malformed(last.parsed.id, prefetched.error, digest(last.text), settings, last.parsed.reply_to)
        return [*inputs[:-1], replace(last, parsed=unreadable)]
    if prefetched.fetched is not None:
        incoming = inbox.read(prefetched.fetched)
        if isinstance(incoming, inbox.ExternalInput):
            incoming = incoming.model_copy(update={"images": prefetched.images, "files": prefetched.files})
        return [*inputs[:-1], replace(inputs[-1], text=prefetched.fetched, parsed=incoming)]
    return inputs


def awaits_storing(state: State, incoming: Incoming, version: int | None = None) -> bool:
    """`version` is the run's workflow version. To version 1 an image was malformed, and to version 2 a file was."""
    if version == 1 or (version == 2 and inbox.has_raw_files(incoming)):
        return False
    return inbox.has_attachments(incoming) and not state.inputs.has_seen(incoming.id or "")


def _blob_to_fetch(state: State, incoming: Incoming) -> str | None:
    return incoming.payload if isinstance(incoming, StoredInput) and not state.inputs.has_seen(incoming.id) else None
