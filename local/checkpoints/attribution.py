"""Decides who made each change to a workspace: the task, or someone else. No I/O.

A task's snapshots divide its time into periods. A snapshot is taken before and after every call that may write, so the
same commands run throughout a period, and no clock is needed. For each path that differs across a period, the first of
these cases that fits decides:

1. The log of the task, or of one of its subagents, says that a file tool made exactly this change. The change is the
   task's.
2. Another session's log says that its file tool wrote the new content, or changed the old content. The change is not
   the task's.
3. One of the task's commands was running. The change counts as the task's, but the user may have made it at the same
   time, so it is uncertain and the user is asked. Any tool that may write and is not a file tool counts as a command
   here, and so does a command in the background.
4. Otherwise the change is someone else's.

A change is *late* if the only commands that were running had outlasted an answer. By then the user is probably editing
again, so a late change counts as the task's only if the user can be asked about it.

A call may have no snapshots, because the disk was full or an earlier release served it. It then counts as having run
from its input until the answer.
"""

import math
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from dawam.session.calls.files_read import FileUse

from .call_history import Call
from .restore import Change, Histories
from .snapshot import Entry, Snapshot, blob_of, folders_above, is_folder, same
from .timeline import Checkpoint


@dataclass
class Period:
    """The time between two snapshots."""

    command_ran: bool
    files: Collection[str] = ()
    """The base names of files that file tools may have changed, though no result records the change."""
    is_late: bool = False
    changes: dict[str, Change] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    """The paths that changed, but whose content was not saved."""


def periods(
    earlier: Sequence[Checkpoint],
    checkpoints: Sequence[Checkpoint],
    calls: Mapping[str, Call],
    load: Callable[[str], Snapshot],
    now: Snapshot,
) -> list[Period]:
    """The periods from the first of `checkpoints` until now. A running call may have begun in an `earlier` one."""
    snapshots, found = [], []
    with_snapshot = {event.started for checkpoint in (*earlier, *checkpoints) for event in checkpoint.all_events}
    commands = {operation for operation, call in calls.items() if call.file is None}
    events = [event for checkpoint in earlier for event in checkpoint.all_events]
    running = {event.started for event in events} - {event.ended for event in events}
    outlasting: set[str | None] = set()
    without_snapshot = [calls[operation] for operation in commands - with_snapshot]
    unrecorded = [call for call in calls.values() if call.file and not call.is_recorded]
    for checkpoint, following in zip_longest(checkpoints, checkpoints[1:]):
        end = following.seq if following else math.inf
        uncertain = [call for call in without_snapshot + unrecorded if call.first <= end and call.last > checkpoint.seq]
        for event in (None, *checkpoint.all_events):
            snapshots.append(load(event.snapshot if event else checkpoint.before))
            if event:
                running = (running | {event.started}) - {event.ended}
                if event.answered:
                    uncertain, outlasting = [], running
            in_task = bool(commands & (running - outlasting)) or any(call.file is None for call in uncertain)
            files = {call.file for call in uncertain if call.file}
            command_ran = in_task or bool(commands & running)
            found.append(Period(command_ran, files, is_late=not in_task))
        # The period after a closed checkpoint's last snapshot is late, unless the next input came in mid-task.
        leads_into_next = following is not None and following.before == checkpoint.after
        if checkpoint.after and not leads_into_next:
            found[-1] = Period(bool(commands & running), is_late=True)
            outlasting = running
    for period, (changes, ignored) in zip(found, _differences([*snapshots, now]), strict=True):
        period.changes, period.ignored = changes, ignored
    return found


def task_histories(
    periods: Sequence[Period], workspace: Path, ours: Sequence[FileUse], theirs: Sequence[FileUse], *, late: bool
) -> Histories:
    """The task's changes to each path. Consecutive ones, with nobody else's in between, are merged into one.

    `ours` has what the task's file tools changed, and `theirs` what those of other sessions changed.
    """
    unused, claimed = _by_path(ours, workspace), _by_path(theirs, workspace)
    histories: dict[str, list[Change]] = {}
    for period in periods:
        changes = period.changes
        by_tools = {path for path, change in changes.items() if _use_up(unused.get(path, []), change)}
        by_others = {path for path, change in changes.items() if _is_claimed(claimed.get(path, []), change)} - by_tools
        by_tools, by_others = (paths | _new_folders(paths, changes) for paths in (by_tools, by_others))
        unrecorded = {path for path in changes if posixpath.basename(path) in period.files}
        by_commands = period.command_ran and (late or not period.is_late)
        possible = changes.keys() if by_commands else unrecorded | _new_folders(unrecorded, changes)
        for path in by_tools | (possible - by_others):
            _append(histories.setdefault(path, []), changes[path]._replace(is_certain=path in by_tools))
    return {path: history for path, history in sorted(histories.items()) if history}


