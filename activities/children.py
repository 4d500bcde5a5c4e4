"""Looking for a session's child, in Temporal and in the store."""

from temporalio import activity

from dawam.session.subagents.messages import bulletin_of
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import WORKFLOW, Activity, ChildStatus, FindChild

from .heartbeat import heartbeating
from .log.journal import permanent_errors
from .orphans import Orphans, lives, stop_child


class Finder:
    def __init__(self, logs: Logs, orphans: Orphans) -> None:
        self._orphans = orphans
        self._logs = logs

    @activity.defn(name=Activity.FIND)
    async def find(self, search: FindChild) -> ChildStatus:
        with heartbeating(), permanent_errors():
            found = await self._find(search)
            has_ended = found.bulletin and found.bulletin.outcome
            if found.state != "taken" and not has_ended:
                await self._orphans.note_child(activity.info().workflow_id or "", search.operation, search.session)
            return found

    async def _find(self, search: FindChild) -> ChildStatus:
        # In this order, so that a child that closes in between is not taken for one that was terminated.
        latest = await self._logs.history.describe(search.session)
        if latest and latest.workflow_type != WORKFLOW:
            return ChildStatus(state="taken")
        view = await self._logs.view(search.session)
        if not view.exists:
            return ChildStatus(state="absent")
        state = view.state
        is_still_opening = not state.seq and latest and latest.parent_id == activity.info().workflow_id
        if not (is_still_opening or (state.tree.parent and state.tree.parent.operation == search.operation)):
            return ChildStatus(state="taken")
        if state.tree.has_returned or lives(latest):
            return ChildStatus(state="ours", bulletin=bulletin_of(state) if state.tree.parent else None)
        if state.task_queue:
            await stop_child(activity.client(), search.session, state.task_queue)
        return ChildStatus(state="halted")
