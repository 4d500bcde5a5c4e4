"""The Find activity, by which a parent session learns the status of a subagent from Temporal and the store.

It also records a child that may still be working, so that the child is stopped if its parent dies. See `orphans/`.
"""

from temporalio import activity

from dawam.session.subagents.messages import bulletin_of
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import WORKFLOW, Activity, ChildStatus, FindChild

from .heartbeat import heartbeating
from .log.common import permanent_errors
from .orphans.cleanup import Orphans, is_running, stop_child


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
                await self._orphans.record_child(activity.info().workflow_id or "", search.operation, search.session)
            return found

    async def _find(self, search: FindChild) -> ChildStatus:
        # Ask Temporal before reading the log. In the other order, a child that closed in between would look terminated.
        latest = await self._logs.history.describe(search.session)
        if latest and latest.workflow_type != WORKFLOW:
            return ChildStatus(state="taken")
        view = await self._logs.view(search.session)
        if not view.exists:
            return ChildStatus(state="absent")
        state = view.state
        is_still_opening = not state.seq and latest and latest.parent_id == activity.info().workflow_id
        is_of_this_operation = state.tree.parent and state.tree.parent.operation == search.operation
        if not (is_still_opening or is_of_this_operation):
            return ChildStatus(state="taken")
        if state.tree.has_returned or is_running(latest):
            return ChildStatus(state="ours", bulletin=bulletin_of(state) if state.tree.parent else None)
        if state.task_queue:
            await stop_child(activity.client(), search.session, state.task_queue)
        return ChildStatus(state="halted")
