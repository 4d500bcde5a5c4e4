"""The activities that write a session's log: Open, Register, Record, Seal and Rewind.

A log is kept in two places. The items of the current run are in its Temporal history: Record is a local activity that
returns each step's items, so Temporal stores them in a marker. Temporal deletes closed runs after their retention, so
before a run ends, Seal copies its items to the blob store as a segment. Each segment names the one before it, and the
session's head names the newest.

    head ──▶ segment ──▶ segment ──▶ …      sealed, in the blob store
      └────▶ run: marker, marker, …         not sealed yet, in Temporal's history

A run begins in one of two ways. After a rollover, its predecessor has sealed its items and passed the state on, so
Register only puts the new run's id in the head. Any other run knows nothing, and its predecessor may have been
terminated before it could seal. So Open reads the head and the histories since, seals their items, and returns the
state. Because the head names the run, a reader can tell when an unsealed history has been lost.
"""

import asyncio
import math

from temporalio import activity
from temporalio.exceptions import ApplicationError

from dawam.activities.heartbeat import heartbeating
from dawam.activities.hooks.keeping import kept_apart
from dawam.activities.llm.partial_replies import PartialReplies
from dawam.activities.search_attributes import Probe
from dawam.session.budget.spent import Spent
from dawam.session.commands import Failure, Rewound
from dawam.session.coordinator import Opening
from dawam.session.log.forks import rewind
from dawam.session.log.gaps import recap_after
from dawam.session.log.items import Aborted, Closed, Item
from dawam.session.state import State
from dawam.store.blobs.base import blob_folder
from dawam.store.live.channel import Channel
from dawam.store.log import expiries, own_folders, settings_and_spend
from dawam.store.log.reader import Logs
from dawam.store.log.segments import child_key
from dawam.workflows.payloads import (
    Activity,
    Batch,
    ForkPosition,
    Limits,
    Position,
    Registration,
    Resumption,
    RunStart,
)

from .common import permanent_errors, this_run, this_session
from .heads import write_head
from .opening import controls_for_resets, merged_opening
from .resending import report_close_to_parent, resend_reply
from .restores import Restores
from .windows import WindowCache


