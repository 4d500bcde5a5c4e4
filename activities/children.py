"""Looking for a session's child, in Temporal and in the store."""

from temporalio import activity

from dawam.session.signals import bulletin_of
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import WORKFLOW, Activity, Search, Sighting

from .heartbeat import heartbeating
from .log.journal import permanent_errors
from .orphans import Orphans, lives, stop_child


class Finder:
    def __init__(self, logs: Logs, orphans: Orphans) -> None:
        self._orphans = orphans
        self._logs = logs

    @activity.defn(name=Activity.FIND)
    async def find(self, search: Search) -> Sighting:
        with heartbeating(), permanent_errors():
            found = await self._find(search)
            has_ended = found.bulletin and found.bulletin.outcome
            if found.state != "taken" and not has_ended:
                await self._orphans.note_child(activity.info().workflow_id or "", search.operation, search.session)
            return found

    async def _find(self, search: Search) -> Sighting:
        # In this order, so that a child that closes in between is not taken for one that was terminated.
        latest = await self._logs.history.describe(search.session)
        if latest and latest.workflow_type != WORKFLOW:
            return Sighting(state="taken")
        tail = await self._logs.tail(search.session)
        if not tail.exists:
            return Sighting(state="absent")
        state = tail.state
        is_still_opening = not state.seq and latest and latest.parent_id == activity.info().workflow_id
        if not (is_still_opening or (state.parent and state.parent.operation == search.operation)):
            return Sighting(state="taken")
        if state.has_returned or lives(latest):
            return Sighting(state="ours", bulletin=bulletin_of(state) if state.parent else None)
        if state.task_queue:
            await stop_child(activity.client(), search.session, state.task_queue)
        return Sighting(state="halted")
