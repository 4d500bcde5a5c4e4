"""Sealed logs: chains of immutable segments, and for each session one head that points to its newest."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from functools import cache

from pydantic import TypeAdapter, ValidationError

from ..session.errors import BlobError, DawamError
from ..session.items import Item, Resulted, input_id
from ..session.record import Versioned, explain
from ..workflows.payloads import Checkpoint
from .blobs import BlobStore, get_blob, put_blob, session_key
from .lru import Lru


class Segment(Versioned):
    """A stretch of a log. It hides what `previous` holds from `first` on, which is how a fork shares its parent's."""

    previous: str | None = None
    first: int
    items: str
    """A blob of JSON Lines."""
    ids: tuple[str, ...]
    """The input ids that its items use up."""
    id_seqs: tuple[int, ...]
    images: tuple[str, ...]


class Head(Versioned):
    session: str
    checkpoint: Checkpoint
    run: str | None = None
    """The last run to register."""
    started: float = 0
    """When that run began."""
    sealed: bool = True
    """Whether all that run's items are in the checkpoint."""

    @property
    def is_empty(self) -> bool:
        """The session was removed, and this only hides its runs until Temporal has deleted them."""
        return self.run is None and not self.checkpoint.state.seq and not self.checkpoint.mail


@cache
def item_adapter() -> TypeAdapter[Item]:
    return TypeAdapter(Item)


def parse_items(lines: bytes) -> list[Item]:
    return [item_adapter().validate_json(line) for line in lines.splitlines()]


class Segments:
    def __init__(self, store: BlobStore) -> None:
        self.store = store
        self._segments: Lru[Segment] = Lru(500_000)

    async def head(self, session: str) -> Head | None:
        return await self._read_head(_head_key(session))

    async def heads(self, but: str | None = None) -> AsyncIterator[Head | DawamError]:
        """Every session's head, or the reason that it cannot be read."""
        for key in await self.store.keys("heads"):
            try:
                if (but is None or key != _head_key(but)) and (head := await self._read_head(key)):
                    yield head
            except DawamError as error:
                yield error

    async def _read_head(self, key: str) -> Head | None:
        data = await self.store.get(key)
        try:
            return None if data is None else Head.model_validate_json(data)
        except ValidationError as error:
            raise BlobError(f"blob {key} is damaged: {explain(error)}. Restore it from a backup") from None

    async def write_head(self, head: Head) -> None:
        await self.store.put(_head_key(head.session), head.to_json())

    async def delete_head(self, session: str) -> None:
        await self.store.delete(_head_key(session))

    async def append(self, previous: str | None, items: Sequence[Item]) -> str | None:
        """Seal items behind a segment, and return the newest segment."""
        if not items:
            return previous
        inputs = {used: item.seq for item in items if (used := input_id(item))}
        segment = Segment(
            previous=previous,
            first=items[0].seq,
            items=await put_blob(self.store, b"".join(item.to_json() + b"\n" for item in items)),
            ids=tuple(inputs),
            id_seqs=tuple(inputs.values()),
            images=tuple(images_of(items)),
        )
        return await put_blob(self.store, segment.to_json())

    async def chain(self, key: str | None) -> AsyncIterator[tuple[str, Segment, float]]:
        """Newest first: each segment's key, the segment, and the seq from which newer ones hide it."""
        hidden = float("inf")
        while key:
            if (segment := self._segments.get(key)) is None:
                segment = Segment.model_validate_json(await get_blob(self.store, key))
                self._segments.put(key, segment, len(segment.ids) + 10)
            yield key, segment, hidden
            key, hidden = segment.previous, min(hidden, segment.first)

    async def items(self, segment: Segment, hidden: float) -> list[Item]:
        items = await asyncio.to_thread(parse_items, await get_blob(self.store, segment.items))
        return [item for item in items if item.seq < hidden]

    async def read(self, key: str | None, after: int = 0) -> list[Item]:
        stretches = []
        async for _, segment, hidden in self.chain(key):
            stretches.append(await self.items(segment, hidden))
            if segment.first <= after + 1:
                break
        return [item for items in reversed(stretches) for item in items if item.seq > after]

    async def find_inputs(self, key: str | None, ids: Collection[str]) -> dict[str, int]:
        """The seq of each of these input ids that the chain holds."""
        found: dict[str, int] = {}
        wanted = set(ids)
        async for _, segment, hidden in self.chain(key):
            if not wanted.isdisjoint(segment.ids):
                pairs = zip(segment.ids, segment.id_seqs, strict=True)
                found |= {used: seq for used, seq in pairs if used in wanted and seq < hidden}
        return found


def _head_key(session: str) -> str:
    return f"heads/{session_key(session)}"


def images_of(items: Sequence[Item]) -> list[str]:
    """The blobs that these items refer to."""
    return sorted({image.blob for item in items if isinstance(item, Resulted) for image in item.images or ()})
