"""Scenes of settings that come with an input, an approval or a deploy."""

import io

import PIL.Image

from dawam import Image, Settings
from support.durable import said
from support.provider import Say

from .script import call


async def overrides(stage):
    async with await stage.worker():
        await stage.ask("First", settings=Settings(labels={"team": "billing"}))
        await stage.ask("Without tools", overrides=Settings(tools=[], model="chat:other"))
        await stage.signal(said("wrong") | {"overrides": {"model": "nowhere:none"}})
        assert (await stage.wait("wrong")).state == "rejected"

        # An input with other overrides waits for a running command, but not for a held call.
        await stage.start_command("ahead", overrides=Settings(context={"user": "one"}))
        behind = await stage.send("Behind", overrides=Settings(context={"user": "two"}))
        stage.end_command("ahead")
        await stage.wait(behind)

        task = await stage.send("$ echo held", overrides=Settings(approvals={"Bash": "ask"}))
        held = await stage.call_waiting_for("approval")
        await stage.ask("Passes the held call", overrides=Settings(context={"user": "two"}))
        await stage.client.approve(stage.session, held)
        await stage.wait(task)

        stage.replies += [Say("No JSON"), Say("{}")]
        assert (await stage.ask("Checked", overrides=Settings(output_schema={"type": "object"}))).text == "{}"

        await stage.start_command("stopped")
        await stage.send("Never joins", overrides=Settings(tools=[]))
        await stage.client.stop(stage.session)


async def approvals(stage):
    """Approvals that change a call or the rules, and rules that change while a call is held."""
    (stage.workspace / "notes").write_text("one\n")
    async with await stage.worker():
        asks = Settings(approvals={"Bash": "ask", "Edit": "ask", "Write": "ask"})
        for text, options in (
            ("$ echo asked", {"arguments": {"command": "echo amended"}, "by": "ada"}),
            ("$ touch always", {"always": True}),
            (call("Edit", path="notes", old="one", new="two"), {}),
            (call("Write", path="new", content="three"), {}),
        ):
            task = await stage.send(text, settings=asks)
            await stage.client.approve(stage.session, await stage.call_waiting_for("approval"), **options)
            await stage.wait(task)

        await stage.send("$ rm notes")
        await stage.call_waiting_for("approval")
        looser = await stage.send("Waits for the answer before it", settings=Settings(approvals={}))
        await stage.client.configure(stage.session, Settings(approvals={"Bash": "deny"}))
        await stage.wait(looser)

    picture = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), "red").save(picture, "PNG")
    async with await stage.worker(expose=["Read"], defaults=Settings(system_prompt="Deployed")):
        await stage.ask(["After a deploy", Image(picture.getvalue())])
        await stage.client.stop(stage.session)


SCENES = [overrides, approvals]
