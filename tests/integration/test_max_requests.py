"""`max_requests` limits a worker's requests, and Temporal shares them out by fairness key."""

import asyncio
import json
from collections import Counter

import pytest
from temporalio.api.enums.v1 import PendingActivityState, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

import dawam
from dawam import Settings
from dawam.activities.llm.base import ProviderError
from dawam.client.presence import describe_queue
from dawam.client.reading import waits
from dawam.client.sending import own_queue
from dawam.local.hosting import Hosting
from dawam.local.workers import SessionWorker
from dawam.testing import ScriptedModel, call
from support.provider import Fail, Say
from support.rig import until


class Gated(ScriptedModel):
    """Each request lasts until the test lets it end. `open` has those in flight, by their last message."""

    def __init__(self):
        super().__init__(otherwise=self._wait)
        self.open = {}

    async def _wait(self, request):
        text = request.messages[-1].text
        self.open[text] = asyncio.get_running_loop().create_future()
        try:
            return await self.open[text]
        finally:
            del self.open[text]

    async def reply(self, text, reply="Done"):
        await until(lambda: text in self.open)
        self.open[text].set_result(reply)
        await until(lambda: text not in self.open)


@pytest.fixture
def model(rig):
    rig.setenv(DAWAM_MODEL="gated:model", DAWAM_SHUTDOWN_TIMEOUT=0)
    return Gated()


async def send(rig, name, key=None):
    await rig.client.send(f"{rig.session}-{name}", name, input_id=name, settings=Settings(fairness_key=key))


async def described(rig, name):
    return (await rig.temporal.get_workflow_handle(f"{rig.session}-{name}").describe()).raw_description


async def request_of(rig, name, state=PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED):
    """Wait until the session has a request in this state."""

    async def pending():
        activities = (await described(rig, name)).pending_activities
        return next((one for one in activities if one.activity_type.name == "Ask" and one.state == state), None)

    return await until(pending)


async def backlog_reaches(rig, count):
    """Temporal puts a task in the queue a moment after it shows the activity as scheduled."""
    request = DescribeTaskQueueRequest(
        namespace=rig.temporal.namespace,
        task_queue=TaskQueue(name=f"{rig.queue}@requests"),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        report_stats=True,
    )

    async def has_reached():
        found = await rig.temporal.workflow_service.describe_task_queue(request)
        return found.stats.approximate_backlog_count >= count

    await until(has_reached)


async def answered(rig, name):
    return (await rig.client.answer(f"{rig.session}-{name}", name, wait=30)).state == "answered"


@pytest.mark.slow
async def test_a_quiet_tenant_goes_before_the_backlog_of_a_busy_one(rig, model, monkeypatch):
    busy = [f"busy{number}" for number in range(8)]
    async with await rig.worker(adapters={"gated": model}, max_requests=2):
        await asyncio.gather(*(send(rig, name, "acme") for name in busy))
        await until(lambda: len(model.open) == 2)
        await backlog_reaches(rig, 6)
        await send(rig, "quiet", "globex")
        await backlog_reaches(rig, 7)
        monkeypatch.setattr(waits, "PATIENCE", -5)
        live = await waits.waiting(await described(rig, "quiet"), None, None)
        assert live.waiting_for == f"a worker on the queue {rig.queue} to have room for another request"

        for ended in range(9):
            await until(lambda: len(model.open) == min(2, 9 - ended))  # noqa: B023
            await model.reply(next(iter(model.open)))
        assert all([await answered(rig, name) for name in (*busy, "quiet")])
    order = [request.messages[-1].text for request in model.requests]
    assert len(order) == 9 and order.index("quiet") <= 3, order


@pytest.mark.slow
async def test_only_a_request_in_flight_holds_a_place(rig, model):
    running, go = asyncio.Event(), asyncio.Event()

    @dawam.tool
    async def work() -> str:
        """Takes a while."""
        running.set()
        await go.wait()
        return "worked"

    async with await rig.worker(adapters={"gated": model}, tools=[work], max_requests=1):
        await send(rig, "refused")
        await model.reply("refused", ProviderError("Slow down", kind="transient", retry_after=100))
        await send(rig, "tool")
        await model.reply("tool", call("work"))
        await running.wait()
        await send(rig, "interrupted")
        await until(lambda: "interrupted" in model.open)

        # The only place is taken now, and calls and controls still go on.
        go.set()
        await until(lambda: rig.items("result", f"{rig.session}-tool"))
        await request_of(rig, "tool")
        await rig.client.interrupt(f"{rig.session}-interrupted")
        await model.reply("worked")
        assert await answered(rig, "tool")


