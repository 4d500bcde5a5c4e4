"""How quick the web page is on a long session, in a real Chromium."""

import statistics
import subprocess
import sys
import time

import psutil
from lab import table

import dawam
from dawam.testing import ScriptedModel, call
from support.browser import chromium

ITEMS = 5000
REPLY = "### Step\n\nThe **records** agree, and `total` is right.\n\n- One point\n- Another, with more words to it\n"
# From a key's press to the end of the frame that shows it.
TIME_KEYS = """() => {
  window.delays = [];
  addEventListener("keydown", ({ timeStamp }) =>
    requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp))));
}"""


@dawam.tool
def look_up(key: int) -> str:
    """Read a record."""
    return "a line of the record, of some length\n" * 50


def decide(request):
    """Each input takes a turn with three calls, and an answer."""
    return [REPLY, *(call("look_up", key=key) for key in range(3))] if request.messages[-1].text == "Go on" else REPLY


def browser_cpu():
    processes = [one for one in psutil.Process().children(recursive=True) if "chrom" in one.name()]
    return sum(sum(one.cpu_times()[:2]) for one in processes)


async def page(lab, options):
    assert lab.model_url, "the model that streams must be up before the worker"
    client = await dawam.Client.connect()
    async with dawam.Worker(client, tools=[look_up], adapters={"instant": ScriptedModel(otherwise=decide)}):
        for session, items in (("short", 50), ("long", options.size(ITEMS))):
            await client.ask(session, "Go on", settings=dawam.Settings(model="instant:model"))
            while (await client.status(session)).seq < items:
                await client.ask(session, "Go on")
        server = lab.spawn(
            sys.executable, "-P", "-m", "dawam", "serve", "--port=0", "--task-queue=dawam", stdout=subprocess.PIPE
        )
        link = server.stdout.readline().decode().strip()
        async with chromium() as browser:
            rows = [await visit(browser, client, link, session) for session in ("short", "long")]
    table(("Items", "usable, s", "its CPU, s", "a key, ms: median, 95%, CPU", "the same while a reply streams"), *rows)


async def visit(browser, client, link, session):
    items, loads, cpu, tab = (await client.status(session)).seq, [], [], None
    for _ in range(5):
        if tab:
            await tab.close()
        tab = await browser.new_page(viewport={"width": 1440, "height": 900})
        start, used = time.monotonic(), browser_cpu()
        await tab.goto(f"{link}&session={session}")
        await tab.wait_for_function("() => document.querySelector('.reply') && document.querySelector('.composer')")
        loads.append(time.monotonic() - start)
        cpu.append(browser_cpu() - used)

    async def typing():
        used = browser_cpu()
        await tab.get_by_label("Message").press_sequentially("The quick brown fox. " * 5, delay=60)
        delays = await tab.evaluate("delays.splice(0)")
        each = (browser_cpu() - used) * 1000 / len(delays)
        return f"{statistics.median(delays):.0f}, {statistics.quantiles(delays, n=20)[-1]:.0f}, {each:.0f}"

    await tab.evaluate(TIME_KEYS)
    at_rest = await typing()
    streams = dawam.Settings(model="chat:scripted", context_window=1_000_000)
    await client.send(session, f"bench:{session}:0:look_up:120", overrides=streams)
    await tab.locator(".reply[aria-busy]").wait_for()
    streaming = await typing()
    await client.interrupt(session)
    await tab.close()
    return f"{items:,}", *(f"{statistics.median(one):.2f}" for one in (loads, cpu)), at_rest, streaming
