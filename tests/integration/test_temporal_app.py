"""Dawam inside an application that has its own Temporal client, worker and workflows."""

import asyncio
import base64
import os
import re
import sys
import uuid
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec
from temporalio.worker import Replayer, Worker

import dawam
from dawam.client.presence import is_polled
from support.durable import echo
from support.orders import Order
from support.provider import Call, Say
from support.rig import until

LONG = "é" * 200_000 + "\U0001f600" * 40_000 + "end"


class StrictCodec(PayloadCodec):
    """Fails on any payload that it did not encode."""

    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"zip"}, data=zlib.compress(one.SerializeToString())) for one in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(one.data)) for one in payloads]


@dawam.tool
def await_carrier() -> dawam.Deferred:
    """Ask the carrier."""
    return dawam.Deferred()


@dawam.tool
def make_label() -> dawam.File:
    """Make a label."""
    return dawam.File(b"To Ann", "label.txt")


@activity.defn(name="Deliver")
async def deliver_parcel():
    """The application's own, whose name the plugin must leave to it."""


def model(seen):
    text = seen.new[-1].text
    if "JSON Schema" in seen.system:
        return Say('{"amount": 80}' if "over the limit" in text else '{"amount": 500}')
    if text == "Track it":
        return Say(calls=[Call("await_carrier")])
    if text == "Say much":
        return Say(calls=[Call("make_label")])
    return Say(LONG) if "label.txt" in text else echo(seen)


def worker(rig, client, **options):
    tools = [await_carrier, make_label]
    plugin = dawam.Plugin(**{"task_queue": rig.queue, "workspace": rig.workspace, "tools": tools} | options)
    return Worker(
        client, task_queue=f"own-{rig.queue}", workflows=[Order], activities=[deliver_parcel], plugins=[plugin]
    )


async def order(rig, client, *asks, catches=True):
    asks = [{"session": f"{rig.session}-{number}"} | one for number, one in enumerate(asks)]
    name = f"order-{uuid.uuid4().hex[:8]}"
    return await client.start_workflow(Order.run, args=[asks, catches], id=name, task_queue=f"own-{rig.queue}")


async def replayed(client, handle):
    history = await handle.fetch_history()
    await Replayer(workflows=[Order], data_converter=client.data_converter).replay_workflow(history)
    return history.events


def activities(events):
    return sum(event.HasField("activity_task_scheduled_event_attributes") for event in events)


@pytest.fixture
async def theirs(rig):
    rig.provider.script = model
    return await Client.connect(os.environ["TEMPORAL_ADDRESS"])


@pytest.mark.slow
async def test_client_borrows_a_connection_and_with_a_config_reads_no_settings(rig, theirs):
    config, before = dawam.Config.load(), theirs.config(active_config=True)
    rig.setenv(TEMPORAL_TLS_CLIENT_CERT_PATH=rig.folder / "missing", DAWAM_MAX_TURNS="many")
    client = dawam.Client.from_temporal(theirs, config, task_queue=rig.queue)
    async with dawam.Worker(client, workspace=rig.workspace):
        assert (await client.ask(rig.session, "Hello")).text == "re: Hello"
    assert client._connection.temporal.service_client is theirs.service_client
    assert theirs.config(active_config=True) == before
    with pytest.raises(dawam.UsageError, match="DAWAM_MAX_TURNS"):
        dawam.Client.from_temporal(theirs)
    with pytest.raises(dawam.UsageError, match="not a str"):
        dawam.Client.from_temporal("localhost", config)


@pytest.mark.slow
async def test_workflow_waits_with_no_activity_for_several_answers_and_replays(rig, theirs):
    async with worker(rig, theirs):
        once = {"session": rig.session, "text": "Hello", "input_id": "a"}
        handle = await order(rig, theirs, {"text": "Track it"}, once, once, {"text": "Refund", "typed": True})

        async def only_the_carrier_is_awaited():
            events = (await handle.fetch_history()).events
            replies = sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events)
            return replies == 4 and not (await handle.describe()).raw_description.pending_activities

        await until(only_the_carrier_is_awaited)
        await dawam.Client.from_temporal(theirs).complete(f"{rig.session}-0", "call00001", "shipped")
        tracked, *others = await handle.result()
    assert "shipped" in tracked[1]
    assert others == [["answered", "re: Hello"], ["answered", "re: Hello"], 80]
    assert [item.id for item in await rig.items("input")] == ["a"]
    assert activities(await replayed(theirs, handle)) == 5
    assert not await is_polled(rig.client._connection, rig.queue)


