"""The stored format of `timeline.json`, which lists a session's checkpoints and undos. No I/O.

A snapshot is named by the id of its git blob. A field's alias is its stored name, which must not change.
"""

from typing import Literal

from pydantic import Field

from dawam.session.record import Record, Versioned


class Event(Record):
    """The start or end of an operation, or an answer, with the snapshot that was taken at that moment."""

    snapshot: str
    is_partial: Literal[True] | None = None
    """The snapshot covers only the file of an `Edit` or `Write`."""
    started: str | None = None
    """The id of the operation that was about to start."""
    session: str | None = None
    """The session that ran the `started` operation, which may be a subagent."""
    ended: str | None = None
    """The id of the operation that had ended."""
    answered: Literal[True] | None = None


class Checkpoint(Record):
    """The snapshot from just before one input or `continue`, and the events from then until the next."""

    input_id: str
    seq: int
    """The seq of the log's last item when the input was sent."""
    workspace: str
    before: str
    after: str | None = None
    """The last whole snapshot when the work was done, or the next input came. Until then the checkpoint is open."""
    events: tuple[Event, ...] | None = Field(None, alias="marks")
    """None if a release through c5df38a wrote the checkpoint. Those took no snapshots around calls."""

    @property
    def all_events(self) -> tuple[Event, ...]:
        """The events. In a checkpoint of an earlier release, the only event is the answer."""
        if self.events is None and self.after:
            return (Event(snapshot=self.after, answered=True),)
        return self.events or ()

    @property
    def last_whole(self) -> str:
        """The latest snapshot that covers the whole workspace."""
        return next((event.snapshot for event in reversed(self.all_events) if not event.is_partial), self.before)


class UndoRecord(Record):
    """What `redo` needs to reverse one undo."""

    seq: int
    """The seq of the last item of the branch that the undo abandoned."""
    workspace: str
    changes: tuple[tuple[str, str], ...]
    """Snapshots from before and after the undo, of only the paths that it wrote.

    An undo that was cut off and run again has several pairs.
    """


class Timeline(Versioned):
    checkpoints: tuple[Checkpoint, ...] = Field((), alias="stretches")
    undos: tuple[UndoRecord, ...] = Field((), alias="undone")
    latest: str | None = None
    """The last whole snapshot. The next scan does not read the files that have not changed since."""

    @property
    def open(self) -> Checkpoint | None:
        """The last checkpoint, if it has not been closed."""
        if self.checkpoints and not self.checkpoints[-1].after:
            return self.checkpoints[-1]
        return None

    @property
    def started(self) -> set[str]:
        """The operations that had a snapshot before they started."""
        return {event.started for one in self.checkpoints for event in one.all_events if event.started}

    @property
    def running(self) -> dict[str, Event]:
        """The operations that have a start event and no end event, each with its start event."""
        events = [event for one in self.checkpoints for event in one.all_events]
        ended = {event.ended for event in events}
        return {event.started: event for event in events if event.started and event.started not in ended}
