"""The function tools of `fleet` and `pods`. They record what they did in a file that outlasts every worker."""

import asyncio
import os
import time

import work

import dawam


def note(event, key, call):
    with open(os.environ["BENCHMARK_EFFECTS"], "a") as effects:  # noqa: PTH123
        effects.write(f"{event} {call.session} {call.input_id} {key} {time.monotonic()}\n")


async def take_effect(key, call, seconds):
    note("began", key, call)
    await asyncio.sleep(seconds)
    note("ended", key, call)
    return await work.lookup(key)


@dawam.tool
async def pay(key: str, call: dawam.ToolContext) -> str:
    """Make a payment, which takes some seconds."""
    return await take_effect(key, call, work.PAYMENT_SECONDS)


@dawam.tool
async def pay_now(key: str, call: dawam.ToolContext) -> str:
    """Make a payment at once."""
    return await take_effect(key, call, 0)
