"""A process's connection to the live channel.

The channel is a set of keys. Each holds bytes, and expires unless it is written again. There are two operations: write
at an offset, and read from an offset. One timer serves all the readers and writers of a process. At each tick it makes
one exchange with the backend, for those that are due. Nobody awaits an exchange, so a backend that is down or hangs
delays nothing else, and nothing queues up for it.

A writer keeps all its bytes, and learns from each write how many the backend has. If some were lost, it sends them
again. So a key that is only appended to always holds a prefix of the same bytes, and a reader's offset stays valid
through any outage.

Waking up costs more than the work of a tick, so ticks are few. Text is written at multiples of the interval by the
wall clock, and read a moment after each. A slow write or a clock that is off delays it by at most one more interval.

The channel uses timers and no task, and stops ticking when it has nothing to serve. So there is nothing to close.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from dawam.session.errors import DawamError
from dawam.store.blobs.encryption import Keyring

REFRESH_SECONDS = 0.96
"""How often a writer renews its key. Periods are multiples of the default interval, so that they share their ticks."""
SHORTEST_LIFE = 5
"""The fewest seconds for which a key can be kept."""

_READ_LAG = 0.022
"""How long after a write of text it is read."""
_SLACK = 0.03
"""How long an entry with a period of its own may wait, to share a tick with one that streams."""
_UPDATES_A_SECOND = 800
"""A process's streams of text share this rate, so that watching hundreds of them leaves it time for its work."""
_LONGEST_SHARED_INTERVAL = 0.24
_RETRY_SECONDS = 0.5
_EARLY_SECONDS = 0.002

logger = logging.getLogger(__name__)


class ChannelError(DawamError):
    """The backend failed an exchange. The message holds no password."""


class Write(NamedTuple):
    """Writes over the bytes at an offset, unless the key is shorter than that offset. It never shortens the key."""

    key: str
    offset: int
    data: bytes
    life: float
    """The seconds until the key expires. Zero deletes it."""


class Read(NamedTuple):
    key: str
    offset: int


Results = tuple[Sequence[int], Sequence[bytes]]
"""The size of the key after each write, and the bytes of each read. A key that does not exist is empty."""


class Backend(Protocol):
    name: str
    """Where the channel is, for people to read."""
    is_local: bool
    """A local backend is called on the event loop, and any other in a thread."""

    def exchange(self, writes: Sequence[Write], reads: Sequence[Read]) -> Results:
        """Make the writes in order, and then the reads. Raises ChannelError."""


@dataclass(eq=False)
class Reader:
    key: str
    on_read: Callable[[bytes], None]
    """Is given the bytes from `offset` on, even if there are none."""
    period: float | None
    """The seconds between reads, or None to keep pace with streamed text."""
    offset: int = 0
    due: float = 0


@dataclass(eq=False)
class Writer:
    key: str
    life: float
    data: bytearray = field(default_factory=bytearray)
    fill: Callable[[], None] | None = None
    """Is called before each write, and may append to `data`."""
    period: float | None = REFRESH_SECONDS
    """The seconds between writes, or None to keep pace with streamed text."""
    stored: int = 0
    """How many of the bytes the backend should have."""
    due: float = 0
    written_at: float = -math.inf

    def next_write(self) -> Write:
        write = Write(self.key, self.stored, bytes(self.data[self.stored :]), self.life)
        self.stored = len(self.data)
        return write


EntryT = TypeVar("EntryT", bound=Reader | Writer)


