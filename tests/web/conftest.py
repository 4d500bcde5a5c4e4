import json
import re
from contextlib import AsyncExitStack

import pytest
from starlette.applications import Starlette

import dawam
from dawam.frontends.web.serving import TOKEN_ACCESS
from support.browser import chromium
from support.obedient import obedient
from support.provider import Call, Say
from support.web import listening, mounted


def script(seen):
    """Also obeys `call TOOL ARGUMENTS` and `slowly TEXT`."""
    last = seen.new[-1]
    verb, _, rest = last.text.partition(" ") if last.role == "user" else ("", "", "")
    if verb == "call":
        name, _, arguments = rest.partition(" ")
        return Say(calls=[Call(name, json.loads(arguments))])
    return Say(pieces=[f"{word} " for word in rest.split()], delay=0.25) if verb == "slowly" else obedient(seen)


@pytest.fixture
def rig(rig):
    rig.provider.script = script
    return rig


@pytest.fixture
async def caller(rig):
    async with mounted(rig.client) as caller:
        yield caller


@pytest.fixture
def anyone(caller):
    return caller(sessions=True, write=True)


@dawam.tool(needs_approval=True)
def refund(order: int, amount: float, call: dawam.ToolContext[int | None], note: str = "") -> str:
    """Pay money back."""
    return f"paid {amount} on {order}"


@pytest.fixture
async def tab():
    """Opens a page. A script's error, or a breach of the page's policy, fails the test."""
    faults = []

    async def tab(**options):
        page = await browser.new_page(**{"viewport": {"width": 1400, "height": 900}, **options})
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        return page

    async with chromium() as browser:
        yield tab
    assert faults == []


@pytest.fixture
def hooks():
    """The hooks of the worker behind `visit`. It has none, unless a test overrides this."""


@pytest.fixture
async def visit(rig, tab, hooks):
    """Opens the page of an app that is mounted under /agent, and knows its caller by a cookie."""
    app, accesses = Starlette(), {}
    app.mount("/agent", dawam.asgi(rig.client, authorize=lambda request: accesses.get(request.cookies.get("login"))))

    async def visit(place=f"sessions/{rig.session}", grants=TOKEN_ACCESS.grants, context=None, by="u-1", **options):
        accesses[login := str(len(accesses))] = dawam.Access(
            labels={"test": rig.session}, write=True, grants=grants, context=context, by=by
        )
        page = await tab(**options)
        await page.context.add_cookies([{"name": "login", "value": login, "url": url}])
        await page.goto(f"{url}/agent#/{place}")
        return page

    async with AsyncExitStack() as stack:
        expose = ["Bash", "Edit", "Write", "Agent", "AskUser", "Attach", "Sleep", "refund"]
        await stack.enter_async_context(await rig.worker(tools=[refund], expose=expose, hooks=hooks))
        url = await stack.enter_async_context(listening(app))
        yield visit
