"""The inputs' part of a session's state: which ids it has seen, and how far each input has come.

An input that wants an answer moves through four fields, and is in exactly one of them until it is answered:

    queued ──joins──▶ waiting ──a turn starts──▶ working ──▶ answered
                                                  ▲   │ other overrides take effect while its calls are held
                                                  └─ suspended

Everything in `waiting` and `working` runs under the same overrides, so those inputs share their turns and one answer.
"""

from collections.abc import Collection
from typing import Self

from pydantic import Field

from dawam.session.files import FileRef
from dawam.session.log import items as log
from dawam.session.log.items import AnswerState, RefusalCause
from dawam.session.record import Record, StatePart
from dawam.session.settings.fields import SettingsPatch

from . import inbox

REMEMBERED_INPUTS = 200
REMEMBERED_BYTES = 100_000
"""How many settled inputs a rollover carries, and how much of their text. Other ids are looked up in the store."""


class Answer(Record):
    public = True

    state: AnswerState
    text: str = ""
    cause: RefusalCause | None = Field(None, exclude_if=lambda cause: cause is None)
    files: tuple[FileRef, ...] = Field((), exclude_if=lambda files: not files)
    """The files that tools handed back for this answer."""

    @classmethod
    def of(cls, item: log.Answered) -> Self:
        return cls(state=item.state, text=item.text, cause=item.cause, files=item.files or ())


PENDING = Answer(state="pending")


class Queued(Record):
    """An input that has not joined the conversation."""

    input: inbox.Input
    checked: bool = True
    """False until a worker has accepted its settings and overrides."""
    after_answers: bool = False
    """It waits until earlier inputs are answered, because its settings must not apply to them."""
    received: bool = False
    """An earlier release has logged it as an `input` item already, so it joins with a `dequeued` item."""

    @classmethod
    def from_received(cls, input_id: str, text: str) -> Self:
        return cls(input=inbox.ExternalInput(id=input_id, payload=text, delivery="queue"), received=True)


class Rejection(Record):
    reason: str
    digest: str | None = None
    cause: RefusalCause | None = None


class InputsState(StatePart):
    answers: dict[str, Answer] = {}
    """For each id that has been used, oldest first. It is PENDING until the input is settled."""
    malformed: dict[str, Rejection] = {}
    """Rejected inputs. Their ids are still free, so that the sender can correct them."""
    has_ids_in_store: bool = False
    """Old ids have been dropped from `answers`, so an id that is not there must be looked up in the store."""

    queued: dict[str, Queued] = {}
    waiting: list[str] = []
    """Inputs in the conversation that no turn has seen."""
    working: list[str] = []
    """Inputs that the next answer is for."""
    suspended: dict[str, SettingsPatch] = {}
    """Inputs that wait for their calls while others are worked on, each with its overrides."""
    suspended_replies: dict[str, str] = {}
    """The model's last reply to each of those."""
    open_controls: dict[str, log.Controlled] = {}
    """Controls whose effect is not complete, by input id."""

    last_answer: Answer | None = None
    interim: tuple[str, ...] = ()
    """Unanswered inputs that want a reply as soon as their calls are held or wait."""
    replies_owed: tuple[log.ReplyOwed, ...] = ()
    """Inputs whose answers are to be sent to a workflow."""

    @property
    def unanswered(self) -> list[str]:
        """The inputs that have joined the conversation and await their answer."""
        return [*self.suspended, *self.working, *self.waiting]

    @property
    def compact_controls(self) -> list[log.Controlled]:
        return [one for one in self.open_controls.values() if isinstance(one.control, inbox.Compact)]

    def has_seen(self, input_id: str) -> bool:
        return input_id in self.answers

    def answer(self, input_id: str) -> Answer:
        if input_id in self.malformed and input_id not in self.answers:
            rejection = self.malformed[input_id]
            return Answer(state="rejected", text=rejection.reason, cause=rejection.cause)
        return self.answers.get(input_id, Answer(state="unknown"))

    # Changes, which only `State` makes

    def remember(self, input_id: str, answer: Answer) -> None:
        self.answers.pop(input_id, None)
        self.answers[input_id] = answer

    def queue(self, arrived: inbox.Input, *, needs_check: bool) -> None:
        self.remember(arrived.id, PENDING)
        self.queued[arrived.id] = Queued(input=arrived, checked=not needs_check)

    def queue_received(self, input_id: str, text: str) -> None:
        """Earlier releases logged queued text as an `input` item. Today's log has an `arrived` item for it."""
        self.remember(input_id, PENDING)
        self.queued[input_id] = Queued.from_received(input_id, text)

    def accept(self, item: log.Accepted) -> None:
        accepted = {"checked": True, "after_answers": bool(item.after_answers)}
        self.queued[item.id] = self.queued[item.id].model_copy(update=accepted)

    def reject(self, input_id: str, item: log.Rejected) -> bool:
        """Remember a rejection, and return whether it took an input out of the queue."""
        self.malformed[input_id] = Rejection(reason=item.reason, digest=item.digest, cause=item.cause)
        # A malformed signal may have the id of a sound input, which must stay queued.
        is_refused_by_worker = item.digest is None
        if not (is_refused_by_worker and input_id in self.queued and not self.queued[input_id].checked):
            return False
        del self.queued[input_id], self.answers[input_id]
        return True

    def start_working(self) -> None:
        self.working, self.waiting = self.working + self.waiting, []

    def switch_overrides(self, old: SettingsPatch, new: SettingsPatch, reply: str) -> None:
        """Suspend the inputs being worked on, and resume those that were suspended with the new overrides."""
        overrides = self.suspended | dict.fromkeys(self.working, old)
        replies = self.suspended_replies | dict.fromkeys(self.working, reply)
        self.working = [input_id for input_id, own in overrides.items() if own == new]
        self.suspended = {input_id: own for input_id, own in overrides.items() if own != new}
        self.suspended_replies = {input_id: replies.get(input_id, "") for input_id in self.suspended}

    def settle(self, input_ids: Collection[str], answer: Answer) -> None:
        settled = set(input_ids)
        self.interim = tuple(input_id for input_id in self.interim if input_id not in settled)
        self.waiting = [input_id for input_id in self.waiting if input_id not in settled]
        self.working = [input_id for input_id in self.working if input_id not in settled]
        for input_id in input_ids:
            for by_id in (self.queued, self.suspended, self.suspended_replies, self.open_controls):
                by_id.pop(input_id, None)
            self.remember(input_id, answer)

    def reply_sent(self, item: log.Replied) -> None:
        if item.owed:
            self.replies_owed = tuple(one for one in self.replies_owed if (one.id, one.to) != (item.id, item.to))

    def forget_old_answers(self) -> None:
        kept = _latest({input_id: answer.text for input_id, answer in self.answers.items()})
        answers = {key: one for key, one in self.answers.items() if key in kept or one.state == "pending"}
        self.has_ids_in_store |= len(answers) < len(self.answers)
        self.answers = answers
        kept = _latest({input_id: one.reason for input_id, one in self.malformed.items()})
        self.malformed = {input_id: one for input_id, one in self.malformed.items() if input_id in kept}


def _latest(texts: dict[str, str]) -> set[str]:
    """The ids of the latest texts that fit REMEMBERED_BYTES. The latest that is not empty is kept whatever its size."""
    kept, room = set(), REMEMBERED_BYTES
    for input_id, text in reversed(list(texts.items())[-REMEMBERED_INPUTS:]):
        size = len(text.encode())
        if size <= room or room == REMEMBERED_BYTES:
            kept.add(input_id)
            room = max(room - size, 0)
    return kept