@pytest.mark.slow
@pytest.mark.parametrize("protection", ["none", "keys", "codec"])
async def test_long_answers_files_and_rejections_arrive_whole_however_they_are_protected(rig, theirs, protection):
    if protection == "keys":
        rig.setenv(DAWAM_ENCRYPTION_KEYS=f"k1:{base64.b64encode(os.urandom(32)).decode()}")
    if protection == "codec":
        converter = replace(pydantic_data_converter, payload_codec=StrictCodec())
        theirs = await Client.connect(os.environ["TEMPORAL_ADDRESS"], data_converter=converter)
    wrong = {
        "nosuch": {"text": "Hi", "overrides": {"tools": ["nosuch"]}},
        "a session id must be": {"text": "Hi", "session": " "},
        "the text is empty": {"text": " "},
        "only text": {"text": ["Hi"]},
        "1.5 MB": {"text": "é", "times": 300_000},
    }
    async with worker(rig, theirs):
        handle = await order(rig, theirs, {"text": "Say much"}, {"text": "A secret"}, *wrong.values())
        (*long, label), short, *errors = await handle.result()
        with pytest.raises(WorkflowFailureError) as failure:
            await (await order(rig, theirs, wrong["nosuch"], catches=False)).result()
    assert (long == ["answered", LONG], short) == (True, ["answered", "re: A secret"])
    assert (
        await (await rig.connect()).file(f"{rig.session}-0", dawam.FileRef.model_validate_json(label))
    ).data == b"To Ann"
    assert [error for cause, error in zip(wrong, errors, strict=True) if cause not in error] == []
    assert (failure.value.cause.type, "nosuch" in failure.value.cause.message) == ("Rejected", True)
    signals = [event.workflow_execution_signaled_event_attributes for event in await replayed(theirs, handle)]
    for words in (b"secret", b"label.txt"):
        assert any(words in one.SerializeToString() for one in signals) == (protection == "none")


@pytest.mark.slow
async def test_plugin_adds_one_activity_and_reports_wrong_options_at_once(rig, theirs):
    made = worker(rig, theirs)
    async with made:
        before, after = made.config(), made.config(active_config=True)
    assert [name for name in before if before[name] != after[name]] == ["activities"]
    assert after["activities"][:-1] == before["activities"] == [deliver_parcel]
    with pytest.raises(dawam.UsageError, match="a queue of its own"):
        worker(rig, theirs, task_queue=f"own-{rig.queue}")
    with pytest.raises(TypeError, match="tool"):
        worker(rig, theirs, tool=[])
    with pytest.raises(dawam.UsageError, match="for workflow code"):
        await dawam.workflow.ask(rig.session, "Hi")


async def test_plugin_is_refused_on_a_client(rig, theirs):
    with pytest.raises(dawam.UsageError, match="to one Temporal worker"):
        Client(theirs.service_client, plugins=[dawam.Plugin(task_queue=rig.queue)])


async def test_failure_or_cancellation_of_either_side_ends_both(rig, theirs):
    def is_served():
        return is_polled(rig.client._connection, rig.queue)

    failing = worker(rig, theirs, policy={"await_carier": "deny"})
    with pytest.raises(dawam.DawamError, match=f"queue '{rig.queue}' failed: .*await_carier"):
        async with failing:
            await asyncio.Event().wait()
    assert failing.is_shutdown

    cancelled = worker(rig, theirs)
    running = asyncio.create_task(cancelled.run())
    await until(is_served)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (cancelled.is_shutdown, await is_served()) == (True, False)

    with pytest.raises(RuntimeError, match="nowhere"):
        await worker(rig, Client(theirs.service_client, namespace="nowhere")).run()
    assert list((rig.home / "workers").iterdir()) == []


@pytest.mark.slow
async def test_program_of_the_manual_runs_without_a_warning_and_replays(rig):
    rig.provider.script = lambda seen: (
        Say(seen.new[-1].text) if seen.turn else Say(calls=[Call("get_invoice", {"number": 7})])
    )
    page = (Path(__file__).parents[2] / "docs/temporal-apps.md").read_text()
    before, after = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0].split("localhost:7233")
    (rig.workspace / "desk.py").write_text(before + os.environ["TEMPORAL_ADDRESS"] + after)
    process = await rig.start(sys.executable, "desk.py").ended()
    assert (process.code, "Warning" in process.err) == (0, False), process.err
    assert '"paid": true' in process.out

    # This process has no plugin, and has yet to import dawam.workflow.
    replay = """if True:
        import asyncio, os, desk
        from temporalio.worker import Replayer
        async def main():
            replayer = Replayer(workflows=[desk.Order])
            client = await desk.Client.connect(os.environ["TEMPORAL_ADDRESS"])
            await replayer.replay_workflow(await client.get_workflow_handle("order-7").fetch_history())
        asyncio.run(main())
    """
    process = await rig.start(sys.executable, "-c", replay).ended()
    assert process.code == 0, process.err
