"""One follower for each session that is being read, however many read it.

A feed keeps the latest items, and a reader is only a position. Nothing is queued for a reader, so a slow one delays
nobody and holds no more than one page. A reader that is behind what the feed keeps reads pages of the log itself.
"""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from itertools import takewhile

from dawam.client.client import Client
from dawam.session.errors import UnknownSessionError
from dawam.session.log import items as log
from dawam.store.live import Live

from . import shown

KEPT_BYTES = 4 * 2**20
"""Of the items' JSON, in a feed and in a page. Each has at least one item, whatever its size."""


class Entry:
    def __init__(self, item: log.Item) -> None:
        self.item = item
        self.size = len(item.to_json())
        self._shown: dict[bool, str] = {}

    def shown(self, *, details: bool) -> str:
        if details not in self._shown:
            self._shown[details] = json.dumps(shown.item(self.item, details=details))
        return self._shown[details]


class Feed:
    def __init__(self, client: Client, session: str) -> None:
        self.seq = 0
        self.live = Live()
        """It has text only while that text's turn is in flight."""
        self.readers: set[asyncio.Event] = set()
        self._client = client
        self._session = session
        self._latest: deque[Entry] = deque()
        self._size = 0
        self._turn: log.Turn | None = None
        self._page: list[Entry] = []
        self._paging = asyncio.Lock()
        self._begun = asyncio.Event()
        self.task = asyncio.create_task(self._follow())
        self.task.add_done_callback(self._wake)

    async def ready(self) -> None:
        """Wait until the log has been read once. If the follower has failed, this raises its error."""
        await self._begun.wait()
        if self.task.done():
            self.task.result()

    async def after(self, seq: int) -> list[Entry]:
        """The next items. If they reach `self.seq`, they end where a step ends."""
        await self.ready()
        if seq >= self.seq:
            return []
        if seq + 1 >= self._latest[0].item.seq:
            return list(takewhile(lambda entry: entry.item.seq > seq, reversed(self._latest)))[::-1]
        async with self._paging:
            if not (self._page and self._page[0].item.seq <= seq + 1 <= self._page[-1].item.seq):
                self._page = await self._read_page(seq)
            return [entry for entry in self._page if entry.item.seq > seq]

    async def _read_page(self, seq: int) -> list[Entry]:
        async with aclosing(self._client.watch(self._session, after=seq)) as updates:
            items = await anext(updates)
        if isinstance(items, Live) or not items:
            raise UnknownSessionError(self._session)
        page, room = [], KEPT_BYTES
        for item in items:
            if room <= 0 or item.seq > self.seq:
                break
            page.append(entry := Entry(item))
            room -= entry.size
        return page

    async def _follow(self) -> None:
        async with aclosing(self._client.watch(self._session)) as updates:
            async for update in updates:
                if isinstance(update, Live):
                    self.live = update
                else:
                    self._add(update)
                    # The first list is the whole log, which would be held on to until something followed it.
                    update.clear()
                if not (self._turn and self._turn.number == self.live.turn):
                    self.live = Live(waiting_for=self.live.waiting_for, output=self.live.output)
                self._wake()

    def _add(self, items: list[log.Item]) -> None:
        for item in items:
            if isinstance(item, log.Turn | log.Responded | log.Compacted | log.Trial | log.Aborted | log.Forked):
                self._turn = item if isinstance(item, log.Turn) else None
            self._latest.append(entry := Entry(item))
            self.seq, self._size = item.seq, self._size + entry.size
            while self._size > KEPT_BYTES and len(self._latest) > 1:
                self._size -= self._latest.popleft().size

    def _wake(self, _: object = None) -> None:
        self._begun.set()
        for reader in self.readers:
            reader.set()


class Feeds:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._feeds: dict[str, Feed] = {}

    @contextmanager
    def reading(self, session: str, changed: asyncio.Event) -> Iterator[Feed]:
        """The session's feed, which sets `changed` whenever it has news. It ends with its last reader."""
        feed = self._feeds.get(session)
        if feed is None or feed.task.done():
            feed = self._feeds[session] = Feed(self._client, session)
        feed.readers.add(changed)
        try:
            yield feed
        finally:
            feed.readers.discard(changed)
            if not feed.readers:
                feed.task.cancel()
                if self._feeds.get(session) is feed:
                    del self._feeds[session]
