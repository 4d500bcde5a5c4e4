"""The activities that keep the log: opening, recording, sealing and rewinding it."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache
from temporalio import activity
from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import ApplicationError

from dawam.activities.bell import CANCEL_SECONDS, Bell
from dawam.activities.heartbeat import heartbeating
from dawam.activities.llm.partial_replies import PartialReplies
from dawam.activities.tools.images import attachments
from dawam.session.budget.spent import Spent
from dawam.session.commands import Failure, Rewound
from dawam.session.coordinator import Opening
from dawam.session.errors import BlobError, DawamError, StoreUnavailableError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import Prefetch, Prefetched
from dawam.session.log.forks import rewind
from dawam.session.log.gaps import Loss, last_settings, recap_after
from dawam.session.log.items import Aborted, Closed, Compacted, Forked, Item, Opened, Received
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import TASK
from dawam.store.blobs.base import blob_folder, get_blob
from dawam.store.blobs.codec import payload_folder
from dawam.store.cache import weighted_cache
from dawam.store.log import copies
from dawam.store.log.reader import Logs, SessionView
from dawam.store.log.segments import Head, child_key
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

from .probe import Probe
from .resending import resend, tell_of_close
from .restores import Restores

_CACHE_BYTES = 64 * 2**20
_ITEM_OVERHEAD = 1000


@dataclass
class _Window:
    """The part of a log that requests are made from."""

    items: list[Item]
    digests: deque[str]
    weight: int

    @classmethod
    def of(cls, items: list[Item], digests: deque[str]) -> "_Window":
        return cls(items, digests, _weight(items))


class Journal:
    def __init__(self, logs: Logs, limits: Limits, bell: Bell, probe: Probe, restores: Restores) -> None:
        self._restores = restores
        self._probe = probe
        self._bell = bell
        self._logs = logs
        self._segments = logs.segments
        self._limits = limits
        self.partial_replies = PartialReplies(logs.history)
        self._windows: LRUCache[str, _Window] = weighted_cache(_CACHE_BYTES, lambda window: window.weight)

    @activity.defn(name=Activity.OPEN)
    async def open(self, opening: Opening) -> Resumption:
        """Seal what earlier runs left unsealed, and register this one."""
        session, run = _this_run()
        with heartbeating(), permanent_errors():
            async with self._restores.opening(session):
                view = await self._logs.view(session, before=run, after=opening.after, with_pending=True)
                self._end_request_of_ended_run(view.state)
                # What the next turn would fail on is named now, before anything has changed.
                await self._logs.window(view.segment, view.items)
                forks = await self._forks_for_resets(view)
            settings, spent = await copies.read(self._segments.store, session) if view.gap else ({}, Spent())
            run_start = RunStart(
                state=view.state.trimmed(),
                segment=await self._segments.append(view.segment, view.items, blob_folder(session)),
                pending=(*forks, *view.pending),
                opening=_with_unrecorded(opening, view, settings, spent),
            )
            for reply in view.replies:
                await resend(activity.client(), session, reply)
            if view.state.tree.parent and any(isinstance(item, Closed) for item in view.items):
                await tell_of_close(activity.client(), view.state.tree.parent)
            await self._write_head(run_start, sealed=False, has_appended=bool(view.items))
            queue, store = activity.info().task_queue, await self._restores.store_id()
            return Resumption(run_start=run_start, limits=self._limits, task_queue=queue, store=store)

    async def _forks_for_resets(self, view: SessionView) -> list[str]:
        """The controls that record Temporal's resets. They go before all other mail, so nothing starts meanwhile."""
        controls: list[tuple[str, inbox.Control]] = []
        for reset in view.resets if view.state.seq else ():
            seq = reset.seq or sum(item.at < reset.began for item in await self._logs.read(view))
            # The present settings stay, since those of the point may lack a restriction.
            fork = inbox.ForkAt(at=min(max(seq, 1), view.state.seq), keep_settings=True, recap=True)
            controls.append((f"reset-{reset.run}", fork))
            # A child that is stopping closes before it takes the fork, which would then open it for good.
            is_over = view.state.closed or view.state.stopping
            if view.state.tree.parent and (
                is_over or (view.state.tree.has_returned and not await self._has_later_input(view))
            ):
                controls.append((f"stop-after-reset-{reset.run}", inbox.StopWhenIdle()))
        return [inbox.ControlInput(id=name, payload=control).to_json().decode() for name, control in controls]

    async def _has_later_input(self, view: SessionView) -> bool:
        """Whether someone has gone on with a child after its task. If not, only a reset has opened it again."""
        return any(isinstance(item, Received) and item.id != TASK for item in await self._logs.read(view))

    @activity.defn(name=Activity.REGISTER)
    async def register(self, run_start: RunStart) -> Registration:
        with permanent_errors():
            await self._restores.require_segment(run_start.segment)
            await self._write_head(run_start, sealed=False)
            return Registration(limits=self._limits, task_queue=activity.info().task_queue)

    @activity.defn(name=Activity.RECORD)
    async def record(self, batch: Batch) -> Batch:
        """Return the step, so that history holds it as a marker. On the way it gains any reply that it cuts off."""
        session, _ = _this_run()
        head_is_old = bool(batch.taken) and await self._restores.check(batch.segment)
        if any(isinstance(item, Aborted) and item.cause == "interrupt" for item in batch.items):
            self._bell.ring(session, CANCEL_SECONDS)
            batch = batch.model_copy(update={"items": await self.partial_replies.kept_in(batch.items)})
        self.partial_replies.forget(batch.items)
        await copies.keep(self._segments.store, session, batch)
        if window := self._windows.get(session):
            self._extend(session, window, batch)
        attributes = batch.publish and await self._probe.allows()
        news = {"attributes": attributes or None, "head_is_old": head_is_old or None}
        return batch.model_copy(update={"parent": None, "segment": None, "spent": None, **news})

    @activity.defn(name=Activity.PREFETCH)
    async def prefetch(self, prefetch: Prefetch) -> Prefetched:
        with permanent_errors():
            await self._restores.require_segment(prefetch.segment)
            async with self._restores.reading(prefetch.segment):
                seqs = await self._segments.find_inputs(prefetch.segment, prefetch.ids) if prefetch.ids else {}
                answers = {
                    input_id: await self._logs.sealed_answer(prefetch.segment, input_id, seqs[input_id])
                    for input_id in seqs.keys() & (prefetch.awaited or ())
                }
        prefetched = partial(Prefetched, seen=tuple(seqs), answers=answers or None)
        try:
            text = await self._fetch(prefetch.blob) if prefetch.blob else prefetch.with_images
            incoming = inbox.read(text) if text else None
            if not (isinstance(incoming, inbox.ExternalInput) and inbox.has_raw_images(incoming)):
                return prefetched(fetched=text)
            raw = [] if incoming.id in seqs else attachments.images_of(incoming)
            images = await attachments.keep(raw, self._segments.store, _this_run()[0])
        except UsageError as error:
            return prefetched(error=str(error))
        return prefetched(
            fetched=incoming.model_copy(update={"payload": incoming.text}).to_json().decode(), images=images
        )

    async def _fetch(self, blob: str) -> str:
        if not blob.startswith(payload_folder(_this_run()[0])):
            raise UsageError(f"blob {blob} belongs to another session")
        try:
            data = await get_blob(self._segments.store, blob)
        except StoreUnavailableError:
            raise
        except BlobError as error:
            why = "an input with images, or one this large, needs a store that the worker shares"
            raise UsageError(f"{why}: {error}") from None
        if len(data) > inbox.MAX_INPUT_BYTES:
            raise UsageError(f"an input may have {inbox.MAX_INPUT_BYTES} bytes at most")
        return data.decode(errors="replace")

    @activity.defn(name=Activity.SEAL)
    async def seal(self, run_start: RunStart) -> str | None:
        """Temporal drops closed runs after retention, so a run's items go to the store before it closes."""
        with heartbeating(), permanent_errors():
            self._end_request_of_ended_run(run_start.state)
            items = await self._recorded(run_start.segment, run_start.state.seq)
            segment = await self._segments.append(run_start.segment, items, blob_folder(_this_run()[0]))
            ending = run_start.model_copy(update={"segment": segment})
            await self._write_head(ending, sealed=True, has_appended=bool(items))
            if run_start.state.closed:
                self._windows.pop(_this_run()[0], None)
            if run_start.state.closed and run_start.state.tree.parent:
                await self._segments.store.delete(child_key(_this_run()[0]))
            return segment

    @activity.defn(name=Activity.REWIND)
    async def rewind(self, position: ForkPosition) -> Rewound | Failure:
        with heartbeating(), permanent_errors():
            recorded = await self._recorded(position.segment)
            async with self._restores.reading(position.segment):
                items = await self._segments.read(position.segment) + recorded
            kept = [item for item in items if item.seq <= position.seq]
            rewound = rewind(await asyncio.to_thread(State.of, kept), kept)
            recap = recap_after(items, position.seq, rewound.open_calls) if position.recap else None
            return rewound.model_copy(update={"recap": recap})

    async def window(self, position: Position) -> list[Item]:
        """The current branch up to a position, from where its last compaction keeps."""
        session, _ = _this_run()
        window = self._windows.get(session)
        if not window or position.digest not in window.digests:
            recorded = await self._recorded(position.segment, position.seq)
            async with self._restores.reading(position.segment):
                items = await self._logs.window(position.segment, recorded)
            window = _Window.of(items, deque([position.digest], maxlen=100))
            self._windows[session] = window
        return [item for item in window.items if item.seq <= position.seq]

    def _extend(self, session: str, window: _Window, batch: Batch) -> None:
        if window.digests[-1] != batch.parent or any(isinstance(item, Forked) for item in batch.items):
            self._windows.pop(session, None)
            return
        window.items += batch.items
        window.digests.append(batch.digest)
        window.weight += _weight(batch.items)
        for compaction in [item for item in batch.items if isinstance(item, Compacted)]:
            window = _Window.of([item for item in window.items if item.seq >= compaction.keep_from], window.digests)
        self._windows[session] = window

    def _end_request_of_ended_run(self, state: State) -> None:
        if state.turns.current:
            self._bell.ring(_this_run()[0], CANCEL_SECONDS)

    async def _recorded(self, segment: str | None, through: float = math.inf) -> list[Item]:
        """This run's items, which carry on from that segment."""
        await self._restores.require_segment(segment)
        run = await self._logs.history.read(*_this_run())
        if run is None:
            raise ApplicationError("this run's history is gone")
        if run.damage:
            raise await self._restores.replace_this_run()
        return [item for item in run.items if item.seq <= through]

    async def _write_head(self, run_start: RunStart, *, sealed: bool, has_appended: bool = False) -> None:
        session, run = _this_run()

        async def require_latest() -> WorkflowExecutionDescription:
            latest = await self._logs.history.describe(session)
            # The activity of a terminated run must not undo its successor's head.
            if latest is None or latest.run_id != run:
                raise ApplicationError("a later run has taken the session over", non_retryable=True)
            if not sealed and _was_reset(latest):
                raise ApplicationError("this run was reset", non_retryable=True)
            return latest

        async def check(replaced: Head | None) -> None:
            """An attempt that Temporal has given up on may still be under way, however much has happened since."""
            if replaced and replaced.run != run:
                await require_latest()
            is_sealed = replaced and replaced.run == run and replaced.sealed
            is_removed = replaced and replaced.run is None and replaced.started == started
            is_further = replaced and replaced.run_start.state.seq > run_start.state.seq
            # A restore can bring back the head of a removed session that had the same id, and a longer log.
            is_obsolete = replaced and replaced.started < started and not _was_reset(latest)
            if (sealed and (is_removed or (is_further and not is_obsolete))) or (is_sealed and not sealed):
                raise ApplicationError("this run has ended", non_retryable=True)
            # A head must not come to name what a restore has just taken away. The next attempt starts afresh.
            needed = await self._segments.links(run_start.segment) if has_appended else [run_start.segment]
            for key in set(needed) - {replaced.run_start.segment if replaced else None}:
                if key and await self._segments.store.get(key) is None:
                    raise ApplicationError("the store has lost a blob while the head was being written")

        latest = await require_latest()
        started = latest.start_time.timestamp()
        head = Head(session=session, run_start=run_start, run=run, started=started, sealed=sealed)
        await self._segments.write_head(head, check)
        self._restores.payloads.forget(session)


