"""Scenes of a session and its descendants."""

from pydantic import BaseModel

import dawam
from dawam import Settings
from support.durable import ended, handle, roll_over
from support.provider import Say

from .script import agent, call

TOOLS = ["Bash", "Agent", "AskUser"]
QUESTION = call("AskUser", question="Which one?")


class Finding(BaseModel):
    name: str


async def subagents(stage):
    """Children that answer, wait for a person, or are refused."""
    finder = dawam.Agent("finder", description="Finds names", system_prompt="Find.", tools=["Bash"], output=Finding)
    async with await stage.worker(expose=TOOLS, agents=[finder]):
        await stage.ask(f"{agent('$ echo one')}\n{agent('Two')}")

        task = await stage.send(agent(agent("$ echo deep")), settings=Settings(approvals={"Bash": "ask"}))
        await stage.client.approve(stage.session, await stage.call_waiting_for("approval"))
        await stage.wait(task)

        task = await stage.send(agent(QUESTION))
        question = await stage.call_waiting_for("question")
        await stage.client.configure(stage.session, Settings(approvals={"Bash": "deny"}))
        await stage.client.complete(stage.session, question, "The first")
        await stage.wait(task)

        await stage.ask(f"{agent('Granted')}\n{agent('Refused')}", settings=Settings(max_agents=1))

        usual = stage.provider.script
        stage.provider.script = lambda seen: Say('{"name": "Ada"}') if "Who" in seen.user_texts else usual(seen)
        await stage.ask(agent("Who", agent="finder"))
        await stage.client.stop(stage.session)


async def subagent_endings(stage):
    """Children that are cancelled, terminated or stopped, and one whose id is taken."""
    async with await stage.worker(expose=TOOLS):
        await stage.client.ask(f"{stage.session}/call00001", "Here first")
        await stage.ask(agent("Finds its id taken"))

        async def waiting_child():
            task = await stage.send(agent(QUESTION))
            return task, (await stage.call_waiting_for("question")).partition("/")[0]

        task, child = await waiting_child()
        await stage.client.cancel(stage.session, child)
        await stage.wait(task)

        task, child = await waiting_child()
        await handle(stage, f"{stage.session}/{child}").terminate()
        await stage.wait(task)

        await waiting_child()
        await stage.client.stop(stage.session)
        await ended(stage)


async def subagent_rollovers(stage):
    """A child outlasts the run that started it, and moves with its parent."""
    stage.setenv(DAWAM_ROLLOVER_EVENTS=70)
    async with await stage.worker(expose=TOOLS), await stage.worker(expose=TOOLS, task_queue="other"):
        task = await stage.send(agent(QUESTION))
        question = await stage.call_waiting_for("question")
        await roll_over(stage)
        await stage.control("away", "move", task_queue="other")
        await stage.client.complete(stage.session, question, "The first")
        await stage.wait(task)
        await stage.client.stop(stage.session)


async def exported_tree(stage):
    """The archive has `export.zip`, with a session, its child and its grandchild."""
    async with await stage.worker(expose=TOOLS):
        await stage.ask("First", input_id="first")
        await stage.ask(agent(agent("$ echo deep")), input_id="task")
        await stage.client.stop(stage.session)
        await ended(stage)
    stage.kept.mkdir()
    await stage.client.export(stage.session, stage.kept / "export.zip")


SCENES = [subagents, subagent_endings, subagent_rollovers, exported_tree]