class Journal:
    def __init__(self, logs: Logs, limits: Limits, channel: Channel, probe: Probe, restores: Restores) -> None:
        self._logs = logs
        self._segments = logs.segments
        self._limits = limits
        self._probe = probe
        self._restores = restores
        self._windows = WindowCache()
        self.partial_replies = PartialReplies(channel)

    @activity.defn(name=Activity.OPEN)
    async def open(self, opening: Opening) -> Resumption:
        """Seal what earlier runs left unsealed, register this run, and return what it starts from."""
        session = this_session()
        with heartbeating(), permanent_errors():
            async with self._restores.opening(session):
                view = await self._logs.view(session, before=this_run(), after=opening.after, with_pending=True)
                self._end_abandoned_request(view.head.run if view.head else None, view.state)
                # Read what the next turn will need, so that damage is reported before anything has been written.
                await self._logs.window(view.segment, view.items)
                forks = await controls_for_resets(self._logs, view)
            store = self._segments.store
            settings, spent = await settings_and_spend.read(store, session) if view.gap else ({}, Spent())
            run_start = RunStart(
                state=view.state.trimmed(),
                segment=await self._segments.append(view.segment, view.items, blob_folder(session)),
                pending=(*forks, *view.pending),
                opening=merged_opening(opening, view, settings, spent),
            )
            for reply in view.replies:
                await resend_reply(activity.client(), session, reply)
            if view.state.tree.parent and any(isinstance(item, Closed) for item in view.items):
                await report_close_to_parent(activity.client(), view.state.tree.parent)
            await self._write_head(run_start, sealed=False, has_appended=bool(view.items))
            queue, store_id = activity.info().task_queue, await self._restores.store_id()
            return Resumption(run_start=run_start, limits=self._limits, task_queue=queue, store=store_id)

    @activity.defn(name=Activity.REGISTER)
    async def register(self, run_start: RunStart) -> Registration:
        """Name this run in the head, after a rollover."""
        with permanent_errors():
            await self._restores.require_segment(run_start.segment)
            await self._write_head(run_start, sealed=False)
            return Registration(limits=self._limits, task_queue=activity.info().task_queue)

    @activity.defn(name=Activity.RECORD)
    async def record(self, batch: Batch) -> Batch:
        """Return a step's batch of items, so that Temporal stores it in a marker.

        If the step interrupts a turn, its request is cancelled, and the text so far is added to the step.
        """
        session = this_session()
        head_is_old = bool(batch.taken) and await self._restores.check_store(batch.segment)
        if any(isinstance(item, Aborted) and item.cause == "interrupt" for item in batch.items):
            batch = batch.model_copy(update={"items": await self.partial_replies.interrupt(batch.items)})
        self.partial_replies.forget_if_ended(batch.items)
        batch = await kept_apart(self._segments.store, session, batch)
        await settings_and_spend.save(self._segments.store, session, batch)
        await own_folders.add_user(self._segments.store, session, own_folders.named_by(batch.items))
        if batch.expire_after is not None:
            await expiries.restart(self._segments.store, session, batch.expire_after)
        self._windows.extend(session, batch)
        may_set_attributes = batch.publish and await self._probe.allows()
        findings = {"attributes": may_set_attributes or None, "head_is_old": head_is_old or None}
        # Only this activity needs these four fields, so the marker leaves them out.
        return batch.model_copy(update=dict.fromkeys(("parent", "segment", "spent", "expire_after")) | findings)

    @activity.defn(name=Activity.SEAL)
    async def seal(self, run_start: RunStart) -> str | None:
        """Copy this run's items to the store before it ends, and return the newest segment."""
        session, state = this_session(), run_start.state
        with heartbeating(), permanent_errors():
            self._end_abandoned_request(this_run(), state)
            items = await self._recorded(run_start.segment, state.seq)
            segment = await self._segments.append(run_start.segment, items, blob_folder(session))
            ending = run_start.model_copy(update={"segment": segment})
            await self._write_head(ending, sealed=True, has_appended=bool(items))
            if state.closed:
                self._windows.forget(session)
                if state.tree.parent:
                    # A closed child can no longer become an orphan, so its record goes.
                    await self._segments.store.delete(child_key(session))
            return segment

    @activity.defn(name=Activity.REWIND)
    async def rewind(self, position: ForkPosition) -> Rewound | Failure:
        """Work out the state at an earlier position of the log, for a fork."""
        with heartbeating(), permanent_errors():
            recorded = await self._recorded(position.segment)
            async with self._restores.reading(position.segment):
                items = await self._segments.read(position.segment) + recorded
            kept = [item for item in items if item.seq <= position.seq]
            rewound = rewind(await asyncio.to_thread(State.of, kept), kept)
            recap = recap_after(items, position.seq, rewound.open_calls) if position.recap else None
            return rewound.model_copy(update={"recap": recap})

    async def window(self, position: Position) -> list[Item]:
        """The items from which a request at this position is built. See `windows.py`."""
        session = this_session()
        items = self._windows.get(session, position.digest)
        if items is None:
            recorded = await self._recorded(position.segment, position.seq)
            async with self._restores.reading(position.segment):
                items = await self._logs.window(position.segment, recorded)
            self._windows.put(session, position.digest, items)
        return [item for item in items if item.seq <= position.seq]

    def _end_abandoned_request(self, run: str | None, state: State) -> None:
        """A request would otherwise learn that its run has ended only from its next slow heartbeat."""
        if run and state.turns.current:
            self.partial_replies.cancel(run, state.turns.current.number)

    async def _recorded(self, segment: str | None, through: float = math.inf) -> list[Item]:
        """The items in this run's history, up to the seq `through`. `segment` is the one that the run began from."""
        await self._restores.require_segment(segment)
        run = await self._logs.history.read(this_session(), this_run())
        if run is None:
            raise ApplicationError("this run's history is gone")
        if run.damage:
            raise await self._restores.replace_this_run()
        return [item for item in run.items if item.seq <= through]

    async def _write_head(self, run_start: RunStart, *, sealed: bool, has_appended: bool = False) -> None:
        await write_head(self._logs, run_start, sealed=sealed, has_appended=has_appended)
        # The log no longer depends on the large payloads of earlier histories, so stop checking that they exist.
        self._restores.payloads.forget(this_session())
