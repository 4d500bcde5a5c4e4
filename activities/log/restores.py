"""Noticing that the store was restored from a backup that is older than an open run.

Such a run refers to blobs that are gone: the segment that it began from, or large payloads of its own history. It could
not seal its log, and perhaps not even be replayed. So it is terminated, and a new run takes its place in the same
request. That opens the session as after any termination, from the restored head and the histories since.

A worker's caches would hide the loss until the run ends, so the store is also asked whenever a step takes an input.

To a worker that was given the wrong store, every run looks like this. So a store has an id, which its backups keep and
which each session has in its memo. With another store, a run is replaced only if that would lose nothing.

A run may lack nothing, and yet the restored head is from before it began. If its history were then deleted, nothing
would show that it had existed, and the log would have no gap note. So it rolls over, which writes the head.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from cachetools import LRUCache
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from dawam.session.context.builder import Context
from dawam.session.context.messages import AssistantMessage, Message
from dawam.session.errors import BlobError, DawamError, StoreUnavailableError
from dawam.store.blobs.base import BlobStore, update_blob
from dawam.store.blobs.codec import get_if_present, large_payloads
from dawam.store.log.reader import Logs
from dawam.workflows.payloads import STORE_MEMO, WORKFLOW
from dawam.workflows.scheduling import task_timeout

_ID_KEY = "stamps/store"
_OTHER_STORE = (
    "this worker's store is not the one that holds the session. Check its DAWAM_STORE and DAWAM_HOME. If that store is "
    "lost for good, terminate the workflow, and the next input goes on after a gap"
)
_PATIENCE = 2
_QUIET_SECONDS = 5
"""One run may lack many payloads, and their reports must not end the run that has replaced it."""

logger = logging.getLogger(__name__)


async def load_images(store: BlobStore, context: Context) -> tuple[list[Message], dict[str, bytes]]:
    """A request's messages and images. No history holds an image, so one that the store has lost becomes a note."""
    images: dict[str, bytes] = {}
    messages: list[Message] = []
    has_changed = False
    for message in context.messages:
        if isinstance(message, AssistantMessage):
            messages.append(replace(message, rebased=True) if has_changed else message)
        elif message.images:
            for key in {image.blob for image in message.images} - images.keys():
                if (data := await get_if_present(store, key)) is not None:
                    images[key] = data
            notes = [f"[The image {one.name} has been lost]" for one in message.images if one.blob not in images]
            kept = [image for image in message.images if image.blob in images]
            messages.append(replace(message, text="\n".join([message.text, *notes]), images=kept))
            has_changed = has_changed or bool(notes)
        else:
            messages.append(message)
    return messages, images


class Restores:
    def __init__(self, temporal: Client, logs: Logs) -> None:
        self._temporal = temporal
        self._logs = logs
        self.payloads = large_payloads(temporal)
        self._replaced_at: LRUCache[str, float] = LRUCache(1000)
        self._store_id: str | None = None

    async def store_id(self) -> str:
        async def kept_or_new(present: bytes | None) -> bytes:
            return present or uuid.uuid4().hex.encode()

        store = self._logs.segments.store
        while self._store_id is None:
            if found := await store.get(_ID_KEY):
                self._store_id = found.decode()
            else:
                await update_blob(store, _ID_KEY, kept_or_new)
        return self._store_id

    async def require_segment(self, segment: str | None) -> None:
        """For an activity of the run that began from this segment. One that the head names is only damaged."""
        segments, session = self._logs.segments, activity.info().workflow_id or ""
        head = await segments.head(session) if segment else None
        if segment and not (head and head.run_start.segment == segment) and await segments.store.get(segment) is None:
            raise await self.replace_this_run()

    @asynccontextmanager
    async def reading(self, segment: str | None) -> AsyncIterator[None]:
        """The store may also be restored between `require_segment` and the reading."""
        try:
            yield
        except BlobError:
            await self.require_segment(segment)
            raise

    @asynccontextmanager
    async def opening(self, session: str) -> AsyncIterator[None]:
        """A blob that is missing is damage only if the head has stayed the same."""
        head = await self._logs.segments.head(session)
        try:
            yield
        except BlobError:
            if await self._logs.segments.head(session) != head:
                raise ApplicationError("the store was restored while the session was being opened") from None
            raise

    async def check(self, segment: str | None) -> bool:
        """As `require_segment`, with the run's large payloads too. Returns whether the head fails to name this run.

        A store that is away holds no step up.
        """
        session = activity.info().workflow_id or ""
        with suppress(DawamError, OSError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self._require_payloads()
                head = await self._logs.segments.head(session)
                if head and head.run == activity.info().workflow_run_id:
                    return False
                await self.require_segment(segment)
                latest = await self._logs.history.describe(session)
                return latest is not None and await _store_of(latest) == await self.store_id()
        return False

    async def _require_payloads(self) -> None:
        """Those that this worker remembers may be of a removed session that had the same id."""
        session, run_id = activity.info().workflow_id or "", activity.info().workflow_run_id or ""
        if await self.payloads.has_lost_any(session):
            if (run := await self._logs.history.read(session, run_id)) and run.damage:
                raise await self.replace_this_run()
            self.payloads.forget(session)

    async def replace_this_run(self) -> ApplicationError:
        """Returns the error with which the activity is to end."""
        await self._replace(activity.info().workflow_id or "", activity.info().workflow_run_id)
        return ApplicationError("the store is older than this run", non_retryable=True)

    async def payload_is_missing(self, session: str) -> None:
        """The worker cannot read a workflow task or an activity's argument, so no activity will notice."""
        if time.time() - (self._replaced_at.get(session) or 0) > _QUIET_SECONDS:
            self._replaced_at[session] = time.time()
            with suppress(RPCError, StoreUnavailableError):  # Temporal hands the task out again.
                await self._replace(session)

    async def _replace(self, session: str, run: str | None = None) -> None:
        latest = await self._logs.history.describe(session)
        if not latest or latest.close_time or latest.workflow_type != WORKFLOW or run not in (None, latest.run_id):
            return
        is_of_another_store = await _store_of(latest) not in (None, await self.store_id())
        if is_of_another_store and (await self._logs.view(session)).gap:
            raise StoreUnavailableError(_OTHER_STORE)
        logger.warning("the store lacks blobs of session %r, which is rebuilt from Temporal's histories", session)
        await self._temporal.start_workflow(
            WORKFLOW,
            id=session,
            task_queue=latest.task_queue,
            task_timeout=task_timeout(latest.task_queue),
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )


async def _store_of(run: WorkflowExecutionDescription) -> str | None:
    """The id of the session's store. It is unknown during the first step, and in runs of earlier releases."""
    return await run.memo_value(STORE_MEMO, None, type_hint=str)
