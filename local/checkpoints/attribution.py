"""Whose each change to a workspace is. No I/O.

The snapshots of a task cut its time into periods. There is one on each side of every call that may write, so the same
commands run throughout a period, and no clock is needed. Each path that differs across a period is judged by the first
of these rules that fits:

1. The log of the task, or of a subagent of it, says that a file tool made this very change. It is the task's.
2. Another session's log says so, or says that its file tool changed the old content. It is not the task's.
3. One of the task's commands ran. It counts as the task's, but a person may have made it at the same time, so they are
   asked. Any tool that may write and is no file tool counts as a command, and so does one in the background.
4. It is someone else's.

A change is late if the only commands that ran had outlasted an answer. By then the person is back at work, so it counts
as the task's only where they can be asked.

A call may have had no snapshots: the disk was full, or an earlier release served it. It then counts as having run from
its input to the answer.
"""

import math
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from dawam.session.calls.files_read import FileUse

from .files import Entry, Snapshot, blob_of, folders_above, is_folder, same
from .logged import Call
from .restore import Step, Steps
from .timeline import Stretch


@dataclass
class Period:
    """The time between two snapshots."""

    command_ran: bool
    files: Collection[str] = ()
    """The last names of what file tools may have changed without the log's saying how."""
    is_late: bool = False
    changes: dict[str, Step] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    """The paths that changed, but whose content was not saved."""


def periods(
    earlier: Sequence[Stretch],
    stretches: Sequence[Stretch],
    calls: Mapping[str, Call],
    load: Callable[[str], Snapshot],
    now: Snapshot,
) -> list[Period]:
    """From the start of the first of `stretches` until now. A call may have begun in one of the `earlier`."""
    snapshots, found = [], []
    watched = {mark.started for stretch in (*earlier, *stretches) for mark in stretch.all_marks}
    commands = {operation for operation, call in calls.items() if call.file is None}
    marks = [mark for stretch in earlier for mark in stretch.all_marks]
    running = {mark.started for mark in marks} - {mark.ended for mark in marks}
    outlasting: set[str | None] = set()
    unwatched = [calls[operation] for operation in commands - watched]
    unlogged = [call for call in calls.values() if call.file and not call.is_logged]
    for stretch, following in zip_longest(stretches, stretches[1:]):
        end = following.seq if following else math.inf
        uncertain = [call for call in unwatched + unlogged if call.first <= end and call.last > stretch.seq]
        for mark in (None, *stretch.all_marks):
            snapshots.append(load(mark.snapshot if mark else stretch.before))
            if mark:
                running = (running | {mark.started}) - {mark.ended}
                uncertain = [] if mark.answered else uncertain
                outlasting = running if mark.answered else outlasting
            in_task = bool(commands & (running - outlasting)) or any(call.file is None for call in uncertain)
            files = {call.file for call in uncertain if call.file}
            found.append(Period(in_task or bool(commands & running), files, is_late=not in_task))
        # What follows the last snapshot of finished work is not that work's, unless the next input came in mid-task.
        if stretch.after and not (following and following.before == stretch.after):
            found[-1], outlasting = Period(bool(commands & running), is_late=True), running
    for period, (changes, ignored) in zip(found, _differences([*snapshots, now]), strict=True):
        period.changes, period.ignored = changes, ignored
    return found


def own_steps(
    periods: Sequence[Period], workspace: Path, ours: Sequence[FileUse], theirs: Sequence[FileUse], *, late: bool
) -> Steps:
    """The task's changes. Those that follow each other with nobody else's in between are one step."""
    unused, claimed = _by_path(ours, workspace), _by_path(theirs, workspace)
    steps: dict[str, list[Step]] = {}
    for period in periods:
        changes = period.changes
        by_tools = {path for path, step in changes.items() if _use_up(unused.get(path, []), step)}
        by_others = {path for path, step in changes.items() if _is_claimed(claimed.get(path, []), step)} - by_tools
        by_tools, by_others = (paths | _new_folders(paths, changes) for paths in (by_tools, by_others))
        unlogged = {path for path in changes if posixpath.basename(path) in period.files}
        by_commands = period.command_ran and (late or not period.is_late)
        possible = changes.keys() if by_commands else unlogged | _new_folders(unlogged, changes)
        for path in by_tools | (possible - by_others):
            _append(steps.setdefault(path, []), changes[path]._replace(is_certain=path in by_tools))
    return {path: history for path, history in sorted(steps.items()) if history}


