"""The activities that keep the log: opening, recording, sealing and rewinding it."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from temporalio import activity
from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import ApplicationError

from dawam.activities.bell import CANCEL_SECONDS, Bell
from dawam.activities.heartbeat import heartbeating
from dawam.activities.llm.partial_replies import PartialReplies
from dawam.activities.tools.images import pictures
from dawam.session.budget.spent import Spent
from dawam.session.commands import Failure, Rewound
from dawam.session.coordinator import Opening
from dawam.session.errors import BlobError, DawamError, StoreUnavailableError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import Screened, Screening
from dawam.session.log.forks import rewind
from dawam.session.log.gaps import Loss, last_settings, recap_after
from dawam.session.log.items import Aborted, Closed, Compacted, Forked, Item, Opened, Received
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import TASK
from dawam.store.blobs.base import blob_folder, get_blob
from dawam.store.blobs.codec import payload_folder
from dawam.store.log import copies
from dawam.store.log.reader import Logs, Tail
from dawam.store.log.segments import Head, child_key
from dawam.store.lru import Lru
from dawam.workflows.payloads import (
    Activity,
    Batch,
    Checkpoint,
    ForkPosition,
    Limits,
    Position,
    Registration,
    Resumption,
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
        self._windows: Lru[_Window] = Lru(_CACHE_BYTES)

    @activity.defn(name=Activity.OPEN)
    async def open(self, opening: Opening) -> Resumption:
        """Seal what earlier runs left unsealed, and register this one."""
        session, run = _this_run()
        with heartbeating(), permanent_errors():
            async with self._restores.opening(session):
                tail = await self._logs.tail(session, before=run, after=opening.after, mail=True)
                self._end_request_of_ended_run(tail.state)
                # What the next turn would fail on is named now, before anything has changed.
                await self._logs.window(tail.segment, tail.items)
                forks = await self._forks_for_resets(tail)
            settings, spent = await copies.read(self._segments.store, session) if tail.gap else ({}, Spent())
            checkpoint = Checkpoint(
                state=tail.state.trimmed(),
                segment=await self._segments.append(tail.segment, tail.items, blob_folder(session)),
                mail=(*forks, *tail.mail),
                opening=_with_unrecorded(opening, tail, settings, spent),
            )
            for reply in tail.replies:
                await resend(activity.client(), session, reply)
            if tail.state.parent and any(isinstance(item, Closed) for item in tail.items):
                await tell_of_close(activity.client(), tail.state.parent)
            await self._write_head(checkpoint, sealed=False, has_appended=bool(tail.items))
            queue, store = activity.info().task_queue, await self._restores.store_id()
            return Resumption(checkpoint=checkpoint, limits=self._limits, task_queue=queue, store=store)

    async def _forks_for_resets(self, tail: Tail) -> list[str]:
        """The controls that record Temporal's resets. They go before all other mail, so nothing starts meanwhile."""
        controls: list[tuple[str, inbox.Control]] = []
        for reset in tail.resets if tail.state.seq else ():
            seq = reset.seq or sum(item.at < reset.began for item in await self._logs.read(tail))
            # The present settings stay, since those of the point may lack a restriction.
            fork = inbox.ForkAt(at=min(max(seq, 1), tail.state.seq), keep_settings=True, recap=True)
            controls.append((f"reset-{reset.run}", fork))
            # A child that is stopping closes before it takes the fork, which would then open it for good.
            is_over = tail.state.closed or tail.state.stopping
            if tail.state.parent and (is_over or (tail.state.has_returned and not await self._has_later_input(tail))):
                controls.append((f"stop-after-reset-{reset.run}", inbox.StopWhenIdle()))
        return [inbox.ControlInput(id=name, payload=control).to_json().decode() for name, control in controls]

    async def _has_later_input(self, tail: Tail) -> bool:
        """Whether someone has gone on with a child after its task. If not, only a reset has opened it again."""
        return any(isinstance(item, Received) and item.id != TASK for item in await self._logs.read(tail))

    @activity.defn(name=Activity.REGISTER)
    async def register(self, checkpoint: Checkpoint) -> Registration:
        with permanent_errors():
            await self._restores.require_segment(checkpoint.segment)
            await self._write_head(checkpoint, sealed=False)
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

    @activity.defn(name=Activity.SCREEN)
    async def screen(self, screening: Screening) -> Screened:
        with permanent_errors():
            await self._restores.require_segment(screening.segment)
            async with self._restores.reading(screening.segment):
                seqs = await self._segments.find_inputs(screening.segment, screening.ids) if screening.ids else {}
                answers = {
                    input_id: await self._logs.sealed_answer(screening.segment, input_id, seqs[input_id])
                    for input_id in seqs.keys() & (screening.awaited or ())
                }
        screened = partial(Screened, seen=tuple(seqs), answers=answers or None)
        try:
            text = await self._fetch(screening.blob) if screening.blob else screening.with_images
            mail = inbox.read(text) if text else None
            if not (isinstance(mail, inbox.ExternalInput) and inbox.has_raw_images(mail)):
                return screened(fetched=text)
            raw = [] if mail.id in seqs else pictures.images_of(mail)
            images = await pictures.keep(raw, self._segments.store, _this_run()[0])
        except UsageError as error:
            return screened(error=str(error))
        return screened(fetched=mail.model_copy(update={"payload": mail.text}).to_json().decode(), images=images)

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
    async def seal(self, checkpoint: Checkpoint) -> str | None:
        """Temporal drops closed runs after retention, so a run's items go to the store before it closes."""
        with heartbeating(), permanent_errors():
            self._end_request_of_ended_run(checkpoint.state)
            items = await self._recorded(checkpoint.segment, checkpoint.state.seq)
            segment = await self._segments.append(checkpoint.segment, items, blob_folder(_this_run()[0]))
            ending = checkpoint.model_copy(update={"segment": segment})
            await self._write_head(ending, sealed=True, has_appended=bool(items))
            if checkpoint.state.closed:
                self._windows.discard(_this_run()[0])
            if checkpoint.state.closed and checkpoint.state.parent:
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
            self._windows.put(session, window, window.weight)
        return [item for item in window.items if item.seq <= position.seq]

    def _extend(self, session: str, window: _Window, batch: Batch) -> None:
        if window.digests[-1] != batch.parent or any(isinstance(item, Forked) for item in batch.items):
            self._windows.discard(session)
            return
        window.items += batch.items
        window.digests.append(batch.digest)
        window.weight += _weight(batch.items)
        for compaction in [item for item in batch.items if isinstance(item, Compacted)]:
            window = _Window.of([item for item in window.items if item.seq >= compaction.keep_from], window.digests)
        self._windows.put(session, window, window.weight)

    def _end_request_of_ended_run(self, state: State) -> None:
        if state.turn:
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

    async def _write_head(self, checkpoint: Checkpoint, *, sealed: bool, has_appended: bool = False) -> None:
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
            is_further = replaced and replaced.checkpoint.state.seq > checkpoint.state.seq
            # A restore can bring back the head of a removed session that had the same id, and a longer log.
            is_obsolete = replaced and replaced.started < started and not _was_reset(latest)
            if (sealed and (is_removed or (is_further and not is_obsolete))) or (is_sealed and not sealed):
                raise ApplicationError("this run has ended", non_retryable=True)
            # A head must not come to name what a restore has just taken away. The next attempt starts afresh.
            needed = await self._segments.links(checkpoint.segment) if has_appended else [checkpoint.segment]
            for key in set(needed) - {replaced.checkpoint.segment if replaced else None}:
                if key and await self._segments.store.get(key) is None:
                    raise ApplicationError("the store has lost a blob while the head was being written")

        latest = await require_latest()
        started = latest.start_time.timestamp()
        head = Head(session=session, checkpoint=checkpoint, run=run, started=started, sealed=sealed)
        await self._segments.write_head(head, check)
        self._restores.payloads.forget(session)


