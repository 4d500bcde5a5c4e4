"""LangGraph with its SQLite checkpointer, which is made to write before each step as the others do."""

import asyncio

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from stopwatch import MODEL_URL, measure, prompt
from work import lookup


async def main():
    async with AsyncSqliteSaver.from_conn_string("state.db") as saver:
        agent = create_agent(
            ChatOpenAI(model="scripted", base_url=MODEL_URL, api_key="none"), [lookup], checkpointer=saver
        )

        async def run(session, turns):
            options = {"configurable": {"thread_id": session}, "recursion_limit": 10**6}
            state = await agent.ainvoke({"messages": [("user", prompt(session, turns))]}, options, durability="sync")
            return state["messages"][-1].content

        await measure(run, database="state.db")


asyncio.run(main())
