"""Signals that have arrived but are not in the log yet."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload

from ..session import inbox
from ..session.inbox import Mail, Malformed, StoredInput
from ..session.state import State
from ..session.text import parse_json
from .payloads import Activity, Screened, Screening
from .scheduling import run_local

_BATCH = 500


def signal_text(payloads: Sequence[Payload]) -> str:
    """A signal's JSON. One that holds anything else gets a text that reads as malformed."""
    if len(payloads) != 1 or payloads[0].metadata.get("encoding") != b"json/plain":
        return json.dumps(f"{len(payloads)} arguments, or one that is not JSON")
    return payloads[0].data.decode(errors="replace")


def read_settings(argument: Any) -> inbox.SettingsPatch:
    """What is not an object is kept under a key that no setting has, so that it is refused by name."""
    try:
        settings = parse_json(json.dumps(argument, default=repr))
    except ValueError as error:
        settings = str(error)
    return {} if settings is None else settings if isinstance(settings, dict) else {"(not an object)": settings}


class Mailbox:
    def __init__(self) -> None:
        self._letters: list[tuple[str, Mail]] = []

    def __bool__(self) -> bool:
        return bool(self._letters)

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(text for text, _ in self._letters)

    @property
    def mail(self) -> list[Mail]:
        return [mail for _, mail in self._letters]

    def add(self, text: str) -> None:
        self._letters.append((text, inbox.read(text)))

    def put_first(self, texts: Iterable[str]) -> None:
        self._letters[:0] = [(text, inbox.read(text)) for text in texts]

    def remove(self, count: int) -> None:
        del self._letters[:count]

    async def peek(self, state: State, segment: str | None) -> tuple[list[Mail], Sequence[str]]:
        """The next mail, with a stored input fetched, and those of its ids that only the store remembers."""
        batch: list[Mail] = []
        blob = None
        for _, mail in self._letters[:_BATCH]:
            batch.append(mail)
            if isinstance(mail, StoredInput) and not state.has_seen(mail.id):
                blob = mail.payload
                break
        ids = [mail.id for mail in batch if mail.id and state.forgetful and not state.has_seen(mail.id)]
        if not ids and not blob:
            return batch, ()
        screening = Screening(segment=segment, ids=tuple(ids), blob=blob)
        screened: Screened = await run_local(Activity.SCREEN, screening, Screened, "look up inputs")
        if screened.error:
            batch[-1] = Malformed(batch[-1].id, screened.error)
        elif screened.fetched is not None:
            batch[-1] = inbox.read(screened.fetched)
        return batch, screened.seen
