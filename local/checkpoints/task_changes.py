"""Gathers from logs and snapshots what changed after a fork point. `diff` shows that, and `undo` reverses it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.state import State
from dawam.store.log.reader import Logs

from . import attribution, call_history, fork_points, git_state
from .checkpointer import Checkpointer, isolation_of
from .git import Git
from .restore import Histories, Plan, make_plan
from .snapshot import Snapshot, identity_of, is_folder
from .store import in_thread
from .timeline import Checkpoint


@dataclass(frozen=True)
class TaskChanges:
    git: Git
    workspace: Path
    began: float
    first: Snapshot
    """The snapshot from just before the task."""
    now: Snapshot
    ignored: Snapshot | None
    """A partial snapshot of the ignored files that file tools changed, as they are now."""
    histories: Histories
    """The changes that are attributed to the task."""
    late: set[str]
    """The paths that changed after the answer, while a background command ran."""
    unsaved: set[str]
    """The ignored paths that changed while a command ran. Their content was not saved."""
    left_sandbox: bool

    def make_plan(self, kept: Collection[str] = ()) -> Plan:
        """Plan to reverse the task's changes, except in the paths `kept`."""
        return make_plan(attribution.without(self.histories, kept), self.now, self.first, self.ignored)

    def moves(self, plan: Plan) -> list[git_state.Move]:
        """How the user's repositories have moved since the task began."""
        return git_state.moves(
            self.workspace, self.first.git_states, self.now.git_states or {}, plan.wanted, self.began
        )

    def staying(self, plan: Plan) -> list[str]:
        """The files that will still differ from how they were before the task, once the plan is carried out."""
        first, now = self.first, self.now
        # Writing a file also restores its other hard links.
        written = {identity_of(entry) for entry in plan.wanted.values()} - {None}
        changed = {
            path
            for path in first.differing(now)
            if not is_folder(now.entries.get(path, first.entries.get(path)))
            and identity_of(now.entries.get(path)) not in written
        }
        unsaved = {path for path in self.unsaved if not (self.workspace / path).is_dir()}
        return sorted((changed | unsaved | set(plan.kept)) - plan.wanted.keys())


async def changes_after(
    point: int,
    start: Checkpoint,
    session: str,
    items: Sequence[Item],
    state: State,
    checkpointer: Checkpointer,
    logs: Logs,
    *,
    late: bool,
) -> TaskChanges:
    """What changed after the item `point`, whose next checkpoint is `start`. The caller holds the store's lock.

    With `late`, changes made after the answer, while a background command ran, count as the task's too.
    """
    store = checkpointer.store
    kept = store.timeline.checkpoints
    branch = current_branch(items)
    # Checkpoints of abandoned branches count too, since a background command of the task may have run through them.
    checkpoints = [one for one in kept[kept.index(start) :] if one.workspace == start.workspace]
    workspace = Path(start.workspace)
    git = store.git(workspace)
    done = sorted([*branch, *fork_points.abandoned_work(items, point, store.timeline.undos)], key=lambda item: item.seq)
    load = partial(store.load, git)
    work = await call_history.work_of_tree(logs, done, point)

    def compare() -> tuple[Snapshot, list[attribution.Period], Histories, Snapshot | None]:
        first, last = load(start.before), load(checkpoints[-1].last_whole)
        saved = first.entries | last.entries
        excluded = {
            path: fingerprint for path, fingerprint in (first.excluded | last.excluded).items() if path not in saved
        }
        scope = checkpointer.scope(start.workspace, isolation_of(state), Snapshot(saved, excluded))
        now = load(store.take(git, scope))
        periods = attribution.periods(kept[: kept.index(start)], checkpoints, work.calls, load, now)
        histories = attribution.task_histories(periods, workspace, work.changes, (), late=True)
        ignored_paths = [path for path, history in histories.items() if now.excludes(path) and history[-1].is_certain]
        ignored = load(store.take_partial(git, scope, ignored_paths)) if ignored_paths else None
        return now, periods, histories, ignored

    now, periods, histories, ignored = await in_thread(compare)
    began = next((item.at for item in done if item.seq > point), state.at)
    theirs = []
    # Reading other sessions' logs is expensive, and can only settle uncertain changes.
    if attribution.to_ask_about(histories, histories):
        theirs = await call_history.claimed_by_others(logs, {session, *work.children}, workspace, began)
    task_histories = partial(attribution.task_histories, periods, workspace, work.changes, theirs)
    in_time, with_late = task_histories(late=False), task_histories(late=True)
    histories = with_late if late else in_time
    changed_late = attribution.changed_late(in_time, with_late)
    unsaved = {path for period in periods if period.command_ran for path in period.ignored}
    return TaskChanges(
        git, workspace, began, load(start.before), now, ignored, histories, changed_late, unsaved, work.left_sandbox
    )
