"""pydantic-ai with TemporalDurability: as it comes, or streaming.

It streams once it has a handler for events. This one drops them, and so is its cheapest way to stream.
"""

import asyncio
import sys

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from stopwatch import MODEL_URL, QUEUE, TEMPORAL, measure, prompt
from temporalio import workflow
from temporalio.client import Client
from temporalio.service import GrpcCompression
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from work import lookup


async def drop_events(context, events):
    async for _ in events:
        pass


durability = TemporalDurability(event_stream_handler=drop_events if "streaming" in sys.argv else None)
agent = Agent(
    OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=MODEL_URL, api_key="none")),
    name="benchmark",
    tools=[lookup],
    capabilities=[durability],
)


@workflow.defn
class Loop(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, text: str) -> str:
        return (await agent.run(text, usage_limits=UsageLimits(request_limit=None))).output


async def main():
    client = await Client.connect(TEMPORAL, grpc_compression=GrpcCompression.NONE, plugins=[PydanticAIPlugin()])

    def run(session, turns):
        return client.execute_workflow(Loop.run, prompt(session, turns), id=session, task_queue=QUEUE)

    runner = UnsandboxedWorkflowRunner()  # as in Dawam's worker
    async with Worker(client, task_queue=QUEUE, workflow_runner=runner, workflows=[Loop]):
        await measure(run, client=client)


asyncio.run(main())
