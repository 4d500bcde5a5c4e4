"""Finds the fork points in a log to which files can be restored, and the checkpoints after such a point. No I/O.

A fork point is the seq of the last item that a fork keeps. An undo uses the one just before a task begins.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from dawam.session.errors import UsageError
from dawam.session.inputs.inbox import Continue
from dawam.session.log.forks import current_branch
from dawam.session.log.items import (
    Answered,
    Arrived,
    Controlled,
    Crashed,
    Dequeued,
    Forked,
    Item,
    Received,
    Rejected,
    Responded,
    Resulted,
    as_typed,
    input_id,
)
from dawam.session.text import one_line

from .timeline import Checkpoint, UndoRecord


def prompts(branch: Sequence[Item]) -> list[tuple[int, str]]:
    """The fork point before each task on a branch, with the task's first prompt."""
    return [(point, as_typed(item)) for point, item in _tasks(branch)]


def _tasks(branch: Sequence[Item]) -> Iterator[tuple[int, Received | Dequeued]]:
    """The fork point before each task, with the item at which its first input joined the conversation.

    An input that joins while another awaits its answer steers that task, and does not begin a new one. A queued input
    begins a task when it joins, so its fork point lies after the work that went on while it waited.
    """
    unanswered, last_work = set[str](), 0
    before: dict[str | None, int] = {}
    for earlier, item in pairwise(branch):
        arrived = before.setdefault(_input_of(item), earlier.seq)
        match item:
            case Received(delivery="queue"):
                pass
            case Received() | Dequeued():
                if not unanswered:
                    waited_for_work = arrived < last_work
                    yield (earlier.seq if waited_for_work else arrived), item
                unanswered.add(item.id)
            case Controlled(control=Continue(), refusal=None) | Crashed():
                unanswered.add(item.id)
            case Answered() if not unanswered.isdisjoint(item.inputs):
                unanswered, last_work = unanswered - set(item.inputs), item.seq
            case Responded() | Resulted():
                last_work = item.seq
            case Forked():
                unanswered = set()


def last_point(branch: Sequence[Item]) -> int:
    if not (found := prompts(branch)):
        raise UsageError("no task is left in the conversation")
    return found[-1][0]


def checkpoints_after(point: int, branch: Sequence[Item], kept: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints of all the work that a fork at this point abandons. Raises UsageError if some work has none."""
    if all(item.seq != point for item in branch):
        raise UsageError(f"files can go back only along the current branch, and it has no item {point}")
    later = [item for item in branch if item.seq > point]
    ids = set(map(_input_of, later))
    checkpoints = [one for one in kept if one.input_id in ids]
    covered = {one.input_id for one in checkpoints}
    for _, item in _tasks(branch):
        if item.seq > point and item.id not in covered:
            raise UsageError(
                f"there is no checkpoint from before the input {one_line(as_typed(item), 60)!r}. To take back only the "
                f"conversation, fork at {point}"
            )
    if not checkpoints:
        raise UsageError(f"no checkpoint was taken after item {point}. They are taken just before each input")
    start = next(item.seq for item in later if _input_of(item) in covered)
    if any(isinstance(item, Resulted) and item.seq < start for item in later):
        raise UsageError(f"item {point} is in the middle of an input's work. The next checkpoint is at {start - 1}")
    if len({one.workspace for one in checkpoints}) > 1:
        raise UsageError(f"the session has worked in several workspaces since item {point}. Undo one at a time")
    return checkpoints


def abandoned_work(items: Sequence[Item], after: int, undos: Sequence[UndoRecord]) -> list[Item]:
    """The items after a seq that a fork or a reset has abandoned, and whose changes no undo has reversed."""
    gone = {item.seq for item in current_branch(items)}
    for undo in undos:
        # If an input comes before any fork, the undo was cut off.
        following = next((one for one in items if one.seq > undo.seq and isinstance(one, Forked | Received)), None)
        if isinstance(following, Forked):
            gone.update(range(following.point.seq + 1, following.seq))
    return [item for item in items if item.seq > after and item.seq not in gone]


def ended_at(checkpoint: Checkpoint, items: Sequence[Item]) -> float | None:
    """When the checkpoint's input was answered, and any calls that outlasted it had ended. None if it is unanswered."""
    for index, item in enumerate(items):
        is_rejection = isinstance(item, Rejected) and item.id == checkpoint.input_id
        if is_rejection or (isinstance(item, Answered) and checkpoint.input_id in item.inputs):
            later = takewhile(lambda one: not isinstance(one, Received), items[index + 1 :])
            return max([item.at, *(one.at for one in later if isinstance(one, Resulted))])
    return None


def _input_of(item: Item) -> str | None:
    if isinstance(item, Dequeued):
        return item.id
    return item.input.id if isinstance(item, Arrived) else input_id(item)
