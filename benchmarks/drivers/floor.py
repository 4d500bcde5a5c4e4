"""The engine's floor: two activities a turn that do nothing."""

import asyncio
import time
from collections import defaultdict
from datetime import timedelta

from stopwatch import QUEUE, TEMPORAL, measure
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import GrpcCompression
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

arrivals = defaultdict(list)


@activity.defn
async def think(step: int) -> None:
    arrivals[activity.info().workflow_id].append([step, time.monotonic()])


@activity.defn
async def act(step: int) -> None:
    pass


@workflow.defn
class Floor:
    @workflow.run
    async def run(self, turns: int) -> str:
        for index in range(2 * turns + 1):
            which = act if index % 2 else think
            await workflow.execute_activity(which, index // 2, start_to_close_timeout=timedelta(minutes=1))
        return "done"


async def main():
    client = await Client.connect(TEMPORAL, grpc_compression=GrpcCompression.NONE)
    runner = UnsandboxedWorkflowRunner()  # as in Dawam's worker
    async with Worker(client, task_queue=QUEUE, workflow_runner=runner, workflows=[Floor], activities=[think, act]):
        await measure(
            lambda session, turns: client.execute_workflow(Floor.run, turns, id=session, task_queue=QUEUE),
            client=client,
            arrivals=arrivals.get,
        )


asyncio.run(main())
