"""Mail: the signals that have arrived but that no step has taken yet. An accepted Update `ask` counts as a signal."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from dawam.session.calls.state import PENDING, Answer
from dawam.session.context.messages import Image
from dawam.session.record import Record
from dawam.session.state import State
from dawam.session.text import digest

from . import inbox
from .inbox import Mail, Malformed, StoredInput

_MOST_IN_A_STEP = 500


@dataclass(frozen=True)
class Letter:
    text: str
    mail: Mail
    source: Literal["signal", "checkpoint", "workflow"]


class Screening(Record):
    """Asks the store which of these ids it remembers, for the text of a stored input, and to keep an input's images."""

    segment: str | None = None
    ids: tuple[str, ...]
    blob: str | None = None
    awaited: tuple[str, ...] | None = None
    """Those of the ids whose answers are wanted too."""
    with_images: str | None = None
    """The JSON of an input whose images are to be checked and stored."""


class Screened(Record):
    seen: tuple[str, ...] = ()
    fetched: str | None = None
    error: str | None = None
    answers: dict[str, Answer] | None = None
    images: tuple[Image, ...] | None = None
    """Those that were taken out of `fetched`."""


def is_new(state: State, mail: Mail, seen: Container[str]) -> bool:
    """The inbox's rule: an id takes effect once, and the same malformed signal is recorded once."""
    if isinstance(mail, Malformed):
        earlier = state.malformed.get(mail.id) if mail.id else None
        return earlier is None or earlier.digest != mail.digest
    return mail.id is None or (not state.has_seen(mail.id) and mail.id not in seen)


class Mailbox:
    def __init__(self) -> None:
        self.letters: list[Letter] = []
        self._signals_taken = 0

    def add(self, text: str, source: Literal["signal", "workflow"] = "signal") -> None:
        self.letters.append(Letter(text, inbox.read(text), source))

    def put_first(self, texts: Iterable[str]) -> None:
        """Add what the last run left unread."""
        self.letters[:0] = [Letter(text, inbox.read(text), "checkpoint") for text in texts]

    def remove(self, count: int) -> None:
        self._signals_taken += sum(letter.source == "signal" for letter in self.letters[:count])
        del self.letters[:count]

    def cursor_after(self, count: int) -> int:
        """How many of this run's signals will have been read. Below zero, that many of the checkpoint's are unread."""
        signals = sum(letter.source == "signal" for letter in self.letters[:count])
        return self._signals_taken + signals - sum(letter.source == "checkpoint" for letter in self.letters[count:])

    def answer(self, state: State, input_id: str) -> Answer:
        """What the state says of an input, unless that is still to be read."""
        is_unread = not state.has_seen(input_id) and any(letter.mail.id == input_id for letter in self.letters)
        return PENDING if is_unread else state.answer(input_id)

    def next_letters(self, state: State, *, knows_images: bool = True) -> list[Letter]:
        """Those for the next step. Only the last can have a blob to fetch, or images to store."""
        letters: list[Letter] = []
        for letter in self.letters[:_MOST_IN_A_STEP] if state.takes_mail else ():
            letters.append(letter)
            if _blob_to_fetch(state, letter.mail) or (knows_images and awaits_images(state, letter.mail)):
                break
        return letters


def screening_for(
    letters: list[Letter], state: State, segment: str | None, awaited: Container[str] = (), *, knows_images: bool = True
) -> Screening | None:
    """What the store must be asked before a step can take these letters."""
    unknown = [letter.mail.id for letter in letters if letter.mail.id and not state.has_seen(letter.mail.id)]
    ids = tuple(unknown) if state.forgetful else ()
    blob = _blob_to_fetch(state, letters[-1].mail) if letters else None
    replying = {letter.mail.id for letter in letters if letter.mail.reply_to}
    wanted = tuple(input_id for input_id in ids if input_id in awaited or input_id in replying)
    raw = letters[-1].text if letters and knows_images and awaits_images(state, letters[-1].mail) else None
    screening = Screening(segment=segment, ids=ids, blob=blob, awaited=wanted or None, with_images=raw)
    return screening if ids or blob or raw else None


def with_fetched(letters: list[Letter], screened: Screened) -> list[Letter]:
    """The letters, with a stored input in place of the reference to it."""
    if screened.error:
        last = letters[-1]
        settings = inbox.settings_of(last.mail)
        unreadable = Malformed(last.mail.id, screened.error, digest(last.text), settings, last.mail.reply_to)
        return [*letters[:-1], replace(last, mail=unreadable)]
    if screened.fetched is not None:
        mail = inbox.read(screened.fetched)
        if isinstance(mail, inbox.ExternalInput):
            mail = mail.model_copy(update={"images": screened.images})
        return [*letters[:-1], replace(letters[-1], text=screened.fetched, mail=mail)]
    return letters


def awaits_images(state: State, mail: Mail) -> bool:
    return inbox.has_raw_images(mail) and not state.has_seen(mail.id or "")


def _blob_to_fetch(state: State, mail: Mail) -> str | None:
    return mail.payload if isinstance(mail, StoredInput) and not state.has_seen(mail.id) else None
