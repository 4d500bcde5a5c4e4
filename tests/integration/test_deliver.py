"""A user's own workflow sends inputs through the activity `Deliver`, with no code or codec of Dawam's."""

import asyncio
import base64
import os
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from dawam.local.workers import ControlOnlyWorker
from dawam.workflows.payloads import HANDOVER
from support.durable import control, echo, said
from support.rig import until


@workflow.defn
class Caller:
    """Leaves Temporal's default retry policy, so an error that is retried would never come back."""

    @workflow.run
    async def run(self, queue: str, arguments: list[Any]) -> Any:
        try:
            return await workflow.execute_activity(
                "Deliver", args=arguments, task_queue=queue, start_to_close_timeout=timedelta(seconds=30)
            )
        except ActivityError as error:
            return {"error": error.cause.type, "message": error.cause.message}


@asynccontextmanager
async def calling(rig):
    plain, queue = await Client.connect(os.environ["TEMPORAL_ADDRESS"]), f"own-{rig.queue}"

    def deliver(*arguments):
        name = f"caller-{rig.session}-{uuid.uuid4().hex[:6]}"
        return plain.execute_workflow(Caller.run, args=[rig.queue, arguments], id=name, task_queue=queue)

    async with Worker(plain, task_queue=queue, workflows=[Caller], workflow_runner=UnsandboxedWorkflowRunner()):
        yield deliver


@pytest.fixture
async def rig(rig):
    rig.provider.script = echo
    rig.setenv(DAWAM_ENCRYPTION_KEYS=f"k1:{base64.b64encode(os.urandom(32)).decode()}")
    rig.client = await rig.connect()
    return rig


@pytest.mark.slow
async def test_inputs_start_a_session_take_effect_once_and_follow_it_to_its_own_queue(rig):
    other, there = f"{rig.session}-b", f"{rig.queue}-b"
    async with await rig.worker(), calling(rig) as deliver:
        for _ in range(2):
            result = await deliver({"session": rig.session, "input": said("a", "Hello")})
            assert result == {"id": "a", "task_queue": rig.queue}
        assert (await rig.client.wait(rig.session, "a")).text == "re: Hello"
        await deliver({"session": rig.session, "input": control("b", "stop")})
        assert (await rig.client.wait(rig.session, "b")).state == "answered"
        assert (await deliver({"session": other, "input": said("a"), "task_queue": there}))["task_queue"] == there
        assert (await deliver({"session": other, "input": said("b")}))["task_queue"] == there
    assert [item.id for item in await rig.items("input")] == ["a"]


@pytest.mark.slow
async def test_what_cannot_be_delivered_fails_at_once_with_a_cause_that_the_caller_can_read(rig):
    def to(session=rig.session, message=None, **more):
        return [{"session": session, "input": message or said("a"), **more}]

    taken = await rig.temporal.start_workflow("Order", id=f"order-{rig.session}", task_queue="unpolled")
    cases = [
        ([], "one JSON object"),
        ([rig.session, said("a")], "one JSON object"),
        (to(7), "session: Input should be a valid string"),
        (to(kind="x"), "kind: Extra inputs"),
        (to(""), "a session id must be"),
        (to("a\nb"), "a session id must be"),
        (to(taken.id), "Order workflow, not of a session"),
        (to(message=said("a", " ")), "the text is empty"),
        (to(message=said("a") | {"settings": {"modle": "x"}}), "modle"),
        (to(message={"id": "a", "type": "stored", "payload": f"payloads/{'0' * 32}/{'0' * 64}"}), "its type must be"),
        (to(message=control("a", "stop")), "no session"),
    ]
    async with await rig.worker(), calling(rig) as deliver:
        for arguments, cause in cases:
            result = await deliver(*arguments)
            assert result["error"] == "Undeliverable"
            assert cause in result["message"]
    assert await rig.client._logs.history.describe(rig.session) is None


@pytest.mark.slow
async def test_worker_of_one_session_delivers_only_to_that_session(rig):
    other = f"{rig.session}-b"

    async def handed_back():
        async for run in rig.temporal.list_workflows("WorkflowType = 'Caller' AND ExecutionStatus = 'Running'"):
            pending = (await rig.temporal.get_workflow_handle(run.id).describe()).raw_description.pending_activities
            if pending and pending[0].last_failure.application_failure_info.type == HANDOVER:
                return True
        return False

    async with calling(rig) as deliver:
        async with ControlOnlyWorker(rig.client._connection, rig.session, rig.queue):
            assert (await deliver({"session": rig.session, "input": said("a")}))["id"] == "a"
            theirs = asyncio.create_task(deliver({"session": other, "input": said("b")}))
            await until(handed_back)
            assert await rig.client._logs.history.describe(other) is None
        async with await rig.worker():
            assert (await theirs)["id"] == "b"
