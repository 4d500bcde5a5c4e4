"""An index of the input ids that a log has used, so that an id can be found without reading the log.

An index is a small log-structured merge tree: a few immutable tables, each under half the size of the one before. New
ids make a new table, and the latest tables are merged into it unless they are much larger. An id's hash picks its page
in a table, so a search reads one page of each table.
"""

import zlib
from collections.abc import Collection, Mapping

from cachetools import LRUCache
from pydantic import TypeAdapter

from dawam.session.record import Record
from dawam.store.blobs.base import BlobStore, get_blob, put_blob
from dawam.store.cache import weighted_cache

PAGE_IDS = 1000
_PAGE = TypeAdapter(dict[str, int])


class Table(Record):
    count: int
    pages: tuple[str, ...]
    """The keys of the blobs that map ids to their seqs."""
    before: int
    """Entries with this seq or a later one are ignored. A fork lowers it, and so can share its parent's pages."""


Index = tuple[Table, ...]


def cut(index: Index, before: float) -> Index:
    """The same index without the entries from the seq `before` on."""
    return tuple(table.model_copy(update={"before": min(table.before, before)}) for table in index)


class Indexes:
    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._pages: LRUCache[str, dict[str, int]] = weighted_cache(200 * PAGE_IDS, lambda page: len(page) + 10)

    async def find(self, index: Index, ids: Collection[str]) -> dict[str, int]:
        """The seq of each of these ids that the index holds."""
        found: dict[str, int] = {}
        for table in index:
            for one in ids:
                page = await self._page(table.pages[_page_number(one, len(table.pages))])
                if page.get(one, table.before) < table.before:
                    found.setdefault(one, page[one])
        return found

    async def add(self, index: Index, ids: Mapping[str, int], folder: str) -> Index:
        """Return an index that also has these ids. Its new pages are written to `folder`."""
        if not ids:
            return index
        tables, merged = list(index), dict(ids)
        while tables and tables[-1].count <= max(2 * len(merged), PAGE_IDS):
            table = tables.pop()
            for key in table.pages:
                merged |= {one: seq for one, seq in (await self._page(key)).items() if seq < table.before}
        pages: list[dict[str, int]] = [{} for _ in range(0, len(merged), PAGE_IDS)]
        for one, seq in merged.items():
            pages[_page_number(one, len(pages))][one] = seq
        keys = [await put_blob(self._store, _PAGE.dump_json(page), folder) for page in pages]
        return *tables, Table(count=len(merged), pages=tuple(keys), before=max(merged.values()) + 1)

    async def _page(self, key: str) -> dict[str, int]:
        if (page := self._pages.get(key)) is None:
            page = _PAGE.validate_json(await get_blob(self._store, key))
            self._pages[key] = page
        return page


def _page_number(input_id: str, pages: int) -> int:
    return zlib.crc32(input_id.encode(errors="replace")) % pages
