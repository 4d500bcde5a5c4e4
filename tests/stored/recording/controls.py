"""Scenes of what people do to a session that is at work."""

from dawam import Settings
from support.durable import control, ended, held, said
from support.provider import Call, Say, bash
from support.rig import until

from .stage import gated


async def calls(stage):
    """Each way for a call to be held, cancelled or turned down."""
    async with await stage.worker():
        for action in ("approve", "deny", "cancel"):
            task = await stage.send(f"$ echo {action}", settings=Settings(approvals={"*": "ask"}))
            (call,) = await held(stage)
            await stage.control(action, action, call_id=call)
            await stage.wait(task)
            assert (await stage.control(f"{action}-again", action, call_id=call)).state == "rejected"

        task, call = await stage.start_command("by-control", settings=Settings(approvals=None))
        await stage.client.cancel(stage.session, call)
        await stage.wait(task)

        task, call = await stage.start_command("by-tool")
        await stage.speak_meanwhile()
        stage.replies.append(Say(calls=[Call("Cancel", {"call_id": one}) for one in (call, call, "none")]))
        await stage.ask("Cancel it")

        stage.replies.append(Say(calls=[Call("Missing"), Call("Bash", "{broken"), bash("echo quick")]))
        await stage.ask("Wrong calls")
        stage.replies.append(Say(calls=[bash("echo cut")], finish="length"))
        await stage.ask("Cut off")

        stage.replies += [Say(calls=[bash("echo quick"), bash(gated("slow"))]), Say("Waiting")]
        task = await stage.send("One quick and one slow")
        await until(lambda: not stage.replies)
        stage.end_command("slow")
        await stage.wait(task)
        await stage.client.stop(stage.session)


async def deliveries(stage):
    """Inputs, interrupts and settings that arrive while the session works."""
    async with await stage.worker():
        await stage.stall("Interrupted in a request")
        await stage.client.interrupt(stage.session)
        await stage.client.resume(stage.session)

        await stage.start_command("interrupted")
        await stage.send("Queued, and stopped by the interrupt", delivery="queue")
        await stage.client.interrupt(stage.session)
        await stage.client.resume(stage.session)

        await stage.stall("Overtaken")
        queued = [await stage.send(text, delivery="queue") for text in ("Queued first", "Queued second")]
        await stage.send("For the next turn", delivery="next-turn")
        assert (await stage.control("accepted", "settings", settings={"max_turns": 9})).state == "answered"
        assert (await stage.control("bad-value", "settings", settings={"max_turns": -1})).state == "rejected"
        assert (await stage.control("bad-name", "settings", settings={"max_turn": 1})).state == "rejected"
        await stage.ask("At once", delivery="interrupt")
        await stage.wait(queued[-1])

        await stage.wait(await stage.client.report_crash(stage.session, "The sandbox ran out of memory"))

    await stage.signal(
        control("first-change", "settings", settings={"max_turns": 7}),
        said("between"),
        control("second-change", "settings", settings={"max_turns": 7}),
    )
    async with await stage.worker():
        await stage.wait("between")
        await stage.start_command("last")
        await stage.control("when-idle", "stop-when-idle")
        stage.end_command("last")
        await ended(stage)


async def stops(stage):
    """A stop with pending inputs behind it in the same step: of an idle session, in a request, and in a command."""
    await stage.signal(said("before"), control("stop-at-once", "stop"), said("behind-at-once"))
    async with await stage.worker():
        await stage.wait("behind-at-once")
        await stage.start_command("stopped")
    await stage.signal(control("stop-command", "stop"), said("behind-command"), said("before"))
    async with await stage.worker():
        await stage.wait("behind-command")
    await stage.signal(control("stop-idle", "stop"), said("before"))
    async with await stage.worker():
        await ended(stage)
        await stage.stall("Stopped in a request")
        await stage.client.stop(stage.session)
        await stage.client.resume(stage.session)
        await stage.client.stop(stage.session, when_idle=True)


async def forks(stage):
    async with await stage.worker():
        await stage.ask("First")
        point = (await stage.items())[-1].seq
        assert (await stage.control("beyond", "fork", at=9999)).state == "rejected"
        assert (await stage.control("misspelt", "fork", at=point, settings={"max_turn": 1})).state == "rejected"
        await stage.start_command("abandoned")
        in_call = (await stage.items("call"))[-1].seq
    await stage.signal(control("in-place", "fork", at=point, settings={"max_turns": 9}), said("behind"))
    async with await stage.worker():
        await stage.wait("behind")
        await stage.client.fork(stage.session, in_call)
        await stage.client.resume(stage.session)
        await stage.client.fork(stage.session, in_call, new="forks-beside")
        await stage.client.ask("forks-beside", "Beside")
        await stage.client.stop("forks-beside")

    # This fork is accepted, and then fails, since the worker cannot read the log.
    with stage.blobs_missing():
        await stage.signal(control("unreadable", "fork", at=point), control("behind-unreadable", "stop-when-idle"))
        async with await stage.worker():
            await ended(stage)
    assert (await stage.wait("unreadable")).state == "rejected"


SCENES = [calls, deliveries, stops, forks]
