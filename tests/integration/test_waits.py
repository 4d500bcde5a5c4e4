"""Calls that wait, and answers that are sent to a workflow, on a real server."""

import asyncio
import json
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import Client as TemporalClient
from temporalio.worker import UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from dawam import Deferred, ToolContext, UsageError, embedded, tool
from support.hosts import results
from support.provider import Call, Say
from support.rig import until

KEY = "one:" + "A" * 43 + "="


def carrier_tool(seen, timeout=timedelta(days=2)):
    @tool
    def await_carrier(call: ToolContext) -> Deferred:
        seen.append((call.call_id, call.input_id))
        return Deferred(timeout=timeout, waits_for="the carrier")

    return await_carrier


def tracking(request):
    return Say(calls=[Call("await_carrier")]) if request.turn == 0 else Say(request.new[-1].text)


@pytest.mark.slow
async def test_waiting_call_holds_no_activity_and_outlasts_its_worker_and_rollovers(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    rig.provider.script, seen = tracking, []
    async with await rig.worker(tools=[carrier_tool(seen)]):
        answer = await rig.client.ask(rig.session, "Track it", input_id="a", interim=True)
        assert (answer.state, "call00001 waits for the carrier" in answer.text) == ("waiting", True)
        for text in ("Any news?", "And now?"):
            assert (await rig.client.ask(rig.session, text, interim=True)).text == text
    async with await rig.worker(tools=[carrier_tool(seen)]):
        await rig.client.complete(rig.session, "call00001", "shipped", input_id="hook")
        await rig.client.complete(rig.session, "call00001", "shipped", input_id="hook")
        with pytest.raises(UsageError, match="has ended, so this result changes nothing"):
            await rig.client.complete(rig.session, "call00001", "lost")
        assert (await rig.client.wait(rig.session, "a")).text.endswith("shipped")
    assert seen == [("call00001", "a")]


async def test_tool_whose_webhook_comes_before_it_returns_gets_that_result(rig):
    @tool
    async def await_carrier(call: ToolContext) -> Deferred:
        await rig.client.complete(call.session, call.call_id, "shipped")
        return Deferred()

    rig.provider.script = tracking
    async with await rig.worker(tools=[await_carrier]):
        assert (await rig.client.ask(rig.session, "Track it")).text.endswith("shipped")


@pytest.mark.slow
async def test_timeout_fires_after_a_restart_of_the_server(rig):
    rig.provider.script = tracking
    async with rig.own_server() as folder:
        async with await rig.worker(tools=[carrier_tool([], timeout=5)]):
            await rig.client.ask(rig.session, "Track it", input_id="a", interim=True)
            described = await rig.client._logs.history.describe(rig.session)
            assert not described.raw_description.pending_activities
        embedded.stop(folder)
        rig.setenv(TEMPORAL_ADDRESS=(await asyncio.to_thread(embedded.start, folder, ports=None)).address)
        rig.client = await rig.connect()
        async with await rig.worker(tools=[carrier_tool([])]):
            assert "Timed out" in (await rig.client.wait(rig.session, "a")).text
        assert (await results(rig))[0].is_error


@pytest.mark.slow
async def test_update_ask_gives_the_interim_reply_if_its_input_wants_one(rig):
    rig.provider.script = tracking
    async with await rig.worker(tools=[carrier_tool([])]):
        await rig.client.ask(rig.session, "Track it", interim=True)
        message = {"id": "b", "type": "external-input", "payload": "Any news?", "interim": True}
        answer = await rig.temporal.get_workflow_handle(rig.session).execute_update("ask", message)
    assert answer == {"state": "waiting", "text": "Any news?"}


@workflow.defn
class Order:
    def __init__(self):
        self.answers = []

    @workflow.signal
    def answer(self, reply: dict):
        self.answers.append(reply)

    @workflow.run
    async def run(self, count: int):
        await workflow.wait_condition(lambda: len(self.answers) >= count)
        return self.answers


@pytest.mark.slow
@pytest.mark.parametrize("keys", [None, KEY])
async def test_workflow_without_dawams_codec_gets_its_replies_and_no_secret_in_the_clear(rig, server, keys):
    rig.setenv(DAWAM_ENCRYPTION_KEYS=keys)
    rig.provider.script = lambda _: Say("x" * 100_000)
    client, plain = await rig.connect(), await TemporalClient.connect(server.address)
    to, queue = {"workflow_id": f"{rig.session}-order", "signal": "answer"}, f"{rig.queue}-desk"
    theirs = TemporalWorker(plain, task_queue=queue, workflows=[Order], workflow_runner=UnsandboxedWorkflowRunner())
    async with await rig.worker(), theirs:
        order = await plain.start_workflow(Order.run, 2, id=to["workflow_id"], task_queue=queue)
        await client.wait(rig.session, await client.send(rig.session, "Check", input_id="a", reply_to=to))
        await client.stop(rig.session)
        await client.send(rig.session, "Check", input_id="a", reply_to=to)
        replies = await order.result()
    text = "" if keys else "x" * 100_000
    reply = {"id": "a", "session": rig.session, "state": "answered", "text": text, "truncated": bool(keys)}
    assert json.dumps(replies, sort_keys=True) == json.dumps([reply] * 2, sort_keys=True)


async def test_missing_target_is_only_a_note_also_for_the_reply_that_a_stop_causes(rig):
    rig.provider.script = lambda _: Say(stall=True)
    async with await rig.worker():
        await rig.client.send(rig.session, "Check", reply_to={"workflow_id": f"{rig.session}-gone", "signal": "a"})
        await until(lambda: rig.provider.requests)
        await rig.client.stop(rig.session)
    assert [bool(item.failure) for item in await rig.items("reply")] == [False, True]
