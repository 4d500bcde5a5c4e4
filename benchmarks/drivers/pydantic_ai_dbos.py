"""pydantic-ai with DBOS on SQLite. The tool is made a step, since DBOS would not record it otherwise."""

import asyncio

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from stopwatch import MODEL_URL, measure, prompt
from work import lookup

agent = Agent(
    OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=MODEL_URL, api_key="none")),
    name="benchmark",
    tools=[DBOS.step()(lookup)],
    capabilities=[DBOSDurability()],
)


@DBOS.workflow()
async def loop(text: str) -> str:
    return (await agent.run(text, usage_limits=UsageLimits(request_limit=None))).output


async def run(session, turns):
    with SetWorkflowID(session):
        return await loop(prompt(session, turns))


DBOS(config={"name": "benchmark", "system_database_url": "sqlite:///state.db", "enable_otlp": False})
DBOS.launch()
try:
    asyncio.run(measure(run, database="state.db"))
finally:
    DBOS.destroy()