class Channel:
    def __init__(self, backend: Backend, keyring: Keyring | None, interval: float) -> None:
        self.backend = backend
        self.keyring = keyring
        self.problem: str | None = None
        """Why the latest exchange failed, if it did."""
        self.interval = self._usual_interval = interval
        """The seconds between updates of a watched text. It grows while the process has very many of them."""
        self._loop = asyncio.get_running_loop()
        self._entries: dict[Reader | Writer, None] = {}
        """An ordered set."""
        self._last_writes: list[Write] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_exchanging = False
        self._retry_at = 0.0
        self._thread = ThreadPoolExecutor(1, "dawam-live")

    @property
    def is_crowded(self) -> bool:
        return self.interval > self._usual_interval

    def add(self, entry: EntryT) -> EntryT:
        """Serve a reader or a writer from now on, until it is removed."""
        self._entries[entry] = None
        self._tick_by(entry.due)
        return entry

    def hurry(self, entry: Reader | Writer) -> None:
        """Serve an entry at once, ahead of its period."""
        entry.due = 0
        self._tick_by(0)

    def remove(self, entry: Reader | Writer | None) -> None:
        """Stop serving an entry. A writer's key is left to expire."""
        if entry:
            self._entries.pop(entry, None)

    def delete(self, writer: Writer) -> None:
        self.remove(writer)
        if writer.written_at > -math.inf:
            self.write_once(Write(writer.key, 0, b"", 0))

    def write_once(self, write: Write) -> None:
        """Make a write with the next exchange. If that fails, the write is lost."""
        self._last_writes.append(write)
        self._tick_by(0)

    def _tick_by(self, when: float) -> None:
        when = max(when, self._retry_at)
        if self._is_exchanging or (self._timer and self._timer.when() <= when):
            return
        if self._timer:
            self._timer.cancel()
        # A tick serves every session, so it must not run in the context of the activity that happened to ask for it.
        self._timer = self._loop.call_at(when, self._tick, context=Context())

    def _tick(self) -> None:
        self._timer, self._is_exchanging = None, True
        now = self._loop.time() + _EARLY_SECONDS
        readers, writers = self._take_due(now)
        writes = [*self._last_writes, *(writer.next_write() for writer in writers)]
        reads = [Read(reader.key, reader.offset) for reader in readers]
        self._last_writes = []

        def finish(results: Results | ChannelError) -> None:
            try:
                self._settle(readers, writers, writes, results)
            finally:
                self._is_exchanging = False
                if self._last_writes or self._entries:
                    self._tick_by(0 if self._last_writes else min(map(_latest_tick, self._entries)))

        def exchange_in_thread() -> None:
            results = self._exchange(writes, reads)
            with suppress(RuntimeError):  # The program has ended meanwhile, and closed its loop.
                self._loop.call_soon_threadsafe(finish, results, context=Context())

        if not (writes or reads):
            finish(((), ()))
        elif self.backend.is_local:
            finish(self._exchange(writes, reads))
        else:
            self._thread.submit(exchange_in_thread)

    def _take_due(self, now: float) -> tuple[list[Reader], list[Writer]]:
        """The readers that are due, and the writers that are due and have something to send or to renew."""
        readers, writers = [], []
        streams = {entry.key for entry in self._entries if entry.period is None}
        wall = time.time() + _EARLY_SECONDS
        for entry in self._entries:
            if entry.due > now:
                continue
            if isinstance(entry, Reader):
                entry.due = now + until_multiple(
                    entry.period or self.interval, wall - (0 if entry.period else _READ_LAG)
                )
                readers.append(entry)
                continue
            entry.due = now + until_multiple(entry.period or self.interval, wall)
            if entry.fill:
                with suppress(OSError):  # One writer's trouble must not stop the timer that serves all.
                    entry.fill()
            is_stale = now - entry.written_at > REFRESH_SECONDS * 0.9
            if entry.stored < len(entry.data) or (entry.data and is_stale):
                entry.written_at = now
                writers.append(entry)
        usual = self._usual_interval
        shared = min(len(streams) / _UPDATES_A_SECOND, _LONGEST_SHARED_INTERVAL)
        self.interval = usual * max(math.ceil(shared / usual), 1)
        return readers, writers

    def _exchange(self, writes: list[Write], reads: list[Read]) -> Results | ChannelError:
        try:
            return self.backend.exchange(writes, reads)
        except ChannelError as error:
            return error

    def _settle(
        self, readers: list[Reader], writers: list[Writer], writes: list[Write], results: Results | ChannelError
    ) -> None:
        first = len(writes) - len(writers)
        if isinstance(results, ChannelError):
            for writer, write in zip(writers, writes[first:], strict=True):
                writer.stored = min(writer.stored, write.offset)
            if not self.problem:
                logger.warning("%s. Sessions go on without live text until it is back", results)
            self.problem, self._retry_at = str(results), self._loop.time() + _RETRY_SECONDS
            return
        sizes, found = results
        # A full disk fails only writes, so while there are writers, only a write shows that the trouble is over.
        if self.problem and (writers or (readers and not any(isinstance(one, Writer) for one in self._entries))):
            self.problem = None
        for writer, size in zip(writers, sizes[first:], strict=True):
            writer.stored = min(writer.stored, size)
        for reader, data in zip(readers, found, strict=True):
            if reader in self._entries:
                reader.on_read(data)


def until_multiple(period: float, wall: float) -> float:
    """Entries of the same period fall due together, however far apart they were added, and in whichever process."""
    return period - wall % period


def _latest_tick(entry: Reader | Writer) -> float:
    return entry.due + _SLACK if entry.period else entry.due
