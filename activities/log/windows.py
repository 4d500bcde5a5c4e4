"""A worker's cache of log windows, which saves reading the log again for every request to the model.

A window is the part of a log that requests are built from: the current branch, from the first item that its last
compaction keeps. The Record activity extends a cached window with each batch of items.

Another worker may have recorded some batches, and a workflow task may fail after Record has run. So a cached window
cannot be trusted by its length. Each batch has a digest, which covers its items and the digest before it. A window is
extended only by the batch that follows its last digest, and is used only for a position whose digest it has seen.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from dawam.session.log.items import Compacted, Forked, Item
from dawam.store.cache import weighted_cache
from dawam.workflows.payloads import Batch

_CACHE_BYTES = 64 * 2**20
_ITEM_OVERHEAD_BYTES = 1000
_DIGESTS_KEPT = 100


@dataclass
class _Window:
    items: list[Item]
    digests: deque[str]
    size: int
    """An estimate of the items' memory, in bytes."""


class WindowCache:
    def __init__(self) -> None:
        self._windows: LRUCache[str, _Window] = weighted_cache(_CACHE_BYTES, lambda window: window.size)

    def get(self, session: str, digest: str) -> list[Item] | None:
        """The cached items, if they include the batch with this digest. Later items may follow that batch."""
        window = self._windows.get(session)
        return window.items if window and digest in window.digests else None

    def put(self, session: str, digest: str, items: list[Item]) -> None:
        self._windows[session] = _Window(items, deque([digest], maxlen=_DIGESTS_KEPT), _size(items))

    def extend(self, session: str, batch: Batch) -> None:
        """Add a batch to the session's window, or drop the window if the batch does not continue it."""
        window = self._windows.get(session)
        if window is None:
            return
        if window.digests[-1] != batch.parent or any(isinstance(item, Forked) for item in batch.items):
            self.forget(session)
            return
        window.items += batch.items
        window.digests.append(batch.digest)
        window.size += _size(batch.items)
        for compaction in batch.items:
            if isinstance(compaction, Compacted):
                window.items = [item for item in window.items if item.seq >= compaction.keep_from]
                window.size = _size(window.items)
        self._windows[session] = window  # The cache weighs a value only when it is set.

    def forget(self, session: str) -> None:
        self._windows.pop(session, None)


def _size(items: Sequence[Item]) -> int:
    return sum(len(item.to_json()) + _ITEM_OVERHEAD_BYTES for item in items)
