"""Dawam on an application's own Temporal worker.

A Temporal worker has one converter, one workflow runner and one heartbeat throttle, and sessions need their own of
each. So Dawam's workers run beside the application's, on its connection.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from temporalio import activity
from temporalio import worker as temporal
from temporalio.client import Interceptor, WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from . import workflow as workflow  # Importing it in a workflow task could take longer than Temporal allows.
from .client import sending
from .client.client import Client
from .config import Config
from .session.errors import DawamError, UsageError
from .session.inputs.state import Answer
from .session.signals import Reply
from .store.blobs.base import BlobStore
from .worker import Worker
from .workers.delivery import Deliverer, telling_the_caller
from .workflows import plugin_queues
from .workflows.payloads import DEFAULT_TASK_QUEUE, Activity

_Histories = AsyncIterator[WorkflowHistory]
_Replaying = AbstractAsyncContextManager[AsyncIterator[temporal.WorkflowReplayResult]]


class Plugin(temporal.Plugin):
    """For `temporalio.worker.Worker(plugins=[...])`. It takes the options of `Client.from_temporal` and of `Worker`."""

    def __init__(
        self,
        *,
        config: Config | None = None,
        task_queue: str = DEFAULT_TASK_QUEUE,
        store: BlobStore | None = None,
        interceptors: Sequence[Interceptor] = (),
        **options: Any,
    ) -> None:
        self._queue = task_queue
        self._client_on = partial(
            Client.from_temporal, config=config, task_queue=task_queue, store=store, interceptors=interceptors
        )
        self._options = options

    def configure_worker(self, config: temporal.WorkerConfig) -> temporal.WorkerConfig:
        if config["task_queue"] == self._queue:
            raise UsageError(f"Dawam needs a queue of its own, but your worker has {self._queue!r}. Set its task_queue")
        client = self._client_on(config["client"])
        # A wrong option is reported here, where the application makes its worker.
        Worker(client, **self._options)
        courier = _Courier(client, reads_plain_json=config["client"].data_converter is DataConverter.default)
        return {**config, "activities": [*config["activities"], courier.deliver]}

    async def run_worker(self, worker: temporal.Worker, next: Callable[[temporal.Worker], Awaitable[None]]) -> None:
        """When either side ends, so does the other. The application's goes first, since its work may need sessions."""
        place = worker.client.namespace, worker.task_queue
        plugin_queues.QUEUES.append(place)
        ours, theirs = asyncio.create_task(self._serve(worker)), asyncio.ensure_future(next(worker))
        try:
            await asyncio.wait([ours, theirs], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping = asyncio.create_task(worker.shutdown())
            try:
                await theirs
            finally:
                plugin_queues.QUEUES.remove(place)
                stopping.cancel()
                ours.cancel()
                (outcome,) = await asyncio.gather(ours, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise DawamError(f"Dawam's workers on the queue {self._queue!r} failed: {outcome}") from outcome

    async def _serve(self, beside: temporal.Worker) -> None:
        await Worker(self._client_on(beside.client), **self._options).run()

    def configure_replayer(self, config: temporal.ReplayerConfig) -> temporal.ReplayerConfig:
        return config

    def run_replayer(
        self,
        replayer: temporal.Replayer,
        histories: _Histories,
        next: Callable[[temporal.Replayer, _Histories], _Replaying],
    ) -> _Replaying:
        return next(replayer, histories)


class _Courier:
    """The activity of `workflow.ask`. It runs on the application's worker, which alone has that workflow's codec."""

    def __init__(self, client: Client, *, reads_plain_json: bool) -> None:
        self._client = client
        self._reads_plain_json = reads_plain_json

    @activity.defn(name=Activity.PLUGIN_DELIVER)
    async def deliver(self, request: dict[str, Any]) -> dict[str, Any]:
        """Deliver an input, or fetch a piece of the answer to one."""
        if "answer_to" in request:
            return (await self._piece(**request)).model_dump()
        if not self._reads_plain_json:
            # The session's signal would bypass the application's codec, which may refuse it or exist to hide its text.
            request["input"]["reply_to"]["empty"] = True
        deliverer = Deliverer(self._client._connection)
        return (await deliverer.deliver(request | {"task_queue": self._client._task_queue})).model_dump()

    async def _piece(self, session: str, answer_to: str, after: int) -> Reply:
        """Fails while the session works on the input, so that Temporal tries again later."""
        with telling_the_caller():
            # In this order, or a session that answers and closes in between would seem to have left the input.
            is_open = (await sending.locate(self._client._connection, session)).is_open
            answer = await self._client.answer(session, answer_to)
            if answer.state == "unknown":
                raise DawamError("it no longer has the input, as after a removal. Ask again")
            if answer.state == "pending" and not is_open:
                raise DawamError("its workflow was terminated or has failed. Any input resumes it")
        if answer.state == "pending":
            raise ApplicationError("no answer yet", type="Pending", category=ApplicationErrorCategory.BENIGN)
        return Reply.of(answer_to, Answer(state=answer.state, text=answer.text[after:]))
