"""The live channel, which carries what a session does between items. It is disposable: the log stays the truth.

channel.py  A process's one poller, which writes and reads all of its keys.
keys.py     What the keys are called, and the frames that they hold.
text.py     Reading the text of a turn.
folder.py   The keys as files in the home, for one machine.
valkey.py   The keys in Valkey or Redis, for a fleet.

`client/reading/live.py` makes `Live` values from the channel. See also docs/live.md.
"""

from typing import Literal

from dawam.session.record import Record


class Live(Record):
    """Replaces the one before it. An item that ends the turn replaces its text."""

    kind: Literal["live"] = "live"
    turn: int | None = None
    attempt: int | None = None
    text: str = ""
    """All the text of this attempt so far."""
    has_gap: Literal[True] | None = None
    """Dots stand in the text for a part that this follower could not read."""
    error: str | None = None
    """Why the provider failed the last attempt."""
    retry_at: float | None = None
    waiting_for: str | None = None
    """What the session cannot go on without."""
    unserved_queue: str | None = None
    """The session's queue, if what it waits for is any worker on that."""
    output: dict[str, str] | None = None
    """The latest lines of each running command, by its call's id."""
    notice: str | None = None
    """Why no live text arrives although the model is being asked, and what to do about it."""


HALTED = Live(waiting_for="a new input, since its workflow failed or was terminated")
