"""The scripted model of `dawam demo`, and the worker process that runs it.

python -m dawam.frontends.cli.demo.model QUEUE
"""

import asyncio
import re
import sys

from dawam.client.client import Client
from dawam.config import Config
from dawam.session.context.messages import AssistantMessage, Request
from dawam.testing import ScriptedModel, call
from dawam.worker import Worker

BUILD = "echo x >> builds.txt; sleep 8; echo built $(wc -l < builds.txt) time"
_TASK = "Count the words in the notes."


def decide(request: Request) -> object:
    """The next reply of the session or its subagent. It depends on which results have come, in whatever order."""
    replies = [message for message in request.messages if isinstance(message, AssistantMessage)]
    told = "\n".join(message.text for message in request.messages if not isinstance(message, AssistantMessage))
    listed, counted = re.search(r"\S+\.md", told), re.search(r"(\d+) (?:words in )?(\S+\.md)", told)
    built = re.search(r"built +(\d+) time", told)
    if told.startswith(_TASK):
        if not replies:
            return call("Bash", command="ls *.md")
        if counted:
            return f"{counted[1]} words in {counted[2]}"
        if listed and not any("wc -w" in made.arguments for reply in replies for made in reply.calls):
            return call("Bash", command=f"wc -w {listed[0]}")
    elif not replies:
        plan = "I will start the build, and leave the notes to a subagent."
        return [plan, call("Bash", command=BUILD), call("Agent", task=_TASK)]
    elif built and counted:
        return f"The build ran {built[1]} time, and {counted[2]} has {counted[1]} words."
    elif counted:
        return "The subagent is done. Only the build is left."
    return "Nothing more to do until a call ends."


async def _serve(queue: str) -> None:
    client = await Client.connect(Config.load(model="scripted:demo"), task_queue=queue)
    await Worker(client, adapters={"scripted": ScriptedModel(otherwise=decide)}).run()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
