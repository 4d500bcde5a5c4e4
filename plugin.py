"""`dawam.Plugin`, which runs Dawam beside an application's own Temporal worker.

A Temporal worker has one data converter, one workflow runner and one heartbeat throttle, and sessions need their own of
each. So the plugin does not add the session workflow to the application's worker. It starts a whole `dawam.Worker`
beside it, on the same connection but on another task queue, and the two stop together.

The application's worker gains one activity, which is the other half of `dawam.workflow.ask`. It has to run there,
because only that worker has the converter and codec of the workflow that asks.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from temporalio import activity
from temporalio import worker as temporal
from temporalio.client import ClientConfig, Interceptor
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.plugin import SimplePlugin

from . import workflow as workflow  # Importing it in a workflow task could take longer than Temporal allows.
from .client import sending
from .client.client import Client
from .config import Config
from .session.errors import DawamError, UsageError
from .session.signals import Reply
from .store.blobs.base import BlobStore
from .worker import Worker
from .workers.delivery import Deliverer, as_activity_errors
from .workers.signals import stop_request
from .workflows import plugin_queues
from .workflows.payloads import DEFAULT_TASK_QUEUE, Activity


class Plugin(SimplePlugin):
    """Give this to your own Temporal worker, as in `temporalio.worker.Worker(..., plugins=[dawam.Plugin()])`.

    `config`, `task_queue`, `store` and `interceptors` are those of `Client.from_temporal`. Any other option goes to
    `dawam.Worker`. The task queue must differ from your worker's.
    """

    def __init__(
        self,
        *,
        config: Config | None = None,
        task_queue: str = DEFAULT_TASK_QUEUE,
        store: BlobStore | None = None,
        interceptors: Sequence[Interceptor] = (),
        **options: Any,
    ) -> None:
        super().__init__("dawam.plugin.Plugin")
        self._queue = task_queue
        self._make_client = partial(
            Client.from_temporal, config=config, task_queue=task_queue, store=store, interceptors=interceptors
        )
        self._options = options

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        """Temporal would pass the plugin on to every worker of that client, and each would start a Dawam worker."""
        raise UsageError("give dawam.Plugin to one Temporal worker, and not to a client")

    def configure_worker(self, config: temporal.WorkerConfig) -> temporal.WorkerConfig:
        if config["task_queue"] == self._queue:
            raise UsageError(f"Dawam needs a queue of its own, but your worker has {self._queue!r}. Set its task_queue")
        client = self._make_client(config["client"])
        # This worker is thrown away. Making it reports a wrong option now, while the application makes its own worker.
        Worker(client, **self._options)
        asking = _AskActivity(client, reads_plain_json=config["client"].data_converter is DataConverter.default)
        return {**config, "activities": [*config["activities"], asking.deliver]}

    async def run_worker(self, worker: temporal.Worker, next: Callable[[temporal.Worker], Awaitable[None]]) -> None:
        """Run both workers. If SIGTERM would kill the process, it does so only once both have stopped."""
        with stop_request(then_exit=True) as requested:
            await self._run_both(worker, next, requested)

    async def _run_both(
        self, worker: temporal.Worker, next: Callable[[temporal.Worker], Awaitable[None]], requested: asyncio.Event
    ) -> None:
        """If either worker ends, both do. The application's stops first, since its work may need sessions."""
        queue = worker.client.namespace, worker.task_queue
        plugin_queues.RUNNING.append(queue)
        ours = asyncio.create_task(self._serve(worker))
        theirs = asyncio.ensure_future(next(worker))
        signalled = asyncio.create_task(requested.wait())
        try:
            await asyncio.wait([ours, theirs, signalled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            signalled.cancel()
            stopping = asyncio.create_task(worker.shutdown())
            try:
                await theirs
            finally:
                plugin_queues.RUNNING.remove(queue)
                stopping.cancel()
                ours.cancel()
                (outcome,) = await asyncio.gather(ours, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise DawamError(f"Dawam's workers on the queue {self._queue!r} failed: {outcome}") from outcome

    async def _serve(self, beside: temporal.Worker) -> None:
        async with Worker(self._make_client(beside.client), **self._options):
            await asyncio.Event().wait()


class _AskActivity:
    """The activity by which `dawam.workflow.ask` delivers an input and fetches its answer."""

    def __init__(self, client: Client, *, reads_plain_json: bool) -> None:
        self._client = client
        self._reads_plain_json = reads_plain_json

    @activity.defn(name=Activity.PLUGIN_DELIVER)
    async def deliver(self, request: dict[str, Any]) -> dict[str, Any]:
        """Deliver an input, or fetch a piece of the answer to one."""
        if "answer_to" in request:
            return (await self._fetch_piece(**request)).model_dump()
        if not self._reads_plain_json:
            # Ask for a signal with no payload. The payload would bypass the application's codec, which might refuse it,
            # or might be there to hide the text.
            request["input"]["reply_to"]["empty"] = True
        deliverer = Deliverer(self._client._connection)
        return (await deliverer.deliver(request | {"task_queue": self._client._task_queue})).model_dump()

    async def _fetch_piece(self, session: str, answer_to: str, after: int) -> Reply:
        """The answer from character `after` on. This fails while the input is pending, so that Temporal retries."""
        with as_activity_errors():
            # In the other order, a session that answered and closed in between would seem to have dropped the input.
            is_open = (await sending.locate(self._client._connection, session)).is_open
            answer = await self._client.answer(session, answer_to)
            if answer.state == "unknown":
                raise DawamError("it no longer has the input, as after a removal. Ask again")
            if answer.state == "pending" and not is_open:
                raise DawamError("its workflow was terminated or has failed. Any input resumes it")
        if answer.state == "pending":
            raise ApplicationError("no answer yet", type="Pending", category=ApplicationErrorCategory.BENIGN)
        return Reply.of(answer_to, answer.model_copy(update={"text": answer.text[after:]}))
