"""Where in a log the files can go back to, and which stretches of work lie after such a point. No I/O."""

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
    input_id,
)
from dawam.session.text import one_line

from .timeline import Stretch, Undone


def prompts(branch: Sequence[Item]) -> list[tuple[int, str]]:
    """The first prompt of each task on a branch, with the item before it."""
    return [(point, item.text) for point, item in _tasks(branch)]


def _tasks(branch: Sequence[Item]) -> Iterator[tuple[int, Received | Dequeued]]:
    """An input that joins while another awaits its answer steers that task, and begins none.

    One that was queued begins a task when it joins, so its point lies after the work that went on while it waited.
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
                    yield arrived if arrived >= last_work else earlier.seq, item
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
        raise UsageError("no input is left to take back")
    return found[-1][0]


def stretches_after(point: int, branch: Sequence[Item], kept: Sequence[Stretch]) -> list[Stretch]:
    """All the work that a fork at this point leaves behind, or UsageError if snapshots do not cover it."""
    if all(item.seq != point for item in branch):
        raise UsageError(f"files can go back only along the current branch, and it has no item {point}")
    later = [item for item in branch if item.seq > point]
    ids = set(map(_input_of, later))
    stretches = [one for one in kept if one.input_id in ids]
    covered = {one.input_id for one in stretches}
    for _, item in _tasks(branch):
        if item.seq > point and item.id not in covered:
            raise UsageError(
                f"there is no checkpoint from before the input {one_line(item.text, 60)!r}. To take back only the "
                f"conversation, fork at {point}"
            )
    if not stretches:
        raise UsageError(f"no checkpoint was taken after item {point}. They are taken just before each input")
    start = next(item.seq for item in later if _input_of(item) in covered)
    if any(isinstance(item, Resulted) and item.seq < start for item in later):
        raise UsageError(f"item {point} is in the middle of an input's work. The next checkpoint is at {start - 1}")
    if len({one.workspace for one in stretches}) > 1:
        raise UsageError(f"the session has worked in several workspaces since item {point}. Undo one at a time")
    return stretches


def left_behind(items: Sequence[Item], after: int, undone: Sequence[Undone]) -> list[Item]:
    """The items after a seq that a fork or a reset has abandoned, and whose work no undo has taken back."""
    gone = {item.seq for item in current_branch(items)}
    for undo in undone:
        # An undo that was cut off has no fork before the next input.
        following = next((one for one in items if one.seq > undo.seq and isinstance(one, Forked | Received)), None)
        if isinstance(following, Forked):
            gone.update(range(following.point.seq + 1, following.seq))
    return [item for item in items if item.seq > after and item.seq not in gone]


def ended_at(stretch: Stretch, items: Sequence[Item]) -> float | None:
    """When its input was answered, and any calls that outlasted it had ended. None until it is answered."""
    for index, item in enumerate(items):
        is_rejection = isinstance(item, Rejected) and item.id == stretch.input_id
        if is_rejection or (isinstance(item, Answered) and stretch.input_id in item.inputs):
            later = takewhile(lambda one: not isinstance(one, Received), items[index + 1 :])
            return max([item.at, *(one.at for one in later if isinstance(one, Resulted))])
    return None


def _input_of(item: Item) -> str | None:
    if isinstance(item, Dequeued):
        return item.id
    return item.input.id if isinstance(item, Arrived) else input_id(item)
