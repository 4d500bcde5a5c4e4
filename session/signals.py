"""The signals that a session sends: replies to other workflows, and messages to its parent and children.

A step records its outgoing signals, and the workflow sends them before it takes the next step. So they arrive in order,
and replay does not depend on the code that decides them.

A reply is sent once, by the step that logs it: see `inputs/replies.py`. A message within the tree follows from the
state: see `subagents/messages.py`.
"""

from typing import Annotated, Self

from pydantic import Field

from .files import FileRef
from .inputs import inbox
from .inputs.state import Answer
from .log.items import AnswerState, RefusalCause
from .record import Record
from .subagents.protocol import FROM_PARENT, Bulletin, ChildLimits

MAX_REPLY_BYTES = 256 * 1024
STOP = inbox.ControlInput(id=f"{FROM_PARENT}stop", payload=inbox.Stop())


class Reply(Record):
    """The argument of the signal that `reply_to` names."""

    public = foreign = True

    id: str | None = None
    """Null only for a malformed input that had no usable id."""
    session: str = ""
    state: AnswerState
    text: str
    truncated: bool = False
    """Whether `text` is less than the whole answer."""
    cause: RefusalCause | None = Field(None, exclude_if=lambda cause: cause is None)
    files: tuple[FileRef, ...] = Field((), exclude_if=lambda files: not files)

    @classmethod
    def of(cls, input_id: str | None, answer: Answer) -> Self:
        text = answer.text.encode()[:MAX_REPLY_BYTES].decode(errors="ignore")
        return cls(
            id=input_id,
            state=answer.state,
            text=text,
            truncated=text != answer.text,
            files=answer.files,
            cause=answer.cause,
        )

    def without_content(self) -> Self:
        return self.model_copy(
            update={"text": "", "files": (), "truncated": self.truncated or bool(self.text or self.files)}
        )


class ReplySignal(Record):
    to: inbox.ReplyTo
    reply: Reply


class TreeSignal(Record):
    """A message to the parent or to a child."""

    session: str
    message: Annotated[inbox.ControlInput | inbox.StoredInput | ChildLimits | Bulletin, Field(discriminator="type")]

    @property
    def key(self) -> tuple[str, str]:
        """A later signal with the same key supersedes this one."""
        if isinstance(self.message, inbox.ControlInput | inbox.StoredInput):
            return self.session, self.message.id
        return self.session, self.message.type

    def repeats(self, earlier: "TreeSignal") -> bool:
        message = self.message
        return message.says_the_same(earlier.message) if isinstance(message, Bulletin) else self == earlier


OutgoingSignal = ReplySignal | TreeSignal
