"""Claims in the blob store, by which an operation that needs no workspace starts at most once, on any host.

The claim is a key that is written only if it is absent. Whoever writes it runs the operation, and then stores the
outcome under a second key. Any other host that is sent the operation finds the claim taken, and waits for that outcome.

A store has no lock that a dead process would free. So the claim has a lease, which its owner renews while it works. If
the lease runs out with no outcome, the operation is lost. The lease decides only how long others wait. It never lets
them start the work, so a slow owner or a wrong clock cannot cause a second start.

An outcome is deleted some time after it has reached the log (cleanup.py). The claim stays until its session is removed.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from dawam.activities.background import in_background
from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.errors import BlobError, StoreUnavailableError
from dawam.session.record import Versioned
from dawam.store.blobs.base import BlobStore, claim_folder, outcome_folder, put_if_absent, session_key

from .claim import LOST, NOT_STOPPED

_POLL_SECONDS = 0.25
_RELEASE_SECONDS = 2


class StoreClaim(Versioned):
    host: str
    until: float
    """When the lease runs out."""


def outcome_key(session: str, operation_id: str) -> str:
    return f"{outcome_folder(session)}/{session_key(operation_id)}"


class StoreClaims:
    def __init__(self, store: BlobStore, host: str, lease_seconds: float) -> None:
        self._store = store
        self._host = host
        self._lease_seconds = lease_seconds

    async def is_taken(self, assignment: Assignment) -> bool:
        return await self._read(assignment) is not None

    async def take(self, assignment: Assignment, is_cancelled: Callable[[], bool]) -> Outcome | None:
        """Claim the operation and return None. If it was claimed before, wait for its outcome, which may be `lost`.

        The caller holds the operation's lock on this host. So an earlier owner on this host is known to be dead.
        """
        earlier = None
        while True:
            with suppress(StoreUnavailableError):
                if earlier is None and await put_if_absent(self._store, _key(assignment), self._lease()):
                    return None
                earlier = await self._read(assignment)
                if outcome := await self._store.get(outcome_key(assignment.session, assignment.operation.id)):
                    return Outcome.model_validate_json(outcome)
                if earlier and (earlier.host == self._host or earlier.until < time.time()):
                    return Outcome(state="lost", error=LOST)
            if is_cancelled():
                return Outcome(state="cancelled", error=NOT_STOPPED)
            await asyncio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def renewing(self, assignment: Assignment) -> AsyncIterator[None]:
        """Renew the lease during the block. A worker that gives the work up ends the lease, so that nobody waits."""

        async def renew() -> None:
            while True:
                await asyncio.sleep(self._lease_seconds / 3)
                with suppress(BlobError, OSError):
                    await self._store.put(_key(assignment), self._lease())

        try:
            async with in_background(renew()):
                yield
        except asyncio.CancelledError:
            with suppress(BlobError, OSError):  # TimeoutError is an OSError.
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self._store.put(_key(assignment), StoreClaim(host=self._host, until=0).to_json())
            raise

    async def save(self, assignment: Assignment, outcome: Outcome) -> None:
        await self._store.put(outcome_key(assignment.session, assignment.operation.id), outcome.to_json())

    async def _read(self, assignment: Assignment) -> StoreClaim | None:
        data = await self._store.get(_key(assignment))
        return None if data is None else StoreClaim.model_validate_json(data)

    def _lease(self) -> bytes:
        return StoreClaim(host=self._host, until=time.time() + self._lease_seconds).to_json()


def _key(assignment: Assignment) -> str:
    return f"{claim_folder(assignment.session)}/{session_key(assignment.operation.id)}"
