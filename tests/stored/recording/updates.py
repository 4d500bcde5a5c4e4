"""Scenes of the Updates `ask` and `answer`."""

import asyncio

import pytest
from temporalio import client
from temporalio.common import WorkflowIDConflictPolicy

from support.durable import control, ended, handle, roll_over, said

from .script import call

ACCEPTED = client.WorkflowUpdateStage.ACCEPTED


async def start_update(stage, message):
    """Update-with-start, as far as the acceptance of `ask`."""
    start = client.WithStartWorkflowOperation(
        "Session", id=stage.session, task_queue=stage.queue, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING
    )
    return await stage.temporal.start_update_with_start_workflow(
        "ask", message, start_workflow_operation=start, wait_for_stage=ACCEPTED
    )


async def _ask(stage, message):
    return (await (await start_update(stage, message)).result())["state"]


async def updates(stage):
    """Updates that start, join and resume a session, and more at once than it keeps waiting."""
    async with await stage.worker(expose=["AskUser"]):
        assert await _ask(stage, said("first")) == "answered"
        assert await _ask(stage, said("first", "Again")) == "answered"
        assert await _ask(stage, control("wrong", "cancel", call_id="none")) == "rejected"
        with pytest.raises(client.WorkflowUpdateFailedError):
            await _ask(stage, {"id": "malformed"})

        assert await _ask(stage, said("asks", call("AskUser", question="Which?")) | {"interim": True}) == "waiting"
        crowd = [await handle(stage).start_update("answer", "asks", wait_for_stage=ACCEPTED) for _ in range(6)]
        assert (await crowd[0].result())["state"] == "pending"
        result = control("result", "result", call_id=await stage.call_waiting_for("question"), text="The first")
        assert await _ask(stage, result) == "answered"
        await asyncio.gather(*(one.result() for one in crowd))

        assert await _ask(stage, control("stop", "stop")) == "answered"
        await ended(stage)
        assert await _ask(stage, said("first", "After the stop")) == "answered"
        await ended(stage)


async def update_rollovers(stage):
    """A run ends while an Update waits, and the sender asks the next run."""
    stage.setenv(DAWAM_ROLLOVER_EVENTS=50)
    async with await stage.worker(expose=["AskUser"]):
        message = said("asks", call("AskUser", question="Which?"))
        cut_off = await start_update(stage, message)
        question = await stage.call_waiting_for("question")
        await roll_over(stage)
        with pytest.raises(client.WorkflowUpdateFailedError):
            await cut_off.result()
        again = await start_update(stage, message)
        await stage.client.complete(stage.session, question, "The first")
        await again.result()
        await stage.client.stop(stage.session)


SCENES = [updates, update_rollovers]
