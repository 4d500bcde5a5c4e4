"""Hooks that refuse and hold by a word, for the tests of each front end."""

import asyncio
from pathlib import Path

import dawam

REFUSED = "kumquat"


class Strict(dawam.Hooks):
    async def on_input(self, text, session):
        if REFUSED in text:
            raise dawam.Refuse("No fruit here")

    async def around_request(self, request, send, session):
        if "overdrawn" in str(request.messages[-1]):
            raise dawam.Refuse("The month's budget is spent")
        return await send()

    async def before_call(self, call, session):
        if "risky" in str(call.arguments):
            raise dawam.Hold("It is over \u202e100 euros")
        if "banned" in str(call.arguments):
            raise dawam.Refuse("Not on a Sunday")


class Slow(dawam.Hooks):
    async def on_event(self, event, session):
        await asyncio.sleep(1.5)
        Path("heard").write_text(event.text)
