"""Scenes in which a provider refuses a request, is down, or gives a reply that is no answer."""

from PIL import Image

from dawam import Settings
from support.provider import Fail, Say, bash

from .script import call


async def remedies(stage):
    Image.new("RGB", (8, 8), "red").save(stage.workspace / "dot.png")
    async with await stage.worker(expose=["ViewImage"], defaults=Settings(model="anthropic:claude-sonnet-4-5")):
        stage.replies.append(Say("Thought", reasoning=True))
        await stage.ask("First")
        await stage.ask(call("ViewImage", path="dot.png"))
        for refusal in (
            Fail(400, "E42"),
            Fail(400, "invalid_encrypted_content"),
            Fail(404, "No endpoints found that support image input"),
        ):
            stage.replies.append(refusal)
            assert (await stage.ask("word " * 300)).state == "answered"

        usual, limit = stage.provider.script, stage.provider.requests[-1].tokens + 100
        stage.provider.script = lambda seen: Fail(400, "E42") if seen.tokens > limit else usual(seen)
        for _ in range(3):
            assert (await stage.ask("word " * 300)).state == "answered"

        stage.provider.script = lambda seen: Fail(400, "E42")
        assert (await stage.ask("Nothing helps")).state == "failed"
        await stage.client.stop(stage.session)


async def fallbacks(stage):
    """A model that is down, and then replies that are cut off, are empty, or repeat a failing call."""
    async with await stage.worker(expose=["Bash"]):
        stage.replies.append(Fail(529, "Overloaded"))
        answer = await stage.ask("Down", settings=Settings(fallback_models=["chat:second"], retry_for=0))
        assert answer.state == "answered"
        stage.replies += [Say("One, tw", finish="length"), Say(""), Say("o.")]
        await stage.ask("Count")
        stage.replies += [Say(calls=[bash("false")])] * 3
        await stage.ask("Repeat")
        await stage.client.stop(stage.session)


SCENES = [remedies, fallbacks]
