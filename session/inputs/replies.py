"""Sending an input's answer to the workflow that its `reply_to` names.

One item records that a reply is owed, and another that it was sent, so a reply is not lost however many runs lie
between the two. An input that is delivered again after its answer has no effect, but gets the reply again.
"""

from collections.abc import Mapping

from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.signals import Reply, ReplySignal

from .inbox import Incoming, Malformed, ReplyTo
from .state import Answer


class Replies:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._state = draft.state
        self.outgoing: list[ReplySignal] = []

    def note(self, incoming: Incoming, recalled: Mapping[str, Answer]) -> None:
        """Call this for every input taken, new or not. `recalled` has the answers that only the store remembers."""
        if incoming.reply_to is None:
            return
        if isinstance(incoming, Malformed):
            self._send(incoming.id, incoming.reply_to, Answer(state="rejected", text=incoming.reason))
        elif incoming.id in recalled:
            self._send(incoming.id, incoming.reply_to, recalled[incoming.id])
        elif not any((one.id, one.to) == (incoming.id, incoming.reply_to) for one in self._state.inputs.replies_owed):
            self._draft.add(log.ReplyOwed(id=incoming.id, to=incoming.reply_to))

    def send_settled(self) -> None:
        for owed in self._state.inputs.replies_owed:
            if (answer := self._state.inputs.answer(owed.id)).state != "pending":
                self._send(owed.id, owed.to, answer, owed=True)

    def undelivered(self, signal: ReplySignal, why: str) -> None:
        self._draft.add(log.Replied(id=signal.reply.id, to=signal.to, failure=why))

    def _send(self, input_id: str | None, to: ReplyTo, answer: Answer, *, owed: bool = False) -> None:
        self._draft.add(log.Replied(id=input_id, to=to, owed=owed or None))
        self.outgoing.append(ReplySignal(to=to, reply=Reply.of(input_id, answer)))
