"""The sealed part of a log: a chain of immutable segments, and the session's head, which names the newest one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import cache

from cachetools import LRUCache
from pydantic import Field, TypeAdapter, ValidationError

from dawam.session.errors import BlobError, DawamError, StoreUnavailableError
from dawam.session.log import items as log
from dawam.session.log.items import Item, used_ids
from dawam.session.record import Versioned, explain
from dawam.session.subagents.protocol import Parent
from dawam.store.blobs.base import BlobStore, get_blob, put_blob, session_key, update_blob
from dawam.store.cache import weighted_cache
from dawam.workflows.payloads import RunStart

from .hidden_runs import mark_key
from .id_index import PAGE_IDS, Index, Indexes, cut

REMOVED_HEADS = "heads/removed"
"""This folder has a key for each finished removal's empty head, so those can be found without reading every head."""
CHILDREN = "children"
"""This folder has a key for each subagent that may be running. See `activities/orphans/records.py`."""
_INDEX_EVERY = 8
_HEADS_AT_ONCE = 32


class Segment(Versioned):
    """Consecutive items of a log, starting at the seq `first`.

    It hides any items from `first` on in the segments before it. A fork of an earlier release may share a segment of
    its parent's in this way, even though it is from the middle of that segment.
    """

    previous: str | None = None
    first: int
    items: str
    """The key of a blob that has the items as JSON Lines."""
    ids: tuple[str, ...]
    """The input ids that the items use."""
    id_seqs: tuple[int, ...]
    images: tuple[str, ...]
    index: Index | None = None
    """An index of the ids in this segment and all earlier ones. Only one segment in every few has it."""

    @property
    def blobs(self) -> list[str]:
        return [self.items, *self.images, *(page for table in self.index or () for page in table.pages)]

    def ids_before(self, hidden_from: float) -> dict[str, int]:
        return {used: seq for used, seq in zip(self.ids, self.id_seqs, strict=True) if seq < hidden_from}


class Head(Versioned):
    """Where a session's sealed log ends, and which run continues it."""

    session: str
    run_start: RunStart = Field(alias="checkpoint")
    run: str | None = None
    """The last run to register."""
    started: float = 0
    """When that run began."""
    sealed: bool = True
    """Whether that run has sealed, so that `run_start` covers all its items."""
    removing: float | None = None
    """A removal is about to replace this head, unless a run has begun after this time. See `removal.py`."""

    @property
    def is_empty(self) -> bool:
        """Whether the session was removed. Such a head only hides the session's runs until Temporal deletes them."""
        return self.run is None and not self.run_start.state.seq and not self.run_start.pending

    @property
    def parent(self) -> Parent | None:
        """A subagent's parent. Before the subagent has logged anything, only its opening names the parent."""
        state, opening = self.run_start.state, self.run_start.opening
        if opening and opening.child_arguments and not state.seq:
            return opening.child_arguments.parent
        return state.tree.parent


class HeadChangedError(Exception):
    """Another writer has replaced the head."""


@cache
def item_adapter() -> TypeAdapter[Item]:
    return TypeAdapter(Item)


def parse_items(lines: bytes) -> list[Item]:
    return [item_adapter().validate_json(line) for line in lines.splitlines()]


