"""Plain Temporal clients that send to one session at once, without a pause."""

import asyncio
from contextlib import suppress

import pytest
from temporalio.client import Client, WorkflowUpdateStage
from temporalio.service import RPCError

from support.durable import echo, replay, said, signal
from support.rig import until

pytestmark = pytest.mark.slow
SENDERS = 8


async def flood(rig, deliver):
    """Send until the session has rolled over twice, and check that its log has each accepted input once, in order."""
    rig.setenv(DAWAM_ROLLOVER_EVENTS=100)
    rig.provider.script = echo
    accepted, runs, enough = [[] for _ in range(SENDERS)], set(), asyncio.Event()

    async def plain_handle():
        return (await Client.connect(rig.client._connection.address)).get_workflow_handle(rig.session)

    async def send(sender):
        handle = await plain_handle()
        while not enough.is_set():
            input_id = f"{sender}-{len(accepted[sender])}"
            with suppress(RPCError):
                await deliver(handle, said(input_id))
                accepted[sender].append(input_id)

    async def has_rolled_over_twice():
        runs.add((await watched.describe()).run_id)
        return len(runs) > 2

    async with await rig.worker():
        await rig.client.ask(rig.session, "first")
        watched = await plain_handle()
        async with asyncio.TaskGroup() as senders:
            for sender in range(SENDERS):
                senders.create_task(send(sender))
            await until(has_rolled_over_twice, 80)
            enough.set()
        await rig.client.ask(rig.session, "last")
    logged = [item.id for item in await rig.items("input")]
    assert len(logged) == len(set(logged))
    for ids in accepted:
        assert [one for one in logged if one in ids] == ids
    return sum(map(len, accepted))


async def test_signals_hold_back_neither_turns_nor_rollovers(rig):
    # A run takes 10,000 signals, so no limit of Temporal's has made the senders pause.
    assert 0 < await flood(rig, lambda handle, message: handle.signal("input", message)) < 10_000
    assert len(rig.provider.requests) > 3


async def test_updates_do_not_hold_a_rollover_back(rig):
    async def ask(handle, message):
        await handle.start_update("ask", message, wait_for_stage=WorkflowUpdateStage.COMPLETED)

    first = await signal(rig, said("opening"))
    # A run takes 2,000 Updates, so no limit of Temporal's has made the senders pause.
    assert 0 < await flood(rig, ask) < 1000
    await replay(rig, first.result_run_id)