@pytest.mark.slow
async def test_a_subagent_has_the_key_of_its_parent(rig, model):
    async with await rig.worker(adapters={"gated": model}, expose=["Agent"], max_requests=1):
        await send(rig, "parent", "acme")
        await model.reply("parent", call("Agent", task="child"))
        await until(lambda: model.open)
        started = await request_of(rig, "parent/call00001", PendingActivityState.PENDING_ACTIVITY_STATE_STARTED)
    assert started.activity_options.priority.fairness_key == "acme"


@pytest.mark.slow
async def test_requests_outlast_the_adding_and_removing_of_a_limit(rig, model):
    async def is_polled():
        kind = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
        return bool((await describe_queue(rig.client._connection, f"{rig.queue}@requests", kind)).workers)

    async with await rig.worker(adapters={"gated": model}):
        await asyncio.gather(*(send(rig, name) for name in "abc"))
        await until(lambda: len(model.open) == 3)
        assert not await is_polled()

    # These three come back by the shared queue, and must keep to the limit all the same.
    async with await rig.worker(adapters={"gated": model}, max_requests=1):
        for name in "abc":
            await request_of(rig, name, PendingActivityState.PENDING_ACTIVITY_STATE_STARTED)
        await until(lambda: model.open)
        await asyncio.gather(*(send(rig, name) for name in "de"))
        await backlog_reaches(rig, 1)
        assert len(model.open) == 1

    async with await rig.worker(adapters={"gated": model}):
        for name in "abcde":
            await model.reply(name)
            assert await answered(rig, name)
    # A wait for a place is no attempt.
    sent = Counter(request.messages[-1].text for request in model.requests)
    for name in "abcde":
        (response,) = await rig.items("response", f"{rig.session}-{name}")
        assert (response.attempts or 1) == sent[name]


@pytest.mark.slow
async def test_a_local_worker_takes_up_the_request_that_a_limited_one_left_waiting(rig):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT=0)
    rig.provider.script = [Say("Half", stall=True), Say("Done")]
    queue = own_queue(f"{rig.session}-own")
    rig.queue, rig.client = queue, dawam.Client(rig.client._connection, queue)
    async with dawam.Worker(rig.client, workspace=rig.workspace, expose=[], max_requests=1):
        await send(rig, "other")
        await until(lambda: rig.provider.requests)
        await send(rig, "own")
        await backlog_reaches(rig, 1)
    hosting = Hosting(session=f"{rig.session}-own", workspace=str(rig.workspace), folder=".", settings={})
    async with SessionWorker(rig.client._connection, hosting, queue):
        assert await answered(rig, "own")


@pytest.mark.slow
async def test_time_in_the_backlog_does_not_use_up_retry_for(rig, model):
    refusal = ProviderError("Slow down", kind="transient", retry_after=0.1)
    async with await rig.worker(adapters={"gated": model}, max_requests=1, defaults=Settings(retry_for=2)):
        await send(rig, "refused")
        await until(lambda: model.open)
        await send(rig, "other")
        await backlog_reaches(rig, 1)
        await model.reply("refused", refusal)
        await asyncio.sleep(2.5)
        await model.reply("other")
        await model.reply("refused", refusal)
        await model.reply("refused")
        assert await answered(rig, "refused")


@pytest.mark.slow
async def test_a_429_is_one_line_in_the_log_of_a_worker(rig):
    rig.provider.script = [Fail(429, "Slow\ndown", headers={"retry-after": "0"}), Say("Hello")]
    worker = rig.spawn("worker", "--task-queue", rig.queue, "--max-requests", "1")
    await until(lambda: '"event": "serving"' in worker.err)
    assert (await rig.client.ask(rig.session, "Hi")).text == "Hello"
    serving, refusal = map(json.loads, worker.err.splitlines())
    assert serving["event"] == "serving"
    assert "Slow down (HTTP 429). Retrying in" in refusal["event"] and "exception" not in refusal


@pytest.mark.parametrize("limit", [0, -1, 1.5, "2", True])
async def test_a_wrong_limit_is_refused(rig, limit):
    with pytest.raises(dawam.UsageError, match="max_requests is a whole number"):
        dawam.Worker(rig.client, expose=[], max_requests=limit)