def _was_reset(run: WorkflowExecutionDescription) -> bool:
    return run.raw_description.workflow_extended_info.HasField("last_reset_time")


def _weight(items: Sequence[Item]) -> int:
    return sum(len(item.to_json()) + _ITEM_OVERHEAD for item in items)


def _with_unrecorded(opening: Opening, tail: Tail, kept: SettingsPatch, spent: Spent) -> Opening:
    """Add what earlier runs were opened with, if they ended before it was in the log."""
    head, settings, gap = tail.head, kept | tail.settings | last_settings(tail.stranded) | opening.settings, tail.gap
    doubtful = [mail.id for mail in map(inbox.read, tail.doubtful) if mail.id]
    brief, loss = opening.brief, Loss.of(tail.stranded, doubtful) if gap else None
    if head and head.checkpoint.opening and not any(isinstance(item, Opened) for item in tail.items):
        gap, brief = gap or head.checkpoint.opening.gap, brief or head.checkpoint.opening.brief
        if earlier := head.checkpoint.opening.loss:
            loss = earlier.followed_by(loss) if loss else earlier
        # A closed session that only had a redelivery drops the settings that came with it.
        if not (head.sealed and tail.state.closed and not head.checkpoint.mail):
            settings = head.checkpoint.opening.settings | settings
    return Opening(settings=settings, gap=gap, brief=brief, loss=loss and loss.reaching(spent, tail.state.spent))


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
