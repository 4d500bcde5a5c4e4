"""The work after a point in a log, gathered from logs and snapshots. `diff` shows it, and `undo` reverses it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.state import State
from dawam.store.log.reader import Logs

from . import attribution, heads, logged, points
from .files import Snapshot, identity_of, is_folder
from .git import Git
from .restore import Plan, Steps, plan
from .taking import Snapshots, isolation_of
from .timeline import in_thread


@dataclass(frozen=True)
class Task:
    git: Git
    workspace: Path
    began: float
    first: Snapshot
    now: Snapshot
    ignored: Snapshot | None
    """The ignored files that file tools changed, as they are now."""
    steps: Steps
    late: set[str]
    """The paths that changed after the answer, while a background command ran."""
    unsaved: set[str]
    """The ignored paths that changed while a command ran."""
    left_sandbox: bool

    def plan(self, kept: Collection[str] = ()) -> Plan:
        return plan(attribution.without(self.steps, kept), self.now, self.first, self.ignored)

    def moves(self, made: Plan) -> list[heads.Move]:
        return heads.moves(self.workspace, self.first.heads, self.now.heads or {}, made.wanted, self.began)

    def staying(self, made: Plan) -> list[str]:
        """The files that will still differ from how they were before the task."""
        first, now = self.first, self.now
        # Writing a file also puts back its other hard links.
        written = {identity_of(entry) for entry in made.wanted.values()} - {None}
        changed = {
            path
            for path in first.differing(now)
            if not is_folder(now.entries.get(path, first.entries.get(path)))
            and identity_of(now.entries.get(path)) not in written
        }
        unsaved = {path for path in self.unsaved if not (self.workspace / path).is_dir()}
        return sorted((changed | unsaved | set(made.kept)) - made.wanted.keys())


async def task_after(
    point: int, session: str, items: Sequence[Item], state: State, snapshots: Snapshots, logs: Logs, *, late: bool
) -> Task:
    """With `late`, its steps include the late changes. The caller holds the snapshots' lock."""
    keeper, kept, branch = snapshots.keeper, snapshots.keeper.timeline.stretches, current_branch(items)
    start = points.stretches_after(point, branch, kept)[0]
    # Those of abandoned branches count too, since a background command of the task may have run on through them.
    stretches = [one for one in kept[kept.index(start) :] if one.workspace == start.workspace]
    git = keeper.git(workspace := Path(start.workspace))
    done = sorted([*branch, *points.left_behind(items, point, keeper.timeline.undone)], key=lambda item: item.seq)
    load, work = partial(keeper.load, git), await logged.work_of_tree(logs, done, point)

    def compare() -> tuple[Snapshot, list[attribution.Period], Steps, Snapshot | None]:
        first, last = load(start.before), load(stretches[-1].last_whole)
        saved = first.entries | last.entries
        left = {path: mark for path, mark in (first.left | last.left).items() if path not in saved}
        scope = snapshots.scope(start.workspace, isolation_of(state), Snapshot(saved, left))
        now = load(keeper.take(git, scope))
        periods = attribution.periods(kept[: kept.index(start)], stretches, work.calls, load, now)
        steps = attribution.own_steps(periods, workspace, work.changes, (), late=True)
        hidden = [path for path, history in steps.items() if now.leaves_out(path) and history[-1].is_certain]
        return now, periods, steps, load(keeper.take_only(git, scope, hidden)) if hidden else None

    now, periods, steps, ignored = await in_thread(compare)
    began = next(item.at for item in branch if item.seq > point)
    has_doubts = attribution.to_ask_about(steps, steps)
    theirs = await logged.claimed_by_others(logs, {session, *work.children}, workspace, began) if has_doubts else []
    own_steps = partial(attribution.own_steps, periods, workspace, work.changes, theirs)
    in_time, with_late = own_steps(late=False), own_steps(late=True)
    steps, changed_late = with_late if late else in_time, attribution.changed_late(in_time, with_late)
    unsaved = {path for period in periods if period.command_ran for path in period.ignored}
    return Task(
        git, workspace, began, load(start.before), now, ignored, steps, changed_late, unsaved, work.left_sandbox
    )