def to_ask_about(histories: Histories, wanted: Collection[str]) -> list[str]:
    """The `wanted` paths whose changes may be someone else's. A folder is left out if such a path lies in it."""
    paths = [path for path in wanted if not all(change.is_certain for change in histories.get(path, ()))]
    above = {folder for path in paths for folder in folders_above(path)}
    return sorted(path for path in paths if path not in above)


def edited(histories: Histories) -> set[str]:
    """The paths that one of the task's file tools is known to have changed."""
    return {
        path for path, history in histories.items() if any(change.is_certain or change.is_mixed for change in history)
    }


def changed_late(histories: Histories, with_late: Histories) -> set[str]:
    """The paths that end up different when late changes are counted."""
    ends = {path: history[-1].new for path, history in histories.items()}
    return {path for path, history in with_late.items() if not same(history[-1].new, ends.get(path, history[0].old))}


def without(histories: Histories, kept: Collection[str]) -> Histories:
    """Leave out the paths `kept` and the folders above them."""
    excluded = {*kept, *(folder for path in kept for folder in folders_above(path))}
    return {path: history for path, history in histories.items() if path not in excluded}


def _differences(snapshots: Sequence[Snapshot]) -> Iterator[tuple[dict[str, Change], set[str]]]:
    """For each snapshot after the first, the changes that it shows and the ignored paths that changed.

    A partial snapshot updates only its own paths. `newer` holds those updates to the last whole snapshot.
    """
    whole = snapshots[0]
    newer: dict[str, Entry | None] = {}
    for one in snapshots[1:]:
        changes, ignored = {}, set()
        candidates = {*whole.differing(one), *newer} if one.only is None else one.only
        for path in candidates:
            old, new = newer.get(path, whole.entries.get(path)), one.entries.get(path)
            is_known = path in newer or not whole.excludes(path)
            if is_known and not one.excludes(path) and not same(old, new):
                changes[path] = Change(old, new)
        if one.only is None:
            ignored = {path for path, fingerprint in whole.excluded.items() if one.excluded.get(path) != fingerprint}
            whole, newer = one, {path: entry for path, entry in newer.items() if one.excludes(path)}
        else:
            newer |= {path: one.entries.get(path) for path in one.only}
        yield changes, ignored


def _by_path(uses: Sequence[FileUse], workspace: Path) -> dict[str, list[FileUse]]:
    found: dict[str, list[FileUse]] = {}
    for use in uses:
        if workspace in (path := Path(use.path)).parents:
            found.setdefault(str(path.relative_to(workspace)), []).append(use)
    return found


def _use_up(uses: list[FileUse], change: Change) -> bool:
    """Whether a chain of these file tool changes leads from the old content to the new.

    If so, they are removed from `uses`, so that they cannot explain another change too.
    """
    content, goal, rest = _content(change.old), _content(change.new), list(uses)
    while content != goal and (use := next((one for one in rest if one.before == content), None)):
        rest.remove(use)
        content = use.digest
    is_explained = content == goal and len(rest) < len(uses)
    if is_explained:
        uses[:] = rest
    return is_explained


def _is_claimed(uses: Sequence[FileUse], change: Change) -> bool:
    return any(use.digest == _content(change.new) or use.before == _content(change.old) for use in uses)


def _content(entry: Entry | None) -> str | None:
    return blob_of(entry) if entry else None


def _new_folders(paths: Collection[str], changes: Mapping[str, Change]) -> set[str]:
    above = {folder for path in paths for folder in folders_above(path)} & changes.keys()
    return {folder for folder in above if changes[folder].old is None and is_folder(changes[folder].new)}


def _append(history: list[Change], change: Change) -> None:
    """Add a change to a path's history. It is merged with the last one if it starts where that one ended."""
    if history and same(history[-1].new, change.old):
        earlier = history.pop()
        is_mixed = earlier.is_mixed or earlier.is_certain != change.is_certain
        change = Change(earlier.old, change.new, earlier.is_certain and change.is_certain, is_mixed)
    if not same(change.old, change.new):
        history.append(change)