class Segments:
    def __init__(self, store: BlobStore) -> None:
        self.store = store
        self._segments: LRUCache[str, Segment] = weighted_cache(500_000, lambda segment: len(segment.ids) + 10)
        self._indexes = Indexes(store)

    async def head(self, session: str) -> Head | None:
        return await self._read_head(head_key(session))

    async def head_at(self, key: str) -> Head | None:
        """The head of the session that has this `session_key`."""
        return await self._read_head(f"heads/{key}")

    async def heads(self) -> AsyncIterator[Head | DawamError]:
        """Every session's head, or the reason that it cannot be read."""

        async def read(key: str) -> Head | DawamError | None:
            try:
                return await self._read_head(key)
            except DawamError as error:
                return error

        keys = [key for key in await self.store.keys("heads") if not key.startswith(REMOVED_HEADS)]
        for start in range(0, len(keys), _HEADS_AT_ONCE):
            for head in await asyncio.gather(*map(read, keys[start : start + _HEADS_AT_ONCE])):
                if head:
                    yield head

    async def _read_head(self, key: str) -> Head | None:
        data = await self.store.get(key)
        try:
            return None if data is None else Head.model_validate_json(data)
        except ValidationError as error:
            raise BlobError(f"blob {key} is damaged: {explain(error)}. Restore it from a backup") from None

    async def write_head(self, head: Head, check: Callable[[Head | None], Awaitable[None]] | None = None) -> None:
        """Write a session's head.

        `check` is called with exactly the head that is being replaced, or with None if there is no valid one. It can
        raise to prevent the write.
        """
        key, data = head_key(head.session), head.to_json()
        if check is None:
            await self.store.put(key, data)
            return

        async def checked(old: bytes | None) -> bytes:
            replaced = None
            with suppress(ValidationError):
                replaced = Head.model_validate_json(old or b"")
            # A put whose reply was lost is tried again, and then finds its own bytes.
            if old != data:
                await check(replaced)
            return data

        await update_blob(self.store, key, checked)

    async def replace_head(self, old: Head | None, new: Head) -> None:
        """Write a head only in place of `old`, and otherwise raise HeadChangedError."""

        async def check(stored: Head | None) -> None:
            if stored != old:
                raise HeadChangedError

        await self.write_head(new, check)

    async def delete_head(self, session: str) -> None:
        await self.store.delete(mark_key(session))
        await self.store.delete(head_key(session))

    async def append(self, previous: str | None, items: Sequence[Item], folder: str = "blobs") -> str | None:
        """Seal items as a segment that follows `previous`, and return the key of the newest segment."""
        if not items:
            return previous
        inputs = used_ids(items)
        try:
            index = await self._index_if_due(previous, items[0].seq, inputs, folder)
        except StoreUnavailableError:
            raise
        except BlobError:
            index = None  # Damage to older blobs must not prevent sealing these items.
        segment = Segment(
            previous=previous,
            first=items[0].seq,
            items=await put_blob(self.store, b"".join(item.to_json() + b"\n" for item in items), folder),
            ids=tuple(inputs),
            id_seqs=tuple(inputs.values()),
            images=tuple(blobs_in(items)),
            index=index,
        )
        return await put_blob(self.store, segment.to_json(), folder)

    async def _index_if_due(self, previous: str | None, first: int, new: dict[str, int], folder: str) -> Index | None:
        unindexed, segments = dict(new), 1
        index: Index = ()
        async for _, segment, hidden_from in self.chain(previous):
            if segment.index is not None:
                index = cut(segment.index, min(hidden_from, first))
                break
            unindexed |= segment.ids_before(min(hidden_from, first))
            segments += 1
        is_due = segments >= _INDEX_EVERY or len(unindexed) >= PAGE_IDS
        return await self._indexes.add(index, unindexed, folder) if is_due else None

    async def links(self, key: str | None) -> list[str | None]:
        """Return a segment's key and, if the store has the segment, the keys of its items and its predecessor."""
        if not (key and (data := await self.store.get(key))):
            return [key]
        segment = Segment.model_validate_json(data)
        return [key, segment.items, segment.previous]

    async def blobs(self, key: str | None) -> set[str]:
        """The keys of all the blobs that the chain needs."""
        return {blob async for own, segment, _ in self.chain(key) for blob in (own, *segment.blobs)}

    async def chain(self, key: str | None) -> AsyncIterator[tuple[str, Segment, float]]:
        """Yield each segment, newest first, with its key and the seq from which newer segments hide its items."""
        hidden_from = float("inf")
        while key:
            if (segment := self._segments.get(key)) is None:
                segment = Segment.model_validate_json(await get_blob(self.store, key))
                self._segments[key] = segment
            yield key, segment, hidden_from
            key, hidden_from = segment.previous, min(hidden_from, segment.first)

    async def items(self, segment: Segment, hidden_from: float) -> list[Item]:
        items = await asyncio.to_thread(parse_items, await get_blob(self.store, segment.items))
        return [item for item in items if item.seq < hidden_from]

    async def read(self, key: str | None, after: int = 0) -> list[Item]:
        newest_first = []
        async for _, segment, hidden_from in self.chain(key):
            newest_first.append(await self.items(segment, hidden_from))
            if segment.first <= after + 1:
                break
        return [item for items in reversed(newest_first) for item in items if item.seq > after]

    async def find_inputs(self, key: str | None, ids: Collection[str]) -> dict[str, int]:
        """The seq of each of these input ids that the chain holds."""
        found: dict[str, int] = {}
        wanted = set(ids)
        async for _, segment, hidden_from in self.chain(key):
            if segment.index is not None:
                return found | await self._indexes.find(cut(segment.index, hidden_from), wanted)
            if not wanted.isdisjoint(segment.ids):
                found |= {used: seq for used, seq in segment.ids_before(hidden_from).items() if used in wanted}
        return found


def child_key(child: str) -> str:
    return f"{CHILDREN}/{session_key(child)}"


def head_key(session: str) -> str:
    return f"heads/{session_key(session)}"


def blobs_in(items: Sequence[Item]) -> list[str]:
    """The blobs that these items refer to: images, and the chunks of files."""
    return sorted({key for item in items for key in log.blobs_of(item)})