def to_ask_about(steps: Steps, wanted: Collection[str]) -> list[str]:
    """The paths that may be someone else's. A folder goes with what is in it."""
    paths = [path for path in wanted if not all(step.is_certain for step in steps.get(path, ()))]
    above = {folder for path in paths for folder in folders_above(path)}
    return sorted(path for path in paths if path not in above)


def edited(steps: Steps) -> set[str]:
    """The paths that hold a logged change of the task's."""
    return {path for path, history in steps.items() if any(step.is_certain or step.is_mixed for step in history)}


def changed_late(steps: Steps, with_late: Steps) -> set[str]:
    """The paths that late changes have left other than the task did."""
    ends = {path: history[-1].new for path, history in steps.items()}
    return {path for path, history in with_late.items() if not same(history[-1].new, ends.get(path, history[0].old))}


def without(steps: Steps, kept: Collection[str]) -> Steps:
    left = {*kept, *(folder for path in kept for folder in folders_above(path))}
    return {path: history for path, history in steps.items() if path not in left}


def _differences(snapshots: Sequence[Snapshot]) -> Iterator[tuple[dict[str, Step], set[str]]]:
    """What each snapshot shows to have changed. A partial one updates only its own paths of the last whole one."""
    whole = snapshots[0]
    newer: dict[str, Entry | None] = {}
    for one in snapshots[1:]:
        changes, ignored = {}, set()
        for path in {*whole.differing(one), *newer} if one.only is None else one.only:
            old, new = newer.get(path, whole.entries.get(path)), one.entries.get(path)
            is_known = path in newer or not whole.leaves_out(path)
            if is_known and not one.leaves_out(path) and not same(old, new):
                changes[path] = Step(old, new)
        if one.only is None:
            ignored = {path for path, mark in whole.left.items() if one.left.get(path) != mark}
            whole, newer = one, {path: entry for path, entry in newer.items() if one.leaves_out(path)}
        else:
            newer |= {path: one.entries.get(path) for path in one.only}
        yield changes, ignored


def _by_path(uses: Sequence[FileUse], workspace: Path) -> dict[str, list[FileUse]]:
    found: dict[str, list[FileUse]] = {}
    for use in uses:
        if workspace in (path := Path(use.path)).parents:
            found.setdefault(str(path.relative_to(workspace)), []).append(use)
    return found


def _use_up(uses: list[FileUse], step: Step) -> bool:
    """Whether some of these changes lead from the old content to the new. They then explain no other step."""
    content, goal, rest = _content(step.old), _content(step.new), list(uses)
    while content != goal and (use := next((one for one in rest if one.before == content), None)):
        rest.remove(use)
        content = use.digest
    is_explained = content == goal and len(rest) < len(uses)
    if is_explained:
        uses[:] = rest
    return is_explained


def _is_claimed(uses: Sequence[FileUse], step: Step) -> bool:
    return any(use.digest == _content(step.new) or use.before == _content(step.old) for use in uses)


def _content(entry: Entry | None) -> str | None:
    return blob_of(entry) if entry else None


def _new_folders(paths: Collection[str], changes: Mapping[str, Step]) -> set[str]:
    above = {folder for path in paths for folder in folders_above(path)} & changes.keys()
    return {folder for folder in above if changes[folder].old is None and is_folder(changes[folder].new)}


def _append(history: list[Step], step: Step) -> None:
    if history and same(history[-1].new, step.old):
        earlier = history.pop()
        is_mixed = earlier.is_mixed or earlier.is_certain != step.is_certain
        step = Step(earlier.old, step.new, earlier.is_certain and step.is_certain, is_mixed)
    if not same(step.old, step.new):
        history.append(step)