def _was_reset(run: WorkflowExecutionDescription) -> bool:
    return run.raw_description.workflow_extended_info.HasField("last_reset_time")


def _weight(items: Sequence[Item]) -> int:
    return sum(len(item.to_json()) + _ITEM_OVERHEAD for item in items)


def _with_unrecorded(opening: Opening, view: SessionView, kept: SettingsPatch, spent: Spent) -> Opening:
    """Add what earlier runs were opened with, if they ended before it was in the log."""
    head, settings, gap = view.head, kept | view.settings | last_settings(view.stranded) | opening.settings, view.gap
    doubtful = [incoming.id for incoming in map(inbox.read, view.doubtful) if incoming.id]
    child_arguments, loss = opening.child_arguments, Loss.of(view.stranded, doubtful) if gap else None
    if head and head.run_start.opening and not any(isinstance(item, Opened) for item in view.items):
        gap, child_arguments = (
            gap or head.run_start.opening.gap,
            child_arguments or head.run_start.opening.child_arguments,
        )
        if earlier := head.run_start.opening.loss:
            loss = earlier.followed_by(loss) if loss else earlier
        # A closed session that only had a redelivery drops the settings that came with it.
        if not (head.sealed and view.state.closed and not head.run_start.pending):
            settings = head.run_start.opening.settings | settings
    return Opening(
        settings=settings,
        gap=gap,
        child_arguments=child_arguments,
        loss=loss and loss.reaching(spent, view.state.budget.spent),
    )


def _this_run() -> tuple[str, str]:
    info = activity.info()
    assert info.workflow_id and info.workflow_run_id
    return info.workflow_id, info.workflow_run_id


@contextmanager
def permanent_errors() -> Iterator[None]:
    """What a person must mend is not retried in silence."""
    try:
        yield
    except StoreUnavailableError:
        raise
    except DawamError as error:
        raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None
