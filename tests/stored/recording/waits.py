"""Scenes of calls that wait with no activity, and of answers that are sent to a workflow."""

import dawam
from dawam import Settings
from support.durable import roll_over, said

from .script import call

PAINT = {"name": "paint", "description": "Colour the page", "parameters": {"type": "object"}}


async def waits(stage):
    """Each kind of wait, and each way for one to end."""

    @dawam.tool
    def track(seconds: float) -> dawam.Deferred:
        """Ask the carrier."""
        return dawam.Deferred(timeout=seconds, waits_for="the carrier")

    stage.setenv(DAWAM_ROLLOVER_EVENTS=200)
    async with await stage.worker(tools=[track], expose=["track", "AskUser", "Sleep"]):
        await stage.ask(call("Sleep", seconds=2))
        await stage.ask(call("track", seconds=2))

        for text, what, overrides in (
            (call("Sleep", seconds=3600), "timer", None),
            (call("track", seconds=3600), "result", None),
            (call("paint"), "client", Settings(client_tools=[PAINT])),
        ):
            task = await stage.send(text, overrides=overrides)
            waiting = await stage.call_waiting_for(what)
            await stage.client.complete(stage.session, waiting, "Done")
            await stage.wait(task)
        assert (await stage.control("too-late", "result", call_id=waiting, text="Again")).state == "rejected"

        assert (await stage.ask(call("AskUser", question="Which?"), input_id="asks", interim=True)).state == "waiting"
        assert (await stage.ask("Meanwhile", interim=True)).state == "waiting"
        await roll_over(stage)
        await stage.client.complete(stage.session, await stage.call_waiting_for("question"), error="Nobody knows")
        await stage.wait("asks")

        task = await stage.send(call("Sleep", seconds=3600))
        await stage.client.cancel(stage.session, await stage.call_waiting_for("timer"))
        await stage.wait(task)

        await stage.send(call("AskUser", question="Still there?"))
        await stage.call_waiting_for("question")
        await stage.client.stop(stage.session)


async def replies(stage):
    """The workflow that is told is another session, which ignores the signal."""
    async with await stage.worker():
        await stage.client.ask("listener", "Listen")
        heard = said("heard") | {"reply_to": {"workflow_id": "listener", "signal": "answer"}}
        unheard = said("unheard") | {"reply_to": {"workflow_id": "missing", "signal": "answer", "empty": True}}
        for count, one in ((1, heard), (2, heard), (4, unheard)):
            await stage.signal(one)
            await stage.has_logged("reply", count)
        await stage.client.stop(stage.session)


SCENES = [waits, replies]
