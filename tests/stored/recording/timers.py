"""Scenes in which time passes or a limit is reached."""

import asyncio

from dawam import Settings
from support.provider import Fail, Say
from support.rig import until


async def heartbeat(stage):
    """This takes ten minutes. A history recorded under a shorter interval would not replay under the real one."""

    async def model_has_replied():
        items = await stage.items()
        return items[-1].kind == "response" and any(item.kind == "note" for item in items)

    async with await stage.worker():
        task, _ = await stage.start_command("long")
        await asyncio.sleep(600)
        await until(model_has_replied, 60)
        stage.end_command("long")
        await stage.wait(task)
        await stage.client.stop(stage.session)


async def limits(stage):
    async with await stage.worker():
        assert (await stage.ask("$ echo one", settings=Settings(max_turns=1))).state == "limit"
        await stage.client.resume(stage.session)
        assert (await stage.ask("Spent", settings=Settings(max_turns=None, max_tokens=1))).state == "limit"
        stalled = await stage.stall("Too slow", settings=Settings(max_tokens=None, max_seconds=2))
        assert (await stage.wait(stalled)).state == "limit"

        # The second input moves the end of the time budget, so the first one's timer fires with nothing to record.
        await stage.stall("Early", settings=Settings(max_seconds=4))
        await asyncio.sleep(2)
        assert (await stage.wait(await stage.send("Later"))).state == "limit"

        # The timer for quick calls takes the place of the time budget's, and the command outlasts the budget.
        task, _ = await stage.start_command("late")
        assert (await stage.wait(task)).state == "limit"
        stage.end_command("late")
        await until(lambda: _is_idle(stage))

        schema = Settings(max_seconds=None, output_schema={"type": "object"})
        stage.replies += [Say("No JSON"), Say("{}")]
        assert (await stage.ask("Corrected", settings=schema)).state == "answered"
        assert (await stage.ask("Never valid")).state == "failed"

        stage.replies += [Fail(401, "Incorrect API key"), Say(finish="refusal")]
        assert (await stage.ask("Fails", settings=Settings(output_schema=None))).state == "failed"
        assert (await stage.ask("Refused")).state == "failed"

        priced = Settings(model="anthropic:claude-sonnet-4-5", max_cost=1e-9)
        await stage.ask("Costly", settings=priced)
        assert (await stage.ask("Too costly")).state == "limit"
        await stage.client.stop(stage.session)


async def compactions(stage):
    async with await stage.worker():
        assert (await stage.control("too-soon", "compact")).state == "rejected"
        for word in ("alpha ", "beta "):
            await stage.ask(word * 80)
        await stage.client.compact(stage.session)
        await stage.ask("gamma " * 80)

        stage.replies.append(Fail(400, "The maximum context length is exceeded", code="context_length_exceeded"))
        assert (await stage.ask("Overflows")).state == "answered"

        stage.replies.append(Say("Nearly full", usage=(19_000, 10)))
        await stage.ask("delta " * 80, settings=Settings(context_window=20_000))
        task, _ = await stage.start_command("open")
        await stage.client.compact(stage.session)
        await until(lambda: _has_compacted(stage, 4))
        stage.end_command("open")
        await stage.wait(task)
        await stage.client.stop(stage.session)

        # The settings of a resume are resolved before a compaction, which fails with them.
        compact = {"id": "doomed", "type": "control", "payload": {"action": "compact"}}
        await stage.signal(compact, settings={"max_turns": -1})
        await stage.wait("doomed")
        await stage.client.stop(stage.session)


async def _is_idle(stage):
    return (await stage.client.status(stage.session)).state == "idle"


async def _has_compacted(stage, times):
    return len(await stage.items("compaction")) >= times


SCENES = [heartbeat, limits, compactions]
