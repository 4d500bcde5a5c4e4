"""The user's decisions on held calls in `chat`, and their answers to questions."""

import re

from dawam.client import building
from dawam.frontends.cli.render.cards import Card, Cards
from dawam.local.attached import AttachedSession
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.status import calls_of

from .outbox import Outbox

_CALL_PATH = re.compile(r"call\d+(/.*)?|\d+(/\w+)+")


def full_call_id(word: str) -> str:
    """`3` is short for `call00003`, and `3/1` for `call00003/call00001`."""
    return "/".join(f"call{part:0>5}" if part.isdecimal() else part for part in word.split("/"))


class Decisions:
    def __init__(self, attached: AttachedSession, cards: Cards, outbox: Outbox) -> None:
        self._attached = attached
        self._cards = cards
        self._outbox = outbox

    @property
    def held(self) -> list[str]:
        return [card.call_id for card in self._cards.open if not card.is_question]

    def too_early(self) -> UsageError:
        return UsageError(f"{self.held[0]} came up after you began to type. Read it, and answer again")

    def reply(self, held: Card, text: str) -> None:
        """Take a line that was typed at a held call's prompt."""
        if held not in self._cards.open:
            raise UsageError(f"{self._cards.why_closed(held.call_id)}\nNot sent: {text}")
        self._outbox.control(held.decision(text))
        self._cards.answered.add(held)

    def decide(self, words: list[str], answering: Card | None, *, approve: bool) -> None:
        """Take the words after `/approve` or `/deny`. `answering` is the card whose prompt they were typed at."""
        held = self.held
        # After /deny, the first word may be either a call or the start of the reason.
        names_a_call = bool(words) and (approve or _CALL_PATH.fullmatch(words[0]) or full_call_id(words[0]) in held)
        if names_a_call:
            call_id = full_call_id(words.pop(0))
        elif answering and not answering.is_question:
            call_id = answering.call_id
        elif held and approve and not answering:
            raise self.too_early()
        elif held:
            call_id = held[0]
        else:
            raise UsageError("no call awaits approval")
        denial = inbox.Deny(call_id=call_id, reason=" ".join(words) or None)
        self._outbox.control(inbox.Approve(call_id=call_id) if approve else denial)
        self._cards.answered |= {one for one in self._cards.open if one.call_id == call_id and not one.is_question}

    def answer(self, call_id: str, text: str) -> None:
        asked = {one for one in self._cards.open if one.call_id == call_id and one.is_question}
        if not any(call.call_id == call_id for call in calls_of(self._attached.state)):
            raise UsageError(f"no call {call_id} waits for an answer\nNot sent: {text}")
        message = self._attached.control(building.checked(inbox.Complete, call_id=call_id, text=text))

        async def send() -> None:
            try:
                await self._outbox.send(message)
            except UsageError:
                self._cards.answered -= asked
                raise

        self._cards.answered |= asked
        self._outbox.put(send)
