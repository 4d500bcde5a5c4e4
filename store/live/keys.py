"""The keys of the live channel, and the frames that they hold.

Every key begins with the id of a workflow run, which is a UUID. So sessions of the same name never meet, whatever their
namespace or store, and nor do the runs of one session. A fork ends its run, so within a run a turn's number is unique.

    RUN.watched          A mark that watchers renew. While it is there, workers send text at once, and output at all.
    RUN.TURN.attempts    As many bytes as the number of the latest attempt. An earlier one cannot shorten it.
    RUN.TURN.ATTEMPT     The frames of one attempt, which only that attempt appends to.
    RUN.TURN.cancel      A mark that makes the request ask Temporal whether it is still wanted.
    RUN.OPERATION        A frame with a command's latest lines. Each overwrites the last, so only the first counts.

A frame is one line of JSON. With keys, the line is that JSON encrypted and in base64. A mark has no content to hide.
"""

import base64

from pydantic import ConfigDict, FiniteFloat, NonNegativeInt

from dawam.session.errors import DawamError
from dawam.session.record import Record
from dawam.session.text import digest
from dawam.store.blobs.encryption import Keyring

from .channel import SHORTEST_LIFE, Reader, Writer

MARK = b"."
MARK_SECONDS = 0.12
"""How often the marks of a request in flight are read."""
FRAME_LIFE = 60
"""How long frames outlast a worker that died. An interrupt can still put their text in the log until then."""


class Frame(Record):
    # During an upgrade, a later release may send fields that this one does not know.
    model_config = ConfigDict(extra="ignore")

    text: str | None = None
    offset: NonNegativeInt | None = None
    """How many characters of the attempt's text came before this frame's."""
    error: str | None = None
    """Why the attempt failed, if another will follow."""
    retry_at: FiniteFloat | None = None
    saw_cancel: bool | None = None
    """The attempt has seen the cancel mark, so this frame has its text up to that moment."""

    def to_line(self, keyring: Keyring | None) -> bytes:
        return (base64.b64encode(keyring.encrypt(self.to_json())) if keyring else self.to_json()) + b"\n"


def read_frame(line: bytes, keyring: Keyring | None) -> Frame | None:
    """None if the line is damaged, or was not written with one of these keys."""
    try:
        return Frame.model_validate_json(keyring.decrypt(base64.b64decode(line)) if keyring else line)
    except (ValueError, DawamError):
        return None


def watched(run: str) -> str:
    return f"{run}.watched"


def attempts(run: str, turn: int) -> str:
    return f"{run}.{turn}.attempts"


def text(run: str, turn: int, attempt: int) -> str:
    return f"{run}.{turn}.{attempt}"


def cancel(run: str, turn: int) -> str:
    return f"{run}.{turn}.cancel"


def output(run: str, operation: str) -> str:
    return f"{run}.{digest(operation)}"


def watching(run: str) -> Writer:
    """Keeps a run marked as watched. Other watchers share the mark, so it is left to expire."""
    return Writer(watched(run), SHORTEST_LIFE, bytearray(MARK))


def idling() -> Reader:
    """Keeps an idle worker's channel ticking slowly, so that it logs an outage and deletes files that have expired."""
    return Reader("idle", lambda _: None, period=10)
