"""Two changes to the support desk, each caught on its own sessions before it ships:  python backtest_desk.py

It needs no key. A few rules play the model, and the tickets are made first. For your own sessions, use a client from
`dawam.Client.connect()`, and leave out `adapters` and `prices`.
"""

import asyncio
import re

from desk import Desk, Tenant

import dawam
from dawam.testing import ScriptedModel, call, serving

PROMPT = "You are the support desk. Refund a damaged order in full."
NEW_PROMPT = f"{PROMPT} Above 100, ask for a photo first."
TICKETS = ["Order 7 came broken. It cost 40.", "Order 8 came broken. It cost 180."]


def clerk(request: dawam.Request) -> object:
    if isinstance(request.messages[-1], dawam.ToolMessage):
        return "I have refunded it."
    order, cost = map(int, re.findall(r"\d+", request.messages[-1].text))
    if cost > 100 and "photo" in request.system:
        return "Could you send a photo?"
    return call("refund", order=order, amount=cost)


class RenamedDesk(Desk):
    async def refund(self, order: int, dollars: int, call: dawam.ToolContext[Tenant]) -> str:
        """Pay back part or all of an order."""
        return await super().refund(order, dollars, call)

    def worker_options(self) -> dict:
        return {"tools": [dawam.tool(self.refund), dawam.tool(self.trace_parcel)]}


async def main() -> None:
    model, desk = ScriptedModel(otherwise=clerk), Desk()
    today = desk.worker_options() | {
        "defaults": dawam.Settings(system_prompt=PROMPT),
        "adapters": {"scripted": model},
        "prices": {"scripted:model": {"input": 3, "output": 15}},
    }
    async with serving(model, **today) as client:
        settings = dawam.Settings(context=Tenant(name="acme", refund_limit=200), labels={"tenant": "acme"})
        tickets = [f"ticket-{number}" for number in (1, 2)]
        for ticket, text in zip(tickets, TICKETS, strict=True):
            await client.ask(ticket, text, settings=settings)

        print("A renamed parameter, for free:\n")
        print(await dawam.backtest(client, tickets, **today | RenamedDesk().worker_options()))

        print("\nA changed prompt:\n")
        changed = today | {"defaults": dawam.Settings(system_prompt=NEW_PROMPT)}
        print(await dawam.backtest(client, tickets, requests=True, baseline=True, budget=1, **changed))

    print(f"\nRefunds paid in all: {len(desk.refunds)}")


if __name__ == "__main__":
    asyncio.run(main())
