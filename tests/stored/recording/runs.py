"""Scenes of how runs begin and end."""

from dawam import Settings
from support.durable import control, ended, expire, handle, held, roll_over, said
from support.provider import Say, bash


async def openings(stage):
    async with await stage.worker():
        for input_id, settings in (("bad-name", {"max_turn": 1}), ("bad-value", {"max_turns": -1}), ("text", "Text")):
            await stage.signal(said(input_id), settings=settings)
            assert (await stage.wait(input_id)).state == "failed"
            await stage.client.stop(stage.session)
            await ended(stage)
        assert (await stage.ask("Mended", settings=Settings(max_turns=5))).state == "answered"
        await stage.client.stop(stage.session)
        await ended(stage)

    with stage.blobs_missing():
        async with await stage.worker():
            await stage.signal(said("unreadable"), settings={"max_turns": 6})
            assert await ended(stage) == "FAILED"
    async with await stage.worker():
        await stage.ask("Readable again")
        await stage.client.stop(stage.session)


async def endings(stage):
    """What Temporal's own commands do to a session."""
    async with await stage.worker():
        await stage.start_command("cancelled")
        await handle(stage).cancel()
        assert await ended(stage) == "CANCELED"

        task, _ = await stage.start_command("terminated")
        await handle(stage).terminate()
        await stage.speak_meanwhile("Resumed in a command")
        stage.end_command("terminated")
        await stage.wait(task)

        await stage.stall("Terminated in a request")
        await handle(stage).terminate()
        await stage.ask("Resumed in a request")

    await stage.signal(said("with-the-cancel"))
    await handle(stage).cancel()
    async with await stage.worker():
        await ended(stage)
        await stage.ask("Lost with its run")
        await expire(stage)
        await stage.ask("After the gap")
        await stage.client.stop(stage.session)


async def moves(stage):
    async with await stage.worker(), await stage.worker(task_queue="other"):
        await stage.ask("First")
        await stage.stall("Moved in a request")
        await stage.control("away", "move", task_queue="other")
        await stage.ask("On the other queue")
        await stage.client.stop(stage.session)
        await ended(stage)

        await stage.signal(said("wrong-queue"), settings={"max_turns": 9})
        await stage.wait("wrong-queue")
        await stage.client.stop(stage.session)
        await ended(stage)

        await stage.signal(control("back", "move", task_queue=stage.queue), said("behind"))
        await stage.wait("behind")
        await stage.client.stop(stage.session)


async def rollovers(stage):
    """A rollover with one call running and another held."""
    stage.setenv(DAWAM_ROLLOVER_EVENTS=50)
    async with await stage.worker():
        await stage.start_command("carried")
        await stage.speak_meanwhile()
        task = await stage.send("$ echo held", settings=Settings(approvals={"Bash": "ask"}))
        (call,) = await held(stage)
        await roll_over(stage)
        await stage.client.approve(stage.session, call)
        stage.end_command("carried")
        await stage.wait(task)
        await stage.client.stop(stage.session)


async def lost_head(stage):
    """A rollover because the head does not name the run, as after a restore."""
    async with await stage.worker():
        await stage.ask("One")
        await stage.client._connection.logs.segments.delete_head(stage.session)
        await stage.ask("Two")
        await stage.client.stop(stage.session)


async def large_calls(stage):
    """More operation requests than one workflow task may carry."""
    async with await stage.worker():
        stage.replies.append(Say(calls=[bash(f"true # {'word ' * 13_200}")] * 18))
        await stage.ask("Many large calls", settings=Settings(context_window=2_000_000))
        await stage.client.stop(stage.session)


SCENES = [openings, endings, moves, rollovers, lost_head, large_calls]
