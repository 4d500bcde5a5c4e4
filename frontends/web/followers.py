"""One follower for each session that is being streamed, shared by all of this process's streams of that session.

A shared follower keeps the session's latest items in memory. Each reader only remembers the last seq that it has sent,
and is woken by an event when there is more. Nothing is queued for a reader, so a slow one delays no other reader, and
holds at most one page of items. A reader that is further behind than the kept items gets pages from the log itself.
"""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from itertools import takewhile

from dawam import Live
from dawam.client.client import Client
from dawam.session.errors import UnknownSessionError
from dawam.session.log import items as log

from . import redaction

KEPT_BYTES = 4 * 2**20
"""How much JSON a follower keeps, and how much a page holds. Either has at least one item, whatever its size."""


class Entry:
    """An item with its redacted JSON, which is made once for all readers."""

    def __init__(self, item: log.Item) -> None:
        self.item = item
        self.size = len(item.to_json())
        self._json: dict[bool, str] = {}

    def redacted_json(self, *, details: bool) -> str:
        if details not in self._json:
            self._json[details] = json.dumps(redaction.item(self.item, details=details))
        return self._json[details]


class SharedFollower:
    def __init__(self, client: Client, session: str) -> None:
        self.seq = 0
        self.live = Live()
        """Its text is dropped as soon as the log shows that the text's turn has ended."""
        self.readers: set[asyncio.Event] = set()
        self._client = client
        self._session = session
        self._latest: deque[Entry] = deque()
        self._size = 0
        self._turn: log.Turn | None = None
        self._page: list[Entry] = []
        self._paging = asyncio.Lock()
        self._has_read = asyncio.Event()
        self.task = asyncio.create_task(self._follow())
        self.task.add_done_callback(self._wake)

    async def ready(self) -> None:
        """Wait until the log has been read once. If the follower has failed, this raises its error."""
        await self._has_read.wait()
        if self.task.done():
            self.task.result()

    async def after(self, seq: int) -> list[Entry]:
        """Some or all of the items after a seq. If they reach `self.seq`, they end with a whole step."""
        await self.ready()
        if seq >= self.seq:
            return []
        if seq + 1 >= self._latest[0].item.seq:
            newest_first = takewhile(lambda entry: entry.item.seq > seq, reversed(self._latest))
            return list(newest_first)[::-1]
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
                    # The first list is the whole log. Left as it is, it would stay in memory until the next update.
                    update.clear()
                is_of_current_turn = self._turn is not None and self._turn.number == self.live.turn
                if not is_of_current_turn:
                    self.live = Live(
                        waiting_for=self.live.waiting_for, output=self.live.output, notice=self.live.notice
                    )
                self._wake()

    def _add(self, items: list[log.Item]) -> None:
        for item in items:
            if isinstance(item, log.Turn):
                self._turn = item
            elif isinstance(item, log.Responded | log.Compacted | log.Trial | log.Aborted | log.Forked):
                self._turn = None
            self._latest.append(entry := Entry(item))
            self.seq, self._size = item.seq, self._size + entry.size
            while self._size > KEPT_BYTES and len(self._latest) > 1:
                self._size -= self._latest.popleft().size

    def _wake(self, _: object = None) -> None:
        self._has_read.set()
        for reader in self.readers:
            reader.set()


class SharedFollowers:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._followers: dict[str, SharedFollower] = {}

    @contextmanager
    def reading(self, session: str, changed: asyncio.Event) -> Iterator[SharedFollower]:
        """The session's follower, which sets `changed` at each update. It stops when its last reader leaves."""
        follower = self._followers.get(session)
        if follower is None or follower.task.done():
            follower = self._followers[session] = SharedFollower(self._client, session)
        follower.readers.add(changed)
        try:
            yield follower
        finally:
            follower.readers.discard(changed)
            if not follower.readers:
                follower.task.cancel()
                if self._followers.get(session) is follower:
                    del self._followers[session]
