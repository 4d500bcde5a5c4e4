"""The activities that keep the log: opening, recording, sealing and rewinding it."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..session.errors import BlobError, DawamError, StoreUnavailableError
from ..session.events import Failure, Rewound
from ..session.forks import rewind
from ..session.inbox import MAX_INPUT_BYTES
from ..session.items import Compacted, Forked, Item, Opened
from ..session.state import State
from ..store.blobs import get_blob
from ..store.codec import payload_folder
from ..store.logs import Logs, Tail
from ..store.lru import Lru
from ..store.segments import Head
from ..workflows.payloads import (
    Activity,
    Batch,
    Checkpoint,
    Limits,
    Opening,
    Position,
    Registration,
    Resumption,
    Screened,
    Screening,
)
from .heartbeat import heartbeating

_CACHE_BYTES = 64 * 2**20
_ITEM_OVERHEAD = 1000


@dataclass
class _Window:
    """The part of a log that requests are made from."""

    items: list[Item]
    heads: deque[str]
    weight: int

    @classmethod
    def of(cls, items: list[Item], heads: deque[str]) -> "_Window":
        return cls(items, heads, sum(len(item.to_json()) + _ITEM_OVERHEAD for item in items))


class Journal:
    def __init__(self, logs: Logs, limits: Limits) -> None:
        self._logs = logs
        self._segments = logs.segments
        self._limits = limits
        self._windows: Lru[_Window] = Lru(_CACHE_BYTES)

    @activity.defn(name=Activity.OPEN)
    async def open(self, opening: Opening) -> Resumption:
        """Seal what earlier runs left unsealed, and register this one."""
        session, run = _this_run()
        with heartbeating(), _permanent_errors():
            tail = await self._logs.tail(session, before=run, mail=True)
            # What the next turn would fail on is named now, before anything has changed.
            await self._logs.window(tail.segment, tail.items)
            checkpoint = Checkpoint(
                state=tail.state.trimmed(),
                segment=await self._segments.append(tail.segment, tail.items),
                mail=tuple(tail.mail),
                opening=_with_unrecorded(opening, tail),
            )
            await self._write_head(checkpoint, sealed=False)
            return Resumption(checkpoint=checkpoint, limits=self._limits, task_queue=activity.info().task_queue)

    @activity.defn(name=Activity.REGISTER)
    async def register(self, checkpoint: Checkpoint) -> Registration:
        with _permanent_errors():
            await self._write_head(checkpoint, sealed=False)
            return Registration(limits=self._limits, task_queue=activity.info().task_queue)

    @activity.defn(name=Activity.RECORD)
    async def record(self, raw: RawValue) -> RawValue:
        """Return the argument, so that history holds it as a marker. The cache gets it on the way."""
        session, _ = _this_run()
        if window := self._windows.get(session):
            batch = Batch.model_validate_json(raw.payload.data)
            if window.heads[-1] != batch.parent or any(isinstance(item, Forked) for item in batch.items):
                self._windows.discard(session)
                return raw
            window.items += batch.items
            window.heads.append(batch.head)
            window.weight += len(raw.payload.data) + len(batch.items) * _ITEM_OVERHEAD
            for compaction in [item for item in batch.items if isinstance(item, Compacted)]:
                window = _Window.of([item for item in window.items if item.seq >= compaction.keep_from], window.heads)
            self._windows.put(session, window, window.weight)
        return raw

    @activity.defn(name=Activity.SCREEN)
    async def screen(self, screening: Screening) -> Screened:
        with _permanent_errors():
            seen = tuple(await self._segments.find_inputs(screening.segment, screening.ids)) if screening.ids else ()
        if not screening.blob:
            return Screened(seen=seen)
        if not screening.blob.startswith(payload_folder(_this_run()[0])):
            return Screened(seen=seen, error=f"blob {screening.blob} belongs to another session")
        try:
            data = await get_blob(self._segments.store, screening.blob)
        except StoreUnavailableError:
            raise
        except BlobError as error:
            return Screened(seen=seen, error=f"an input this large needs a store that the worker shares: {error}")
        if len(data) > MAX_INPUT_BYTES:
            return Screened(seen=seen, error=f"an input may have {MAX_INPUT_BYTES} bytes at most")
        return Screened(seen=seen, fetched=data.decode(errors="replace"))

    @activity.defn(name=Activity.SEAL)
    async def seal(self, checkpoint: Checkpoint) -> str | None:
        """Temporal drops closed runs after retention, so a run's items go to the store before it closes."""
        with heartbeating(), _permanent_errors():
            segment = await self._segments.append(checkpoint.segment, await self._recorded(checkpoint.state.seq))
            await self._write_head(checkpoint.model_copy(update={"segment": segment}), sealed=True)
            if checkpoint.state.closed:
                self._windows.discard(_this_run()[0])
            return segment

    @activity.defn(name=Activity.REWIND)
    async def rewind(self, position: Position) -> Rewound | Failure:
        with heartbeating(), _permanent_errors():
            items = await self._segments.read(position.segment) + await self._recorded(position.seq)
            return rewind(await asyncio.to_thread(State.of, (item for item in items if item.seq <= position.seq)))

    async def window(self, position: Position) -> list[Item]:
        """The current branch up to a position, from where its last compaction keeps."""
        session, _ = _this_run()
        window = self._windows.get(session)
        if not window or position.head not in window.heads:
            items = await self._logs.window(position.segment, await self._recorded(position.seq))
            window = _Window.of(items, deque([position.head], maxlen=100))
            self._windows.put(session, window, window.weight)
        return [item for item in window.items if item.seq <= position.seq]

    async def _recorded(self, through: int) -> list[Item]:
        run = await self._logs.history.read(*_this_run())
        if run is None:
            raise ApplicationError("this run's history is gone")
        return [item for item in run.items if item.seq <= through]

    async def _write_head(self, checkpoint: Checkpoint, *, sealed: bool) -> None:
        session, run = _this_run()
        latest = await self._logs.history.describe(session)
        # The activity of a terminated run must not undo its successor's head.
        if latest is None or latest.run_id != run:
            raise ApplicationError("a later run has taken the session over", non_retryable=True)
        started = latest.start_time.timestamp()
        await self._segments.write_head(
            Head(session=session, checkpoint=checkpoint, run=run, started=started, sealed=sealed)
        )


def _with_unrecorded(opening: Opening, tail: Tail) -> Opening:
    """Add what earlier runs were opened with, if they ended before it was in the log."""
    head, settings, gap = tail.head, tail.settings | opening.settings, tail.gap
    if head and head.checkpoint.opening and not any(isinstance(item, Opened) for item in tail.items):
        gap = gap or head.checkpoint.opening.gap
        # A closed session that only had a redelivery drops the settings that came with it.
        if not (head.sealed and tail.state.closed and not head.checkpoint.mail):
            settings = head.checkpoint.opening.settings | settings
    return Opening(settings=settings, gap=gap)


def _this_run() -> tuple[str, str]:
    info = activity.info()
    assert info.workflow_id and info.workflow_run_id
    return info.workflow_id, info.workflow_run_id


@contextmanager
def _permanent_errors() -> Iterator[None]:
    """What a person must mend is not retried in silence."""
    try:
        yield
    except StoreUnavailableError:
        raise
    except DawamError as error:
        raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None
