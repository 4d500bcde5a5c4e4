"""Sending an input's answer to the workflow that its `reply_to` names."""

from collections.abc import Mapping

from dawam.session.calls.state import Answer
from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.signals import Reply, ReplyPost

from .inbox import Mail, Malformed, ReplyTo


class Replies:
    def __init__(self, draft: Draft) -> None:
        self._log = draft
        self._state = draft.state
        self.posts: list[ReplyPost] = []

    def note(self, mail: Mail, recalled: Mapping[str, Answer]) -> None:
        """Call this once mail is taken, new or not. `recalled` has the answers that only the store remembers."""
        if mail.reply_to is None:
            return
        if isinstance(mail, Malformed):
            self._send(mail.id, mail.reply_to, Answer(state="rejected", text=mail.reason))
        elif mail.id in recalled:
            self._send(mail.id, mail.reply_to, recalled[mail.id])
        elif not any((one.id, one.to) == (mail.id, mail.reply_to) for one in self._state.replies):
            self._log.add(log.ReplyOwed(id=mail.id, to=mail.reply_to))

    def send_settled(self) -> None:
        for owed in self._state.replies:
            if (answer := self._state.answer(owed.id)).state != "pending":
                self._send(owed.id, owed.to, answer, owed=True)

    def undelivered(self, post: ReplyPost, why: str) -> None:
        self._log.add(log.Replied(id=post.reply.id, to=post.to, failure=why))

    def _send(self, input_id: str | None, to: ReplyTo, answer: Answer, *, owed: bool = False) -> None:
        self._log.add(log.Replied(id=input_id, to=to, owed=owed or None))
        self.posts.append(ReplyPost(to=to, reply=Reply.of(input_id, answer)))
