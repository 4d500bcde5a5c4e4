"""When each session with `expire_after` is due, kept so that a worker finds what is due without reading any session.

This is in the store and not in a Temporal timer. A timer needs a worker on its own queue, and the queue of a session
that `dawam run` started has none once the command has ended. Any worker of the store can act on these keys:

    expiry/SESSION               The session's id, its `expire_after`, and the time of its last input.
    expiries/DAY/TIMExSESSION    A reminder to look at that session at that time. It holds a lease while someone does.
    stamps/expiries              The days that have reminders. This is all that a worker reads while nothing is due.

A reminder is only a hint, so one that is early, or is there twice, does no harm. `client/expiring.py` decides.
"""

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from dawam.session.errors import BlobError
from dawam.session.record import Versioned
from dawam.store.blobs.base import BlobStore, session_key, update_blob

from .segments import Segments

logger = logging.getLogger("dawam")

_DAYS_KEY = "stamps/expiries"
DAY_SECONDS = 86400
_UNSENT_SECONDS = 7 * DAY_SECONDS


class Expiry(Versioned):
    session: str
    after: float
    last_input: float
    is_unsent: bool = False
    """The session had not begun. This is then the expiry of what was stored for it, in case it never does."""

    @property
    def due(self) -> float:
        return self.last_input + self.after


@dataclass(frozen=True, order=True)
class Reminder:
    due: int
    session_key: str

    @classmethod
    def of(cls, session: str, due: float) -> Self:
        return cls(math.ceil(due), session_key(session))

    @property
    def day(self) -> int:
        return self.due // DAY_SECONDS

    @property
    def key(self) -> str:
        return f"expiries/{self.day}/{self.due}x{self.session_key}"


class _TakenError(Exception):
    pass


async def read(store: BlobStore, key: str) -> Expiry | None:
    """The expiry of the session that has this `session_key`."""
    data = await store.get(f"expiry/{key}")
    return Expiry.model_validate_json(data) if data else None


async def restart(store: BlobStore, session: str, after: float, *, is_unsent: bool = False) -> None:
    """Make the session expire `after` seconds from now. With 0, it no longer expires."""
    key, new = session_key(session), None
    old = await read(store, key)
    if after:
        expiry = Expiry(session=session, after=after, last_input=time.time(), is_unsent=is_unsent)
        await store.put(f"expiry/{key}", expiry.to_json())
        await remind(store, new := Reminder.of(session, expiry.due))
    elif old:
        await store.delete(f"expiry/{key}")
    if old and (outdated := Reminder.of(session, old.due)) != new:
        await store.delete(outdated.key)


async def postpone(store: BlobStore, session: str) -> None:
    """Call this before storing a part of an input, or an expiry could delete that part before the input is sent.

    If the session never begins, the part has no labels by which an erasure could find it, so it expires too.
    """
    expiry = await read(store, session_key(session))
    if expiry and not expiry.is_unsent:
        await restart(store, session, expiry.after)
        return
    with suppress(BlobError):  # A damaged head is one of a session that has begun.
        head = await Segments(store).head(session)
        if head is None or head.is_empty:
            await restart(store, session, _UNSENT_SECONDS, is_unsent=True)


async def remind(store: BlobStore, reminder: Reminder) -> None:
    if reminder.day not in await _days(store):
        await _change_days(store, lambda days: days | {reminder.day})
    await store.put(reminder.key, b"0")


async def reminders(store: BlobStore, until: float) -> list[Reminder]:
    """The reminders that are due by that time, earliest first."""
    found = []
    for day in sorted(day for day in await _days(store) if day * DAY_SECONDS <= until):
        try:
            keys = await store.keys(f"expiries/{day}")
        except PermissionError as error:
            logger.warning("some sessions cannot expire: %s", error)
            continue
        found += [Reminder(int(due), key) for due, key in (one.rpartition("/")[2].split("x") for one in keys)]
        # A worker whose clock is behind may still add a reminder to yesterday.
        if not keys and day < until // DAY_SECONDS - 1:
            await _change_days(store, lambda days: days - {day})  # noqa: B023
    return sorted(one for one in found if one.due <= until)


async def take(store: BlobStore, reminder: Reminder, seconds: float) -> bool:
    """Lease a reminder, so that other workers leave it alone. Returns False if it is gone, or another has it."""

    async def leased(old: bytes | None) -> bytes:
        if old is None or float(old) > time.time():
            raise _TakenError
        return repr(time.time() + seconds).encode()

    try:
        await update_blob(store, reminder.key, leased)
    except _TakenError:
        return False
    return True


async def _days(store: BlobStore) -> set[int]:
    return set(json.loads(await store.get(_DAYS_KEY) or "[]"))


async def _change_days(store: BlobStore, change: Callable[[set[int]], set[int]]) -> None:
    async def changed(old: bytes | None) -> bytes:
        return json.dumps(sorted(change(set(json.loads(old or "[]"))))).encode()

    await update_blob(store, _DAYS_KEY, changed)
