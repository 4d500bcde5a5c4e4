"""What the store knows about runs that nothing in Temporal links to.

Temporal does not link a run to the one before it, unless the earlier run continued as new. Dawam's senders note that
link themselves, but a plain Temporal client does not. So when a plain client starts a run, other runs may be hidden
between it and the head. There are two ways for that to happen:

1. A run was terminated before any worker registered it. Its signals are in no log.
2. The store was restored from a backup, and the session had run and closed again since the backup.

Only Temporal's index knows of such runs, and it is too scarce to ask at every start. So workers ask it for all sessions
at once, in the background: see `activities/orphans/inputs.py`. Three kinds of record join that sweep to the readers:

- A mark says that a session has a run which its head may not know. A reader that finds one lists the session's runs.
- An `UncheckedStart` says that a run opened without a listing. The sweep looks for what it missed.
- `LastSweep` says when the sweep last ran. An old one means that no worker ran or that the store was restored, so marks
  may be missing. It exists only once a plain client has started a run.
"""

import time

from dawam.session.record import Record
from dawam.store.blobs.base import BlobStore, session_key, update_blob

STALE_SECONDS = 60


class UncheckedStart(Record):
    """A run opened as if none had begun between `since` and its own start, `until`."""

    session: str
    since: float
    until: float
    opened: float


class LastSweep(Record):
    at: float = 0
    listed: float = 0
    """The runs that were terminated before this time have their marks."""

    @property
    def is_stale(self) -> bool:
        return time.time() - self.at > STALE_SECONDS


def mark_key(session: str) -> str:
    return f"hidden/{session_key(session)}"


class HiddenRuns:
    def __init__(self, store: BlobStore, namespace: str) -> None:
        self._store = store
        self._starts = f"unchecked/{session_key(namespace)}"
        self._last_sweep = f"stamps/sweep-{session_key(namespace)}"

    async def mark(self, session: str, started: float) -> None:
        """A mark holds the newest such run's start time, so it stops counting once the head has passed that."""

        async def newest(old: bytes | None) -> bytes:
            return repr(max(started, float(old or 0))).encode()

        await update_blob(self._store, mark_key(session), newest)

    async def is_marked(self, session: str, since: float) -> bool:
        return float(await self._store.get(mark_key(session)) or 0) > since

    async def add_start(self, run: str, start: UncheckedStart) -> None:
        await self._store.put(f"{self._starts}/{run}", start.to_json())

    async def starts(self) -> dict[str, UncheckedStart]:
        """By their keys in the store."""
        found = {key: await self._store.get(key) for key in await self._store.keys(self._starts)}
        return {key: UncheckedStart.model_validate_json(data) for key, data in found.items() if data}

    async def last_sweep(self) -> LastSweep | None:
        data = await self._store.get(self._last_sweep)
        return LastSweep.model_validate_json(data) if data else None

    async def set_last_sweep(self, sweep: LastSweep) -> None:
        await self._store.put(self._last_sweep, sweep.to_json())
