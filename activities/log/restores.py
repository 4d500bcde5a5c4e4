"""Recovering when the blob store was restored from a backup that is older than an open run.

Such a run may refer to blobs that are gone: the segment that it began from, or large payloads of its own history. It
could not seal its log, and perhaps could not even be replayed. So the worker terminates it and starts a new run, in one
request to Temporal. The new run opens the session as after any termination, from the restored head and the histories
that Temporal still has.

A worker notices the loss when an activity fails to read a blob, or when the codec cannot find a payload. Its caches
could hide the loss until the run ends, so Record also checks the store whenever a step accepts an input.

Two cases need care:

- To a worker that was given the wrong store, every run seems to have lost its blobs. So each store has an id, which its
  backups keep and which each session has in its memo. If the ids differ, a run is replaced only when that would leave
  no gap in the log.
- A run may have all its blobs, while the restored head dates from before the run began. If the run's history were then
  deleted, nothing would show that the run had existed, and the log would lose items with no gap note. So Record reports
  `head_is_old`, and the run rolls over, which writes the head again.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cachetools import LRUCache
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from dawam.session.errors import BlobError, DawamError, StoreUnavailableError
from dawam.store.blobs.base import STORE_ID_KEY, update_blob
from dawam.store.blobs.codec import large_payloads
from dawam.store.log.history import memo_after
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import STORE_MEMO, WORKFLOW
from dawam.workflows.scheduling import task_timeout

from .common import this_run, this_session

_OTHER_STORE = (
    "this worker's store is not the one that holds the session. Check its DAWAM_STORE and DAWAM_HOME. If that store is "
    "lost for good, terminate the workflow, and the next input goes on after a gap"
)
_CHECK_TIMEOUT_SECONDS = 2
_QUIET_SECONDS = 5
"""One run may lack many payloads. Further reports are ignored this long, or they would terminate its replacement."""

logger = logging.getLogger(__name__)


class Restores:
    def __init__(self, temporal: Client, logs: Logs) -> None:
        self._temporal = temporal
        self._logs = logs
        self.payloads = large_payloads(temporal)
        self._replaced_at: LRUCache[str, float] = LRUCache(1000)
        self._store_id: str | None = None

    async def store_id(self) -> str:
        """The id of this worker's store. The first worker to ask creates it."""

        async def kept_or_new(present: bytes | None) -> bytes:
            return present or uuid.uuid4().hex.encode()

        store = self._logs.segments.store
        while self._store_id is None:
            if found := await store.get(STORE_ID_KEY):
                self._store_id = found.decode()
            else:
                await update_blob(store, STORE_ID_KEY, kept_or_new)
        return self._store_id

    async def require_segment(self, segment: str | None) -> None:
        """Replace the current activity's run if a restore has removed the segment that the run began from."""
        if not segment:
            return
        head = await self._logs.segments.head(this_session())
        if head and head.run_start.segment == segment:
            return  # If the head's own segment is missing, the store is damaged, and a new run would not help.
        if await self._logs.segments.store.get(segment) is None:
            raise await self.replace_this_run()

    @asynccontextmanager
    async def reading(self, segment: str | None) -> AsyncIterator[None]:
        """Wrap a read of the log, since the store may also be restored just after `require_segment`."""
        try:
            yield
        except BlobError:
            await self.require_segment(segment)
            raise

    @asynccontextmanager
    async def opening(self, session: str) -> AsyncIterator[None]:
        """Wrap the reads of Open. If a blob is missing and the head has changed too, a retry will find the new head."""
        head = await self._logs.segments.head(session)
        try:
            yield
        except BlobError:
            if await self._logs.segments.head(session) != head:
                raise ApplicationError("the store was restored while the session was being opened") from None
            raise

    async def check_store(self, segment: str | None) -> bool:
        """Replace this run if the store has lost its segment or payloads. Return whether the head must be rewritten.

        If the store is slow or unavailable, the check is skipped, so that it never blocks a step.
        """
        session = this_session()
        with suppress(DawamError, OSError, TimeoutError):
            async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                await self._require_payloads()
                head = await self._logs.segments.head(session)
                if head and head.run == this_run():
                    return False
                await self.require_segment(segment)
                latest = await self._logs.history.describe(session)
                return latest is not None and await _store_of(latest) == await self.store_id()
        return False

    async def _require_payloads(self) -> None:
        session = this_session()
        if await self.payloads.has_lost_any(session):
            # The lost payloads may belong to a removed session with the same id, so check this run's own history.
            if (run := await self._logs.history.read(session, this_run())) and run.damage:
                raise await self.replace_this_run()
            self.payloads.forget(session)

    async def replace_this_run(self) -> ApplicationError:
        """Start a new run in place of this one, and return the error that the current activity should raise."""
        await self._replace(this_session(), this_run())
        return ApplicationError("the store is older than this run", non_retryable=True)

    async def payload_is_missing(self, session: str) -> None:
        """The codec calls this. A workflow task or an argument that cannot be decoded never reaches an activity."""
        if time.time() - (self._replaced_at.get(session) or 0) > _QUIET_SECONDS:
            self._replaced_at[session] = time.time()
            with suppress(RPCError, StoreUnavailableError):  # Temporal will retry the task.
                await self._replace(session)

    async def _replace(self, session: str, run: str | None = None) -> None:
        latest = await self._logs.history.describe(session)
        if not latest or latest.close_time or latest.workflow_type != WORKFLOW:
            return
        if run is not None and run != latest.run_id:
            return  # It has been replaced already.
        is_of_another_store = await _store_of(latest) not in (None, await self.store_id())
        if is_of_another_store and (await self._logs.view(session)).gap:
            raise StoreUnavailableError(_OTHER_STORE)
        logger.warning("the store lacks blobs of session %r, which is rebuilt from Temporal's histories", session)
        await self._temporal.start_workflow(
            WORKFLOW,
            id=session,
            task_queue=latest.task_queue,
            task_timeout=task_timeout(latest.task_queue),
            memo=memo_after(latest),
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )


async def _store_of(run: WorkflowExecutionDescription) -> str | None:
    """The id of the session's store. It is unknown during the first step, and in runs of earlier releases."""
    return await run.memo_value(STORE_MEMO, None, type_hint=str)
